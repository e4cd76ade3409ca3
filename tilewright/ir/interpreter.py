"""What a graph's steps mean in NumPy. Constants are folded with this."""

from collections.abc import Mapping, MutableMapping
from weakref import WeakKeyDictionary

import numpy as np

from .dtypes import Array, as_complex
from .errors import GraphError
from .evaluate import evaluate
from .graph import Graph, Node, Tensor, ancestry
from .loops import Loops
from .reference import reference

MAX_FOLDED = 1 << 28
"""The most elements that are computed at compile time in one step."""

_constants: MutableMapping[Node, Array | None] = WeakKeyDictionary()


def example_inputs(graph: Graph) -> dict[str, Array]:
    """Make inputs for timing. Integers are all 1, which is usually both a valid index and an open mask."""
    rng = np.random.default_rng(0)

    def example(x: Tensor) -> Array:
        array = np.array(rng.standard_normal(x.shape) if x.dtype.is_real else np.ones(x.shape), x.dtype.numpy)
        return as_complex(array) if x.is_complex else array

    return {name: example(x) for name, x in graph.inputs.items()}


def constant_value(node: Node) -> Array | None:
    """Return a node's value as a flat array, or None if it depends on the graph's inputs or their sizes."""
    needed = list(ancestry([node], _constants.__contains__))
    # Dependence on an input is marked first, so that nothing is computed for a node that is not constant.
    for each in needed:
        is_input = bool(each.workload.symbols) if each.workload and each.is_step else each.value is None
        if is_input or any(source in _constants and _constants[source] is None for source in each.inputs):
            _constants[each] = None
    if node in _constants:
        return _constants[node]
    for each in needed:
        elements = each.workload.nest.points if isinstance(each.workload, Loops) else each.size
        if each.workload and elements > MAX_FOLDED:
            raise GraphError(f"a constant of over {MAX_FOLDED:,} elements would have to be computed")
        _constants[each] = compute(each, _constants).reshape(-1)
    return _constants[node]


def move_value(constant: Node, copy: Array) -> None:
    """Let a constant hold a copy of its value in place of the value, which can then be freed."""
    object.__setattr__(constant, "value", copy)
    _constants.pop(constant, None)


def compute(node: Node, values: Mapping[Node, Array | None]) -> Array:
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
