"""ONNX's operators that make, measure and rearrange arrays."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilewright.ir.assumptions import are_equal, greater, lesser
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import affine
from tilewright.ir.size_values import sizes_in, tensor_of_sizes
from tilewright.ir.sizes import at_most, is_fixed

from ..ops import movement as ops
from ..ops.elementwise import axes_of, axis_of, broadcast_shape, checked_shape, full, is_same_shape, scalar
from ..ops.slices import Run, sliced
from . import by_value
from .node import OnnxNode, element_type, read_tensor, translates


@translates("Constant")
def _constant(node: OnnxNode) -> Tensor:
    (attribute,) = node.proto.attribute
    if attribute.name == "value":
        return read_tensor(attribute.t)
    if not attribute.name.startswith(("value_int", "value_float")):
        raise GraphError(f"a constant given as {attribute.name[:40]!r} is not supported")
    return Tensor.constant(np.array(node.get(attribute.name), np.int64 if "int" in attribute.name else np.float32))


@translates("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> Tensor:
    given = node.get("value", None)
    value = Tensor.constant(np.zeros((), np.float32)) if given is None else ops.reshape(read_tensor(given), ())
    return ops.broadcast_to(value, node.lengths(0))


@translates("Range")
def _range(node: OnnxNode) -> Tensor:
    is_real = node[0].dtype.is_real
    if node.is_by_value(0, 1, 2):
        return by_value.ranged(node)
    (start,), (limit,), (step,) = (
        node.value(place).astype(float).reshape(-1).tolist() if is_real else node.sizes(place) for place in range(3)
    )
    if not step:
        raise GraphError("its step is zero")
    count = math.ceil((limit - start) / step) if is_real else Run.between(start, limit, int(step)).count
    if node[0].dtype == INT64 and not is_fixed(start, count):
        return loops([count], lambda i: affine(i * step + start).expr)
    first, delta = (widened(at(ops.reshape(node[place], ()))) for place in (0, 2))
    return loops(
        checked_shape([greater(0, count)]), lambda i: cast(first + cast(i, first.dtype) * delta, node[0].dtype)
    )


@translates("EyeLike")
def _eye(node: OnnxNode) -> Tensor:
    dtype = element_type(code) if (code := node.get("dtype", 0)) else node[0].dtype
    return loops(node[0].shape, lambda i, j: cast(apply("eq", j - i, node.get("k", 0)), dtype))


@translates("Identity")
def _identity(node: OnnxNode) -> Tensor:
    return node[0]


@translates("Dropout")
def _dropout(node: OnnxNode) -> Sequence[Tensor]:
    if node.optional(2) and node.value(2).any() and (not node.optional(1) or node.value(1).any()):
        raise GraphError("training is not supported")
    return node[0], full(node[0].shape, 1, BOOL)


@translates("Shape")
def _shape(node: OnnxNode) -> Tensor:
    sizes = node[0].shape[node.get("start", 0) : node.get("end", None)]
    return tensor_of_sizes(sizes, [len(sizes)])


@translates("Size")
def _size(node: OnnxNode) -> Tensor:
    return tensor_of_sizes([node[0].node.size], [])


@translates("Reshape")
def _reshape(node: OnnxNode) -> Tensor:
    if node.is_by_value(1):
        return by_value.reshaped(node)
    sizes, copies = node.sizes(1), not node.get("allowzero", 0)
    return ops.reshape(
        node[0], [node[0].shape[axis] if copies and not size else size for axis, size in enumerate(sizes)]
    )


@translates("Flatten")
def _flatten(node: OnnxNode) -> Tensor:
    x, axis = node[0], node.get("axis", 1)
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return Tensor(x.node, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@translates("Squeeze")
def _squeeze(node: OnnxNode) -> Tensor:
    return ops.squeeze(node[0], node.integers(1, "axes"))


@translates("Unsqueeze")
def _unsqueeze(node: OnnxNode) -> Tensor:
    return ops.insert_axes(node[0], node.integers(1, "axes") or [])


@translates("Transpose")
def _transpose(node: OnnxNode) -> Tensor:
    return ops.transpose(node[0], node.get("perm", None))


@translates("Expand")
def _expand(node: OnnxNode) -> Tensor:
    if node.is_by_value(1):
        return by_value.expanded(node)
    return ops.broadcast_to(node[0], broadcast_shape(node[0].shape, checked_shape(node.sizes(1))))


@translates("Tile")
def _tile(node: OnnxNode) -> Tensor:
    return ops.tile(node[0], node.lengths(1))


@translates("Concat")
def _concat(node: OnnxNode) -> Tensor:
    return ops.concatenate(node.all, node.get("axis"))


@translates("Split")
def _split(node: OnnxNode) -> Sequence[Tensor]:
    x, count = node[0], len(node.proto.output)
    axis = axis_of(node.get("axis", 0), x.rank)
    even = -(-x.shape[axis] // count)
    sizes = (node.lengths(1) if node.optional(1) else node.get("split", None)) or [
        greater(0, lesser(even, x.shape[axis] - part * even)) for part in range(count)
    ]
    if node.is_by_value(1):
        node.checks.append(by_value.equality_check(sum(sizes), x.shape[axis], node))
    if not (node.is_by_value(1) or are_equal(sum(checked_shape(sizes)), x.shape[axis])) or len(sizes) != count:
        raise GraphError(f"an axis of {x.shape[axis]} cannot be split into {count} parts of {sizes}")
    starts = itertools.accumulate(sizes, initial=0)
    return [ops.take_ranges(x, {axis: Run(start, size)}) for start, size in zip(starts, sizes, strict=False)]


@translates("Slice")
def _slice(node: OnnxNode) -> Tensor:
    if node.is_by_value(1, 2):
        return by_value.sliced(node)
    x, starts, ends = node[0], node.sizes(1), node.sizes(2)
    axes, steps = axes_of(node.integers(3) or range(len(starts)), x.rank), node.integers(4) or [1] * len(starts)
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # Going backwards from before the start, ONNX begins at the first element, where Python takes none.
        ranges[axis] = sliced(size, greater(start, -size) if step < 0 else start, end, step)
    return ops.take_ranges(x, ranges)


@translates("Pad")
def _pad(node: OnnxNode) -> Tensor:
    x, widths, fill = node[0], node.sizes(1), node.optional(2)
    axes, before, after = axes_of(node.integers(3) or range(x.rank), x.rank), [0] * x.rank, [0] * x.rank
    for axis, start, end in zip(axes, widths[: len(axes)], widths[len(axes) :], strict=True):
        before[axis], after[axis] = start, end
    return ops.pad(
        x, before, after, node.get("mode", "constant"), fill if fill and fill.node.size else scalar(0, x.dtype)
    )


@translates("Trilu")
def _triangle(node: OnnxNode) -> Tensor:
    return ops.triangle(node[0], (node.integers(1) or [0])[0], bool(node.get("upper", 1)))


@translates("Gather", "GatherElements")
def _gather(node: OnnxNode) -> Tensor:
    x, indices = node[0], node[1]
    axis = axis_of(node.get("axis", 0), x.rank)
    if node.proto.op_type == "Gather" and indices.node.size == 1 and indices.dtype.kind == "int":
        size = x.shape[axis]
        for place in sizes_in(indices.node) or ():
            if (at_most(0, place) and at_most(place + 1, size)) or (at_most(-size, place) and at_most(place, -1)):
                row = ops.take_one(x, axis, place)
                return Tensor(row.node, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    result = (ops.gather if node.proto.op_type == "Gather" else ops.gather_elements)(x, indices, axis)
    node.checks.append(ops.index_check(indices, x.shape[axis], node.label))
    return result


@translates("GatherND")
def _gather_nd(node: OnnxNode) -> Tensor:
    x, indices, shared = node[0], node[1], node.get("batch_dims", 0)
    *outer, depth = indices.shape
    fits = 0 <= shared <= len(outer) and shared + depth <= x.rank
    if not fits or not is_same_shape(x.shape[:shared], indices.shape[:shared]):
        raise GraphError(f"indices of shape {indices.shape} do not fit an array of shape {x.shape}")
    for place in range(depth):
        column = ops.take_ranges(indices, {len(outer): range(place, place + 1)})
        node.checks.append(ops.index_check(column, x.shape[shared + place], node.label))

    def element(*i: Expr) -> Expr:
        picked = (ops.wrapped(at(indices, *i[: len(outer)], place), x.shape[shared + place]) for place in range(depth))
        return at(x, *i[:shared], *picked, *i[len(outer) :])

    return loops((*outer, *x.shape[shared + depth :]), element)


@translates("DepthToSpace")
def _depth_to_space(node: OnnxNode) -> Tensor:
    (n, c, h, w), b = node[0].shape, node.get("blocksize")
    if node.get("mode", "DCR") == "DCR":
        moved = ops.transpose(ops.reshape(node[0], (n, b, b, c // b**2, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        moved = ops.transpose(ops.reshape(node[0], (n, c // b**2, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(moved, (n, c // b**2, h * b, w * b))


@translates("SpaceToDepth")
def _space_to_depth(node: OnnxNode) -> Tensor:
    (n, c, h, w), b = node[0].shape, node.get("blocksize")
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = ops.transpose(ops.reshape(node[0], (n, c, h // b, b, w // b, b)), order)
    return ops.reshape(moved, (n, c * b * b, h // b, w // b))
