"""From PyTorch code to a graph of core ATen, with no mutation."""

import logging
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from ..limits import refuse_long_trace
from . import arithmetic, arrays, indexed, layers, reductions, resizing  # noqa: F401  Each fills the table of translators.
from .fused_layers import encoder_layer, multi_head_attention
from .operation import TRANSLATORS, name_of
from .tensors import blank_like
from .variables import follows_from_sizes

aten = torch.ops.aten

_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")
"""It prints a traceback for each operator that cannot be traced. We report the cause ourselves, or try again."""


def capture(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """The function as an FX module. A change to an input becomes a `copy_` at the end of its graph.

    Beside real tensors, the arguments may be fake tensors and symbolic integers of one `Variables`.
    """
    module = trace(limited(function), tensors)
    if any(map(is_mutation, module.graph.nodes)):
        with torch._C._DisableAutocast():  # The first trace has already written out autocast's conversions.
            module = trace(torch.func.functionalize(module), tensors)
        _return_changed_inputs(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)  # Tracing has checked it.
    for node in module.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        holds = node.args[0].meta["val"] if isinstance(node.args[0], torch.fx.Node) else node.args[0]
        if (holds is True or follows_from_sizes(holds)) and holds:  # Asking makes it a guard of the trace.
            module.graph.erase_node(node)
    for node in module.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        # Pooling uses `as_strided` only to change the strides of axes of size 1, which moves nothing.
        if _layout(node.meta["val"]) == _layout(node.args[0].meta["val"]):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or updates_statistics(node))
    return module


def trace(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """Runs the function on fake tensors, so that nothing is computed. What it closes over becomes attributes."""
    tracer = make_fx(lambda *each: function(*each), _decompositions(), "fake", _allow_non_fake_inputs=True)
    with torch.inference_mode(False), torch.no_grad(), torch.jit.optimized_execution(False):
        was_disabled, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True
        try:
            return tracer(*(blank_like(x) if torch.is_tensor(x) and x.is_inference() else x for x in tensors))
        finally:
            _FAKE_LOG.disabled = was_disabled
            torch.clear_autocast_cache()  # It would hand fake copies of the weights to the user's next call.


def limited(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, stopped with an error as soon as one call of it has run more operators than a graph may have."""

    def counted(*tensors: Any) -> Any:
        with _OperatorCounter():
            return function(*tensors)

    return counted


class _OperatorCounter(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True
    _count = 0

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._count += op is not torch.ops.prim.device.default  # Fake tensors use it to ask where they lie.
        refuse_long_trace(self._count)
        return op(*args, **(kwargs or {}))


def changed_inputs(module: Any) -> list[int]:
    """The places of the inputs that a captured graph changes."""
    written = {node.args[0] for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)}
    return [place for place, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in written]


def protect_negative_bases(graph: Any) -> None:
    """FX writes a graph out as Python, and writes `(-1) ** n` as `-1 ** n`. A call of `pow` is written correctly."""
    for node in graph.find_nodes(op="call_function", target=operator.pow):
        if isinstance(node.args[0], int | float):
            node.target = pow


def first_line(error: Exception) -> str:
    """PyTorch's errors from tracing run to pages, and their first line names the cause."""
    return str(error).strip().partition("\n")[0][:300]


def is_mutation(node: Any) -> bool:
    return bool(hasattr(node.target, "_schema") and node.target._schema.is_mutable)


def updates_statistics(node: Any) -> bool:
    """In training, a batch norm changes its running statistics in place, although its schema does not say so."""
    return node.target is aten.native_batch_norm.default and node.args[3] is not None and bool(node.args[5])


def is_view(node: Any) -> bool:
    return is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _layout(example: Any) -> list[object]:
    pairs = zip(example.shape, example.stride(), strict=True)
    strides = (0 if isinstance(size, int) and size <= 1 else stride for size, stride in pairs)
    return list(map(str, [*example.shape, example.storage_offset(), *strides]))


def _return_changed_inputs(graph: Any) -> None:
    """Where the code returned an input that it had changed, or a view of one, the graph does so too.

    Removing mutation had put a new tensor in that input's place, which would not share the input's memory.
    """
    copies = {node.args[1]: node for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}

    def restored(node: Any) -> Any:
        if node in copies or not is_view(node):
            return copies.get(node, node)
        old_base = node.args[0]
        new_base = restored(old_base)
        if new_base is old_base:
            return node
        return graph.node_copy(node, lambda each: new_base if each is old_base else each)

    with graph.inserting_before(output := graph.output_node()):
        output.args = torch.fx.node.map_arg(output.args, restored)


@cache
def _decompositions() -> dict[Any, Any]:
    """PyTorch's rules for writing operators in simpler ones, except for the operators that we translate whole."""
    table = {op: rule for op, rule in core_aten_decompositions().items() if name_of(op) not in TRANSLATORS}
    del table[aten.index_copy_.default]  # It becomes `index_copy`, which unlike `index_put` refuses negative places.
    table[aten._native_multi_head_attention.default] = multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    return table
