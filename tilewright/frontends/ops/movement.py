"""Operations that only move elements."""

import math
from collections.abc import Callable, Mapping, Sequence

from tilewright.ir.assumptions import are_equal, greater, is_at_most, lesser
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.indexing import affine, substitute
from tilewright.ir.indexing import pad as padded
from tilewright.ir.sizes import as_size, at_most, is_fixed

from .elementwise import (
    axes_of,
    axis_of,
    bound_check,
    broadcast_at,
    broadcast_shape,
    checked_shape,
    element_check,
    is_same_shape,
)
from .positions import evenly_spaced
from .slices import Run, sliced

_PARTS = 8
"""The most arrays that one loop nest joins. More are joined in groups."""


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1, and is then inferred."""
    sizes = list(map(as_size, shape))
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
        sizes[sizes.index(-1)] = x.node.size // known
    if not all(is_at_most(0, size) for size in sizes) or not are_equal(math.prod(sizes), x.node.size):
        raise GraphError(f"an array of shape {x.shape} cannot be reshaped to {tuple(map(as_size, shape))}")
    return Tensor(x.node, tuple(sizes))


def insert_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    new, sizes = axes_of(axes, x.rank + len(axes)), iter(x.shape)
    return Tensor(x.node, tuple(1 if axis in new else next(sizes) for axis in range(x.rank + len(axes))))


def squeeze(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    if axes is None:  # Asking whether a size is between 1 and 1 fails if the rank of the result would vary.
        axes = [axis for axis, size in enumerate(x.shape) if 1 <= size <= 1]
    gone = axes_of(axes, x.rank)
    if not all(are_equal(x.shape[axis], 1) for axis in gone):
        raise GraphError(f"the axes {gone} of an array of shape {x.shape} cannot be squeezed")
    return Tensor(x.node, tuple(size for axis, size in enumerate(x.shape) if axis not in gone))


def transpose(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    axes = list(reversed(range(x.rank))) if order is None else axes_of(order, x.rank)
    if len(axes) != x.rank:
        raise GraphError(f"the order {axes} does not fit an array of shape {x.shape}")
    return loops([x.shape[axis] for axis in axes], lambda *i: at(x, *(i[axes.index(axis)] for axis in range(x.rank))))


def swap_axes(x: Tensor, a: int, b: int) -> Tensor:
    a, b = axis_of(a, x.rank), axis_of(b, x.rank)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    if broadcast_shape(x.shape, checked_shape(shape)) != tuple(shape):
        raise GraphError(f"an array of shape {x.shape} cannot be broadcast to {tuple(shape)}")
    return x if x.shape == tuple(shape) else loops(shape, lambda *i: broadcast_at(x, i))


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    for axis, count in zip(range(x.rank), checked_shape(repeats), strict=True):
        before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
        copies = broadcast_to(Tensor(x.node, (before, 1, after)), (before, count, after))
        x = Tensor(copies.node, (*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]))
    return x


def take_ranges(x: Tensor, ranges: Mapping[int, range | Run]) -> Tensor:
    """Slice `x` by a range for each axis that is listed. The ranges must lie within the array."""
    taken = _runs(x, ranges)

    def element(*indices: Expr) -> Expr:
        steps = (1 if run.count in (0, 1) else run.step for run in taken)
        return at(x, *(run.start + index * step for run, index, step in zip(taken, indices, steps, strict=True)))

    return loops([run.count for run in taken], element)


def take_one(x: Tensor, axis: int, index: int) -> Tensor:
    """Keep one place along an axis. A negative index counts from the end."""
    return take_ranges(x, {axis: one_place(x.shape[axis], index)})


def one_place(size: int, index: int) -> Run:
    if not (is_at_most(-index, size) if index < 0 else is_at_most(index + 1, size)):
        raise GraphError(f"index {index} is out of range for an axis of size {size}")
    return Run(index + size if index < 0 else index, 1)


def _runs(x: Tensor, ranges: Mapping[int, range | Run]) -> list[Run]:
    return [Run.of(ranges.get(axis, Run(0, size))) for axis, size in enumerate(x.shape)]


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return take_ranges(x, {axis: sliced(x.shape[axis], step=-1) for axis in axes_of(axes, x.rank)})


def with_ranges(x: Tensor, ranges: Mapping[int, range | Run], part: Tensor) -> Tensor:
    """`x`, with `part` in place of what `take_ranges` would take."""
    taken = _runs(x, ranges)
    part = flip(reshape(part, [run.count for run in taken]), [axis for axis, run in enumerate(taken) if run.step < 0])
    taken = [
        Run(run.start + (run.count - 1) * run.step, run.count, -run.step) if run.step < 0 else run for run in taken
    ]
    if part.shape == x.shape:
        return part

    def element(*indices: Expr) -> Expr:
        offsets = [(index - own.start, own.step) for index, own in zip(indices, taken, strict=True)]
        value = padded(at(part, *(offset // step for offset, step in offsets)), at(x, *indices))
        for offset, step in offsets:
            value = where(apply("eq", offset % step, 0), value, at(x, *indices)) if step > 1 else value
        return value

    return loops(x.shape, element) if part.node.size else x


def dilate(x: Tensor, steps: Sequence[int], fill: Tensor) -> Tensor:
    """Spread the elements of `x` these steps apart along each axis, with `fill` between them."""
    if max(steps, default=1) == 1:
        return x
    shape = checked_shape(greater(0, (size - 1) * step + 1) for size, step in zip(x.shape, steps, strict=True))
    ranges = dict(enumerate(Run.between(0, size, step) for size, step in zip(shape, steps, strict=True)))
    return with_ranges(broadcast_to(reshape(fill, ()), shape), ranges, x)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, axis = parts[0], axis_of(axis, parts[0].rank)
    others = [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in parts]
    if len({(x.dtype, x.rank) for x in parts}) > 1 or not all(is_same_shape(others[0], each) for each in others):
        raise GraphError(f"{', '.join(map(str, parts))} cannot be joined along axis {axis}")
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    parts = [x for x in parts if x.node.size] or [first]
    if len(parts) > _PARTS:
        return concatenate([concatenate(parts[at : at + _PARTS], axis) for at in range(0, len(parts), _PARTS)], axis)

    def element(*indices: Expr) -> Expr:
        value, start = None, shape[axis]
        for x in reversed(parts):
            start -= x.shape[axis]
            own = at(x, *(index - start if each == axis else index for each, index in enumerate(indices)))
            value = own if value is None else padded(own, value)
        assert value
        return value

    return loops(shape, element)


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str, fill: Tensor) -> Tensor:
    """`mode` is `constant`, `edge`, `reflect`, `symmetric` or `wrap`. A negative width crops."""
    sides = zip(x.shape, before, after, strict=True)
    kept = [Run(greater(0, -start), size + lesser(0, start) + lesser(0, end)) for size, start, end in sides]
    if not all(is_at_most(0, run.count) for run in kept):
        raise GraphError(f"more is cropped than an array of shape {x.shape} has")
    x = take_ranges(x, dict(enumerate(kept)))
    before, after = ([greater(0, as_size(each)) for each in widths] for widths in (before, after))
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or (mode != "constant" and not x.node.size):
        raise GraphError(f"an array of shape {x.shape} cannot be padded in the mode {mode!r}")

    def source(index: Expr, axis: int) -> Expr:
        index, last = index - before[axis], x.shape[axis] - 1
        if mode == "constant" or not before[axis] + after[axis]:
            return index
        if mode == "edge" or not last:
            return apply("minimum", apply("maximum", index, 0), last)
        if mode == "symmetric":
            return apply("minimum", index % (2 * last + 2), 2 * last + 1 - index % (2 * last + 2))
        return index % (last + 1) if mode == "wrap" else last - apply("abs", index % (2 * last) - last)

    def element(*indices: Expr) -> Expr:
        own, outside = at(x, *map(source, indices, range(x.rank))), at(reshape(fill, ()))
        return outside if own.op != "load" else padded(own, outside) if mode == "constant" else own

    return loops(checked_shape(map(sum, zip(x.shape, before, after, strict=True))), element)


def triangle(x: Tensor, k: int, upper: bool) -> Tensor:
    if x.rank < 2:
        raise GraphError(f"an array of shape {x.shape} has no triangle")
    k = max(-(2**31), min(int(k), 2**31)) if is_fixed(k) else k
    return loops(x.shape, lambda *i: where(i[-1] - i[-2] >= k if upper else i[-1] - i[-2] <= k, at(x, *i), 0))


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `np.take`. An index out of range reads zero: see `index_check`."""
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    pick = _picker(indices, x.shape[axis])
    return loops(shape, lambda *i: at(x, *i[:axis], pick(i[axis:end]), *i[end:]))


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    if indices.rank != x.rank or any(
        not is_at_most(a, b) for at, (a, b) in enumerate(zip(indices.shape, x.shape, strict=True)) if at != axis
    ):
        raise GraphError(f"indices of shape {indices.shape} do not fit an array of shape {x.shape}")
    pick = _picker(indices, x.shape[axis])
    return loops(indices.shape, lambda *i: at(x, *i[:axis], pick(i), *i[axis + 1 :]))


def _picker(indices: Tensor, size: int) -> Callable[[Sequence[Expr]], Expr]:
    """A function that gives the index at a place in `indices`, counted from the start of an axis of this size."""
    if even := evenly_spaced(indices):
        return lambda place: substitute(even.value, dict(zip(even.axes, place, strict=True)))
    return lambda place: wrapped(at(indices, *place), size)


def wrapped(index: Expr, size: int) -> Expr:
    """A negative index counts from the end."""
    if index.dtype.kind not in ("int", "uint"):
        raise GraphError(f"indices must be integers, not {index.dtype}")
    wide = cast(index, INT64)
    return where(wide < 0, wide + size, wide)


def index_check(indices: Tensor, size: int, what: str, wraps: bool = True) -> Check:
    least = -size if wraps else 0

    def is_outside(index: Expr) -> Expr:
        wide = cast(index, INT64)
        return (wide < (least if index.dtype.kind == "int" else 0)) | (wide >= size)

    allowed = f"the range from {least} to {size - 1}" if is_fixed(size) else "the axis that it indexes"
    message = f"an index of {what} is outside {allowed}"
    if at_most(1, indices.node.size) and (even := evenly_spaced(indices)):
        return bound_check(affine(even.value).bounds[1], size - 1, message)
    return element_check(indices, is_outside, message)
