"""Give each result a step of its own that writes it. One that is an input, a constant or another result is copied."""

from dataclasses import replace
from functools import partial

from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import load
from tilewright.ir.loops import Loops
from tilewright.ir.nest import Nest
from tilewright.ir.operand import Operand


def own_outputs(graph: Graph) -> Graph:
    outputs, taken = {}, {check.failed for check in graph.checks}
    for name, tensor in graph.outputs.items():
        node = tensor.node
        if node.size and (not node.workload or node in taken):
            node = Node.of(Loops(Nest.of((node.size,), partial(load, Operand("x0", (node.size,), node.dtype)))), node)
        elif not node.size:
            node = replace(node)
        outputs[name] = Tensor(node, tensor.shape)
        taken.add(node)
    return replace(graph, outputs=outputs)
