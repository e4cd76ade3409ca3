"""Elementwise operations and reductions. Halves are widened for the arithmetic, and rounded again after it."""

import functools
import itertools
import math
import operator
import platform
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilewright.ir.assumptions import are_equal, is_at_most
from tilewright.ir.dtypes import BOOL, INT32, INT64, UINT64, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, Term, apply, bits, cast, constant, reduce, where, widened
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.functions import REDUCTIONS, identity
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.indexing import guards
from tilewright.ir.interpreter import constant_value
from tilewright.ir.loops import Loops
from tilewright.ir.sizes import as_size, at_most, greatest, least

_IS_X86 = platform.machine() == "x86_64"


def scalar(value: float, dtype: DType) -> Tensor:
    return Tensor.constant(np.array(value).astype(dtype.numpy))


def full(shape: Sequence[int], value: float, dtype: DType) -> Tensor:
    return loops(checked_shape(shape), lambda *_: constant(value, dtype))


def checked_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(map(as_size, shape))
    if not all(is_at_most(0, size) and least(size) < 2**31 for size in sizes):
        raise GraphError(f"an array cannot have the shape {sizes}")
    return sizes


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} is out of range for an array of {rank} dimensions")
    return int(axis) % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise GraphError(f"an axis is repeated in {found}")
    return found


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """A size that is not fixed never broadcasts, although a call may give it the value 1."""
    backwards = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size, *others = [as_size(each) for each in sizes if each != 1] or [1]
        if greatest(size) < 0 or not all(are_equal(size, each) for each in others):
            raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
        backwards.append(size)
    return tuple(reversed(backwards))


def is_same_shape(left: Sequence[int], right: Sequence[int]) -> bool:
    """Compare two shapes that a valid model has equal."""
    return len(left) == len(right) and all(map(are_equal, left, right))


def broadcast_at(x: Tensor, indices: Sequence[Expr]) -> Expr:
    return at(
        x, *(index if size != 1 else 0 for index, size in zip(indices[len(indices) - x.rank :], x.shape, strict=True))
    )


def each(function: Callable[..., Expr], *tensors: Tensor, dtype: DType | None = None) -> Tensor:
    """Apply `function` to the elements of tensors that broadcast together, and convert the results to `dtype`.

    Halves reach the function widened, and a constant of one element reaches it as a number. Without `dtype`, a result
    in f32 is rounded to the type of the first half among the tensors. A caller whose framework promotes a half and
    an f32 to f32 must therefore give `dtype`.
    """
    half = next((x.dtype for x in tensors if x.dtype.kind == "half"), None)

    def operand(x: Tensor, indices: Sequence[Expr]) -> Expr:
        number = uniform_value(x) if x.node.size == 1 and x.node.value is not None else None
        return widened(broadcast_at(x, indices) if number is None else constant(number, x.dtype))

    def element(*indices: Expr) -> Expr:
        value = function(*(operand(x, indices) for x in tensors))
        own_type = half if half and value.dtype == half.wide else value.dtype
        return cast(value, dtype or own_type)

    return loops(broadcast_shape(*(x.shape for x in tensors)), element)


def convert(x: Tensor, dtype: DType) -> Tensor:
    """A float beyond the range of an integer type saturates, and NaN gives 0, as in XLA."""
    return x if x.dtype == dtype else loops(x.shape, lambda *i: cast(at(x, *i), dtype))


def convert_as_in_c(x: Tensor, dtype: DType) -> Tensor:
    """As `convert`, but a float becomes an integer by `cast_as_in_c`."""
    if x.dtype.is_real and dtype.kind in ("int", "uint"):
        return each(lambda v: cast_as_in_c(v, dtype), x)
    return convert(x, dtype)


def cast_as_in_c(x: Expr, dtype: DType) -> Expr:
    """A float as an integer, the way that C code converts it on this machine. NumPy and ONNX Runtime are such code.

    C leaves the result undefined for NaN and for a float that does not fit, so it is whatever the processor gives.
    ARM saturates. x86-64 converts only to int32 or int64, and gives that type's least value. On both, a type that the
    processor lacks keeps the low bits of a wider one.
    """
    if not _IS_X86:
        return cast(cast(x, INT32 if dtype.size < INT32.size else dtype), dtype)
    if dtype == UINT64:  # Values from 2**63 on are moved into the range of int64, and their top bit is put back.
        upper = bits(cast_as_in_c(x - 2.0**63, INT64), UINT64) ^ 2**63
        return where(x >= 2.0**63, upper, bits(cast_as_in_c(x, INT64), UINT64))
    native = INT32 if dtype.limits[1] <= INT32.limits[1] else INT64
    least = native.limits[0]
    return cast(where(x < -float(least), cast(x, native), least), dtype)


def widen(x: Tensor) -> Tensor:
    """Halves as f32, for a computation of several steps that should round only once. Other types stay."""
    return convert(x, x.dtype.wide) if x.dtype.kind == "half" else x


def uniform_value(x: Tensor) -> float | None:
    """The number that all its elements are, if that is plain to see: it is a constant, a fill or a copy of either."""
    node = x.node
    while isinstance(node.workload, Loops) and (read := node.workload.nest.value).op == "load" and not guards(read):
        node = node.named[read.name]
    if isinstance(node.workload, Loops) and node.workload.nest.value.op == "constant":
        number: float = node.workload.nest.value.detail
        return number
    values = constant_value(node) if node.size == 1 else node.value
    if values is None or not node.size or (values != values[0]).any():
        return None
    return float(values[0]) if x.dtype.is_real else int(values[0])


def clamp(x: Expr, low: Term, high: Term) -> Expr:
    return apply("minimum", apply("maximum", x, low), high)


def truncate(x: Expr) -> Expr:
    return where(x < 0, apply("ceil", x), apply("floor", x))


def rough_gelu(x: Expr) -> Expr:
    """GELU's approximation by tanh."""
    return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def sigmoid(x: Expr) -> Expr:
    return 1 / (apply("exp", -x) + 1)


def softplus(x: Expr) -> Expr:
    return apply("relu", x) + apply("log1p", apply("exp", -apply("abs", x)))


def sign(x: Expr) -> Expr:
    """1 or -1. A zero or a NaN stays as it is."""
    return where(x > 0, 1, x if x.dtype.kind == "uint" else where(x < 0, -1, x))


def plain_sign(x: Expr) -> Expr:
    """As `sign`, but -0 gives 0, as in NumPy and ONNX."""
    return where(apply("eq", x, 0), 0, sign(x))


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def power(x: Expr, y: Expr) -> Expr:
    """Integers are raised by squaring, and wrap. A negative power of an integer is 0, unless that is 1 or -1."""
    if x.dtype.is_real:
        return apply("pow", x, y)
    is_known = y.op == "constant"
    if is_known and y.detail < 0:
        return where(apply("eq", apply("abs", x), 1), x if y.detail % 2 else 1, constant(0, x.dtype))
    largest = int(y.detail if is_known else y.dtype.limits[1])
    factors, square = [], x
    for bit in range(largest.bit_length()):
        if not is_known:
            factors.append(where(apply("ne", apply("shr", y, bit) & 1, 0), square, 1))
        elif largest >> bit & 1:
            factors.append(square)
        square = square * square
    product = functools.reduce(operator.mul, factors) if factors else constant(1, x.dtype)
    if is_known or y.dtype.kind == "uint":
        return product
    return where((y < 0) & apply("ne", apply("abs", x), 1), 0, product)


def fold(name: str, x: Tensor, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    """Reduce `x` over some axes. `name` is one of the reductions in `ir/functions.py`."""
    over = axes_of(axes, x.rank)
    kept = [1 if axis in over else size for axis, size in enumerate(x.shape)]
    shape = tuple(kept if keepdims else (size for axis, size in enumerate(x.shape) if axis not in over))
    if not math.prod(x.shape[axis] for axis in over):
        return full(shape, identity(name, x.dtype) or 0, x.dtype)

    def element(*indices: Expr) -> Expr:
        terms = {axis: fresh(x.shape[axis]) for axis in sorted(over)}
        term = widened(at(x, *(terms.get(axis, index) for axis, index in enumerate(indices))))
        return cast(reduce(name, term, *terms.values()), x.dtype)

    return Tensor(loops(kept, element).node, shape)


def combined(name: str, x: Tensor, start: Tensor) -> Tensor:
    """What the reduction that gave `x` would have given had it begun from `start`, in the type of `start`."""
    if uniform_value(start) == identity(name, start.dtype):
        return convert(x, start.dtype)
    return each(lambda v, s: apply(REDUCTIONS[name].combines, v, cast(s, v.dtype)), x, start, dtype=start.dtype)


def anywhere(condition: Expr, axes: Sequence[Expr]) -> Tensor:
    return loops((), lambda: reduce("max", condition, *(each for each in axes if each in condition.axes)))


def mean(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes_of(axes, x.rank))
    total = fold("sum", widen(x), axes, keepdims)
    return each(lambda v: v / count if v.dtype.is_real else quotient(v, constant(count, v.dtype)), total, dtype=x.dtype)


def remainder(x: Expr, y: Expr) -> Expr:
    """The remainder with the sign of `y`, as Python's `%` gives it."""
    if not x.dtype.is_real:
        return x % y
    rest = apply("fmod", x, y)
    signed_zero = where(y < 0, cast(-0.0, x.dtype), 0)
    return where(apply("eq", rest, 0), signed_zero, where((rest < 0) ^ (y < 0), rest + y, rest))


def floor_quotient(x: Expr, y: Expr) -> Expr:
    """The quotient rounded down, as `//` gives it in NumPy and PyTorch.

    Floats start from the remainder, which is exact, because `x / y` may already have rounded up to a whole number.
    """
    if not x.dtype.is_real:
        return x // y
    rest = apply("fmod", x, y)
    steps_down = apply("ne", rest, 0) & ((rest < 0) ^ (y < 0))
    nearly_whole = (x - rest) / y - cast(steps_down, x.dtype)
    below = apply("floor", nearly_whole)
    whole = where(nearly_whole - below > 0.5, below + 1, below)
    signed_zero = x / y * 0
    return where(apply("eq", y, 0), x / y, where(apply("eq", nearly_whole, 0), signed_zero, whole))


def quotient(x: Expr, y: Expr) -> Expr:
    """Integers round towards zero, as in C. An integer divided by zero gives 0."""
    return x / y if x.dtype.is_real else (x - apply("fmod", x, y)) // y


def element_check(x: Tensor, is_wrong: Callable[[Expr], Expr], message: str) -> Check:
    """A check that fails if any element of `x` is wrong."""
    return Check(fold("max", each(is_wrong, x), range(x.rank)).node, message)


def bound_check(size: int, limit: int, message: str) -> Check:
    """A check that `size <= limit`. If the ranges already see to that, it is a constant, which a pass drops."""
    fails = scalar(0, BOOL) if at_most(size, limit) else loops((), lambda: constant(size - limit, INT64) > 0)
    return Check(fails.node, message)


def zero_check(divisor: Tensor, message: str) -> list[Check]:
    """For a framework that raises an error on integer division by zero. It is empty if that plainly cannot happen."""
    if divisor.dtype.is_real or uniform_value(divisor):
        return []
    return [element_check(divisor, lambda v: apply("eq", v, 0), message)]


def position_of_extreme(name: str, x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first, or the last, index of the `max` or the `min`. A NaN counts as either."""
    axis = axis_of(axis, x.rank)
    if not is_at_most(1, size := x.shape[axis]):
        raise GraphError("an empty axis has no largest or smallest element")
    place = loops((size, *[1] * (x.rank - axis - 1)), lambda i, *_: i)
    found = each(
        lambda v, best, i: where(apply("eq", v, best) | is_nan(v), i, -1 if last else size),
        *(x, fold(name, x, [axis], keepdims=True), place),
        dtype=INT64,
    )
    return fold("max" if last else "min", found, [axis], keepdims)
