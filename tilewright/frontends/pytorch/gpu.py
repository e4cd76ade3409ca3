"""A graph of Dynamo's whose tensors lie on a GPU.

It is traced as its *twin* on the CPU, so that PyTorch picks the operators that the rest of this package knows.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

_CPU = torch.device("cpu")


def gpu_of(examples: Sequence[Any]) -> Any:
    """The GPU on which a graph's arguments lie, or None."""
    return next((each.device for each in examples if isinstance(each, torch.Tensor) and each.is_cuda), None)


def current_stream(gpu: Any) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


def obstacle_on(gpu: Any, graph: Any) -> str | None:
    """Why a graph on a GPU must stay with PyTorch, beyond the reasons that hold on any device."""
    if gpu.index:
        return "a graph on another GPU than the first"
    if torch.is_autocast_enabled(gpu.type) or graph.graph.find_nodes(
        op="call_function", target=torch.amp._enter_autocast
    ):
        return "a graph on a GPU under autocast; convert the module with .to(dtype) instead"
    if graph.graph.find_nodes(op="get_attr") or [*graph.parameters(), *graph.buffers()]:
        return "a graph on a GPU that holds tensors or graphs of its own"
    tensors = [(node, x) for node in graph.graph.nodes if isinstance(x := node.meta.get("example_value"), torch.Tensor)]
    if any(x.device != gpu and {user.target for user in node.users} != {"item"} for node, x in tensors):
        return "a graph with tensors on several devices"
    return None


def twin_of(graph: Any, gpu: Any) -> Any:
    def on_cpu(value: Any) -> Any:
        return _CPU if isinstance(value, torch.device | str) and str(value) in (gpu.type, str(gpu)) else value

    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph.graph, {}))
    for node in copy.nodes:
        if (node.op, node.target) == ("call_method", "cuda"):
            node.target, node.args, node.kwargs = "cpu", node.args[:1], {}
        node.args, node.kwargs = (torch.fx.node.map_aggregate(each, on_cpu) for each in (node.args, node.kwargs))
    return torch.fx.GraphModule(graph, copy)


def twin_arguments(arguments: Sequence[Any], gpu: Any, weights: Collection[int]) -> list[Any]:
    """Tensors on the CPU with the same shapes, strides and types. Only the weights keep their values."""

    def twin(place: int, tensor: Any) -> Any:
        if place in weights:
            return tensor.detach().cpu()
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)

    return [twin(at, x) if isinstance(x, torch.Tensor) and x.device == gpu else x for at, x in enumerate(arguments)]
