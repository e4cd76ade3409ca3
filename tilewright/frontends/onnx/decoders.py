"""The fused operators of ONNX Runtime's language models: attention over a cache, rotary embeddings and RMS norms."""

import itertools
import math
from collections.abc import Sequence

from tilewright.ir.assumptions import are_equal, greater, is_at_most
from tilewright.ir.attention import Attention
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, constant, where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.size_values import sizes_in

from ..ops.caches import write_rows
from ..ops.elementwise import (
    axis_of,
    broadcast_at,
    convert,
    each,
    element_check,
    fold,
    full,
    is_same_shape,
    mean,
    scalar,
    widen,
)
from ..ops.movement import broadcast_to, concatenate, gather, index_check, insert_axes, reshape, swap_axes, take_ranges
from ..ops.products import matmul
from ..ops.rotations import rotate
from ..ops.slices import Run
from .encoders import attend, refuse_attributes, sum_of
from .node import OnnxNode, translates

# The places of the inputs of `GroupQueryAttention` that follow its queries, keys and values.
_PAST_KEY, _PAST_VALUE = 3, 4
_SEQLENS_K, _TOTAL_SEQUENCE_LENGTH = 5, 6
_COS_CACHE, _SIN_CACHE, _POSITION_IDS = 7, 8, 9
_ATTENTION_BIAS, _HEAD_SINK = 10, 11
_UNSUPPORTED_INPUTS = 12
"""From this place on, the inputs of `GroupQueryAttention` are for quantised caches, norms and packed batches."""


@translates("SimplifiedLayerNormalization")
def _simplified_norm(node: OnnxNode) -> Sequence[Tensor]:
    return _rms_norm(node[0], node[1], node.get("axis", -1), node.get("epsilon", 1e-5))


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(node: OnnxNode) -> Sequence[Tensor]:
    if node.wants(1) or node.wants(2):
        raise GraphError("its mean and its deviation, which only training needs, are not supported")
    total = sum_of(node[0], node.optional(3), node[1])
    return _rms_norm(total, node[2], -1, node.get("epsilon", 1e-12))[0], total, total, total


def _rms_norm(x: Tensor, scale: Tensor, axis: int, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and one over each row's root mean square."""
    squares = mean(each(lambda v: v * v, widen(x)), range(axis_of(axis, x.rank), x.rank), keepdims=True)
    inverse = each(lambda square: 1 / apply("sqrt", square + eps), squares)
    return each(lambda v, r, s: s * (v * r), x, inverse, scale, dtype=scale.dtype), inverse


@translates("com.microsoft.RotaryEmbedding")
def _rotary_embedding(node: OnnxNode) -> Tensor:
    refuse_attributes(node, "is_packed_batching")
    x, positions, cos, sin = (node[place] for place in range(4))
    if x.rank not in (3, 4) or cos.rank != 2:
        raise GraphError(f"its input {x} must have three or four dimensions, and its cosines {cos} two")
    if x.rank == 3:
        depth = x.shape[2] // heads if (heads := node.get("num_heads", 0)) else 2 * cos.shape[1]
        x = reshape(x, (*x.shape[:2], x.shape[2] // depth, depth))
    token_axis = 1 if node[0].rank == 3 else 2
    if positions.rank < 2:  # It is the position of the first token.
        positions = _counting_from(reshape(positions, (1,)), x.shape[token_axis])
    if turning := node.get("rotary_embedding_dim", 0):
        cos, sin = (take_ranges(table, {1: range(min(turning // 2, table.shape[1]))}) for table in (cos, sin))
    angles = (insert_axes(rows, [3 - token_axis]) for rows in _angles(node, positions, cos, sin))
    return reshape(rotate(x, next(angles), next(angles), bool(node.get("interleaved", 0))), node[0].shape)


def _angles(node: OnnxNode, positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    node.checks.append(index_check(positions, cos.shape[0], f"the positions of {node.label}", wraps=False))
    return gather(cos, positions, 0), gather(sin, positions, 0)


def _counting_from(starts: Tensor, count: int) -> Tensor:
    return loops((starts.shape[0], count), lambda sequence, token: cast(at(starts, sequence), INT64) + token)


@translates("com.microsoft.MultiHeadAttention")
def _multi_head_attention(node: OnnxNode) -> Sequence[Tensor]:
    if node.optional(8) or node.optional(9) or node.wants(3):
        raise GraphError("a cache that is shared between beams, and its scores as an output, are not supported")
    if not node.optional(2) or node[0].rank != 3:
        raise GraphError("queries, keys and values that are packed together are not supported")
    given, heads, bias = [node[0], node[1], node[2]], node.get("num_heads"), node.optional(3)
    if bias:  # Keys and values that already lie by head come from an encoder, which has added their bias.
        parts = _parts(bias, [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in given])
        given = [sum_of(x, part) if x.rank == 3 else x for x, part in zip(given, parts, strict=True)]
    q, k, v = (_by_head(x, heads) if x.rank == 3 else x for x in given)
    if node.optional(6):
        k, v = concatenate([node[6], k], 2), concatenate([node[7], v], 2)
    return attend(node, q, k, v, node.optional(4), node.optional(5)), k, v


@translates("com.microsoft.GroupQueryAttention")
def _group_query_attention(node: OnnxNode) -> Sequence[Tensor]:
    """The new keys and values are written into the caches, and a query reads no further than its own place there."""
    refuse_attributes(node, "qk_output", "sliding_window_cache")
    if any(node.inputs[_UNSUPPORTED_INPUTS:]) or not node.get("causal", 1):
        raise GraphError("quantised caches, norms of heads, packed batches and causal=0 are not supported")
    q, k, v = _projections(node)
    batch, _, count, _ = q.shape
    last = reshape(convert(node[_SEQLENS_K], INT64), (batch,))
    # A prompt that is padded on the right has fewer tokens than queries. It starts at 0 like the others.
    past = each(lambda place: apply("maximum", place - constant(count - 1, INT64), 0), last)
    places = _counting_from(past, count)
    if node.get("do_rotary", 0):
        positions = take_ranges(node[_POSITION_IDS], {1: Run(0, count)}) if node.optional(_POSITION_IDS) else places
        cos, sin = (insert_axes(rows, [1]) for rows in _angles(node, positions, node[_COS_CACHE], node[_SIN_CACHE]))
        q, k = (rotate(x, cos, sin, bool(node.get("rotary_interleaved", 0))) for x in (q, k))

    empty = full((*k.shape[:2], 0, k.shape[3]), 0, k.dtype)
    caches = node.optional(_PAST_KEY) or empty, node.optional(_PAST_VALUE) or empty
    if not all(x.rank == 4 and is_same_shape(x.shape, (*k.shape[:2], caches[0].shape[2], k.shape[3])) for x in caches):
        raise GraphError(f"its caches {caches[0]} and {caches[1]} do not fit the new keys {k}")
    capacity = _capacity(node, caches[0].shape[2], count)
    message = f"seqlens_k of {node.label} must be each sequence's length less one, and fit its cache"
    node.checks.append(element_check(last, lambda place: (place < 0) | (place >= constant(capacity, INT64)), message))
    k, v = (write_rows(old, 2, places, new, batch, capacity) for old, new in zip(caches, (k, v), strict=True))

    is_fused = not (node.get("softcap", 0.0) or node.get("smooth_softmax", 0) == 1 or node.optional(_HEAD_SINK))
    result = (_fused if is_fused else _written_out)(node, q, k, v, past)
    return reshape(swap_axes(convert(result, q.dtype), 1, 2), (batch, count, q.shape[1] * q.shape[3])), k, v


def _projections(node: OnnxNode) -> list[Tensor]:
    """The queries, keys and values by head. The first input may hold all three."""
    x, heads, key_heads = node[0], node.get("num_heads"), node.get("kv_num_heads")
    counts = heads, key_heads, key_heads
    if x.rank != 3 or min(counts) < 1 or heads % key_heads:
        raise GraphError(f"its queries {x} must have three dimensions, and {key_heads} must divide {heads} heads")
    depth = x.shape[2] // (heads if node.optional(1) else sum(counts))
    widths = [count * depth for count in counts]
    given = [x, node[1], node[2]] if node.optional(1) else _parts(x, widths)
    if not all(is_same_shape(each.shape, (*x.shape[:2], width)) for each, width in zip(given, widths, strict=True)):
        raise GraphError(f"{', '.join(map(str, given))} do not divide into {heads} and {key_heads} heads of one size")
    return list(map(_by_head, given, counts))


def _parts(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    if not are_equal(sum(widths), x.shape[-1]):
        raise GraphError(f"{x} does not divide into queries, keys and values")
    ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [take_ranges(x, {x.rank - 1: range(start, stop)}) for start, stop in ends]


def _by_head(x: Tensor, heads: int) -> Tensor:
    return swap_axes(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _capacity(node: OnnxNode, held: int, count: int) -> int:
    """The rows of the new caches. They grow only if the total length is more than the old ones hold.

    Exporters compute that length from the shape of the mask. If it is an input, the shapes that the file declares
    must tell whether the caches grow, and each call is checked against that.
    """
    total = reshape(node[_TOTAL_SEQUENCE_LENGTH], ())
    if known := sizes_in(total.node):
        if not is_at_most(count, known[0]):
            raise GraphError(f"its total length {known[0]} is less than its {count} new tokens")
        return greater(held, known[0])
    capacity = held if node.keeps_declared_shape(_PAST_KEY, 1) else held + count
    message = (
        f"total_sequence_length of {node.label} must "
        f"{'fit its cache' if capacity == held else 'count its past and its new tokens'}; "
        "for another length, fix that input with constants={...} or --constant"
    )

    def is_other(length: Expr) -> Expr:
        return apply("ne", apply("maximum", cast(length, INT64), constant(held, INT64)), constant(capacity, INT64))

    node.checks.append(element_check(total, is_other, message))
    return capacity


def _fused(node: OnnxNode, q: Tensor, k: Tensor, v: Tensor, past: Tensor) -> Tensor:
    (batch, heads, count, depth), (_, key_heads, keys, _) = q.shape, k.shape
    mask, scale = _mask(node, past, count, keys), node.get("scale", 0.0)
    attention = Attention(
        *(batch, heads, count, depth, keys, q.dtype),
        mask=mask.shape if mask else None,
        scale=None if not scale or math.isclose(scale, 1 / math.sqrt(depth), rel_tol=1e-6) else scale,
        group=heads // key_heads,
        past=True,
    )
    return Tensor(Node.of(attention, *(x.node for x in (q, k, v, mask, past) if x)), q.shape)


def _mask(node: OnnxNode, past: Tensor, count: int, keys: int) -> Tensor | None:
    """What is added to the scores: a bias, and minus infinity for the keys that a sliding window has left behind."""
    bias, window = node.optional(_ATTENTION_BIAS), node.get("local_window_size", -1)
    if not bias and window < 0:
        return None
    if bias and bias.rank != 4:
        raise GraphError(f"its bias {bias} must have four dimensions")

    def element(sequence: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
        value = constant(0, wide := node[0].dtype.wide)
        if bias:  # It may have fewer keys than the cache has rows. The others are never seen.
            value = cast(broadcast_at(bias, (sequence, head, query, key)), wide)
        return value if window < 0 else where(key > at(past, sequence) + query - window, value, -math.inf)

    sequences = bias.shape[0] if bias and window < 0 else past.shape[0]
    return loops((sequences, bias.shape[1] if bias else 1, count, keys), element)


def _written_out(node: OnnxNode, q: Tensor, k: Tensor, v: Tensor, past: Tensor) -> Tensor:
    """Attention with a cap on its scores, or with a sink: one more score for each head, which weighs no value."""
    (batch, heads, count, depth), (_, key_heads, keys, _) = q.shape, k.shape

    def for_each_head(cache: Tensor) -> Tensor:
        """A cache's unused rows may hold anything, even NaN."""
        used = loops(cache.shape, lambda *i: where(i[2] < at(past, i[0]) + constant(count, INT64), at(cache, *i), 0))
        repeated = broadcast_to(insert_axes(widen(used), [2]), (batch, key_heads, heads // key_heads, keys, depth))
        return reshape(repeated, (batch, heads, keys, depth))

    scale, cap = node.get("scale", 0.0) or 1 / math.sqrt(depth), node.get("softcap", 0.0)
    scores = each(lambda s: s * scale, matmul(widen(q), swap_axes(for_each_head(k), 2, 3)))
    scores = each(lambda s: apply("tanh", s / cap) * cap, scores) if cap else scores
    masked = sum_of(scores, _mask(node, past, count, keys))
    seen = loops(masked.shape, lambda *i: where(i[3] <= at(past, i[0]) + i[2], at(masked, *i), -math.inf))
    if node.optional(_HEAD_SINK):
        sink = reshape(widen(node[_HEAD_SINK]), (heads, 1, 1))
    else:
        sink = scalar(0 if node.get("smooth_softmax", 0) == 1 else -math.inf, seen.dtype)
    top = each(lambda x, y: apply("maximum", x, y), fold("max", seen, [3], keepdims=True), sink)
    powers, sunk = (each(lambda x, y: apply("exp", x - y), terms, top) for terms in (seen, sink))
    weights = each(lambda power, total: power / total, powers, sum_of(fold("sum", powers, [3], keepdims=True), sunk))
    return matmul(weights, for_each_head(v))
