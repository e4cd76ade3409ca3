"""Carry channels-last layouts from one convolution to the next.

Each convolution is rewritten to work with channels last, between two transposes. The transpose after it then sinks
through the loop nests that follow, until it meets the one before the next convolution, and the two cancel.
"""

from tilewright.ir.contracting import Contracting
from tilewright.ir.expr import loads
from tilewright.ir.formula import Formula, at, loops, node_of
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.operand import Role

from .inlining import inline, is_copy, transposed

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def assign_layouts(graph: Graph) -> Graph:
    sinking: set[Node] = set()

    def change(node: Node, _: object) -> Node | None:
        if isinstance(node.workload, Contracting) and (last := node.workload.channels_last()):
            new = _wrapped(node, node.workload, last)
        elif sinking.intersection(node.inputs) and (formula := Formula.of(node)):
            new = _sink(formula, [each for each in dict.fromkeys(node.inputs) if each in sinking])
        else:
            return None
        if is_copy(new):
            sinking.add(new)
        return new

    return graph.rewrite(change)


def _wrapped(node: Node, first: Contracting, last: Contracting) -> Node:
    """Compute a node with the channels-last workload `last`, transposing its images before and its result after."""
    inputs = [
        transposed(each, operand.shape, _TO_LAST) if operand.role in (Role.DATA, Role.RESIDUAL) else each
        for operand, each in zip(first.inputs, node.inputs, strict=True)
    ]
    return transposed(Node.of(last, *inputs), last.output.shape, _TO_FIRST)


def _sink(formula: Formula, transposes: list[Node]) -> Node:
    """Move transposes from a nest's inputs to its result.

    The nest then runs in the order in which the transposed input with the most axes lies in memory.
    """
    for each in transposes:
        formula = inline(formula, each) or formula
    sources = {each.inputs[0] for each in transposes}
    lead = max((x for x in loads(formula.value) if node_of(x) in sources), key=lambda x: len(x.axes), default=None)
    if lead is None or (formula.value is lead and is_copy(formula.node())):
        return formula.node()
    # The axes that index the lead are sorted into its order. The other axes keep their places.
    dimension = {each: place for place, index in enumerate(lead.arguments) for each in index.axes}
    moved = iter(sorted((each for each in formula.axes if each in dimension), key=dimension.__getitem__))
    order = [next(moved) if each in dimension else each for each in formula.axes]
    stored = Tensor(Formula(tuple(order), formula.value).node(), tuple(each.extent for each in order))
    return loops(formula.shape, lambda *i: at(stored, *(i[formula.axes.index(each)] for each in order))).node
