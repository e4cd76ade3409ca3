"""The functions of expressions, on vectors. Each means what `ir/functions.py` says, for every input."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from llvmlite import ir

from tilewright.ir.dtypes import BOOL, F32, DType
from tilewright.ir.expr import Expr, nodes
from tilewright.ir.functions import LIBM, POLYNOMIALS
from tilewright.targets.target import CpuTarget

from . import transcendental
from .builder import Function
from .casts import convert
from .lockstep import in_lockstep
from .values import I1, Value, constant_vector, element_type

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "roundeven"}
_PLAIN: Mapping[str, Callable[..., Value]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "and": lambda x, y: x & y,
    "or": lambda x, y: x | y,
    "xor": lambda x, y: x ^ y,
    "not": lambda x: ~x,
    "where": Value.select,
    "log": transcendental.log,
    "tanh": transcendental.tanh,
    "erf": transcendental.erf,
    "gelu": transcendental.gelu,
}


def evaluate(fn: Function, expr: Expr, read: Callable[[Expr], Value]) -> Value:
    """Emit an expression that has no axes or reductions of its own. `read` supplies the value of each load."""
    return evaluate_each(fn, expr, [read])[0]


def evaluate_each(fn: Function, expr: Expr, reads: Sequence[Callable[[Expr], Value]]) -> list[Value]:
    """Emit an expression once for each way of reading its loads, one node at a time."""
    values: dict[Expr, list[Value]] = {}
    for node in nodes(expr):
        if node.op == "load":
            values[node] = [read(node) for read in reads]
        else:
            values[node] = compute_each(fn, node, [[values[x][at] for x in node.arguments] for at in range(len(reads))])
    return values[expr]


def compute_each(fn: Function, node: Expr, arguments: Sequence[Sequence[Value]]) -> list[Value]:
    """Emit one node for each set of its arguments' values."""
    if not _gains_from_lockstep(fn, node):
        return [compute(fn, node, each) for each in arguments]
    return in_lockstep(lambda x: compute(fn, node, [x]), [x for (x,) in arguments])


def has_long_chains(fn: Function, expr: Expr) -> bool:
    return any(_gains_from_lockstep(fn, node) for node in nodes(expr))


def _gains_from_lockstep(fn: Function, node: Expr) -> bool:
    target = fn.module.target
    if not isinstance(target, CpuTarget):
        return False  # A GPU hides the waiting behind its other threads.
    if node.op == "exp" and target.unit.scale:
        return False  # The instruction that scales takes only the target's own vectors.
    return node.op in POLYNOMIALS


def constant(fn: Function, value: float, dtype: DType) -> Value:
    """Return a constant as a vector of one lane."""
    if dtype.kind == "half":
        value = int(np.array(value).astype(dtype.numpy).view(np.uint16))
    return fn.value(constant_vector(I1 if dtype == BOOL else element_type(dtype), (value,)))


def compute(fn: Function, node: Expr, arguments: Sequence[Value]) -> Value:
    """Emit one node, given its arguments' values. An argument of one lane is broadcast to the width of the others."""
    if node.op == "constant":
        return constant(fn, node.detail, node.dtype)
    if node.op == "cast":
        return convert(arguments[0], node.arguments[0].dtype, node.dtype, fn.module.target)
    if node.op == "bits":
        return arguments[0].each("bitcast", element_type(node.dtype))
    return function(fn, node.op, node.arguments[-1].dtype, *arguments)


def function(fn: Function, name: str, dtype: DType, *arguments: Value) -> Value:
    """Emit the function `name` on arguments of type `dtype`."""
    arguments = same_width(*arguments)
    x, *others = arguments
    if name in _PLAIN:
        return _PLAIN[name](*arguments)
    if name in _COMPARISONS:
        return _compare(fn, _COMPARISONS[name], dtype, *arguments)
    if name in ("maximum", "minimum"):
        larger = _compare(fn, ">" if name == "maximum" else "<", dtype, *arguments).select(*arguments)
        # A comparison with NaN is false, which selects the second argument. A NaN in the first needs its own test.
        return x.equals(x).select(larger, x) if dtype.is_real else larger
    if name == "relu":
        return _compare(fn, "<", dtype, x, x.like(0)).select(0, x)
    return _real(fn, name, dtype, x, *others) if dtype.is_real else _whole(fn, name, dtype, x, *others)


def same_width(*values: Value) -> tuple[Value, ...]:
    lanes = max(value.lanes for value in values)
    return tuple(value.spread(lanes) for value in values)


def _compare(fn: Function, sign: str, dtype: DType, x: Value, y: Value) -> Value:
    if dtype.is_real:
        emit = fn.builder.fcmp_unordered if sign == "!=" else fn.builder.fcmp_ordered
    else:
        emit = fn.builder.icmp_signed if dtype.kind == "int" else fn.builder.icmp_unsigned
    return fn.value(emit(sign, x.raw, y.raw))


def _real(fn: Function, name: str, dtype: DType, x: Value, *others: Value) -> Value:
    if name == "exp":
        target = fn.module.target
        if target.unit.scale and x.lanes * dtype.bits == target.vector_bits:
            return transcendental.exp(x, target.unit.scale.format("ps" if dtype == F32 else "pd"))
        return transcendental.exp(x)
    if name in ("sin", "cos"):
        result = [transcendental.sine(x, is_cosine=name == "cos")]
        is_huge = (x.intrinsic("fabs") > transcendental.SINE_LIMIT).convert("bitcast", ir.IntType(x.lanes))
        with fn.when(~is_huge.equals(0), result):
            by_library = _from_the_c_library(fn, name, dtype, x)
            result[0] = (x.intrinsic("fabs") > transcendental.SINE_LIMIT).select(by_library, result[0])
        return result[0]
    if name in LIBM:
        return _from_the_c_library(fn, name, dtype, x, *others)
    if name == "fmax":
        return ((others[0] > x) | ~x.equals(x)).select(others[0], x)
    if name == "neg":
        return fn.value(fn.builder.fneg(x.raw))
    return x.intrinsic("fabs" if name == "abs" else _INTRINSICS[name], *others)


def _from_the_c_library(fn: Function, name: str, dtype: DType, *arguments: Value) -> Value:
    result = arguments[0]
    for lane in range(result.lanes):
        scalars = (each.lane(lane) for each in arguments)
        result = result.with_lane(lane, fn.call(f"{name}f" if dtype == F32 else name, result.element, *scalars))
    return result


def _whole(fn: Function, name: str, dtype: DType, x: Value, y: Value | None = None) -> Value:
    """Emit a function of integers: a negation, an absolute value, a shift or a division."""
    is_signed = dtype.kind == "int"
    if name == "neg":
        return 0 - x
    if y is None:  # The only other function of one argument is the absolute value.
        return (x < 0).select(0 - x, x) if is_signed else x
    if name == "shl":
        return _shift(x, y, "shl", dtype.bits)
    if name == "shr":
        return _shift(x, y, "ashr" if is_signed else "lshr", dtype.bits)

    # The processor traps on dividing by 0, and on dividing the least integer by -1. Both divide by 1 instead.
    is_zero = y.equals(0)
    negates = y.equals(-1 if is_signed else 0)
    divisor = (is_zero | negates).select(1, y)
    quotient = x.binary(divisor, "sdiv" if is_signed else "udiv")
    remainder = x.binary(divisor, "srem" if is_signed else "urem")
    if is_signed and name != "fmod":
        # The instructions round towards zero, but these functions round down, as Python's do.
        rounds_down = ~remainder.equals(0) & ((remainder ^ y) < 0)
        quotient = rounds_down.select(quotient - 1, quotient)
        remainder = rounds_down.select(remainder + y, remainder)
    if name == "floordiv":
        return is_zero.select(0, negates.select(0 - x, quotient))
    return remainder


def _shift(x: Value, count: Value, instruction: str, bits: int) -> Value:
    """A count of `bits` or more, read as unsigned, shifts every bit out.

    One instruction takes only smaller counts, so two share it. A single shift under a `select` would not do: for
    NVIDIA's GPUs, LLVM 22 drops the `select` and keeps only the low 32 bits of the count.
    """
    count = count.intrinsic("umin", count.like(bits))
    half = count >> 1
    return x.binary(half, instruction).binary(count - half, instruction)
