"""Let a rotary embedding become one loop nest.

Models write it by cutting each head into two halves, and joining what they compute from these. A join reads its parts
with padding, which no other nest can fuse into. Here it becomes a choice along an axis of two.
"""

from tilewright.ir.expr import Expr, apply, where
from tilewright.ir.formula import Formula, at, loops, node_of
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import pad
from tilewright.ir.loops import Loops
from tilewright.ir.sizes import is_fixed

from .inlining import is_copy

_REACH = 3
"""A rotation has a product and a sum between the cut and the join."""


def fuse_rotations(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, _: _as_choice(node))


def _as_choice(node: Node) -> Node | None:
    is_join = isinstance(node.workload, Loops) and node.workload.nest.value.op == "pad" and len(node.inputs) == 2
    if not is_join or not _come_from_one_cut(*node.inputs) or not (formula := Formula.of(node)):
        return None
    first, second = formula.value.arguments
    if (
        second.op != "load"
        or not is_fixed(whole := formula.shape[-1])
        or whole % 2
        or 2 * node.inputs[0].size != node.size
    ):
        return None
    rows = formula.shape[:-1]
    low, high = (Tensor(node_of(each), (*rows, whole // 2)) for each in (first, second))

    def joined(*i: Expr) -> Expr:
        return pad(at(low, *i), at(high, *i[:-1], i[-1] - whole // 2))

    def chosen(*i: Expr) -> Expr:
        return where(apply("eq", i[-2], 0), at(low, *i[:-2], i[-1]), at(high, *i[:-2], i[-1]))

    again = loops(formula.shape, joined).node
    if (again.workload, again.inputs) != (node.workload, node.inputs):
        return None
    return loops((*rows, 2, whole // 2), chosen).node


def _come_from_one_cut(first: Node, second: Node) -> bool:
    pairs = ((a, b) for a in _cuts(first, _REACH) for b in _cuts(second, _REACH))
    return first.size == second.size and any(a is not b and a.inputs == b.inputs for a, b in pairs)


def _cuts(node: Node, reach: int) -> set[Node]:
    """The slices that a node is computed from, element by element."""
    if is_copy(node):
        return {node}
    if not reach or not isinstance(node.workload, Loops) or node.workload.nest.value.reduces:
        return set()
    return {cut for each in node.inputs if each.size == node.size for cut in _cuts(each, reach - 1)}
