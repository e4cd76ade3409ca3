"""What a graph without loops means, step by step in NumPy."""

import numpy as np

from tilewright.ir.errors import OperandError
from tilewright.ir.interpreter import compute


def interpret(graph, inputs):
    values = {tensor.node: np.asarray(inputs[name]) for name, tensor in graph.inputs.items()}
    for node in graph.nodes:
        if node not in values:
            values[node] = compute(node, values)
    for check in graph.checks:
        if values[check.failed].any():
            raise OperandError(check.message)
    return {name: values[tensor.node].reshape(tensor.shape) for name, tensor in graph.outputs.items()}
