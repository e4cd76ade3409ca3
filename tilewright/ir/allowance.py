"""What a caller allows beyond exact generated code, for every product and convolution of a source."""

from dataclasses import dataclass, replace

from .conv2d import Conv2d
from .graph import Graph
from .matmul import Matmul
from .workload import Workload


@dataclass(frozen=True)
class Allowance:
    fast: bool = False
    blas: bool = False

    def workload(self, workload: Workload) -> Workload:
        if not isinstance(workload, Matmul | Conv2d) or workload.dtype.kind != "float":
            return workload
        if self.blas and isinstance(workload, Matmul):
            workload = replace(workload, blas=True)
        is_depthwise = isinstance(workload, Conv2d) and workload.is_depthwise
        return replace(workload, fast=True) if self.fast and not is_depthwise else workload

    def graph(self, graph: Graph) -> Graph:
        if self == EXACT:
            return graph
        return graph.rewrite(lambda node, _: replace(node, workload=node.workload and self.workload(node.workload)))


EXACT = Allowance()
