"""NumPy's functions that give views, or that move elements without looking at them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.assumptions import greater, is_at_most, lesser
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import Size, as_size

from ..ops import elementwise as ops
from ..ops import movement
from ..ops.resampling import repeated
from ..ops.slices import sliced
from ..ops.views import read_only, reshaping, slicing, transposing
from . import memory
from .indexing import counting
from .promotion import axes_in, promoted
from .trace import TRACE
from .tracer import COMPOSITE, REAL, Traced, lift, tensor_of


@REAL.translates("reshape")
def _reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    if order != "C":
        if order != "F":
            raise GraphError(f"the order {order!r} depends on strides, and cannot be traced")
        return _reshape(a.T, axes_in(shape, 0)[::-1], copy=copy).T
    new = movement.reshape(a.tensor, axes_in(shape, 0))
    if copy:
        return Traced(new, is_array=True)
    if [n for n in new.shape if n != 1] == [n for n in a.sizes if n != 1]:
        return a.through(reshaping(new.shape))
    if not (a.is_ordered and a.is_dense):
        twin = Traced(memory.twin_of(a.lenses, new))
        twin.is_dense = False
        return twin
    memory.memory_of(a.lenses).is_reshaped = True
    return a.through(reshaping(new.shape))


@REAL.translates("ravel")
def _ravel(a: Any, order: str = "C") -> Any:
    """Unlike `reshape`, it copies even a single axis if that has gaps."""
    flat = _reshape(a, [a.tensor.node.size], order)
    memory.memory_of(a.lenses).is_reshaped = True
    return flat if flat.is_dense else Traced(memory.twin_of(a.lenses, flat.tensor))


@REAL.translates("transpose")
def _transpose(a: Any, axes: Any = None) -> Any:
    order = ops.axes_of(reversed(range(a.ndim)) if axes is None else axes, a.ndim)
    if len(order) != a.ndim:
        raise GraphError(f"the order {order} does not fit an array of shape {a.shape}")
    moved = [axis for axis in order if a.sizes[axis] != 1]
    return a.through(transposing(order), is_ordered=moved == sorted(moved))


def _like_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy finds the order, by moving the axes of an array of no bytes in which axis `n` has the size `n + 1`."""

    def reorder(a: Any, *arguments: Any, **options: Any) -> Any:
        labelled = np.empty(tuple(range(1, a.ndim + 1)), "V0")
        return np.transpose(a, [size - 1 for size in function(labelled, *arguments, **options).shape])

    return reorder


def _reshaped_like(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda a, *arguments, **options: a.through(reshaping(operation(a.tensor, *arguments, **options).shape))


@REAL.translates("flip")
def _flip(m: Any, axis: Any = None) -> Any:
    runs = {each: sliced(m.sizes[each], step=-1) for each in ops.axes_of(axes_in(axis, m.ndim), m.ndim)}
    return m.through(slicing(runs), is_dense=False)


def _read_only(a: Any, what: str, take: Callable[[Tensor], Tensor]) -> Any:
    return a.through(read_only(take, what), is_dense=False)


@REAL.translates("broadcast_to")
def _broadcast_to(array: Any, shape: Any) -> Any:
    return _read_only(array, "a broadcast array", partial(movement.broadcast_to, shape=tuple(axes_in(shape, 0))))


@COMPOSITE.translates("broadcast_arrays")
def _broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    lifted = list(map(lift, arrays))
    shape = ops.broadcast_shape(*(each.sizes for each in lifted))
    return tuple(each if each.sizes == shape else np.broadcast_to(each, shape) for each in lifted)


@REAL.translates("diagonal")
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    matrices, (down, right) = np.moveaxis(a, (axis1, axis2), (-2, -1)), (max(0, -offset), max(0, offset))
    *outer, rows, columns = matrices.sizes
    shape = (*outer, greater(0, lesser(rows - down, columns - right)))
    return _read_only(
        matrices, "a diagonal", lambda x: loops(shape, lambda *i: at(x, *i[:-1], i[-1] + down, i[-1] + right))
    )


@REAL.translates("diag")
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim != 1:
        if v.ndim != 2:
            raise GraphError(f"diag takes a vector or a matrix, not an array of shape {v.shape}")
        return np.diagonal(v, k)
    x, size = v.tensor, v.sizes[0] + abs(k)
    return Traced(loops((size, size), lambda i, j: where(apply("eq", j - i, k), at(x, j - max(0, k)), 0)))


@REAL.translates("sliding_window_view")
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    sides = [(ops.axis_of(a, x.ndim), n) for a, n in zip(axes_in(axis, x.ndim), axes_in(window_shape, 0), strict=True)]
    shape = [size - sum(n - 1 for a, n in sides if a == each) for each, size in enumerate(x.sizes)]
    if not all(is_at_most(1, size) for size in shape):
        raise GraphError(f"windows of {window_shape} do not fit an array of shape {x.shape}")

    def element(source: Tensor, *i: Expr) -> Expr:
        taps = list(zip(sides, i[x.ndim :], strict=True))
        return at(source, *(sum((tap for (a, _), tap in taps if a == each), i[each]) for each in range(x.ndim)))

    return _read_only(x, "a window view", lambda y: loops([*shape, *(n for _, n in sides)], partial(element, y)))


@REAL.translates("concatenate")
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Traced:
    parts = [tensor_of(each, dtype) for each in arrays] if dtype else promoted(*arrays)
    flat = [movement.reshape(x, [-1]) for x in parts] if axis is None else parts
    return Traced(movement.concatenate(flat, axis or 0))


def _split(split: Callable[..., Any], ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = split(np.arange(ary.shape[axis]), indices_or_sections)
    before = [slice(None)] * ops.axis_of(axis, ary.ndim)
    return [ary[(*before, slice(x[0], x[-1] + 1) if len(x) else slice(0))] for x in pieces]


@REAL.translates("roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    """Each axis is rolled by joining two slices, which reads far quicker than by a remainder."""
    if axis is None:
        return Traced(Tensor(_roll(a.ravel(), shift, 0).tensor.node, a.sizes), is_array=True)
    shifts, axes = axes_in(shift, 0), axes_in(axis, 0)
    count = max(len(shifts), len(axes))
    for distance, each in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        size, before = a.sizes[each], [slice(None)] * ops.axis_of(each, a.ndim)
        if isinstance(distance, Traced):
            a = np.take(a, counting(size) - distance, each, mode="wrap")
        elif size:
            cut = size - distance % size
            a = np.concatenate([a[(*before, slice(cut, None))], a[(*before, slice(cut))]], each)
    return a.copy()


@REAL.translates("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Traced:
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.min(initial=0) < 0:
        raise GraphError("a pad's width cannot be negative")
    x, fills = tensor_of(array), tensor_of(constant_values, array.dtype)
    if fills.node.size == 1:
        return Traced(movement.pad(x, widths[:, 0].tolist(), widths[:, 1].tolist(), mode, fills))
    by_side = np.broadcast_to(Traced(fills), widths.shape)
    for side in np.ndindex(widths.shape):
        alone = np.zeros_like(widths)
        alone[side] = widths[side]
        x = movement.pad(x, alone[:, 0].tolist(), alone[:, 1].tolist(), mode, tensor_of(by_side[side]))
    return Traced(x)


@REAL.translates("tile")
def _tile(a: Any, reps: Any) -> Traced:
    repeats = axes_in(reps, 0)
    x = movement.insert_axes(tensor_of(a), range(len(repeats) - a.ndim))
    return Traced(movement.tile(x, [1] * (x.rank - len(repeats)) + repeats))


@REAL.translates("repeat")
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    x = tensor_of(a.ravel() if axis is None else a)
    axis = ops.axis_of(axis or 0, x.rank)
    if (isinstance(repeats, int | np.integer) and not isinstance(repeats, Traced)) or isinstance(repeats, Size):
        return Traced(repeated(x, axis, as_size(repeats)))
    counts = np.broadcast_to(lift(repeats), x.shape[axis])
    TRACE.get().require(ops.element_check(tensor_of(counts), lambda n: n < 0, "a count of repeats is negative"))
    places = counting(TRACE.get().measure(np.sum(counts).tensor))
    return np.take(Traced(x), np.searchsorted(np.cumsum(counts), places, "right"), axis)


@COMPOSITE.translates("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    sizes = lift(a).sizes if shape is None else axes_in(shape, 0)
    return np.copy(np.broadcast_to(lift(fill_value).astype(dtype or a.dtype), sizes), "C")


def _at_least(rank: int, *arrays: Any) -> Any:
    def widened(x: Any) -> Any:
        if x.ndim >= rank:
            return x
        return np.expand_dims(x, {(1, 3): (0, 2), (2, 3): (2,)}.get((x.ndim, rank), tuple(range(rank - x.ndim))))

    results = tuple(widened(lift(each)) for each in arrays)
    return results[0] if len(results) == 1 else results


@COMPOSITE.translates("meshgrid")
def _meshgrid(*vectors: Any, indexing: str = "xy", sparse: bool = False, copy: bool = True) -> tuple[Any, ...]:
    axes = [1, 0, *range(2, len(vectors))] if indexing == "xy" and len(vectors) > 1 else range(len(vectors))
    lines = [
        lift(x).reshape([-1 if each == axis else 1 for each in range(len(vectors))])
        for x, axis in zip(vectors, axes, strict=True)
    ]
    return tuple(x.copy() if copy else x for x in (lines if sparse else np.broadcast_arrays(*lines)))


@COMPOSITE.translates("rot90")
def _rotate(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m[...]


def _joined(rank: int, axis: int, arrays: Sequence[Any], **options: Any) -> Any:
    parts = [_at_least(rank, each) for each in arrays]
    return np.concatenate(parts, min(axis, parts[0].ndim - 1), **options)


REAL["expand_dims"] = _reshaped_like(lambda x, axis: movement.insert_axes(x, axes_in(axis, 0)))
REAL["squeeze"] = _reshaped_like(lambda x, axis=None: movement.squeeze(x, None if axis is None else axes_in(axis, 0)))
REAL["tril"] = lambda m, k=0: Traced(movement.triangle(tensor_of(m), k, upper=False))
REAL["triu"] = lambda m, k=0: Traced(movement.triangle(tensor_of(m), k, upper=True))
REAL["copy"] = lambda a, order="K": Traced(tensor_of(a), is_array=True)
REAL["real"] = lambda val: val
REAL["imag"] = lambda val: np.broadcast_to(lift(val.dtype.type(0)), val.sizes)

COMPOSITE.update({name: _like_numpy(getattr(np, name)) for name in ("moveaxis", "swapaxes", "rollaxis")})
COMPOSITE.update({name: partial(_split, getattr(np, name)) for name in ("split", "array_split")})
COMPOSITE.update({f"atleast_{rank}d": partial(_at_least, rank) for rank in (1, 2, 3)})
COMPOSITE.update(hstack=partial(_joined, 1, 1), vstack=partial(_joined, 2, 0), dstack=partial(_joined, 3, 2))
COMPOSITE["matrix_transpose"] = COMPOSITE["linalg.matrix_transpose"] = _like_numpy(np.matrix_transpose)
COMPOSITE["stack"] = lambda arrays, axis=0, **options: np.concatenate(
    [np.expand_dims(lift(each), axis) for each in arrays], axis, **options
)
COMPOSITE["column_stack"] = lambda tup: np.concatenate(
    [x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lift, tup)], 1
)
COMPOSITE["unstack"] = lambda x, axis=0: tuple(np.moveaxis(x, axis, 0))
COMPOSITE["hsplit"] = lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(1, ary.ndim - 1))
COMPOSITE["vsplit"] = lambda ary, indices_or_sections: np.split(ary, indices_or_sections)
COMPOSITE["append"] = lambda arr, values, axis=None: np.concatenate([lift(arr), lift(values)], axis)
COMPOSITE["delete"] = lambda arr, obj, axis=None: np.take(
    arr, np.delete(np.arange(arr.size if axis is None else arr.shape[axis]), obj), axis
)
COMPOSITE["flipud"], COMPOSITE["fliplr"] = partial(np.flip, axis=0), partial(np.flip, axis=1)
COMPOSITE["zeros_like"] = COMPOSITE["empty_like"] = lambda a, dtype=None, **options: _full_like(a, 0, dtype, **options)
COMPOSITE["ones_like"] = lambda a, dtype=None, **options: _full_like(a, 1, dtype, **options)
COMPOSITE["shape"], COMPOSITE["ndim"] = (lambda a: a.shape), (lambda a: a.ndim)
COMPOSITE["size"] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
COMPOSITE["iscomplexobj"], COMPOSITE["isrealobj"] = (lambda x: x.dtype.kind == "c"), (lambda x: x.dtype.kind != "c")
COMPOSITE["result_type"] = lambda *values: np.result_type(*(x.dtype if isinstance(x, Traced) else x for x in values))
COMPOSITE["can_cast"] = lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting)
