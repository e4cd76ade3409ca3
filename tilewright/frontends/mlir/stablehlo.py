"""StableHLO's operations on whole tensors, as its specification defines them."""

import math
import re
import string
from collections.abc import Sequence

from tilewright.ir.dtypes import BOOL, INT64, UINT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, constant, reduce, symbol, where, widened
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.functions import identity
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import pad
from tilewright.ir.scatter import COMBINATIONS

from ..ops import elementwise, layers, scans, windows
from ..ops import movement as ops
from ..ops.elementwise import clamp, combined, convert, fold, scalar, uniform_value, widen
from ..ops.products import contract
from ..ops.scatters import flat_place, scatter_rows
from .scalars import as_reduction, run_region, scalar_of
from .step import Step, translates
from .tensors import padded
from .values import fields


@translates("stablehlo.optimization_barrier")
def _identity(step: Step) -> Sequence[Tensor]:
    return step.all


@translates("stablehlo.iota")
def _iota(step: Step) -> Tensor:
    return loops(step.shape, lambda *i: cast(i[step.integer("iota_dimension")], step.dtype))


@translates("stablehlo.broadcast_in_dim")
def _broadcast(step: Step) -> Tensor:
    sides = list(zip(step.integers("broadcast_dimensions"), step[0].shape, strict=True))
    return loops(step.shape, lambda *i: at(step[0], *(i[axis] if size != 1 else 0 for axis, size in sides)))


@translates("stablehlo.transpose")
def _transpose(step: Step) -> Tensor:
    return ops.transpose(step[0], step.integers("permutation"))


@translates("stablehlo.reverse")
def _reverse(step: Step) -> Tensor:
    return ops.flip(step[0], step.integers("dimensions"))


@translates("stablehlo.concatenate")
def _concatenate(step: Step) -> Tensor:
    return ops.concatenate(step.all, step.integer("dimension"))


@translates("stablehlo.slice")
def _slice(step: Step) -> Tensor:
    ranges = map(range, *map(step.integers, ("start_indices", "limit_indices", "strides")))
    return ops.take_ranges(step[0], dict(enumerate(ranges)))


@translates("stablehlo.pad")
def _pad(step: Step) -> Tensor:
    x = ops.dilate(step[0], [gap + 1 for gap in step.integers("interior_padding")], step[1])
    return padded(step, x, step.integers("edge_padding_low"), step.integers("edge_padding_high"), step[1])


def _start(index: Expr, room: int) -> Expr:
    """Where a slice starts. One that would overhang is moved back inside, so that it starts between 0 and `room`."""
    if index.op == "constant" or not room:
        return constant(min(max(index.detail, 0), room) if room else 0, INT64)
    if index.dtype == UINT64:  # Its upper half would be negative as an int64.
        return cast(apply("minimum", index, room), INT64)
    return clamp(cast(index, INT64), 0, room)


@translates("stablehlo.dynamic_slice")
def _dynamic_slice(step: Step) -> Tensor:
    x, *given = step.all
    starts = [_start(scalar_of(each), a - b) for each, a, b in zip(given, x.shape, step.shape, strict=True)]
    return windows.window(x, starts, step.shape, [1] * x.rank)


@translates("stablehlo.dynamic_update_slice")
def _dynamic_update_slice(step: Step) -> Tensor:
    x, update, *given = step.all
    starts = [_start(scalar_of(each), a - b) for each, a, b in zip(given, x.shape, update.shape, strict=True)]
    return windows.with_window(x, starts, update, [1] * x.rank)


@translates("stablehlo.gather")
def _gather(step: Step) -> Tensor:
    """Each axis of the result either runs within a slice (an offset axis) or picks the slice (a batch axis)."""
    x, indices = step.all
    numbers, sizes = fields(step.op.attributes["dimension_numbers"]), step.integers("slice_sizes")
    offset_axes = numbers.get("offset_dims", [])
    (vector_axis,) = numbers.get("index_vector_dim", [0])
    # Along these axes of the operand, each slice is taken at its own position in the indices.
    own_axes, their_axes = numbers.get("operand_batching_dims", []), numbers.get("start_indices_batching_dims", [])
    sliced_axes = [axis for axis in range(x.rank) if axis not in (*numbers.get("collapsed_slice_dims", []), *own_axes)]
    if vector_axis == indices.rank:
        indices = ops.insert_axes(indices, [vector_axis])

    def element(*i: Expr) -> Expr:
        batch = [index for axis, index in enumerate(i) if axis not in offset_axes]
        position = [constant(0, INT64)] * x.rank
        for axis, offset_axis in zip(sliced_axes, offset_axes, strict=True):
            position[axis] = i[offset_axis]
        for axis, other in zip(own_axes, their_axes, strict=True):
            position[axis] = batch[other - (other > vector_axis)]
        for place, axis in enumerate(numbers.get("start_index_map", [])):
            start = at(indices, *batch[:vector_axis], place, *batch[vector_axis:])
            position[axis] += _start(start, x.shape[axis] - sizes[axis])
        return at(x, *position)

    return loops(step.shape, element)


@translates("stablehlo.scatter")
def _scatter(step: Step) -> Tensor:
    """Each axis of the updates either runs within a window or picks the window.

    As in XLA, a window that does not lie wholly inside the operand is dropped.
    """
    (x, indices, updates), numbers = step.all, fields(step.op.attributes["scatter_dimension_numbers"])
    window_axes, (vector_axis,) = numbers.get("update_window_dims", []), numbers.get("index_vector_dim", [0])
    own_axes, their_axes = numbers.get("input_batching_dims", []), numbers.get("scatter_indices_batching_dims", [])
    spanned = [axis for axis in range(x.rank) if axis not in (*numbers.get("inserted_window_dims", []), *own_axes)]
    extents = {axis: updates.shape[other] for axis, other in zip(spanned, window_axes, strict=True)}
    indexed = numbers.get("scatter_dims_to_operand_dims", [])
    indices = ops.insert_axes(indices, [vector_axis] * (vector_axis == indices.rank))
    # The last axes move as whole rows, if every window spans them.
    whole = 0
    for axis, other in zip(reversed(range(x.rank)), reversed(range(updates.rank)), strict=False):
        if other not in window_axes or axis in indexed or extents.get(axis) != x.shape[axis]:
            break
        whole += 1

    def place(*i: Expr) -> Expr:
        batch = [index for axis, index in enumerate(i) if axis not in window_axes]
        position, fits = [constant(0, INT64)] * (x.rank - whole), constant(1, BOOL)
        for axis, other in zip(spanned[: len(spanned) - whole], window_axes, strict=False):
            position[axis] = i[other]
        for axis, other in zip(own_axes, their_axes, strict=True):
            position[axis] = batch[other - (other > vector_axis)]
        for number, axis in enumerate(indexed):
            start = cast(at(indices, *batch[:vector_axis], number, *batch[vector_axis:]), INT64)
            position[axis] += start
            fits &= (start >= 0) & (start <= x.shape[axis] - extents.get(axis, 1))
        return where(fits, flat_place(position, x.shape[: x.rank - whole]), -1)

    rows = Tensor(x.node, (1, 1, math.prod(x.shape[: x.rank - whole]), math.prod(x.shape[x.rank - whole :])))
    places = loops(updates.shape[: updates.rank - whole], place)
    old, new = (widened(symbol(name, x.dtype)) for name in ("old", "new"))
    (updated,) = run_region(step, [old, new])
    combine, term = as_reduction(updated, old) or (None, updated)
    if term is new and combine in (None, *COMBINATIONS):
        return Tensor(scatter_rows(rows, places, updates, combine).node, x.shape)
    if len(window_axes) < updates.rank and not (
        "unique_indices" in step.op.attributes and step.integer("unique_indices")
    ):
        raise GraphError("where indices may repeat, it must set, add, multiply, or take a maximum or a minimum")
    flat, given = ops.reshape(places, [-1]), Tensor(updates.node, (places.node.size, rows.shape[-1]))
    results = loops(
        given.shape, lambda r, j: cast(run_region(step, [at(rows, 0, 0, at(flat, r), j), at(given, r, j)])[0], x.dtype)
    )
    return Tensor(scatter_rows(rows, places, results).node, x.shape)


@translates("stablehlo.dot_general", "stablehlo.dot")
def _dot(step: Step) -> Tensor:
    a, b = step.all
    numbers = {"lhs_contracting_dimensions": [a.rank - 1], "rhs_contracting_dimensions": [0]}
    if step.op.name.endswith("general"):
        numbers = dict(fields(step.op.attributes["dot_dimension_numbers"]))
    left, right = list(string.ascii_lowercase[: a.rank]), list(string.ascii_uppercase[: b.rank])
    batch, summed = (
        list(zip(*(numbers.get(f"{side}_{role}_dimensions", []) for side in ("lhs", "rhs")), strict=True))
        for role in ("batching", "contracting")
    )
    for ours, theirs in batch + summed:
        right[theirs] = left[ours]
    result = [left[axis] for axis, _ in batch] + [x for x in left + right if (x in left) != (x in right)]
    # A result that is narrower than the operands is rounded at the end. The operands are not rounded first.
    floats = [x.dtype for x in (a, b) if x.dtype.is_real and step.dtype.is_real]
    precision = max([step.dtype, *floats], key=lambda dtype: dtype.size)
    equation = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
    return convert(contract(equation, a, b, precision), step.dtype)


@translates("stablehlo.convolution")
def _convolution(step: Step) -> Tensor:
    if step.integer("batch_group_count") != 1:
        raise GraphError("groups along the batch are not supported")
    count, layouts = step[0].rank - 2, re.findall(r"\[(.*?)\]", str(step.op.attributes["dimension_numbers"]))
    x_order, w_order, y_order = (
        [layout.split(", ").index(name) for name in (*first, *map(str, range(count)))]
        for layout, first in zip(layouts, ("bf", "oi", "bf"), strict=True)
    )
    x, w = ops.transpose(step[0], x_order), ops.transpose(step[1], w_order)
    if not (x.dtype == w.dtype and step.dtype in (x.dtype, x.dtype.wide)):
        x, w = convert(x, step.dtype), convert(w, step.dtype)
    stride, gaps, dilation = (
        step.integers(name, [1] * count) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    zero, pads = scalar(0, x.dtype), step.integers("padding", [0] * 2 * count)
    crops, pads = [0] * 4 + [min(0, each) for each in pads], [max(0, each) for each in pads]
    x = ops.pad(ops.dilate(x, [1, 1, *gaps], zero), crops[::2], crops[1::2], "constant", zero)
    w = ops.flip(w, [axis for axis, flag in enumerate(step.integers("window_reversal"), 2) if flag])
    window = layers.Window(w.shape[2:], stride, dilation, pads[::2], pads[1::2])
    y = layers.convolve(x, w, window, step.integer("feature_group_count"), wide=True)
    return ops.transpose(convert(y, step.dtype), list(map(y_order.index, range(y.rank))))


def _reducer(step: Step) -> str:
    total, term = (widened(symbol(name, step.dtype)) for name in ("total", "term"))
    found = len(step.op.results) == 1 and as_reduction(run_region(step, [total, term])[0], total)
    if not found or found[1] is not term:
        raise GraphError("its reducer is not a sum, a product, a maximum or a minimum")
    return found[0]


@translates("stablehlo.reduce")
def _reduce(step: Step) -> Sequence[Tensor]:
    axes = step.integers("dimensions")
    if len(step.op.results) == 2 and len(axes) == 1 and (name := _extreme(step, axes[0])):
        position = elementwise.position_of_extreme(name, step[0], axes[0])
        return fold(name, step[0], axes), convert(position, step[1].dtype)
    name = _reducer(step)
    return [combined(name, fold(name, widen(convert(step[0], step.dtype)), axes), step[1])]


def _extreme(step: Step, axis: int) -> str | None:
    """`max` or `min`, if this is JAX's reducer for the first position of either."""
    x, positions, start, first = step.all
    a, i, b, j = (widened(symbol(name, each.dtype)) for name, each in zip("aibj", step.all, strict=True))
    counted = loops(x.shape, lambda *index: cast(index[axis], positions.dtype))
    if positions.node.workload != counted.node.workload or uniform_value(first) != 0:
        return None
    for name, beats, limit in zip(("max", "min"), (a > b, a < b), x.dtype.limits, strict=True):
        wins = beats | apply("ne", a, a)
        wanted = [where(wins, a, b), where(wins | (apply("eq", a, b) & (i < j)), i, j)]
        if uniform_value(start) == limit and run_region(step, [a, i, b, j]) == wanted:
            return name
    return None


@translates("stablehlo.reduce_window")
def _reduce_window(step: Step) -> Tensor:
    """As in XLA, the initial value enters each window once. Padding and the holes of a dilation add nothing."""
    name, (x, start), ones = _reducer(step), step.all, [1] * step[0].rank
    sizes, pads = step.integers("window_dimensions"), step.integers("padding", [0] * 2 * x.rank)
    stride, gaps, dilation = (
        step.integers(each, ones) for each in ("window_strides", "base_dilations", "window_dilations")
    )
    neutral = identity(name, x.dtype) or 0
    x = ops.dilate(x, gaps, scalar(neutral, x.dtype))
    window = layers.Window(sizes, stride, dilation, pads[::2], pads[1::2])
    if name == "sum" and (axis := _scanned_axis(x, window)) is not None:
        return combined(name, scans.cumulative_sum(x, axis), start)

    def element(*places: Expr) -> Expr:
        taps = list(map(fresh, sizes))
        term = at(x, *window.reach(places, taps))
        return reduce(name, widened(pad(term, neutral) if neutral else term), *taps)

    return combined(name, loops(step.shape, element), start)


def _scanned_axis(x: Tensor, window: layers.Window) -> int | None:
    """JAX writes a cumulative sum as a window that spans one axis and is padded before it. This finds that axis."""
    long = [axis for axis, size in enumerate(window.kernel) if size > 1]
    if len(long) != 1 or {*window.stride, *window.dilation} != {1} or any(window.after):
        return None
    (axis,) = long
    before = [size - 1 if each == axis else 0 for each, size in enumerate(x.shape)]
    return axis if window.kernel[axis] == x.shape[axis] and window.before == before else None
