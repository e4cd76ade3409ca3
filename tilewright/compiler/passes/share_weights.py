"""Give one format to weights that several different kernels read, so that these share one packed copy.

Without a format, each kernel packs the weights to the width of its own tile, and so needs a copy of its own.
"""

from dataclasses import replace
from typing import TypeAlias

from tilewright.ir.contracting import Contracting
from tilewright.ir.dtypes import F32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node
from tilewright.ir.grouped import Embedding, GroupedMatmul
from tilewright.ir.weight_format import WeightFormat
from tilewright.ir.workload import Workload

PANEL_BYTES = 256
"""One step of a panel is four of the widest vectors. Every target has a good tile whose width divides that."""
LEAST_BYTES = 1 << 18
"""A second copy of smaller weights costs too little to limit the tiles for."""

_Weights: TypeAlias = tuple[Node | None, Expr | None]
"""A constant, and the load that reads it. Kernels that read it along other axes cannot share its panels."""


def share_weights(graph: Graph) -> Graph:
    readers: dict[_Weights, set[Workload]] = {}
    for node in graph.steps:
        if node.workload and _common_format(node.workload):
            readers.setdefault(_weights(node), set()).add(node.workload)

    def with_format(node: Node, _: object) -> Node | None:
        workload = node.workload
        if not isinstance(workload, Contracting | Embedding) or not (panels := _common_format(workload)):
            return None
        sharing = readers[_weights(node)]
        if len(sharing) < 2 or not any(isinstance(each, Contracting) for each in sharing):
            return None
        return replace(node, workload=replace(workload, weight_format=panels))

    return graph.rewrite(with_format)


def _weights(node: Node) -> _Weights:
    """Codes by group lie in only one way, so every reader of the same constant can share them."""
    workload = node.workload
    if isinstance(workload, Contracting) and not isinstance(workload, GroupedMatmul):
        return node.weights, workload.contraction().b
    return node.weights, None


def _common_format(workload: Workload) -> WeightFormat | None:
    """A format that every target can read, if the workload has large constant weights and there is one.

    How the operands of narrow arithmetic are interleaved depends on the target's instructions, which no pass may see.
    """
    if isinstance(workload, GroupedMatmul | Embedding):
        is_large = workload.inputs[1].nbytes >= LEAST_BYTES
        return WeightFormat.of_codes(workload.groups, PANEL_BYTES // F32.size) if is_large else None
    if not isinstance(workload, Contracting) or not workload.const or not workload.takes_format or workload.fast:
        return None
    contraction, weights, word = workload.contraction(), workload.weight_type, workload.dtype.wide.size
    if weights.kind != "float" and not contraction.has_half_weights:
        return None
    is_worthwhile = contraction.extent("n") * word >= PANEL_BYTES and contraction.b.operand.nbytes >= LEAST_BYTES
    return WeightFormat(weights, word // weights.size, PANEL_BYTES // word) if is_worthwhile else None
