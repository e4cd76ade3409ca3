"""ATen's elementwise operators. PyTorch's own rules have already settled each result's type."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import Expr, apply, cast, constant, where, widened
from tilewright.ir.functions import IN_NUMPY
from tilewright.ir.graph import Tensor
from tilewright.ir.interpreter import constant_value

from ..ops import elementwise as ops
from ..ops.elementwise import each
from .operation import TAKE_RUN_TIME_FLOATS, Operation, convert, translates
from .tensors import dtype_of


def _times(y: Expr, alpha: Expr) -> Expr:
    return y if alpha.op == "constant" and alpha.detail == 1 else y * alpha


def _divide(x: Expr, y: Expr, rounding: str | None = None) -> Expr:
    if rounding == "floor":
        return ops.floor_quotient(x, y)
    return ops.truncate(x / y) if rounding and x.dtype.is_real else ops.quotient(x, y)


def power_by_number(x: Expr, y: Expr) -> Expr:
    """PyTorch takes a square root for the Python numbers 0.5 and -0.5, which differs from `pow` at -0 and -inf."""
    if not x.dtype.is_real:
        return ops.power(x, y)
    root = apply("sqrt", x)
    if y.op == "constant":
        return root if y.detail == 0.5 else 1 / root if y.detail == -0.5 else ops.power(x, y)
    return where(apply("eq", y, 0.5), root, where(apply("eq", y, -0.5), 1 / root, ops.power(x, y)))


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
    "pow": ops.power,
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
"""Their tensors and numbers are converted to the result's type first."""

_TESTS: Mapping[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in ("eq", "ne", "lt", "le")},
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": ops.is_nan,
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf) if x.dtype.is_real else constant(0, BOOL),
}
"""Their operands are converted to the type that they have in common."""

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")

_KEEP_SINGLE_VALUES = ("mul", "div", "floor_divide", "leaky_relu", "elu")
"""On halves, these take a single value after their first argument in f32. All others round it to a half first."""


def pointwise(
    function: Callable[..., Expr], dtype: DType, arguments: Sequence[Any], unrounded: Collection[int] = ()
) -> Tensor:
    """`function` of tensors and numbers that are converted to `dtype`, with its result rounded to that type.

    Halves are computed in f32. The arguments at the places `unrounded` go straight to f32.
    """
    inner = dtype.wide if dtype.kind == "half" else dtype
    tensors = [x for x in arguments if isinstance(x, Tensor)]

    def converted(place: int, loaded: Mapping[Tensor, Expr]) -> Any:
        given = arguments[place]
        if not isinstance(given, Tensor | int | float):
            return given
        value = loaded[given] if isinstance(given, Tensor) else given
        wide = cast(value, inner)
        if place in unrounded or (isinstance(given, Tensor) and given.dtype == dtype):
            return wide
        if wide.op == "constant":
            return constant(constant(wide.detail, dtype).detail, inner)
        return widened(cast(wide, dtype))

    def element(*elements: Expr) -> Expr:
        loaded = dict(zip(tensors, elements, strict=True))
        return function(*(converted(place, loaded) for place in range(len(arguments))))

    return each(element, *tensors, dtype=BOOL if function in _TESTS.values() else dtype)


@translates(*_POINTWISE)
def _elementwise(op: Operation, *arguments: Any) -> Tensor:
    function = _POINTWISE[op.name]
    if op.name == "pow" and op.node.target._overloadname == "Tensor_Scalar":
        function = power_by_number
    if op.name in _DIVISIONS and not op.dtype.is_real and 0 not in op.shape:
        _check_divisor(op, arguments[1])
    single_values = [
        place for place, x in enumerate(arguments) if place > 0 and (not isinstance(x, Tensor) or x.node.size in (0, 1))
    ]
    if op.name == "div" and op.dtype.kind == "half" and arguments[2:] == ("trunc",) and 1 not in single_values:
        return each(ops.truncate, pointwise(_divide, op.dtype, arguments[:2]))  # The quotient is rounded first.
    return pointwise(function, op.dtype, arguments, single_values if op.name in _KEEP_SINGLE_VALUES else ())


def _check_divisor(op: Operation, divisor: Tensor | int) -> None:
    """PyTorch raises an error when it divides an integer by zero."""
    divisors = convert(divisor, op.dtype) if isinstance(divisor, Tensor) else ops.full((), divisor, op.dtype)
    known = constant_value(divisors.node)
    if known is None:
        op.checks.extend(ops.zero_check(divisors, f"ZeroDivisionError: {op.name} of integers has a divisor of zero"))
    elif not known.all():
        raise UnsupportedError("it divides an integer by zero")


@translates(*_TESTS)
def _test(op: Operation, *arguments: Any) -> Tensor:
    examples = [x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in op.node.args]
    first, last = ({torch.SymFloat: 0.0, torch.SymInt: 0}.get(type(x), x) for x in (examples[0], examples[-1]))
    return pointwise(_TESTS[op.name], dtype_of(torch.result_type(first, last)), arguments)


@translates("where")
def _where(op: Operation, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return each(where, convert(condition, BOOL), convert(x, op.dtype), convert(y, op.dtype), dtype=op.dtype)


TAKE_RUN_TIME_FLOATS.update(_POINTWISE, _TESTS)
