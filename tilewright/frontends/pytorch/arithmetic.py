"""ATen's elementwise operators and reductions. PyTorch's own rules have already settled each result's type."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.ir.dtypes import BOOL, INT64, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import Expr, apply, cast, constant, where
from tilewright.ir.functions import IN_NUMPY
from tilewright.ir.graph import Tensor

from ..ops import elementwise as ops
from ..ops.elementwise import convert, each, fold
from ..ops.movement import reshape
from .call import TRANSLATORS, Call, dtype_of, translates


def _times(y: Expr, alpha: Expr) -> Expr:
    return y if alpha.op == "constant" and alpha.detail == 1 else y * alpha


def _divide(x: Expr, y: Expr, rounding: str | None = None) -> Expr:
    if not x.dtype.is_real:
        return x // y if rounding == "floor" else ops.quotient(x, y)
    if rounding == "floor":  # The remainder is exact, where the quotient may have rounded up to a whole number.
        rest = apply("fmod", x, y)
        rounds_down = cast(apply("ne", rest, 0) & ((rest < 0) ^ (y < 0)), x.dtype)
        return where(apply("eq", y, 0), x / y, apply("round", (x - rest) / y) - rounds_down)
    return ops.truncate(x / y) if rounding else x / y


def _power(x: Expr, y: Expr) -> Expr:
    if y.op == "constant" and abs(y.detail) == 0.5:
        return apply("sqrt", x) if y.detail > 0 else 1 / apply("sqrt", x)
    return ops.power(x, y)


def _clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = apply("maximum", x, low) if low else x
    return apply("minimum", x, high) if high else x


def _rounding(name: str) -> Callable[..., Expr]:
    return lambda x: (ops.truncate(x) if name == "trunc" else apply(name, x)) if x.dtype.is_real else x


_SAME_NAME = (*IN_NUMPY, "exp", "log", "sqrt", "tanh", "erf", "erfc", "atan2", "abs", "neg", "relu", "fmod")
_BITS = ("and", "or", "xor", "not")

_POINTWISE: Mapping[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in (*_SAME_NAME, "maximum", "minimum", "fmax")},
    **{f"{kind}_{name}": partial(apply, name) for kind in ("bitwise", "logical") for name in _BITS},
    **{name: _rounding(name) for name in ("floor", "ceil", "round", "trunc")},
    "add": lambda x, y, alpha: x | (y & alpha) if x.dtype == BOOL else x + _times(y, alpha),
    "sub": lambda x, y, alpha: x - _times(y, alpha),
    "rsub": lambda x, y, alpha: y - _times(x, alpha),
    "mul": lambda x, y: x & y if x.dtype == BOOL else x * y,
    "div": _divide,
    "floor_divide": partial(_divide, rounding="floor"),
    "remainder": ops.remainder,
    "pow": _power,
    "clamp": _clamp,
    "hardtanh": _clamp,
    "reciprocal": lambda x: 1 / x,
    "fmin": lambda x, y: -apply("fmax", -x, -y),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "exp2": lambda x: apply("pow", 2, x),
    "sign": lambda x: where(ops.is_nan(x), 0, ops.sign(x)),
    "sigmoid": ops.sigmoid,
    "silu": lambda x: x / (apply("exp", -x) + 1),
    "gelu": lambda x, form: ops.rough_gelu(x) if form == "tanh" else apply("gelu", x),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, inner: where(x > 0, x, apply("expm1", x * inner) * alpha) * scale,
}
"""Tensors and numbers are converted to the result's type first."""

_TESTS: Mapping[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in ("eq", "ne", "lt", "le")},
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": ops.is_nan,
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf) if x.dtype.is_real else constant(0, BOOL),
}
"""Their operands are converted to the type that they have in common."""


def _pointwise(function: Callable[..., Expr], dtype: DType, arguments: Sequence[Any]) -> Tensor:
    inner = dtype.wide if dtype.kind == "half" else dtype

    def element(*loaded: Expr) -> Expr:
        remaining = iter(loaded)
        given = (next(remaining) if isinstance(x, Tensor) else x for x in arguments)
        return function(*(cast(x, inner) if isinstance(x, Expr | int | float) else x for x in given))

    return each(element, *(x for x in arguments if isinstance(x, Tensor)))


def _test(function: Callable[..., Expr], call: Call, *arguments: Any) -> Tensor:
    examples = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in call.node.args]
    common = dtype_of(torch.result_type(examples[0], examples[-1]))
    rounded = [convert(x, common) if isinstance(x, Tensor) else constant(x, common) for x in arguments]
    return _pointwise(function, common, [x.detail if isinstance(x, Expr) else x for x in rounded])


TRANSLATORS.update({name: lambda call, *x, f=f: _pointwise(f, call.dtype, x) for name, f in _POINTWISE.items()})
TRANSLATORS.update({name: partial(_test, function) for name, function in _TESTS.items()})


@translates("where")
def _where(call: Call, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return each(where, convert(condition, BOOL), convert(x, call.dtype), convert(y, call.dtype))


def _axes(x: Tensor, dims: object) -> list[int]:
    """None, an empty list, or a type in their place all mean every axis."""
    listed = [dims] if isinstance(dims, int) else dims if isinstance(dims, Sequence) else []
    return ops.axes_of(listed or range(x.rank), x.rank) if x.rank else []


@translates("sum", "prod", "amax", "amin", "any", "all")
def _reduce(call: Call, x: Tensor, dims: object = None, *_: object) -> Tensor:
    name = call.node.target.overloadpacket.__name__
    if name in ("any", "all") and dims == []:
        return convert(x, BOOL)
    x = convert(x, BOOL if name in ("any", "all") else call.dtype)
    kind = {"amax": "max", "any": "max", "amin": "min", "all": "min"}.get(name, name)
    return reshape(fold(kind, x, _axes(x, dims)), call.shape)


@translates("mean")
def _mean(call: Call, x: Tensor, dims: object = None, *_: object) -> Tensor:
    return reshape(ops.mean(convert(x, call.dtype), _axes(x, dims)), call.shape)


@translates("linalg_vector_norm")
def _norm(call: Call, x: Tensor, order: float, dims: object, *_: object) -> Tensor:
    sizes, axes = each(partial(apply, "abs"), convert(x, call.dtype.wide)), _axes(x, dims)
    if order == 0 or math.isinf(order):
        terms = sizes if order else convert(convert(sizes, BOOL), sizes.dtype)
        return reshape(fold("max" if order > 0 else "min" if order else "sum", terms, axes), call.shape)
    total = fold("sum", _pointwise(_power, sizes.dtype, [sizes, order]), axes)
    return reshape(_pointwise(_power, sizes.dtype, [total, 1 / order]), call.shape)


@translates("var", "var_mean")
def _variance(call: Call, x: Tensor, dims: object, correction: float | None, _: bool) -> Tensor | Sequence[Tensor]:
    axes, wide = _axes(x, dims), convert(x, x.dtype.wide)
    middle = ops.mean(wide, axes, keepdims=True)
    squares = fold("sum", each(lambda v, m: (v - m) * (v - m), wide, middle), axes)
    count = max(0, math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction))
    results = [reshape(part, call.shape) for part in (each(lambda v: v / count, squares), middle)]
    return results if isinstance(call.node.meta["val"], tuple | list) else results[0]


@translates("max", "min")
def _extreme(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | Sequence[Tensor]:
    name = call.node.target.overloadpacket.__name__
    if isinstance(dim, Tensor):
        return _pointwise(partial(apply, f"{name}imum"), call.dtype, [x, dim])
    value = fold(name, x, _axes(x, dim), keepdim)
    return value if dim is None else [value, ops.position_of_extreme(name, x, dim, keepdim)]


@translates("argmax", "argmin")
def _position(call: Call, x: Tensor, dim: int | None, _: bool) -> Tensor:
    name = call.node.target.overloadpacket.__name__[3:]
    return reshape(ops.position_of_extreme(name, reshape(x, [-1]) if dim is None else x, dim or 0), call.shape)


@translates("cumsum")
def _cumulative_sum(call: Call, x: Tensor, dim: int, _: object) -> Tensor:
    if call.dtype == BOOL:
        raise UnsupportedError(f"sums of bools must have a type such as {INT64}")
    return ops.cumulative_sum(convert(x, call.dtype), dim)
