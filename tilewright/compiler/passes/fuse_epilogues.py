"""Apply elementwise steps to a contraction's results while they are still in registers."""

from collections import Counter
from collections.abc import Callable, Mapping

from tilewright.ir.contracting import Contracting
from tilewright.ir.epilogue import MAX_EXTRAS, SUM, extra, extras_of
from tilewright.ir.expr import Expr, loads, nodes, symbol
from tilewright.ir.formula import Formula, node_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import affine, guards, offset, substitute
from tilewright.ir.loops import Loops
from tilewright.ir.operand import Role


def fuse_epilogues(graph: Graph) -> Graph:
    def fuse(node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
        found = contraction_in(node, is_sole)
        return finished(*found) if found else None

    return graph.rewrite(fuse)


def is_open(node: Node) -> bool:
    """Whether a node is a contraction that has no epilogue yet."""
    return isinstance(node.workload, Contracting) and node.workload.epilogue.op == "load"


def contraction_in(node: Node, is_sole: Callable[[Node], bool]) -> tuple[Node, Expr, dict[str, Node]] | None:
    """Find a contraction among a loop nest's inputs that could take the nest as its epilogue.

    Return that contraction, the epilogue, and the epilogue's other inputs by name.
    """
    if not isinstance(node.workload, Loops) or node.workload.nest.value.reduces:
        return None
    for source in reversed(node.inputs):
        workload = source.workload
        fits = (source.size, source.dtype) == (node.size, node.dtype) and is_sole(source)
        if fits and isinstance(workload, Contracting) and is_open(source):
            formula = Formula.of(node)
            if formula and (found := _epilogue(formula, source, workload)):
                return source, *found
    return None


def finished(source: Node, epilogue: Expr, extras: Mapping[str, Node]) -> Node:
    """Return a contraction with another epilogue. The epilogue's inputs are given by name, and are renumbered."""
    assert isinstance(source.workload, Contracting)
    renamed: dict[Expr, Expr] = {}
    given: dict[str, Node] = {}
    counts = Counter[Role]()
    for old in extras_of(epilogue):
        role = old.operand.role
        counts[role] += 1
        new = extra(role, old.dtype, counts[role])
        renamed[old] = new
        given[new.name] = extras[old.name]
    workload = source.workload.with_epilogue(substitute(epilogue, renamed))
    return Node.of(workload, *source.inputs[:2], *(given[each.name] for each in workload.inputs[2:]))


def _epilogue(formula: Formula, source: Node, workload: Contracting) -> tuple[Expr, dict[str, Node]] | None:
    """Write a formula as an epilogue, if it reads nothing but the source's results, biases and residuals."""
    if not (columns := workload.result_columns):
        return None
    column = affine(formula.position.expr // columns.stride % columns.count)
    symbols: dict[Expr, Expr] = {}
    extras: dict[str, Node] = {}
    for node in nodes(formula.value, children=lambda node: () if node.op == "load" else node.arguments):
        if node.op in ("axis", "pad"):
            return None
        if node.op != "load":
            continue
        if guards(node) or node.dtype != source.dtype:
            return None
        if node_of(node) is source:
            if not formula.is_in_place(node):
                return None
            symbols[node] = symbol(SUM, node.dtype)
            continue
        is_bias = node.operand.size == columns.count and offset(node) == column
        if not (is_bias or formula.is_in_place(node)) or len(extras) == MAX_EXTRAS:
            return None
        named = extra(Role.BIAS if is_bias else Role.RESIDUAL, node.dtype, len(extras) + 1)
        symbols[node] = named
        extras[named.name] = node_of(node)
    return _in_order(substitute(formula.value, symbols)), extras


def _in_order(epilogue: Expr) -> Expr:
    """Put what depends on the sum first in each addition and product, so that equal epilogues are spelled alike."""
    new: dict[Expr, Expr] = {}
    for node in nodes(epilogue):
        arguments = [new[each] for each in node.arguments]
        if node.op in ("add", "mul"):
            arguments.sort(key=lambda each: all(x.name != SUM for x in loads(each)))
        new[node] = Expr(node.op, tuple(arguments), node.dtype, node.detail)
    return new[epilogue]
