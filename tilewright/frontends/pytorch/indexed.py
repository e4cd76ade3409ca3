"""ATen's operators that write by index, or that sort."""

import operator
from collections.abc import Sequence
from typing import Any

from tilewright.ir.dtypes import BOOL, INT64, UINT8
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import apply, cast, where
from tilewright.ir.functions import identity
from tilewright.ir.graph import Tensor

from ..ops.elementwise import axis_of, each, floor_quotient, full, scalar, widen
from ..ops.movement import broadcast_to, index_check, reshape
from ..ops.scatters import put, put_where, scatter_elements
from ..ops.sorting import sort
from .operation import Operation, as_operand, convert, translates

_COMBINATIONS = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def _with_an_axis(x: Tensor) -> Tensor:
    """These operators take a tensor of no dimensions as one of a single element."""
    return x if x.rank else reshape(x, [1])


@translates("index_put", "_unsafe_index_put")
def _index_put(op: Operation, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    given, values = {axis: index for axis, index in enumerate(indices) if index}, convert(values, x.dtype)
    if not any(index.dtype in (BOOL, UINT8) for index in given.values()):
        op.checks.extend(index_check(index, x.shape[axis], "a subscript") for axis, index in given.items())
        return put(x, given, values, "sum" if accumulate else None)
    (first, mask), *others = given.items()
    if others:
        raise UnsupportedError("it has a mask beside other indices")
    base = full(x.shape, identity("sum", x.dtype), x.dtype) if accumulate else x
    result, checks = put_where(base, convert(mask, BOOL), values, first)
    op.checks.extend(checks)
    return each(operator.or_ if x.dtype == BOOL else operator.add, x, result) if accumulate else result


@translates("scatter", "scatter_add", "scatter_reduce")
def _scatter(op: Operation, x: Tensor, axis: int, indices: Tensor, source: Any, *options: Any) -> Tensor:
    """The options are the name of a reduction, and whether what is in `x` takes part in it."""
    name = "add" if op.name == "scatter_add" else next(iter(options), None)
    combine, includes_self = _COMBINATIONS.get(name or "", name), all(options[1:])
    if not indices.node.size:
        return x
    x, indices = _with_an_axis(x), _with_an_axis(indices)
    op.checks.append(index_check(indices, x.shape[axis], op.name, wraps=False))
    is_array = isinstance(source, Tensor)
    updates = _with_an_axis(source) if is_array else broadcast_to(as_operand(source, x.dtype), indices.shape)
    if combine and not includes_self:
        neutral = broadcast_to(scalar(identity(combine, x.dtype), x.dtype), indices.shape)
        x = scatter_elements(x, indices, neutral, axis)
    result = scatter_elements(x, indices, updates, axis, combine)
    if name == "mean":
        own = full(x.shape, int(includes_self), INT64)
        result = _mean(result, scatter_elements(own, indices, full(indices.shape, 1, INT64), axis, "sum"))
    return reshape(result, op.shape)


def _mean(totals: Tensor, counts: Tensor) -> Tensor:
    """The mean of integers is rounded down."""
    divide = operator.truediv if totals.dtype.is_real else floor_quotient
    return each(lambda v, n: divide(v, cast(where(apply("eq", n, 0), 1, n), v.dtype)), widen(totals), counts)


@translates("sort")
def _sort(op: Operation, x: Tensor, *options: Any) -> Sequence[Tensor]:
    axis, descending = options[-2:]
    return [reshape(result, op.shape) for result in sort(_with_an_axis(x), axis, descending)]


@translates("topk")
def _top_k(op: Operation, x: Tensor, count: int, axis: int, largest: bool, _: bool) -> Sequence[Tensor]:
    """PyTorch leaves open which of equal elements it takes. These are the first, and they are always sorted."""
    x = _with_an_axis(x)
    return [reshape(result, op.shape) for result in sort(x, axis_of(axis, x.rank), largest, count)]
