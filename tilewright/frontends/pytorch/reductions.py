"""ATen's reductions. Each sums in at least the precision that PyTorch does, and rounds its result once."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.ir.dtypes import BOOL, F32, F64, INT64, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import apply
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import at_most

from ..ops import elementwise as ops
from ..ops import scans
from ..ops.elementwise import each, fold
from ..ops.movement import reshape
from .arithmetic import pointwise, power_by_number
from .operation import Operation, convert, name_of, translates

_LONG_SUM = 1 << 14
"""PyTorch sums in a cascade, whose error hardly grows with the length. A longer sum needs f64 to do as well."""


def _axes(x: Tensor, dims: object) -> list[int]:
    """None, an empty list, or a type in their place all mean every axis."""
    listed = [dims] if isinstance(dims, int) else dims if isinstance(dims, Sequence) else []
    return ops.axes_of(listed or range(x.rank), x.rank) if x.rank else []


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _ready_to_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return convert(x, F64) if x.dtype.is_real and not at_most(_count(x, axes), _LONG_SUM) else x


def _running_type(dtype: DType) -> DType:
    """The type in which PyTorch keeps running sums and variances on the CPU."""
    return F32 if dtype.kind == "half" else F64 if dtype.is_real else dtype


@translates("sum", "prod", "amax", "amin", "any", "all")
def _reduce(op: Operation, x: Tensor, dims: object = None, *_: object) -> Tensor:
    is_logical = op.name in ("any", "all")
    if is_logical and dims == []:
        return convert(x, BOOL)
    axes, terms = _axes(x, dims), convert(x, BOOL if is_logical else op.dtype)
    kind = {"amax": "max", "any": "max", "amin": "min", "all": "min"}.get(op.name, op.name)
    return reshape(fold(kind, _ready_to_sum(terms, axes) if kind == "sum" else terms, axes), op.shape)


@translates("mean")
def _mean(op: Operation, x: Tensor, dims: object = None, *_: object) -> Tensor:
    axes = _axes(x, dims)
    terms = x if x.dtype == op.dtype else convert(x, op.dtype.wide)
    return reshape(ops.mean(_ready_to_sum(terms, axes), axes), op.shape)


@translates("linalg_vector_norm")
def _norm(op: Operation, x: Tensor, order: float, dims: object, *_: object) -> Tensor:
    wide, axes = op.dtype.wide, _axes(x, dims)
    magnitudes = each(partial(apply, "abs"), convert(x, wide))
    if math.isinf(order):
        norm = fold("max" if order > 0 else "min", magnitudes, axes)
    elif order == 0:
        norm = fold("sum", convert(convert(magnitudes, BOOL), wide), axes)
    elif _count(x, axes) == 1:  # The power of a single element could overflow, and PyTorch does not take it.
        norm = magnitudes
    else:
        total = fold("sum", pointwise(power_by_number, wide, [magnitudes, order]), axes)
        norm = pointwise(power_by_number, wide, [total, 1 / order])
    return reshape(norm, op.shape)


def _is_part_of_a_norm(op: Operation) -> bool:
    """Whether this is a variance that is only read as `sqrt(variance + eps)`, or as the reciprocal of that."""
    if not op.name.startswith("var"):
        return False
    variances = [user for user in op.node.users if user.args[1] == 0] if op.name == "var_mean" else [op.node]
    sums = [user for variance in variances for user in variance.users]
    adds_eps = all(name_of(node.target) == "add" and isinstance(node.args[1], float) for node in sums)
    readers = {name_of(user.target) for node in sums for user in node.users}
    return adds_eps and readers in ({"sqrt"}, {"rsqrt"})


@translates("var", "var_mean", "std", "std_mean")
def _spread(op: Operation, x: Tensor, dims: object, correction: float | None, _: bool) -> Tensor | Sequence[Tensor]:
    """A standard deviation takes its root before it is rounded, since its square may not fit the result's type."""
    axes = _axes(x, dims)
    # A norm that is written by hand sums in the precision of `layer_norm`, so that it can become that kernel.
    terms = (
        _ready_to_sum(convert(x, x.dtype.wide), axes) if _is_part_of_a_norm(op) else convert(x, _running_type(x.dtype))
    )
    mean = ops.mean(terms, axes, keepdims=True)
    squares = fold("sum", each(lambda v, m: (v - m) * (v - m), terms, mean), axes)
    freedom = max(0, _count(x, axes) - (1 if correction is None else correction))
    variance = each(lambda total: total / freedom, squares)
    spread = reshape(each(partial(apply, "sqrt"), variance) if op.name.startswith("std") else variance, op.shape)
    return [spread, reshape(mean, op.shape)] if op.name.endswith("_mean") else spread


@translates("max", "min")
def _extreme(op: Operation, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | Sequence[Tensor]:
    if isinstance(dim, Tensor):  # This overload takes a second tensor in place of an axis.
        return pointwise(partial(apply, f"{op.name}imum"), op.dtype, [x, dim])
    value = fold(op.name, x, _axes(x, dim), keepdim)
    return value if dim is None else [value, ops.position_of_extreme(op.name, x, dim, keepdim)]


@translates("argmax", "argmin")
def _position(op: Operation, x: Tensor, dim: int | None, _: bool) -> Tensor:
    searched = reshape(x, [-1]) if dim is None else x
    return reshape(ops.position_of_extreme(op.name.removeprefix("arg"), searched, dim or 0), op.shape)


@translates("cumsum")
def _cumulative_sum(op: Operation, x: Tensor, dim: int, _: object) -> Tensor:
    if op.dtype == BOOL:
        raise UnsupportedError(f"sums of bools must have a type such as {INT64}")
    return scans.cumulative_sum(convert(convert(x, op.dtype), _running_type(op.dtype)), dim)
