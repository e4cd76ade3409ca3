"""What a graph means, step by step in NumPy. It folds constants, and is the reference for compiled graphs."""

from collections.abc import Mapping, MutableMapping
from weakref import WeakKeyDictionary

import numpy as np

from .dtypes import Array
from .errors import GraphError, OperandError
from .evaluate import evaluate
from .graph import Graph, Node, ancestry
from .loops import Loops
from .reference import reference

MAX_FOLDED = 1 << 28
"""The most elements that are computed at compile time in one step."""

_constants: MutableMapping[Node, Array | None] = WeakKeyDictionary()


def interpret(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    values = {tensor.node: np.asarray(inputs[name]) for name, tensor in graph.inputs.items()}
    for node in graph.nodes:
        if node not in values:
            values[node] = _compute(node, values)
    for check in graph.checks:
        if values[check.failed].any():
            raise OperandError(check.message)
    return {name: values[tensor.node].reshape(tensor.shape) for name, tensor in graph.outputs.items()}


def example_inputs(graph: Graph) -> dict[str, Array]:
    """For timing. Integers are 1, which most often is a valid index and an open mask."""
    rng = np.random.default_rng(0)
    return {
        name: np.array(rng.standard_normal(x.shape) if x.dtype.is_real else np.ones(x.shape), x.dtype.numpy)
        for name, x in graph.inputs.items()
    }


def constant_value(node: Node) -> Array | None:
    """Its flat value, or None if that depends on the graph's inputs."""
    needed = list(ancestry([node], _constants.__contains__))
    for each in needed:
        if (each.workload is None and each.value is None) or any(_constants.get(x, 0) is None for x in each.inputs):
            _constants[each] = None
    for each in needed if node not in _constants else ():
        if (
            each.workload.nest.points if isinstance(each.workload, Loops) else each.size
        ) > MAX_FOLDED and each.workload:
            raise GraphError(f"a constant of over {MAX_FOLDED:,} elements would have to be computed")
        _constants[each] = _compute(each, _constants).reshape(-1)
    return _constants[node]


def _compute(node: Node, values: Mapping[Node, Array | None]) -> Array:
    if not (workload := node.workload):
        assert node.value is not None
        return node.value
    inputs = {
        x.name: np.asarray(values[each]).reshape(x.shape) for x, each in zip(workload.inputs, node.inputs, strict=True)
    }
    if isinstance(workload, Loops):
        return evaluate(workload.nest, inputs)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(reference(workload, inputs), node.dtype.numpy)
