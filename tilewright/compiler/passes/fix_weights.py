"""Mark the workloads whose weights are constants, so that these are packed at compile time."""

from dataclasses import replace

from tilewright.ir.graph import Graph, Node
from tilewright.ir.operand import Role
from tilewright.ir.workload import Fused


def fix_weights(graph: Graph) -> Graph:
    def fix(node: Node, _: object) -> Node | None:
        workload = node.workload
        if not isinstance(workload, Fused):
            return None
        given = zip(workload.inputs, node.inputs, strict=True)
        weights = [each for operand, each in given if operand.role in (Role.WEIGHTS, Role.SCALE)]
        if not weights or any(each.value is None for each in weights):
            return None
        return replace(node, workload=replace(workload, const=True))

    return graph.rewrite(fix)
