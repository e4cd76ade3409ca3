"""Let a contraction read a transposed operand where it lies, in place of a transposed copy."""

import math

from tilewright.ir.contracting import Contracting
from tilewright.ir.graph import Graph, Node
from tilewright.ir.operand import Operand

from .inlining import as_transpose

_SWAPPED = (0, 2, 1)


def absorb_transposes(graph: Graph) -> Graph:
    def absorb(node: Node, _: object) -> Node | None:
        workload = node.workload
        if not isinstance(workload, Contracting):
            return None
        inputs = list(node.inputs)
        for place, operand in enumerate(workload.inputs):
            flipped = workload.reading_transposed(operand)
            if flipped and (original := _before_swapping(inputs[place], operand)):
                workload, inputs[place] = flipped, original
        return Node.of(workload, *inputs) if workload is not node.workload else None

    return graph.rewrite(absorb)


def _before_swapping(node: Node, operand: Operand) -> Node | None:
    """If a node is a copy of another with the operand's last two axes swapped, that other node."""
    shape = (math.prod(operand.shape[:-2]), *operand.shape[-2:])
    if not (found := as_transpose(node, shape)):
        return None
    original, order = found
    # Moving an axis of one element changes nothing, so such axes are left out of the comparison.
    moved, wanted = ([axis for axis in each if shape[axis] != 1] for each in (order, _SWAPPED))
    return original.node if moved == wanted else None
