"""Let a network's first convolution read the planes of its image where they lie, if it has narrow types.

Its kernel copies the image anyway, to make words of its few channels. From planes that copy is fast, and the nest that
narrows the image then needs no transposition.
"""

import math
from collections.abc import Callable

from tilewright.ir.contracting import Contracting
from tilewright.ir.expr import loads
from tilewright.ir.formula import Formula
from tilewright.ir.graph import Graph, Node

from .inlining import inline, transposed

_TO_FIRST = (0, 3, 1, 2)


def read_planes(graph: Graph) -> Graph:
    def change(node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
        workload = node.workload
        if not isinstance(workload, Contracting) or not (planar := workload.reading_planes()):
            return None
        image, *others = node.inputs
        if not is_sole(image) or not (planes := _untransposed(image, workload.inputs[0].shape)):
            return None
        return Node.of(planar, planes, *others)

    return graph.rewrite(change)


def _untransposed(image: Node, shape: tuple[int, ...]) -> Node | None:
    """If a nest makes an image with channels last from arrays that have them first, the same nest in their order."""
    if not Formula.of(image):
        return None
    planes = transposed(image, shape, _TO_FIRST)
    if image not in planes.inputs:  # The nest was a mere transposition, which has now cancelled.
        return None if planes is image else planes
    if not (copy := Formula.of(planes)) or not (formula := inline(copy, image)):
        return None
    whole = [each for each in loads(formula.value) if each.operand.size == math.prod(shape)]
    return formula.node() if whole and all(map(formula.is_in_place, whole)) else None
