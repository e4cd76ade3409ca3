"""From PyTorch code to a graph of core ATen, with no mutation and with fixed shapes."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from .call import TRANSLATORS, name_of

aten = torch.ops.aten


def capture(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """It is traced on fake tensors, so nothing is computed or changed. What it closes over becomes attributes."""
    pure = torch.func.functionalize(function)
    trace = make_fx(lambda *each: pure(*each), _decompositions(), "fake", _allow_non_fake_inputs=True)
    with torch.inference_mode(False), torch.no_grad(), torch.jit.optimized_execution(False):
        module = trace(*tensors)
    module.graph.eliminate_dead_code()
    return module


@cache
def _decompositions() -> dict[Any, Any]:
    """An operator that we translate stays whole."""
    table = {op: rule for op, rule in core_aten_decompositions().items() if name_of(op) not in TRANSLATORS}
    fused = {aten._native_multi_head_attention: _multi_head_attention, aten._transformer_encoder_layer_fwd: _encoder}
    return table | {op.default: rule for op, rule in fused.items()}


def _multi_head_attention(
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


def _encoder(x: Any, width: int, heads: int, *rest: Any, mask: Any = None, mask_type: int | None = None) -> Any:
    projections, (is_gelu, normalises_first, eps), norms, weights = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], *(mask, mask_type)[len(rest[15:]) :])

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *weights[:2])), *weights[2:])

    for block, affine in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if normalises_first:
            x = block(functional.layer_norm(x, (width,), *affine, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), *affine, eps)
    return x
