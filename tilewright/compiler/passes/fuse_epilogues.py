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
    """Whether it is a contraction with no epilogue yet."""
    return isinstance(node.workload, Contracting) and node.workload.epilogue.op == "load"


def contraction_in(node: Node, is_sole: Callable[[Node], bool]) -> tuple[Node, Expr, dict[str, Node]] | None:
    """If a loop nest could be an input's epilogue: that input, the epilogue, and the nodes that this names."""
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
    """A contraction with another epilogue. That one's inputs are given by name, and are numbered afresh."""
    assert isinstance(source.workload, Contracting)
    renamed: dict[Expr, Expr] = {}
    given: dict[str, Node] = {}
    counts = Counter[Role]()
    for old in extras_of(epilogue):
        role = old.operand.role
        counts[role] += 1
        renamed[old] = new = extra(role, old.dtype, counts[role])
        given[new.name] = extras[old.name]
    workload = source.workload.with_epilogue(substitute(epilogue, renamed))
    return Node.of(workload, *source.inputs[:2], *(given[each.name] for each in workload.inputs[2:]))


def _epilogue(formula: Formula, source: Node, workload: Contracting) -> tuple[Expr, dict[str, Node]] | None:
    """The formula as an epilogue, if it reads nothing but the source's results, biases and residuals."""
    if not (columns := workload.result_columns):
        return None
    column = affine(formula.position.expr // columns.stride % columns.count)
    symbols: dict[Expr, Expr] = {}
    extras: dict[str, Node] = {}
    for node in nodes(formula.value, children=lambda node: () if node.op == "load" else node.arguments):
        if node.op in ("axis", "pad") or (node.op == "load" and (guards(node) or node.dtype != source.dtype)):
            return None
        if node.op != "load":
            continue
        if node_of(node) is source and formula.is_in_place(node):
            symbols[node] = symbol(SUM, node.dtype)
            continue
        is_bias = node.operand.size == columns.count and offset(node) == column
        if node_of(node) is source or not (is_bias or formula.is_in_place(node)) or len(extras) == MAX_EXTRAS:
            return None
        symbols[node] = named = extra(Role.BIAS if is_bias else Role.RESIDUAL, node.dtype, len(extras) + 1)
        extras[named.name] = node_of(node)
    return _in_order(substitute(formula.value, symbols)), extras


def _in_order(epilogue: Expr) -> Expr:
    """What comes from the sum stands first in each addition and product, so that equal epilogues read alike."""
    new: dict[Expr, Expr] = {}
    for node in nodes(epilogue):
        arguments = [new[each] for each in node.arguments]
        if node.op in ("add", "mul"):
            arguments.sort(key=lambda each: all(x.name != SUM for x in loads(each)))
        new[node] = Expr(node.op, tuple(arguments), node.dtype, node.detail)
    return new[epilogue]
