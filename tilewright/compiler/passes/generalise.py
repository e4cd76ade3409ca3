"""Give each workload symbols of its own, so that its key does not depend on what the model calls its sizes."""

from dataclasses import replace
from functools import cache

from tilewright.ir.graph import Graph, Node
from tilewright.ir.workload import Workload


def generalise(graph: Graph) -> Graph:
    @cache
    def generic(workload: Workload) -> tuple[Workload, tuple[int, ...]]:
        return workload.generic()

    def change(node: Node, _: object) -> Node | None:
        if not node.workload or not node.workload.symbols:
            return None
        workload, sizes = generic(node.workload)
        return replace(node, workload=workload, sizes=tuple(map(node.sized, sizes)))

    return graph.rewrite(change) if graph.has_varying_sizes else graph
