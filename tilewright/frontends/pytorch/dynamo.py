"""What can be read from a graph of Dynamo's, and from its example arguments, before it is traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config

from tilewright.ir.errors import Error

from ..limits import refuse_long_trace
from .tensors import is_dense


def is_freezing_on() -> bool:
    """Whether the user has declared the weights frozen to Inductor, by its setting or by `TORCHINDUCTOR_FREEZING`."""
    return bool(torch._inductor.config.freezing)


def is_dynamic_by_request() -> bool:
    """Whether the user gave `dynamic=True`. Otherwise Dynamo lets a size vary once it has seen two values of it."""
    return not torch._dynamo.config.assume_static_by_default


def obstacle(graph: Any, examples: Sequence[Any]) -> str | None:
    """Why the whole graph must stay with PyTorch, if it must."""
    try:
        refuse_long_trace(len(graph.graph.nodes))
    except Error as error:
        return f"a whole graph, because {error}"
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if not all(is_dense(each) and (each.is_cpu or each.is_cuda) for each in tensors):
        return "a graph with tensors that are not dense and on the CPU or an NVIDIA GPU"
    if not all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors):
        return "a graph that takes a subclass of Tensor"
    if _needs_gradients(graph, examples):
        return "a graph that needs gradients; for inference, call it under torch.no_grad()"
    return None


def weight_places(graph: Any, examples: Sequence[Any]) -> list[int]:
    """The places of the arguments that are a module's parameters or buffers."""

    def is_weight(node: Any, example: Any) -> bool:
        is_buffer = isinstance(example, torch.Tensor) and "_buffers" in str(getattr(node, "_dynamo_source", ""))
        return is_buffer or isinstance(example, torch.nn.Parameter)

    arguments = zip(graph.graph.find_nodes(op="placeholder"), examples, strict=True)
    return [place for place, (node, example) in enumerate(arguments) if is_weight(node, example)]


def final_settings(graph: Any) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """The graph's calls that set a global mode, such as `set_grad_enabled`. Each compiled call must repeat them."""

    def is_setter(function: Any) -> bool:
        is_pytorchs = getattr(function, "__module__", None) in ("torch", "torch._C")
        return is_pytorchs and function.__name__.startswith(("set_", "_set_"))

    calls = (node for node in graph.graph.nodes if node.op == "call_function" and not node.all_input_nodes)
    return [(node.target, node.args) for node in calls if is_setter(node.target)]


def is_safe_to_repeat(captured: Any) -> bool:
    """Whether a captured graph can be run once more than was asked. A user's own operator may have any effect."""
    namespaces = {getattr(node.target, "namespace", "aten") for node in captured.graph.nodes}
    return namespaces <= {"aten", "prims"} and not any("print" in str(node.target) for node in captured.graph.nodes)


def _needs_gradients(graph: Any, examples: Sequence[Any]) -> bool:
    """A gradient may be wanted for a result, or for an input that has none yet and that the graph changes."""
    mode_changes = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not (torch.is_grad_enabled() or any(node.args[0] for node in mode_changes)):
        return False
    arguments = zip(graph.graph.find_nodes(op="placeholder"), examples, strict=True)
    without_gradients = [node for node, example in arguments if not getattr(example, "requires_grad", True)]
    ends = (*graph.graph.output_node().all_input_nodes, *without_gradients)
    return any(getattr(node.meta.get("example_value"), "requires_grad", False) for node in ends)
