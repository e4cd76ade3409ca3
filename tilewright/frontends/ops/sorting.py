"""Sorting along an axis. It is always stable: equal elements keep their order, also when the order is descending."""

import math
from collections.abc import Sequence

from tilewright.ir.assumptions import is_at_most
from tilewright.ir.dtypes import DTYPES, INT32, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, bits, cast, where, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.sort import Argsort

from .elementwise import axis_of, each, full, is_nan
from .movement import swap_axes


def argsort(x: Tensor, axis: int = -1, descending: bool = False, count: int | None = None) -> Tensor:
    """The places that put `x` in order, or the first `count` of them, as int64.

    As in NumPy and PyTorch, a NaN is greater than any number, and -0 equals 0.
    """
    axis = axis_of(axis, x.rank)
    length = x.shape[axis]
    count = length if count is None else count
    if not (is_at_most(0, count) and is_at_most(count, length)):
        raise GraphError(f"{count} elements cannot be taken from an axis of {length}")
    keys = swap_axes(each(lambda v: apply("not", _key(v)) if descending else _key(v), x), axis, -1)
    shape = (*keys.shape[:-1], count)
    if not math.prod(shape):
        return swap_axes(full(shape, 0, INT64), axis, -1)
    workload = Argsort(math.prod(shape[:-1]), length, count, keys.dtype)
    return swap_axes(Tensor(Node.of(workload, keys.node), shape), axis, -1)


def sort(x: Tensor, axis: int = -1, descending: bool = False, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The elements in order, and their places. With `descending` and a `count`, that is the top k."""
    order = argsort(x, axis, descending, count)
    return in_order(x, order, axis), order


def lexsort(keys: Sequence[Tensor], axis: int = -1) -> Tensor:
    """As `argsort` by the first key. Each further key decides where all those before it are equal."""
    order = argsort(keys[-1], axis)
    for key in reversed(keys[:-1]):
        order = in_order(order, argsort(in_order(key, order, axis), axis), axis)
    return order


def in_order(x: Tensor, order: Tensor, axis: int) -> Tensor:
    """The elements of `x` at the places that `argsort` gave."""
    axis = axis_of(axis, x.rank)
    return loops(order.shape, lambda *i: at(x, *i[:axis], at(order, *i), *i[axis + 1 :]))


def total_order(x: Expr) -> Expr:
    """An integer that is ordered as IEEE 754 orders all floats: -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    raw = bits(widened(x), DTYPES[f"int{widened(x).dtype.bits}"])
    return where(raw < 0, raw ^ raw.dtype.limits[1], raw)


def _key(x: Expr) -> Expr:
    """An int32 or an int64 that is ordered as `x` is."""
    dtype = INT64 if x.dtype.size > INT32.size else INT32
    if x.dtype.is_real:
        return where(is_nan(x), dtype.limits[1], where(apply("eq", x, 0), 0, total_order(x)))
    if x.dtype.kind == "uint" and x.dtype.size == dtype.size:
        return bits(x, dtype) ^ dtype.limits[0]
    return cast(x, dtype)
