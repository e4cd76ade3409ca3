"""ONNX Runtime's operators on weights that are quantised by block."""

import numpy as np

from tilewright.ir.dtypes import F32, UINT8, Array
from tilewright.ir.errors import GraphError
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.grouped import MAX_BLOCK
from tilewright.ir.weight_format import CODE_BITS, GROUP_STEP, SCALE_TYPES, Groups

from ..ops.elementwise import axis_of, convert, each, full
from ..ops.grouped import GroupedWeights, coded_weights, grouped_matmul, grouped_rows, packed_weights, unpacked
from ..ops.movement import gather
from .node import OnnxNode, translates

_INT8_ACTIVATIONS = 4
"""The `accuracy_level` that allows activations to be quantised, in blocks as long as those of the weights."""


@translates("com.microsoft.MatMulNBits")
def _matmul_nbits(node: OnnxNode) -> Tensor:
    x, columns, depth = node[0], node.get("N"), node.get("K")
    groups = _groups(node, node.get("block_size"))
    if node.get("weight_prepacked", 0):
        raise GraphError("its weights are packed for a GPU; quantise the model again without weight_prepacked")
    if min(columns, depth) < 1 or x.shape[-1:] != (depth,):
        raise GraphError(f"its input {x} does not fit K={depth} and N={columns}")
    if not node[1].node.size:  # ONNX Runtime takes empty weights for a projection that is left out.
        y = full((*x.shape[:-1], columns), 0, F32)
    else:
        weights = _packed(node, (1, 2, 3), groups, columns, depth)
        if node.optional(4):
            x, weights = _in_order_of_groups(x, weights, node.value(4).reshape(-1))
        may_quantise = node.get("accuracy_level", 0) == _INT8_ACTIVATIONS and weights.groups.zeros != F32
        y = grouped_matmul(x, weights, min(groups.size, MAX_BLOCK) if may_quantise else 0)
    if bias := node.optional(5):
        if bias.shape != (columns,):
            raise GraphError(f"its bias {bias} must have one value for each of its {columns} columns")
        y = each(lambda v, b: v + b, y, bias, dtype=F32)
    return convert(y, x.dtype)


@translates("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(node: OnnxNode) -> Tensor:
    data, indices, scales = node[0], node[1], node[2]
    groups = _groups(node, node.get("block_size", 128))
    gathered, blocked = axis_of(node.get("gather_axis", 0), data.rank), axis_of(node.get("quantize_axis", 1), data.rank)
    is_packed = data.dtype == UINT8
    if not is_packed and data.dtype.name not in ("int4", "uint4"):
        raise GraphError(f"its data must be of type int4, uint4 or uint8, not {data.dtype}")
    bits = groups.bits if is_packed else 4
    shape = (*data.shape[:-1], data.shape[-1] * 8 // bits) if is_packed else data.shape
    blocks = (*shape[:blocked], groups.count(shape[blocked]), *shape[blocked + 1 :])
    if scales.shape != blocks or scales.dtype not in SCALE_TYPES:
        raise GraphError(f"its scales {scales} must be floats of shape {blocks}")

    is_table = (data.rank, gathered, blocked) == (2, 0, 1)
    if is_table and is_packed and shape[1] % groups.size == 0:  # The codes are used as they are, as a product's are.
        return convert(grouped_rows(_packed(node, (0, 2, 3), groups, *shape), indices), scales.dtype)

    def integers(place: int) -> Array:
        return unpacked(node.value(place), bits) if is_packed else node.value(place).astype(data.dtype.decoded.numpy)

    codes = integers(0)
    zeros, given = np.full(blocks, groups.middle if is_packed else 0, codes.dtype), node.optional(3)
    if given and (given.dtype != data.dtype or (zeros := integers(3)[..., : blocks[-1]]).shape != blocks):
        raise GraphError(f"its zero points {given} do not fit its data {data} and its scales {scales}")
    if is_table:
        weights = coded_weights(codes, node.value(2), zeros, bits, groups.size)
        return convert(grouped_rows(weights, indices), scales.dtype)

    def for_each_code(by_block: Tensor) -> Tensor:
        return loops(shape, lambda *i: at(by_block, *i[:blocked], i[blocked] // groups.size, *i[blocked + 1 :]))

    tables = Tensor.constant(codes), for_each_code(scales), for_each_code(Tensor.constant(zeros))
    code, scale, zero = (convert(gather(table, indices, gathered), F32) for table in tables)
    return each(lambda q, s, z: (q - z) * s, code, scale, zero, dtype=scales.dtype)


def _groups(node: OnnxNode, size: int) -> Groups:
    if (bits := node.get("bits", 4)) not in CODE_BITS:
        raise GraphError(f"it has codes of {bits} bits; quantise the model to 2, 4 or 8 bits")
    if size < GROUP_STEP or size.bit_count() != 1:
        raise GraphError(f"its block_size must be a power of two from {GROUP_STEP} up, not {size}")
    return Groups(bits, size)


def _packed(node: OnnxNode, places: tuple[int, int, int], groups: Groups, columns: int, depth: int) -> GroupedWeights:
    """Weights from the inputs at these places: bytes of codes in whole groups, scales, and any zero points."""
    codes, scales = (_constant(node, place) for place in places[:2])
    wanted_codes, wanted_scales = groups.operands(columns, depth)
    if (codes.size, codes.dtype) != (wanted_codes.size, UINT8):
        raise GraphError(f"its weights {node[places[0]]} must be {wanted_codes.size:,} bytes of type uint8")
    if scales.size != wanted_scales.size or scales.dtype not in SCALE_TYPES:
        raise GraphError(f"its scales {node[places[1]]} must be {wanted_scales.size:,} floats, one for each block")
    zeros = _zero_points(node, places[2], groups, wanted_scales.shape) if node.optional(places[2]) else None
    return packed_weights(codes, scales, zeros, groups, columns, depth)


def _constant(node: OnnxNode, place: int) -> Node:
    """An initialiser keeps its node, so that all who read it share one packed copy."""
    return node[place].node if node[place].node.value is not None else Node.constant(node.value(place))


def _zero_points(node: OnnxNode, place: int, groups: Groups, shape: tuple[int, ...]) -> Array:
    """They are floats, or are packed as the codes are, with each column's beginning in a new byte."""
    given, values, (columns, count) = node[place], node.value(place), shape
    if given.dtype in SCALE_TYPES and values.size == columns * count:
        return values.reshape(shape).astype(np.float32)
    if given.dtype == UINT8 and values.size == columns * -(-count * groups.bits // 8):
        return unpacked(values.reshape(columns, -1), groups.bits)[:, :count]
    raise GraphError(f"its zero points {given} do not fit {columns} columns of {count} blocks")


def _in_order_of_groups(x: Tensor, weights: GroupedWeights, group_of: Array) -> tuple[Tensor, GroupedWeights]:
    """`g_idx` says which block each step along k belongs to. Sorting both operands by it makes the blocks runs."""
    groups, depth = weights.groups, weights.depth
    order = np.argsort(group_of[:depth], kind="stable")
    if not np.array_equal(group_of[order], np.arange(depth) // groups.size):
        raise GraphError("its g_idx gives blocks of unequal sizes; quantise the model again without reordering")
    if np.array_equal(order, np.arange(depth)):
        return x, weights
    return gather(x, Tensor.constant(order), -1), weights.reordered(order)
