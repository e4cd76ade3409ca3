"""Elementwise operations and reductions. Halves are widened for the arithmetic, and rounded again after it."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilewright.ir.dtypes import BOOL, INT64, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, Term, apply, cast, constant, reduce, where, widened
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.functions import REDUCTIONS, identity
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import pad
from tilewright.ir.loops import Loops

_LONG_SCAN = 32


def scalar(value: float, dtype: DType) -> Tensor:
    return Tensor.constant(np.array(value).astype(dtype.numpy))


def full(shape: Sequence[int], value: float, dtype: DType) -> Tensor:
    return loops(checked_shape(shape), lambda *_: constant(value, dtype))


def checked_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(map(int, shape))
    if not all(0 <= size < 2**31 for size in sizes):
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
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def broadcast_at(x: Tensor, indices: Sequence[Expr]) -> Expr:
    return at(
        x, *(index if size > 1 else 0 for index, size in zip(indices[len(indices) - x.rank :], x.shape, strict=True))
    )


def each(function: Callable[..., Expr], *tensors: Tensor, dtype: DType | None = None) -> Tensor:
    """`function` of the elements of tensors that broadcast together, converted to `dtype` if that is given."""
    half = next((x.dtype for x in tensors if x.dtype.kind == "half"), None)

    def element(*indices: Expr) -> Expr:
        value = function(*(widened(broadcast_at(x, indices)) for x in tensors))
        return cast(value, dtype or (half if half and value.dtype == half.wide else value.dtype))

    return loops(broadcast_shape(*(x.shape for x in tensors)), element)


def convert(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else loops(x.shape, lambda *i: cast(at(x, *i), dtype))


def uniform_value(x: Tensor) -> float | None:
    """The number that all its elements are, if that is plain to see."""
    node = x.node
    if isinstance(node.workload, Loops) and node.workload.nest.value.op == "constant":
        number: float = node.workload.nest.value.detail
        return number
    if node.value is None or not node.size or (node.value != node.value[0]).any():
        return None
    return float(node.value[0]) if x.dtype.is_real else int(node.value[0])


def clamp(x: Expr, low: Term, high: Term) -> Expr:
    return apply("minimum", apply("maximum", x, low), high)


def truncate(x: Expr) -> Expr:
    return where(x < 0, apply("ceil", x), apply("floor", x))


def rough_gelu(x: Expr) -> Expr:
    """The form with tanh."""
    return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def sigmoid(x: Expr) -> Expr:
    return 1 / (apply("exp", -x) + 1)


def softplus(x: Expr) -> Expr:
    return apply("relu", x) + apply("log1p", apply("exp", -apply("abs", x)))


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, x if x.dtype.kind == "uint" else where(x < 0, -1, x))


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def power(x: Expr, y: Expr) -> Expr:
    """Integers are raised by squaring, and wrap as NumPy's do. A power outside 0 to 127 is 0, unless of 1 or -1."""
    if x.dtype.is_real:
        return apply("pow", x, y)
    result, square = where(apply("ne", y & 1, 0), x, 1), x
    for bit in range(1, 7):
        square = square * square
        result = result * where(apply("ne", y & 1 << bit, 0), square, 1)
    is_beyond = apply("ne", apply("shr", y, 7), 0)
    return where(is_beyond, where(apply("eq", apply("abs", x), 1), result, 0), result)


def fold(name: str, x: Tensor, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    """A reduction, by its name in `ir/functions.py`."""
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
    """The results of a reduction, had it begun from `start`, and in that one's type."""
    if uniform_value(start) == identity(name, start.dtype):
        return convert(x, start.dtype)
    return each(lambda v, s: apply(REDUCTIONS[name].combines, v, cast(s, v.dtype)), x, start, dtype=start.dtype)


def anywhere(condition: Expr, axes: Sequence[Expr]) -> Tensor:
    return loops((), lambda: reduce("max", condition, *(each for each in axes if each in condition.axes)))


def mean(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes_of(axes, x.rank))
    total = fold("sum", convert(x, x.dtype.wide) if x.dtype.is_real else x, axes, keepdims)
    return each(lambda v: v / count if v.dtype.is_real else quotient(v, constant(count, v.dtype)), total, dtype=x.dtype)


def remainder(x: Expr, y: Expr) -> Expr:
    """It has the sign of `y`."""
    if not x.dtype.is_real:
        return x % y
    rest = apply("fmod", x, y)
    return where(
        apply("eq", rest, 0), where(y < 0, cast(-0.0, x.dtype), 0), where((rest < 0) ^ (y < 0), rest + y, rest)
    )


def quotient(x: Expr, y: Expr) -> Expr:
    """Integers round towards zero, as in C."""
    return x / y if x.dtype.is_real else (x - apply("fmod", x, y)) // y


def position_of_extreme(name: str, x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first, or the last, index of the `max` or the `min`. A NaN counts as either."""
    axis = axis_of(axis, x.rank)
    if not (size := x.shape[axis]):
        raise GraphError("an empty axis has no largest or smallest element")
    place = loops((size, *[1] * (x.rank - axis - 1)), lambda i, *_: i)
    found = each(
        lambda v, best, i: where(apply("eq", v, best) | is_nan(v), i, -1 if last else size),
        *(x, fold(name, x, [axis], keepdims=True), place),
        dtype=INT64,
    )
    return fold("max" if last else "min", found, [axis], keepdims)


def cumulative_sum(x: Tensor, axis: int) -> Tensor:
    """A long axis is summed in doubling steps, each of which adds what lies so far back."""
    axis = axis_of(axis, x.rank)

    def shifted(source: Tensor, indices: Sequence[Expr], by: Expr | int) -> Expr:
        element = at(source, *(index - by if each == axis else index for each, index in enumerate(indices)))
        return pad(element, -0.0 if element.dtype.is_real else 0) if element.op == "load" else element

    if x.dtype == BOOL or not x.node.size:
        return x
    total, reach = convert(x, x.dtype.wide) if x.dtype.is_real else x, 1
    if x.shape[axis] <= _LONG_SCAN:
        back = fresh(x.shape[axis])
        return convert(loops(x.shape, lambda *i: reduce("sum", shifted(total, i, back), back)), x.dtype)
    while reach < x.shape[axis]:
        total = loops(x.shape, lambda *i: at(total, *i) + shifted(total, i, reach))  # noqa: B023
        reach *= 2
    return convert(total, x.dtype)
