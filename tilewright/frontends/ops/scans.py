"""Running sums, and the running forms of the other reductions."""

import math
from collections.abc import Sequence

from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr, apply, reduce, where
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.functions import REDUCTIONS, identity
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import pad
from tilewright.ir.sizes import at_most, greatest, is_fixed

from .elementwise import axis_of, convert, widen

_LONG_SCAN = 32
_SCAN_BLOCK = 32


def cumulative_sum(x: Tensor, axis: int) -> Tensor:
    """A long axis is summed in steps. Each adds the element a distance back, and that distance doubles every time."""
    axis = axis_of(axis, x.rank)

    def shifted(source: Tensor, indices: Sequence[Expr], by: Expr | int) -> Expr:
        element = at(source, *(index - by if each == axis else index for each, index in enumerate(indices)))
        return pad(element, -0.0 if element.dtype.is_real else 0) if element.op == "load" else element

    if x.dtype == BOOL or not x.node.size:
        return x
    total, reach = widen(x), 1
    if not is_fixed(x.shape[axis]) and not at_most(x.shape[axis], _LONG_SCAN):
        return convert(_blocked_sums(total, axis), x.dtype)
    if at_most(x.shape[axis], _LONG_SCAN):
        back = fresh(x.shape[axis])
        return convert(loops(x.shape, lambda *i: reduce("sum", shifted(total, i, back), back)), x.dtype)
    while reach < x.shape[axis]:
        total = loops(x.shape, lambda *i: at(total, *i) + shifted(total, i, reach))  # noqa: B023
        reach *= 2
    return convert(total, x.dtype)


def _blocked_sums(x: Tensor, axis: int, levels: int = 3) -> Tensor:
    """Running sums along an axis of any length: each is the totals of the blocks before it, plus part of its own.

    Those totals are summed in the same way, down to a last level whose cost is quadratic in what is left of the length.
    """
    length, zero = x.shape[axis], -0.0 if x.dtype.is_real else 0
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    count, block = -(-length // _SCAN_BLOCK), _SCAN_BLOCK
    rows, r, b = Tensor(x.node, (before, length, after)), fresh(block), fresh(count)
    totals = loops((before, count, after), lambda i, j, k: reduce("sum", at(rows, i, j * block + r, k), r))
    if levels == 1 or at_most(count, block * block):
        starts = loops(totals.shape, lambda i, j, k: reduce("sum", where(b < j, at(totals, i, b, k), zero), b))
    else:
        running = _blocked_sums(totals, 1, levels - 1)
        starts = loops(totals.shape, lambda i, j, k: pad(at(running, i, j - 1, k), zero))

    def element(i: Expr, j: Expr, k: Expr) -> Expr:
        return at(starts, i, j // block, k) + reduce("sum", where(r <= j % block, at(rows, i, j - r, k), zero), r)

    return Tensor(loops(rows.shape, element).node, x.shape)


def running(name: str, x: Tensor, axis: int) -> Tensor:
    """As `cumulative_sum`, for any reduction. A length that varies takes a step for each doubling of its range."""
    axis, total, reach = axis_of(axis, x.rank), widen(x), 1
    if name == "sum":
        return cumulative_sum(x, axis)

    def step(source: Tensor, distance: int) -> Tensor:
        def element(*i: Expr) -> Expr:
            earlier = pad(at(source, *i[:axis], i[axis] - distance, *i[axis + 1 :]), identity(name, source.dtype))
            return apply(REDUCTIONS[name].combines, earlier, at(source, *i))

        return loops(x.shape, element)

    while x.node.size and reach < greatest(x.shape[axis]):
        total, reach = step(total, reach), 2 * reach
    return convert(total, x.dtype)
