"""Give one format to weights that several different kernels read, so that these share one packed copy.

Without a format, each kernel packs the weights to the width of its own tile, and so needs a copy of its own.
"""

from dataclasses import replace
from typing import TypeAlias

from tilewright.ir.contracting import Contracting
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node
from tilewright.ir.weight_format import WeightFormat

PANEL_BYTES = 256
"""One step of a panel is four of the widest vectors. Every target has a good tile whose width divides that."""
LEAST_BYTES = 1 << 18
"""A second copy of smaller weights costs too little to limit the tiles for."""

_Weights: TypeAlias = tuple[Node | None, Expr]
"""A constant, and the load that reads it. Kernels that read it along other axes cannot share its panels."""


def share_weights(graph: Graph) -> Graph:
    readers: dict[_Weights, set[Contracting]] = {}
    for node in graph.steps:
        if workload := _packing_workload(node):
            readers.setdefault(_weights(node, workload), set()).add(workload)

    def with_format(node: Node, _: object) -> Node | None:
        workload = _packing_workload(node)
        if not workload or len(readers[_weights(node, workload)]) < 2:
            return None
        panels = WeightFormat(workload.dtype, 1, PANEL_BYTES // workload.dtype.size)
        return replace(node, workload=replace(workload, weight_format=panels))

    return graph.rewrite(with_format)


def _weights(node: Node, workload: Contracting) -> _Weights:
    return node.weights, workload.contraction().b


def _packing_workload(node: Node) -> Contracting | None:
    """The node's workload, if it packs large constant weights in a way that is the same on every target.

    How narrow types are interleaved depends on the target's instructions, which no pass may look at.
    """
    workload = node.workload
    if not isinstance(workload, Contracting) or not workload.const or not workload.takes_format or workload.fast:
        return None
    contraction = workload.contraction()
    fills_a_panel = contraction.extent("n") * workload.dtype.size >= PANEL_BYTES
    is_worthwhile = fills_a_panel and contraction.b.operand.nbytes >= LEAST_BYTES
    return workload if is_worthwhile and workload.weight_type.kind == "float" else None
