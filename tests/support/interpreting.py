"""What a graph without loops means, step by step in NumPy."""

import numpy as np

from tilewright.frontends.tracing.function import TracedFunction
from tilewright.ir.control import Measure
from tilewright.ir.dtypes import as_complex
from tilewright.ir.errors import OperandError
from tilewright.ir.graph import Node
from tilewright.ir.interpreter import compute
from tilewright.ir.sizes import value_of


def interpret(graph, inputs):
    """Inputs that the graph updates are changed."""
    arrays = {
        x: inputs[x][..., None].view(t.dtype.numpy) if t.is_complex else inputs[x] for x, t in graph.inputs.items()
    }
    values, sizes = {tensor.node: np.array(arrays[name]) for name, tensor in graph.inputs.items()}, {}
    messages = {check.failed: check.message for check in reversed(graph.checks)}
    for node in graph.nodes:
        if isinstance(node.workload, Measure):
            size = sizes[node.workload.symbol.name] = int(values[node.inputs[0]].item())
            values[node] = np.array(not node.workload.symbol.low <= size <= node.workload.symbol.high)
        elif node not in values:
            values[node] = _at_sizes(node, values, sizes) if sizes and node.workload else compute(node, values)
        if node in messages and values[node].any():
            raise OperandError(messages[node])

    def array(tensor):
        return values[tensor.node].reshape([value_of(size, sizes) for size in tensor.shape])

    for name, tensor in graph.updates.items():
        arrays[name][...] = array(tensor)
    return {name: as_complex(np.array(array(x))) if x.is_complex else array(x) for name, x in graph.outputs.items()}


def _at_sizes(node, values, sizes):
    if not value_of(node.size, sizes):
        return np.empty(0, node.dtype.numpy)
    inputs = {Node(values[each].size, each.dtype): values[each] for each in node.inputs}
    return compute(Node.of(node.workload.at(sizes), *inputs), inputs)


def interpreted(function):
    """As `tw.jit`, but nothing is compiled."""

    def call(*arrays):
        source = TracedFunction(function, arrays, returns_arguments=True)
        graph = source.specialise({})
        return source.rebuild(list(interpret(graph, dict(zip(graph.inputs, arrays, strict=True))).values()), arrays)

    return call
