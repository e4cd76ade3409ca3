"""ONNX's elementwise operators and reductions."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce

from tilewright.ir.dtypes import F32, F64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, where
from tilewright.ir.functions import LIBM
from tilewright.ir.graph import Tensor

from ..ops import elementwise as ops
from ..ops.elementwise import each, fold
from ..ops.layers import log_sum_below_top
from ..ops.movement import pad, take_ranges
from .node import TRANSLATORS, Call, element_type, translates

_ARITHMETIC = ("Add", "Sub", "Mul", "Abs", "Neg", "Floor", "Ceil", "Round", "Relu", "And", "Or", "Xor", "Not")
_PLAIN: Mapping[str, Callable[..., Expr]] = {
    **{name: partial(apply, name.lower()) for name in (*_ARITHMETIC, "Exp", "Log1p", "Expm1", "Sqrt", "Tanh", "Erf")},
    **{name.capitalize(): partial(apply, name) for name in LIBM if name.rstrip("h").endswith(("sin", "cos", "tan"))},
    **{f"Bitwise{name}": partial(apply, name.lower()) for name in ("And", "Or", "Xor", "Not")},
    "Div": ops.quotient,
    "Equal": partial(apply, "eq"),
    "Less": lambda x, y: x < y,
    "LessOrEqual": lambda x, y: x <= y,
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "Where": where,
    "Reciprocal": lambda x: 1 / x,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Sign": ops.sign,
    "IsNaN": ops.is_nan,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "HardSwish": lambda x: x * ops.clamp(x * (1 / 6) + 0.5, 0, 1),
    "Mish": lambda x: x * apply("tanh", ops.softplus(x)),
}

# These also get the call, for their attributes.
_WITH_ATTRIBUTES: Mapping[str, Callable[..., Expr]] = {
    "LeakyRelu": lambda call, x: where(x < 0, x * call.get("alpha", 0.01), x),
    "Elu": lambda call, x: where(x < 0, apply("expm1", x) * call.get("alpha", 1.0), x),
    "Selu": lambda call, x: (
        where(x <= 0, apply("expm1", x) * call.get("alpha", 1.6732632423543772), x)
        * call.get("gamma", 1.0507009873554805)
    ),
    "HardSigmoid": lambda call, x: ops.clamp(x * call.get("alpha", 0.2) + call.get("beta", 0.5), 0, 1),
    "ThresholdedRelu": lambda call, x: where(x > call.get("alpha", 1.0), x, 0),
    "Gelu": lambda call, x: ops.rough_gelu(x) if call.get("approximate", "none") == "tanh" else apply("gelu", x),
    "IsInf": lambda call, x: (
        (apply("eq", x, math.inf) & call.get("detect_positive", 1))
        | (apply("eq", x, -math.inf) & call.get("detect_negative", 1))
    ),
    "BitShift": lambda call, x, y: apply("shl" if call.get("direction") == "LEFT" else "shr", x, y),
    "Mod": lambda call, x, y: apply("fmod", x, y) if call.get("fmod", 0) else ops.remainder(x, y),
}

TRANSLATORS.update({name: lambda call, f=f: each(f, *call.all) for name, f in _PLAIN.items()})
TRANSLATORS.update({name: lambda call, f=f: each(partial(f, call), *call.all) for name, f in _WITH_ATTRIBUTES.items()})


@translates("Min", "Max", "Sum", "Mean")
def _variadic(call: Call) -> Tensor:
    operator = call.proto.op_type
    combine = partial(apply, {"Min": "minimum", "Max": "maximum"}.get(operator, "add"))
    total = reduce(partial(each, combine), call.all)
    return each(lambda x: x / len(call.all), total) if operator == "Mean" else total


@translates("Pow")
def _pow(call: Call) -> Tensor:
    def power(x: Expr, y: Expr) -> Expr:
        dtype = x.dtype if x.dtype.is_real or not y.dtype.is_real else F64
        return ops.power(cast(x, dtype), cast(y, dtype))

    base, exponent = call[0], ops.convert(call[1], call[0].dtype.wide) if call[0].dtype.is_real else call[1]
    return each(power, base, exponent, dtype=base.dtype)


@translates("Clip")
def _clip(call: Call) -> Tensor:
    x = call[0]
    for place, function in ((1, "maximum"), (2, "minimum")):
        x = each(partial(apply, function), x, limit) if (limit := call.optional(place)) else x
    return x


@translates("Cast", "CastLike")
def _cast(call: Call) -> Tensor:
    return ops.convert(call[0], call[1].dtype if call.proto.op_type == "CastLike" else element_type(call.get("to")))


# Each reduction as a step before, a fold, and a step after.
_REDUCTIONS: Mapping[str, tuple[Callable[[Expr], Expr] | None, str, str | None]] = {
    "ReduceSum": (None, "sum", None),
    "ReduceProd": (None, "prod", None),
    "ReduceMax": (None, "max", None),
    "ReduceMin": (None, "min", None),
    "ReduceL1": (partial(apply, "abs"), "sum", None),
    "ReduceL2": (lambda x: x * x, "sum", "sqrt"),
    "ReduceSumSquare": (lambda x: x * x, "sum", None),
    "ReduceLogSum": (None, "sum", "log"),
}


def _reduced_axes(call: Call) -> list[int]:
    every = [] if call.get("noop_with_empty_axes", 0) else range(call[0].rank)
    return sorted(ops.axes_of(call.integers(1, "axes") or every, call[0].rank))


@translates("Log")
def _log(call: Call) -> Tensor:
    """A log-softmax that is written out gets the accuracy of the operator."""
    total = call.source(0, "ReduceSum")
    powers = total and total.source(0, "Exp")
    shifted = powers and powers.source(0, "Sub")
    top = shifted and shifted.source(1, "ReduceMax")
    if (
        total
        and powers
        and shifted
        and top
        and top[0] == shifted[0]
        and top.get("keepdims", 1)
        and _reduced_axes(top) == _reduced_axes(total)
    ):
        return ops.convert(Tensor(log_sum_below_top(powers[0], _reduced_axes(top)).node, call[0].shape), call[0].dtype)
    return each(partial(apply, "log"), call[0])


@translates(*_REDUCTIONS, "ReduceMean", "ReduceLogSumExp")
def _reduce(call: Call) -> Tensor:
    x, operator, keepdims = call[0], call.proto.op_type, bool(call.get("keepdims", 1))
    axes = _reduced_axes(call)
    if operator == "ReduceMean":
        return ops.mean(x, axes, keepdims)
    dtype, x = x.dtype, ops.convert(x, F32) if x.dtype.kind == "half" else x
    if operator == "ReduceLogSumExp":
        x = x if x.dtype.is_real else ops.convert(x, F64)
        top = each(lambda v: where(apply("abs", v) < math.inf, v, 0), fold("max", x, axes, keepdims=True))
        total = fold("sum", each(lambda v, m: apply("exp", v - m), x, top), axes, keepdims)
        return each(lambda v, m: apply("log", v) + m, total, Tensor(top.node, total.shape), dtype=dtype)
    before, name, after = _REDUCTIONS[operator]
    total = fold(name, each(before, x) if before else x, axes, keepdims)
    return each(lambda v: apply(after, v if v.dtype.is_real else cast(v, F64)) if after else v, total, dtype=dtype)


@translates("ArgMax", "ArgMin")
def _extreme(call: Call) -> Tensor:
    options = call.get("axis", 0), bool(call.get("keepdims", 1)), bool(call.get("select_last_index", 0))
    return ops.position_of_extreme(call.proto.op_type[3:].lower(), call[0], *options)


@translates("CumSum")
def _cumulative_sum(call: Call) -> Tensor:
    if call[1].node.size != 1:
        raise GraphError("its axis must be one number")
    x = call[0]
    axis = ops.axis_of(int(call.value(1).item()), x.rank)
    order = {axis: range(x.shape[axis])[:: -1 if call.get("reverse", 0) else 1]}
    x = take_ranges(x, order)
    if call.get("exclusive", 0) and x.node.size:
        shift = [int(each == axis) for each in range(x.rank)]
        x = pad(x, shift, [-each for each in shift], "constant", ops.scalar(0, x.dtype))
    return take_ranges(ops.cumulative_sum(x, axis), order)
