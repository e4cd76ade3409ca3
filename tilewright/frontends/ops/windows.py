"""Reading and writing slices, whose starts may only be known at run time."""

import math
from collections.abc import Mapping, Sequence

from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, constant
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import is_number
from tilewright.ir.sizes import typical

from .movement import with_ranges
from .scatters import flat_place, scatter_rows
from .slices import Run

_LEAST_TO_SCATTER = 4096
_SCATTERED_SHARE = 16
"""In an array of at least that many elements, a slice of at most one in so many is written by itself."""


def with_slice(x: Tensor, runs: Mapping[int, range | Run], part: Tensor) -> Tensor:
    """As `with_ranges`, but a small slice takes no pass over the whole array."""
    if typical(x.node.size) < max(_LEAST_TO_SCATTER, _SCATTERED_SHARE * typical(part.node.size)):
        return with_ranges(x, runs, part)
    taken = [Run.of(runs.get(axis, Run(0, size))) for axis, size in enumerate(x.shape)]
    starts = [constant(run.start, INT64) for run in taken]
    return _scattered(x, starts, Tensor(part.node, tuple(run.count for run in taken)), [run.step for run in taken])


def window(x: Tensor, starts: Sequence[Expr], shape: Sequence[int], steps: Sequence[int]) -> Tensor:
    """An element outside `x` is zero."""
    return loops(shape, lambda *i: at(x, *(j * step + start for j, step, start in zip(i, steps, starts, strict=True))))


def with_window(x: Tensor, starts: Sequence[Expr], part: Tensor, steps: Sequence[int]) -> Tensor:
    """`x`, with `part` in place of that window. Where `x` is not needed again, only the window is written."""
    if all(map(is_number, starts)):
        runs = (Run(start.detail, size, step) for start, size, step in zip(starts, part.shape, steps, strict=True))
        return with_slice(x, dict(enumerate(runs)), part)
    return _scattered(x, starts, part, steps)


def _scattered(x: Tensor, starts: Sequence[Expr], part: Tensor, steps: Sequence[int]) -> Tensor:
    """The outer axes that the window spans become the scatter's heads, and the inner such axes its rows."""
    whole = [(size, constant(0, INT64), 1) for size in x.shape]
    cut = [axis for axis, side in enumerate(zip(part.shape, starts, steps, strict=True)) if side != whole[axis]]
    first, end = cut[0], cut[-1] + 1

    def place(*i: Expr) -> Expr:
        sides = zip(i, steps[first:end], starts[first:end], strict=True)
        return flat_place([j * step + start for j, step, start in sides], x.shape[first:end])

    rows = Tensor(x.node, (1, *map(math.prod, (x.shape[:first], x.shape[first:end], x.shape[end:]))))
    return Tensor(scatter_rows(rows, loops(part.shape[first:end], place), part).node, x.shape)
