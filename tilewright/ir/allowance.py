"""What a caller allows beyond exact generated code, for every product and convolution of a source."""

from dataclasses import dataclass, replace

from .contracting import Contracting
from .graph import Graph
from .workload import Workload


@dataclass(frozen=True)
class Allowance:
    fast: bool = False
    blas: bool = False

    def workload(self, workload: Workload) -> Workload:
        return workload.allowing(self.fast, self.blas) if isinstance(workload, Contracting) else workload

    def graph(self, graph: Graph) -> Graph:
        if self == EXACT:
            return graph
        return graph.rewrite(lambda node, _: replace(node, workload=node.workload and self.workload(node.workload)))


EXACT = Allowance()
