"""The fused operators that ONNX Runtime's optimiser leaves in a BERT-style model, and their quantised forms.

Each is written out in ordinary steps, which the passes then fuse in their own way.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilewright.ir.assumptions import are_equal, is_at_most
from tilewright.ir.dtypes import F32, INT32, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from ..ops import movement
from ..ops.elementwise import convert, each, fold, full, rough_gelu, sigmoid
from ..ops.layers import layer_norm, softmax
from ..ops.movement import concatenate, reshape, swap_axes, take_ranges
from ..ops.products import matmul
from ..ops.quantisation import dequantise
from ..ops.slices import Run
from .node import OnnxNode, translates
from .quantised import single, zero_point
from .quantised_contrib import product_in_floats

_EPSILON = 1e-12
_NEVER = float(np.finfo(np.float32).min)


@translates("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(node: OnnxNode) -> Tensor:
    x = sum_of(node[0], node.optional(1))
    return each(rough_gelu if node.proto.op_type == "FastGelu" else lambda v: apply("gelu", v), x)


@translates("com.microsoft.QuickGelu")
def _quick_gelu(node: OnnxNode) -> Tensor:
    return each(lambda v: v * sigmoid(v * node.get("alpha", 1.702)), node[0])


@translates("com.microsoft.FusedMatMul")
def _fused_matmul(node: OnnxNode) -> Tensor:
    def operand(x: Tensor, name: str) -> Tensor:
        if node.get(f"transBatch{name}", 0) and x.rank > 2:  # Its rows come before its batch.
            x = movement.transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1])
        return swap_axes(x, -1, -2) if node.get(f"trans{name}", 0) and x.rank > 1 else x

    a, b = operand(node[0], "A"), operand(node[1], "B")
    return each(lambda v: v * node.get("alpha", 1.0), matmul(a, b, wide=True), dtype=a.dtype)


@translates("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(node: OnnxNode) -> Sequence[Tensor]:
    if node.wants(1) or node.wants(2):
        raise GraphError("its mean and its deviation, which only training needs, are not supported")
    total, scale = sum_of(node[0], node.optional(4), node[1]), node[2]
    bias = node.optional(3) or full(scale.shape, 0, scale.dtype)
    return layer_norm(total, -1, scale, bias, node.get("epsilon", _EPSILON)), total, total, total


@translates("com.microsoft.EmbedLayerNormalization")
def _embedding(node: OnnxNode) -> Sequence[Tensor]:
    return _embed(node, (node[2], node[3], node.optional(4)), node[5], node[6], node.optional(8))


@translates("com.microsoft.QEmbedLayerNormalization")
def _quantised_embedding(node: OnnxNode) -> Sequence[Tensor]:
    def values(place: int) -> Tensor:
        return dequantise(node[place], single(node[place + 6]), single(node[place + 11]))

    return _embed(node, (values(2), values(3), values(4) if node.optional(4) else None), values(5), values(6), None)


def _embed(
    node: OnnxNode, tables: tuple[Tensor, Tensor, Tensor | None], scale: Tensor, bias: Tensor, positions: Tensor | None
) -> Sequence[Tensor]:
    """Add up the rows for each token's word, position and segment, and normalise them. Also count the tokens."""
    ids, (words, places, segments) = node[0], tables
    batch, length = ids.shape

    def rows(table: Tensor, indices: Tensor) -> Tensor:
        node.checks.append(movement.index_check(indices, table.shape[0], node.label, wraps=False))
        return movement.gather(table, indices, 0)

    if not positions and not is_at_most(length, places.shape[0]):
        raise GraphError(f"it has {places.shape[0]} positions, which are too few for {length} tokens")
    position_rows = rows(places, positions) if positions else take_ranges(places, {0: Run(0, length, 1)})
    total = sum_of(rows(words, ids), position_rows, rows(segments, node[1]) if segments else None)
    mask = node.optional(7) or full((batch, 1), 0, INT32)
    lengths = fold("sum", each(lambda v: apply("eq", v, 1), mask, dtype=INT32), [1])
    return layer_norm(total, -1, scale, bias, node.get("epsilon", _EPSILON)), lengths, total


@translates("com.microsoft.Attention")
def _attention(node: OnnxNode) -> Sequence[Tensor]:
    x, weights, bias = node[0], node[1], node.optional(2)
    projections = [
        sum_of(matmul(x, take_ranges(weights, {1: part})), bias and take_ranges(bias, {0: part}))
        for part in _projections(node)
    ]
    return _attend(node, projections, node.optional(3), node.optional(4), node.optional(5))


@translates("com.microsoft.QAttention")
def _quantised_attention(node: OnnxNode) -> Sequence[Tensor]:
    x, weights = node[0], node[1]

    def projection(part: range) -> Tensor:
        def own(columns: Tensor) -> Tensor:
            return take_ranges(columns, {columns.rank - 1: part}) if columns.node.size > 1 else columns

        scales = single(node[3]), own(node[4])
        zeros = single(zero_point(node, 6, x.dtype)), own(zero_point(node, 7, weights.dtype))
        return convert(product_in_floats(x, own(weights), scales, zeros, own(node[2])), node[2].dtype)

    return _attend(node, list(map(projection, _projections(node))), node.optional(5), node.optional(8), None)


def _projections(node: OnnxNode) -> list[range]:
    """The columns of the weights that give the queries, the keys and the values."""
    if node[0].rank != 3 or node[1].rank != 2:
        raise GraphError(f"its input {node[0]} must have three dimensions, and its weights {node[1]} two")
    columns, heads = node[1].shape[1], node.get("num_heads")
    widths = node.get("qkv_hidden_sizes", None) or [columns // 3] * 3
    if len(widths) != 3 or sum(widths) != columns or heads < 1 or any(each < 1 or each % heads for each in widths):
        raise GraphError(f"its weights {node[1]} do not divide into queries, keys and values of {heads} heads")
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0))))


def _attend(
    node: OnnxNode, projections: Sequence[Tensor], mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> Sequence[Tensor]:
    refuse_attributes(node, "do_rotary", "past_present_share_buffer")
    (batch, queries), heads = node[0].shape[:2], node.get("num_heads")
    q, k, v = (swap_axes(reshape(x, (batch, queries, heads, x.shape[2] // heads)), 1, 2) for x in projections)
    if past:
        k, v = (
            concatenate([reshape(movement.take_one(past, 0, place), past.shape[1:]), new], 2)
            for place, new in enumerate((k, v))
        )
    result = attend(node, q, k, v, mask, bias)
    return [result, concatenate([reshape(x, (1, *x.shape)) for x in (k, v)], 0)] if node.wants(1) else [result]


def attend(node: OnnxNode, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """Its operands are (batch, heads, tokens, depth), and its result is (batch, tokens, heads * depth)."""
    batch, heads, queries, _ = q.shape
    keys, scale = k.shape[2], node.get("scale", 0.0) or 1 / math.sqrt(q.shape[3])
    hidden = _added_mask(mask, batch, queries, keys, node.get("mask_filter_value", -10000.0)) if mask else None
    future = None
    if node.get("unidirectional", 0):
        future = loops((queries, keys), lambda i, j: where(j <= i + (keys - queries), 0.0, _NEVER))
    scores = each(lambda s: s * scale, matmul(q, swap_axes(k, 2, 3), wide=True))
    weights = softmax(sum_of(scores, hidden, future, bias and convert(bias, scores.dtype)), -1)
    return reshape(swap_axes(matmul(convert(weights, v.dtype), v), 1, 2), (batch, queries, heads * v.shape[3]))


def _added_mask(mask: Tensor, batch: int, queries: int, keys: int, hidden: float) -> Tensor:
    """What a mask adds to the scores. It has a flag for each key or score, or else says where each sequence ends.

    The ends may be followed by the starts.
    """
    if mask.rank in (2, 3):
        rows = queries if mask.rank == 3 else 1
        if not all(map(are_equal, mask.shape, (batch, queries, keys) if mask.rank == 3 else (batch, keys))):
            raise GraphError(f"its mask {mask} does not fit {batch} sequences of {queries} queries and {keys} keys")
        return each(lambda flag: where(flag > 0, 0.0, hidden), reshape(mask, (batch, 1, rows, keys)), dtype=F32)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise GraphError(f"a mask such as {mask} is not supported")

    def element(sequence: Expr, _head: Expr, _query: Expr, key: Expr) -> Expr:
        is_seen = key < cast(at(mask, sequence), INT64)
        if mask.shape != (batch,):
            is_seen &= key >= cast(at(mask, sequence + batch), INT64)
        return where(is_seen, 0.0, hidden)

    return loops((batch, 1, 1, keys), element)


def sum_of(first: Tensor, *others: Tensor | None) -> Tensor:
    for term in filter(None, others):
        first = each(lambda x, y: x + y, first, term)
    return first


def refuse_attributes(node: OnnxNode, *names: str) -> None:
    for name in names:
        if node.get(name, 0):
            raise GraphError(f"its attribute {name} is not supported")
