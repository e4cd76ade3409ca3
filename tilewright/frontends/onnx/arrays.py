"""ONNX's operators that make, measure and rearrange arrays."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilewright.ir.dtypes import BOOL
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, cast, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from ..ops import movement as ops
from ..ops.elementwise import axes_of, axis_of, broadcast_shape, checked_shape, full, scalar
from .node import Call, read_tensor, translates


@translates("Constant")
def _constant(call: Call) -> Tensor:
    (attribute,) = call.proto.attribute
    if attribute.name == "value":
        return read_tensor(attribute.t)
    if not attribute.name.startswith(("value_int", "value_float")):
        raise GraphError(f"a constant given as {attribute.name[:40]!r} is not supported")
    return Tensor.constant(np.array(call.get(attribute.name), np.int64 if "int" in attribute.name else np.float32))


@translates("ConstantOfShape")
def _constant_of_shape(call: Call) -> Tensor:
    given = call.get("value", None)
    value = Tensor.constant(np.zeros((), np.float32)) if given is None else ops.reshape(read_tensor(given), ())
    return ops.broadcast_to(value, call.integers(0) or [])


@translates("Range")
def _range(call: Call) -> Tensor:
    start, limit, step = (
        call.value(place).astype(float if call[0].dtype.is_real else object).item() for place in range(3)
    )
    if not step:
        raise GraphError("its step is zero")
    count = math.ceil((limit - start) / step) if call[0].dtype.is_real else -((start - limit) // step)
    first, delta = (widened(at(ops.reshape(call[place], ()))) for place in (0, 2))
    return loops(checked_shape([max(0, count)]), lambda i: cast(first + cast(i, first.dtype) * delta, call[0].dtype))


@translates("Identity")
def _identity(call: Call) -> Tensor:
    return call[0]


@translates("Dropout")
def _dropout(call: Call) -> Sequence[Tensor]:
    if call.optional(2) and call.value(2).any() and (not call.optional(1) or call.value(1).any()):
        raise GraphError("training is not supported")
    return call[0], full(call[0].shape, 1, BOOL)


@translates("Shape")
def _shape(call: Call) -> Tensor:
    return Tensor.constant(np.array(call[0].shape[call.get("start", 0) : call.get("end", None)], np.int64))


@translates("Size")
def _size(call: Call) -> Tensor:
    return Tensor.constant(np.array(call[0].node.size, np.int64))


@translates("Reshape")
def _reshape(call: Call) -> Tensor:
    sizes, copies = list(call.value(1).tolist()), not call.get("allowzero", 0)
    return ops.reshape(
        call[0], [call[0].shape[axis] if copies and not size else size for axis, size in enumerate(sizes)]
    )


@translates("Flatten")
def _flatten(call: Call) -> Tensor:
    x, axis = call[0], call.get("axis", 1)
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return Tensor(x.node, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@translates("Squeeze")
def _squeeze(call: Call) -> Tensor:
    return ops.squeeze(call[0], call.integers(1, "axes"))


@translates("Unsqueeze")
def _unsqueeze(call: Call) -> Tensor:
    return ops.insert_axes(call[0], call.integers(1, "axes") or [])


@translates("Transpose")
def _transpose(call: Call) -> Tensor:
    return ops.transpose(call[0], call.get("perm", None))


@translates("Expand")
def _expand(call: Call) -> Tensor:
    return ops.broadcast_to(call[0], broadcast_shape(call[0].shape, checked_shape(call.value(1).tolist())))


@translates("Tile")
def _tile(call: Call) -> Tensor:
    return ops.tile(call[0], call.value(1).tolist())


@translates("Concat")
def _concat(call: Call) -> Tensor:
    return ops.concatenate(call.all, call.get("axis"))


@translates("Split")
def _split(call: Call) -> Sequence[Tensor]:
    x, count = call[0], len(call.proto.output)
    axis = axis_of(call.get("axis", 0), x.rank)
    even = -(-x.shape[axis] // count)
    sizes = call.integers(1, "split") or [max(0, min(even, x.shape[axis] - part * even)) for part in range(count)]
    if sum(checked_shape(sizes)) != x.shape[axis] or len(sizes) != count:
        raise GraphError(f"an axis of {x.shape[axis]} cannot be split into {count} parts of {sizes}")
    return [ops.take_ranges(x, {axis: range(*ends)}) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@translates("Slice")
def _slice(call: Call) -> Tensor:
    x, starts, ends = call[0], call.value(1).tolist(), call.value(2).tolist()
    axes, steps = axes_of(call.integers(3) or range(len(starts)), x.rank), call.integers(4) or [1] * len(starts)
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # Going backwards from before the start, ONNX begins at the first element, where Python takes none.
        ranges[axis] = range(size)[max(start, -size) if step < 0 else start : end : step]
    return ops.take_ranges(x, ranges)


@translates("Pad")
def _pad(call: Call) -> Tensor:
    x, widths, fill = call[0], call.value(1).tolist(), call.optional(2)
    axes, before, after = axes_of(call.integers(3) or range(x.rank), x.rank), [0] * x.rank, [0] * x.rank
    for axis, start, end in zip(axes, widths[: len(axes)], widths[len(axes) :], strict=True):
        before[axis], after[axis] = start, end
    return ops.pad(
        x, before, after, call.get("mode", "constant"), fill if fill and fill.node.size else scalar(0, x.dtype)
    )


@translates("Trilu")
def _triangle(call: Call) -> Tensor:
    return ops.triangle(call[0], (call.integers(1) or [0])[0], bool(call.get("upper", 1)))


@translates("Gather", "GatherElements")
def _gather(call: Call) -> Tensor:
    x, indices = call[0], call[1]
    axis = axis_of(call.get("axis", 0), x.rank)
    if (
        call.proto.op_type == "Gather"
        and indices.node.size == 1
        and indices.node.value is not None
        and indices.dtype.kind == "int"
    ):
        place = int(indices.node.value[0])
        if -x.shape[axis] <= place < x.shape[axis]:
            row = ops.take_ranges(x, {axis: range(x.shape[axis])[place:][:1]})
            return Tensor(row.node, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    result = (ops.gather if call.proto.op_type == "Gather" else ops.gather_elements)(x, indices, axis)
    call.checks.append(ops.index_check(indices, x.shape[axis], call.label))
    return result


@translates("GatherND")
def _gather_nd(call: Call) -> Tensor:
    x, indices, shared = call[0], call[1], call.get("batch_dims", 0)
    *outer, depth = indices.shape
    if not 0 <= shared <= len(outer) or shared + depth > x.rank or x.shape[:shared] != indices.shape[:shared]:
        raise GraphError(f"indices of shape {indices.shape} do not fit an array of shape {x.shape}")
    for place in range(depth):
        column = ops.take_ranges(indices, {len(outer): range(place, place + 1)})
        call.checks.append(ops.index_check(column, x.shape[shared + place], call.label))

    def element(*i: Expr) -> Expr:
        picked = (ops.wrapped(at(indices, *i[: len(outer)], place), x.shape[shared + place]) for place in range(depth))
        return at(x, *i[:shared], *picked, *i[len(outer) :])

    return loops((*outer, *x.shape[shared + depth :]), element)


@translates("DepthToSpace")
def _depth_to_space(call: Call) -> Tensor:
    (n, c, h, w), b = call[0].shape, call.get("blocksize")
    if call.get("mode", "DCR") == "DCR":
        moved = ops.transpose(ops.reshape(call[0], (n, b, b, c // b**2, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        moved = ops.transpose(ops.reshape(call[0], (n, c // b**2, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(moved, (n, c // b**2, h * b, w * b))


@translates("SpaceToDepth")
def _space_to_depth(call: Call) -> Tensor:
    (n, c, h, w), b = call[0].shape, call.get("blocksize")
    order = (0, 3, 5, 1, 2, 4) if call.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = ops.transpose(ops.reshape(call[0], (n, c, h // b, b, w // b, b)), order)
    return ops.reshape(moved, (n, c * b * b, h // b, w // b))
