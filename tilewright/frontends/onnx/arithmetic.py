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
from .node import TRANSLATORS, OnnxNode, element_type, translates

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

# These also get the node, for their attributes.
_WITH_ATTRIBUTES: Mapping[str, Callable[..., Expr]] = {
    "LeakyRelu": lambda node, x: where(x < 0, x * node.get("alpha", 0.01), x),
    "Elu": lambda node, x: where(x < 0, apply("expm1", x) * node.get("alpha", 1.0), x),
    "Selu": lambda node, x: (
        where(x <= 0, apply("expm1", x) * node.get("alpha", 1.6732632423543772), x)
        * node.get("gamma", 1.0507009873554805)
    ),
    "HardSigmoid": lambda node, x: ops.clamp(x * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1),
    "ThresholdedRelu": lambda node, x: where(x > node.get("alpha", 1.0), x, 0),
    "Gelu": lambda node, x: ops.rough_gelu(x) if node.get("approximate", "none") == "tanh" else apply("gelu", x),
    "IsInf": lambda node, x: (
        (apply("eq", x, math.inf) & node.get("detect_positive", 1))
        | (apply("eq", x, -math.inf) & node.get("detect_negative", 1))
    ),
    "BitShift": lambda node, x, y: apply("shl" if node.get("direction") == "LEFT" else "shr", x, y),
    "Mod": lambda node, x, y: apply("fmod", x, y) if node.get("fmod", 0) else ops.remainder(x, y),
}

TRANSLATORS.update({name: lambda node, f=f: each(f, *node.all) for name, f in _PLAIN.items()})
TRANSLATORS.update({name: lambda node, f=f: each(partial(f, node), *node.all) for name, f in _WITH_ATTRIBUTES.items()})


@translates("Min", "Max", "Sum", "Mean")
def _variadic(node: OnnxNode) -> Tensor:
    operator = node.proto.op_type
    combine = partial(apply, {"Min": "minimum", "Max": "maximum"}.get(operator, "add"))
    total = reduce(partial(each, combine), node.all)
    return each(lambda x: x / len(node.all), total) if operator == "Mean" else total


@translates("Pow")
def _pow(node: OnnxNode) -> Tensor:
    def power(x: Expr, y: Expr) -> Expr:
        dtype = x.dtype if x.dtype.is_real or not y.dtype.is_real else F64
        return ops.power(cast(x, dtype), cast(y, dtype))

    base, exponent = node[0], ops.convert(node[1], node[0].dtype.wide) if node[0].dtype.is_real else node[1]
    return each(power, base, exponent, dtype=base.dtype)


@translates("Clip")
def _clip(node: OnnxNode) -> Tensor:
    x = node[0]
    for place, function in ((1, "maximum"), (2, "minimum")):
        x = each(partial(apply, function), x, limit) if (limit := node.optional(place)) else x
    return x


@translates("Cast", "CastLike")
def _cast(node: OnnxNode) -> Tensor:
    return ops.convert(node[0], node[1].dtype if node.proto.op_type == "CastLike" else element_type(node.get("to")))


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


def _reduced_axes(node: OnnxNode) -> list[int]:
    every = [] if node.get("noop_with_empty_axes", 0) else range(node[0].rank)
    return sorted(ops.axes_of(node.integers(1, "axes") or every, node[0].rank))


@translates("Log")
def _log(node: OnnxNode) -> Tensor:
    """A log-softmax that is written out gets the accuracy of the operator."""
    total = node.source(0, "ReduceSum")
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
        return ops.convert(Tensor(log_sum_below_top(powers[0], _reduced_axes(top)).node, node[0].shape), node[0].dtype)
    return each(partial(apply, "log"), node[0])


@translates(*_REDUCTIONS, "ReduceMean", "ReduceLogSumExp")
def _reduce(node: OnnxNode) -> Tensor:
    x, operator, keepdims = node[0], node.proto.op_type, bool(node.get("keepdims", 1))
    axes = _reduced_axes(node)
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
def _extreme(node: OnnxNode) -> Tensor:
    options = node.get("axis", 0), bool(node.get("keepdims", 1)), bool(node.get("select_last_index", 0))
    return ops.position_of_extreme(node.proto.op_type[3:].lower(), node[0], *options)


@translates("CumSum")
def _cumulative_sum(node: OnnxNode) -> Tensor:
    if node[1].node.size != 1:
        raise GraphError("its axis must be one number")
    x = node[0]
    axis = ops.axis_of(int(node.value(1).item()), x.rank)
    order = {axis: range(x.shape[axis])[:: -1 if node.get("reverse", 0) else 1]}
    x = take_ranges(x, order)
    if node.get("exclusive", 0) and x.node.size:
        shift = [int(each == axis) for each in range(x.rank)]
        x = pad(x, shift, [-each for each in shift], "constant", ops.scalar(0, x.dtype))
    return take_ranges(ops.cumulative_sum(x, axis), order)
