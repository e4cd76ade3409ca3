"""Give one format to weights that several different kernels read, so that these share one packed copy.

Without a format, each kernel packs the weights to the width of its own tile, and so needs a copy of its own.
"""

from dataclasses import replace

from tilewright.ir.contracting import Contracting
from tilewright.ir.graph import Graph, Node
from tilewright.ir.weight_format import WeightFormat

PANEL_BYTES = 256
"""One step of a panel is four of the widest vectors. Every target has a good tile whose width divides that."""
LEAST_BYTES = 1 << 18
"""A second copy of smaller weights costs too little to limit the tiles for."""


def share_weights(graph: Graph) -> Graph:
    readers: dict[Node, set[Contracting]] = {}
    for node in graph.steps:
        if workload := _packing_workload(node):
            readers.setdefault(node.inputs[1], set()).add(workload)

    def with_format(node: Node, _: object) -> Node | None:
        workload = _packing_workload(node)
        if not workload or sum(each.inputs[1] == workload.inputs[1] for each in readers[node.inputs[1]]) < 2:
            return None
        panels = WeightFormat(workload.dtype, 1, PANEL_BYTES // workload.dtype.size)
        return replace(node, workload=replace(workload, weight_format=panels))

    return graph.rewrite(with_format)


def _packing_workload(node: Node) -> Contracting | None:
    """The node's workload, if it packs large constant weights in a way that is the same on every target.

    How narrow types are interleaved depends on the target's instructions, which no pass may look at.
    """
    workload = node.workload
    if not isinstance(workload, Contracting) or not workload.const or not workload.takes_format or workload.fast:
        return None
    fills_a_panel = workload.contraction().extent("n") * workload.dtype.size >= PANEL_BYTES
    is_worthwhile = fills_a_panel and node.inputs[1].nbytes >= LEAST_BYTES
    return workload if is_worthwhile and workload.dtype.kind == "float" else None
