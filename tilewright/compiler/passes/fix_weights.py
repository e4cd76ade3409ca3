"""Mark the workloads whose weights are constants, so that these are packed at compile time."""

from dataclasses import replace

from tilewright.ir.conv2d import Conv2d
from tilewright.ir.graph import Graph, Node
from tilewright.ir.matmul import Matmul
from tilewright.ir.rows import LayerNorm


def fix_weights(graph: Graph) -> Graph:
    def fix(node: Node, _: object) -> Node | None:
        if isinstance(node.workload, Matmul | Conv2d | LayerNorm) and node.inputs[1].value is not None:
            return replace(node, workload=replace(node.workload, const=True))
        return None

    return graph.rewrite(fix)
