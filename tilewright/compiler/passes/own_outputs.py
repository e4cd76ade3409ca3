"""Give each output a step of its own that writes it.

An output that is an input, a constant, a check or another output has no such step, so it gets a copy.
"""

from dataclasses import replace
from functools import partial

from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import load
from tilewright.ir.loops import Loops
from tilewright.ir.nest import Nest
from tilewright.ir.operand import Operand


def own_outputs(graph: Graph) -> Graph:
    outputs = {}
    taken = {check.failed for check in graph.checks}
    for name, tensor in graph.outputs.items():
        node = tensor.node
        if not node.size:
            node = replace(node)  # An empty output needs no step, only a node that is distinct from all others.
        elif not node.is_step or node in taken:
            source = Operand("x0", (node.size,), node.dtype)
            node = Node.of(Loops(Nest.of(source.shape, partial(load, source))), node)
        outputs[name] = replace(tensor, node=node)
        taken.add(node)
    return replace(graph, outputs=outputs)
