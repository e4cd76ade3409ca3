"""The operators behind the fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, written out."""

from typing import Any

import torch
from torch.nn import functional


def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """A mask hides a key wherever it is not zero. Type 1 is one of padded keys, with a row for each sequence."""
    q, k, v = (
        functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2)
        for each in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = (mask[:, None, None, :] if mask_type == 1 and mask.dim() == 2 else mask).bool()
        scores = scores + torch.zeros_like(hidden, dtype=scores.dtype).masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def encoder_layer(x: Any, width: int, heads: int, *rest: Any, **named: Any) -> Any:
    """The rest is the attention's projections, three settings, both norms, the feed-forward weights and a mask."""
    given: list[Any] = [*rest, None, None]
    projections, (is_gelu, normalises_first, eps), norms, weights = given[:4], given[4:7], given[7:11], given[11:15]
    mask, mask_type = named.get("mask", given[15]), named.get("mask_type", given[16])

    def attend(x: Any) -> Any:
        return multi_head_attention(x, x, x, width, heads, *[*projections, mask, False, False, mask_type])[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *weights[:2])), *weights[2:])

    for block, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if normalises_first:
            x = block(functional.layer_norm(x, (width,), scale, bias, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), scale, bias, eps)
    return x
