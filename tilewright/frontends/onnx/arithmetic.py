"""ONNX's elementwise operators and reductions."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from tilewright.ir.dtypes import BOOL, F32, F64, INT64, UINT8, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, bits, cast, where
from tilewright.ir.formula import at, loops
from tilewright.ir.functions import LIBM
from tilewright.ir.graph import Tensor
from tilewright.ir.interpreter import constant_value

from ..ops import elementwise as ops
from ..ops import scans
from ..ops.elementwise import each, fold
from ..ops.layers import log_sum_below_top
from ..ops.movement import pad, reshape, take_ranges
from ..ops.slices import sliced
from .activations import own_activation
from .node import OnnxNode, element_type, translates

_ARITHMETIC = ("Add", "Sub", "Mul", "Abs", "Neg", "Floor", "Ceil", "Round", "Relu", "And", "Or", "Xor", "Not")
_PLAIN: Mapping[str, Callable[..., Expr]] = {
    **{name: partial(apply, name.lower()) for name in (*_ARITHMETIC, "Exp", "Log1p", "Expm1", "Sqrt", "Tanh", "Erf")},
    **{name.capitalize(): partial(apply, name) for name in LIBM if name.rstrip("h").endswith(("sin", "cos", "tan"))},
    **{f"Bitwise{name}": partial(apply, name.lower()) for name in ("And", "Or", "Xor", "Not")},
    "Equal": partial(apply, "eq"),
    "Less": lambda x, y: x < y,
    "LessOrEqual": lambda x, y: x <= y,
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "Reciprocal": lambda x: 1 / x,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.plain_sign,
    "IsNaN": ops.is_nan,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "Mish": lambda x: x * apply("tanh", ops.softplus(x)),
}

# These also get the node, for their attributes.
_WITH_ATTRIBUTES: Mapping[str, Callable[..., Expr]] = {
    **dict.fromkeys(
        ("Softplus", "Softsign", "HardSwish", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "ThresholdedRelu"),
        lambda node, x: own_activation(node, node.proto.op_type)(x),
    ),
    "Gelu": lambda node, x: ops.rough_gelu(x) if node.get("approximate", "none") == "tanh" else apply("gelu", x),
    "IsInf": lambda node, x: (
        (apply("eq", x, math.inf) & node.get("detect_positive", 1))
        | (apply("eq", x, -math.inf) & node.get("detect_negative", 1))
    ),
    "BitShift": lambda node, x, y: apply("shl" if node.get("direction") == "LEFT" else "shr", x, y),
}


def _of_one_type(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """ONNX promotes nothing, so a node whose operands differ in type is not valid."""
    if len({x.dtype for x in tensors}) > 1:
        raise GraphError(f"its inputs {', '.join(map(str, tensors))} must have one type; add a Cast")
    return tensors


@translates(*_PLAIN, *_WITH_ATTRIBUTES)
def _elementwise(node: OnnxNode) -> Tensor:
    operator = node.proto.op_type
    return each(_PLAIN.get(operator) or partial(_WITH_ATTRIBUTES[operator], node), *_of_one_type(node.all))


@translates("Where")
def _where(node: OnnxNode) -> Tensor:
    return each(where, node[0], *_of_one_type(node.all[1:]))


@translates("Div", "Mod")
def _divide(node: OnnxNode) -> Tensor:
    """Integer division by zero is an error, as in ONNX Runtime."""
    function: Callable[[Expr, Expr], Expr] = ops.quotient
    if node.proto.op_type == "Mod":
        function = partial(apply, "fmod") if node.get("fmod", 0) else ops.remainder
    result = each(function, *_of_one_type(node.all))
    if result.node.size:
        node.checks.extend(ops.zero_check(node[1], f"{node.label} divides an integer by zero"))
    return result


@translates("Min", "Max", "Sum", "Mean")
def _variadic(node: OnnxNode) -> Tensor:
    operator, terms = node.proto.op_type, _of_one_type(node.all)
    if operator in ("Min", "Max"):
        return reduce(partial(each, partial(apply, f"{operator.lower()}imum")), terms)
    total = reduce(partial(each, partial(apply, "add")), map(ops.widen, terms))
    return ops.convert(each(lambda x: x / len(terms), total) if operator == "Mean" else total, node[0].dtype)


@translates("Pow")
def _pow(node: OnnxNode) -> Tensor:
    """The exponent may have a type of its own. Where the base's type could round it, the power is taken in f64.

    Rounding could make an odd exponent even, or a fraction whole, which matters for a negative base.
    """
    base, exponent = ops.widen(node[0]), ops.widen(node[1])
    if not base.dtype.is_real and not exponent.dtype.is_real:
        common = base.dtype if _holds(base.dtype, exponent) else INT64
    else:
        common = base.dtype if base.dtype.is_real and _holds(base.dtype, exponent) else F64
    powers = each(ops.power, ops.convert(base, common), ops.convert(exponent, common))
    return ops.convert_as_in_c(powers, node[0].dtype)


def _holds(dtype: DType, x: Tensor) -> bool:
    """Whether converting `x` to this type is known to change no element."""
    if x.dtype == dtype or (values := constant_value(x.node)) is None:
        return x.dtype == dtype
    with np.errstate(all="ignore"):
        return bool((values.astype(dtype.numpy) == values).all())


@translates("Clip")
def _clip(node: OnnxNode) -> Tensor:
    x = node[0]
    for place, function in ((1, "maximum"), (2, "minimum")):
        x = each(partial(apply, function), x, limit) if (limit := node.optional(place)) else x
    return x


@translates("Cast", "CastLike")
def _cast(node: OnnxNode) -> Tensor:
    x, dtype = node[0], node[1].dtype if node.proto.op_type == "CastLike" else element_type(node.get("to"))
    if x.dtype == F64 and dtype.kind == "half":  # ONNX Runtime rounds twice here.
        x = ops.convert(x, F32)
    return ops.convert_as_in_c(x, dtype)


# Each reduction has a function of its terms, a fold over them, and a function of the total.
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
    """A log-softmax that is written out in simpler operators gets the accuracy of `LogSoftmax`."""
    if found := _powers_below_top(node):
        shifted, axes = found
        return ops.convert(Tensor(log_sum_below_top(shifted, axes).node, node[0].shape), node[0].dtype)
    return each(partial(apply, "log"), node[0])


def _powers_below_top(log: OnnxNode) -> tuple[Tensor, list[int]] | None:
    """If this is `Log(ReduceSum(Exp(x - ReduceMax(x))))`: the difference, and the axes of both reductions."""
    total = log.source(0, "ReduceSum")
    powers = total and total.source(0, "Exp")
    difference = powers and powers.source(0, "Sub")
    top = difference and difference.source(1, "ReduceMax")
    if not (total and powers and difference and top):
        return None
    axes = _reduced_axes(top)
    is_own_top = top[0] == difference[0] and top.get("keepdims", 1) and axes == _reduced_axes(total)
    return (powers[0], axes) if is_own_top else None


@translates(*_REDUCTIONS, "ReduceMean", "ReduceLogSumExp")
def _reduce(node: OnnxNode) -> Tensor:
    x, operator, keepdims = node[0], node.proto.op_type, bool(node.get("keepdims", 1))
    axes = _reduced_axes(node)
    dtype, x = x.dtype, ops.widen(x)
    # These results can fit an integer type although the sum on the way to them does not.
    if operator in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp") and not dtype.is_real:
        x = ops.convert(x, F64)
    if operator == "ReduceMean":
        is_narrow_integer = not dtype.is_real and dtype.size < INT64.size
        return ops.convert(ops.mean(ops.convert(x, INT64) if is_narrow_integer else x, axes, keepdims), dtype)
    if operator == "ReduceLogSumExp":
        # The largest term is taken out so that no power overflows, unless it is infinite itself.
        top = each(lambda v: where(apply("abs", v) < math.inf, v, 0), fold("max", x, axes, keepdims=True))
        total = fold("sum", each(lambda v, m: apply("exp", v - m), x, top), axes, keepdims)
        return each(lambda v, m: apply("log", v) + m, total, Tensor(top.node, total.shape), dtype=dtype)
    before, name, after = _REDUCTIONS[operator]
    total = fold(name, each(before, x) if before else x, axes, keepdims)
    return each(lambda v: apply(after, v) if after else v, total, dtype=dtype)


@translates("ArgMax", "ArgMin")
def _extreme(node: OnnxNode) -> Tensor:
    options = node.get("axis", 0), bool(node.get("keepdims", 1)), bool(node.get("select_last_index", 0))
    return ops.position_of_extreme(node.proto.op_type[3:].lower(), node[0], *options)


@translates("Hardmax")
def _hardmax(node: OnnxNode) -> Tensor:
    x, is_old = node[0], node.opset < 13
    axis = ops.axis_of(node.get("axis", 1 if is_old else -1), x.rank)
    rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))) if is_old else x
    best = ops.position_of_extreme("max", rows, axis, keepdims=True)
    marks = loops(rows.shape, lambda *i: cast(apply("eq", i[axis], ops.broadcast_at(best, i)), x.dtype))
    return reshape(marks, x.shape)


@translates("BitCast")
def _bit_cast(node: OnnxNode) -> Tensor:
    x, dtype = node[0], element_type(node.get("to"))
    x = ops.convert(x, UINT8) if x.dtype == BOOL else x
    return loops(x.shape, lambda *i: bits(at(x, *i), dtype))


@translates("CumSum", "CumProd")
def _cumulative(node: OnnxNode) -> Tensor:
    if node[1].node.size != 1:
        raise GraphError("its axis must be one number")
    x, name = node[0], node.proto.op_type[3:].lower()
    axis = ops.axis_of(int(node.value(1).item()), x.rank)
    order = {axis: sliced(x.shape[axis], step=-1 if node.get("reverse", 0) else 1)}
    x = take_ranges(x, order)
    if node.get("exclusive", 0) and x.node.size:
        shift = [int(each == axis) for each in range(x.rank)]
        x = pad(x, shift, [-each for each in shift], "constant", ops.scalar(name == "prod", x.dtype))
    return take_ranges(scans.running(name, x, axis), order)
