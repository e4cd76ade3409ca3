"""From PyTorch code to a graph of core ATen, with no mutation and with fixed shapes."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from .call import TRANSLATORS, name_of

aten = torch.ops.aten
_RESIZING = [f"upsample_{kind}" for kind in ("nearest1d", "nearest2d", "linear1d", "bilinear2d", "bicubic2d")]


def capture(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """It is traced on fake tensors, so nothing is computed or changed. What it closes over becomes attributes."""
    with torch.inference_mode(False), torch.no_grad(), torch.jit.optimized_execution(False):
        tensors = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if x.is_inference() else x for x in tensors]
        module = _trace(function, tensors)
        if any(map(is_mutation, module.graph.nodes)):
            module = _trace(torch.func.functionalize(module), tensors)
            _return_changed_inputs(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)  # Tracing has checked it.
    for node in module.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if _layout(node.meta["val"]) == _layout(node.args[0].meta["val"]):  # Pooling only restrides axes of size 1.
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    module.graph.eliminate_dead_code()
    return module


def is_mutation(node: Any) -> bool:
    return bool(hasattr(node.target, "_schema") and node.target._schema.is_mutable)


def is_view(node: Any) -> bool:
    return is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _layout(example: Any) -> list[object]:
    strides = (stride * (size > 1) for size, stride in zip(example.shape, example.stride(), strict=True))
    return [example.shape, example.storage_offset(), *strides]


def _trace(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    return make_fx(lambda *each: function(*each), _decompositions(), "fake", _allow_non_fake_inputs=True)(*tensors)


def _return_changed_inputs(graph: Any) -> None:
    """A result that was a changed input, or a view of one, becomes that again. Each change is now a final `copy_`."""
    copies = {node.args[1]: node for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}

    def restored(node: Any) -> Any:
        if node in copies or not is_view(node) or (base := restored(node.args[0])) is node.args[0]:
            return copies.get(node, node)
        return graph.node_copy(node, lambda each: base if each is node.args[0] else each)

    with graph.inserting_before(output := graph.output_node()):
        output.args = torch.fx.node.map_arg(output.args, restored)


@cache
def _decompositions() -> dict[Any, Any]:
    """An operator that we translate stays whole."""
    resizing = get_decompositions([getattr(aten, name) for name in _RESIZING])
    table = {
        op: rule for op, rule in {**core_aten_decompositions(), **resizing}.items() if name_of(op) not in TRANSLATORS
    }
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


def _encoder(x: Any, width: int, heads: int, *rest: Any, **named: Any) -> Any:
    given: list[Any] = [*rest, None, None]
    projections, (is_gelu, normalises_first, eps), norms, weights = given[:4], given[4:7], given[7:11], given[11:15]
    mask, mask_type = named.get("mask", given[15]), named.get("mask_type", given[16])

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, width, heads, *[*projections, mask, False, False, mask_type])[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *weights[:2])), *weights[2:])

    for block, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if normalises_first:
            x = block(functional.layer_norm(x, (width,), scale, bias, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), scale, bias, eps)
    return x
