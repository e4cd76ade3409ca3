"""Constant weights that stay narrow, as codes with a scale for each group, and the steps that read them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir.dtypes import BF16, F32, INT64, UINT8, Array
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.grouped import Embedding, GroupedMatmul
from tilewright.ir.weight_format import Groups

from .elementwise import convert, each, full
from .movement import wrapped

_WEIGHTS_AT_ONCE = 1 << 18
"""Weights are rounded in pieces of this size, which stay in the cache and need little memory."""


@dataclass(frozen=True)
class GroupedWeights:
    """A matrix of `columns` by `depth`. `nodes` are the constants that `Groups.operands` lists."""

    groups: Groups
    columns: int
    depth: int
    nodes: tuple[Node, ...]

    def reordered(self, order: Array) -> "GroupedWeights":
        """The same scales and zero points, with each column's codes taken in this order."""
        packed, *others = self.nodes
        assert packed.value is not None
        codes = unpacked(packed.value.reshape(self.columns, -1), self.groups.bits)[:, order]
        return replace(self, nodes=(Node.constant(_packed(_in_groups(codes, self.groups), self.groups.bits)), *others))


def round_weights(weights: Array, bits: int, group: int) -> GroupedWeights:
    """Round finite weights of shape (columns, depth) to codes, without zero points. A `group` of 0 is a whole column.

    The weight of the largest magnitude in a group gets the lowest code, which is the furthest from the middle one.
    Scales are bf16, which has the range of f32. They are rounded before the codes are, so that costs no accuracy.
    """
    groups, (columns, depth) = Groups(bits, group, BF16), weights.shape
    codes, scales = (np.empty(each.shape, each.dtype.numpy) for each in groups.operands(columns, depth))
    step = max(1, _WEIGHTS_AT_ONCE // depth)
    for rows in (slice(start, start + step) for start in range(0, columns, step)):
        values = _in_groups(weights[rows].astype(np.float32), groups)
        peaks = np.take_along_axis(values, np.abs(values).argmax(axis=2)[..., None], axis=2)[..., 0]
        scales[rows] = peaks / -groups.middle
        units = scales[rows].astype(np.float32)
        values /= np.where(units == 0, 1, units)[..., None]
        rounded = np.rint(values, out=values).clip(-groups.middle, groups.middle - 1, out=values) + groups.middle
        codes[rows] = _packed(rounded.astype(np.uint8), bits)
    return GroupedWeights(groups, columns, depth, (Node.constant(codes), Node.constant(scales)))


def coded_weights(codes: Array, scales: Array, zeros: Array, bits: int, group: int) -> GroupedWeights:
    """Weights from their codes, of shape (columns, depth) and type int8 or uint8, each of which fits in `bits`.

    Scales and zero points have the shape (columns, groups).
    """
    groups = Groups(bits, group if group < codes.shape[1] else 0)
    shift = groups.middle if codes.dtype.kind == "i" else 0
    packed = Node.constant(_packed(_in_groups(codes.view(np.uint8) + np.uint8(shift), groups), bits))
    return packed_weights(packed, Node.constant(scales), zeros.astype(np.float32) + shift, groups, *codes.shape)


def packed_weights(
    codes: Node, scales: Node, zeros: Array | None, groups: Groups, columns: int, depth: int
) -> GroupedWeights:
    """Weights whose codes already lie as `Groups` says. The zero points are kept as narrow as their values allow."""
    groups = replace(groups, scales=scales.dtype)
    if zeros is None or (zeros == groups.middle).all():
        return GroupedWeights(groups, columns, depth, (codes, scales))
    are_bytes = (zeros == np.rint(zeros.clip(*UINT8.limits))).all()
    points = Node.constant(zeros.astype(np.uint8 if are_bytes else np.float32))
    return GroupedWeights(replace(groups, zeros=points.dtype), columns, depth, (codes, scales, points))


def unpacked(packed: Array, bits: int) -> Array:
    """The codes in bytes, one in each element. The last axis grows, and a byte's lowest bits come first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(fields).reshape(*packed.shape[:-1], -1)


def grouped_matmul(x: Tensor, weights: GroupedWeights, block: int = 0) -> Tensor:
    """`x @ weights.T` in f32. With a `block`, each block of so many activations is rounded to int8 first."""
    if not x.rank or x.shape[-1] != weights.depth or not x.dtype.is_real:
        raise GraphError(f"cannot multiply {x} by weights that take {weights.depth} floats")
    shape = (*x.shape[:-1], weights.columns)
    if not (rows := math.prod(x.shape[:-1])):
        return full(shape, 0, F32)
    workload = GroupedMatmul(rows, weights.columns, weights.depth, weights.groups, block)
    return Tensor(Node.of(workload, convert(x, F32).node, *weights.nodes), shape)


def grouped_rows(weights: GroupedWeights, indices: Tensor) -> Tensor:
    """`weights[indices]` in f32. A negative index counts from the end, and one out of range reads zeros."""
    shape = (*indices.shape, weights.depth)
    if not indices.node.size:
        return full(shape, 0, F32)
    rows = each(lambda index: wrapped(index, weights.columns), indices, dtype=INT64)
    workload = Embedding(rows.node.size, weights.columns, weights.depth, weights.groups)
    return Tensor(Node.of(workload, rows.node, *weights.nodes), shape)


def _in_groups(matrix: Array, groups: Groups) -> Array:
    """A copy of shape (columns, groups, length), with zeros after the end of each column."""
    columns, depth = matrix.shape
    length = groups.length(depth)
    return np.pad(matrix, ((0, 0), (0, -depth % length))).reshape(columns, -1, length)


def _packed(codes: Array, bits: int) -> Array:
    """Each column's codes in bytes, the first in the lowest bits."""
    fields = codes.reshape(len(codes), -1, 8 // bits)
    packed = fields[..., 0].copy()
    for place in range(1, fields.shape[2]):
        packed |= fields[..., place] << place * bits
    return packed
