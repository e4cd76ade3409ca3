"""Apply elementwise steps to a contraction's results while they are still in registers."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from tilewright.ir.contracting import Columns, Contracting
from tilewright.ir.dtypes import BOOL, INT16
from tilewright.ir.epilogue import MAX_EXTRAS, SUM, extra, extras_of
from tilewright.ir.expr import Expr, cast, loads, nodes, symbol
from tilewright.ir.formula import Formula, node_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import Affine, affine, guards, offset, substitute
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
        fits = source.size == node.size and node.dtype != BOOL and is_sole(source)
        if fits and isinstance(workload, Contracting) and is_open(source):
            formula = Formula.of(node)
            if formula and (found := _epilogue(formula, source, workload)):
                return source, *found
    return None


def finished(source: Node, epilogue: Expr, extras: Mapping[str, Node]) -> Node:
    """Return a contraction with another epilogue. The epilogue's inputs are given by name, and are renumbered."""
    assert isinstance(source.workload, Contracting)
    renamed: dict[Expr, Expr] = {}
    given = dict(source.named)  # An input that is no part of the epilogue stays as it is.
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
    """Write a formula as an epilogue, if all that it reads beside the source's results has one of the roles.

    A plain float contraction takes only a plain epilogue, since any other would cost it its other algorithms.
    """
    if not (columns := workload.result_columns):
        return None
    symbols: dict[Expr, Expr] = {}
    extras: dict[str, Node] = {}
    counts = Counter[Role]()

    def new_input(role: Role, node: Node) -> Expr:
        counts[role] += 1
        named = extra(role, node.dtype, counts[role])
        extras[named.name] = node
        return named

    for node in nodes(formula.value, children=lambda node: () if node.op == "load" else node.arguments):
        if node.op in ("axis", "size", "pad"):
            return None
        if node.op != "load":
            continue
        if guards(node) or node.dtype == BOOL:
            return None
        if node_of(node) is source:
            if not formula.is_in_place(node):
                return None
            symbols[node] = symbol(SUM, node.dtype)
            continue
        if not (role := _role(node, formula, columns)) or counts[role] == MAX_EXTRAS:
            return None
        symbols[node] = new_input(role, node_of(node))
    epilogue = substitute(formula.value, symbols)
    if workload.is_plain_float and not workload.with_epilogue(epilogue).is_plain_float:
        return None
    if not workload.dtype.is_real:
        numbers = [each for each in nodes(epilogue) if _is_particular(each)][: MAX_EXTRAS - counts[Role.SCALAR]]
        inputs = {each: cast(new_input(Role.SCALAR, _scalar(each)), each.dtype) for each in numbers}
        epilogue = substitute(epilogue, inputs)
    return _in_order(epilogue), extras


def _role(element: Expr, formula: Formula, columns: Columns) -> Role | None:
    """The role of an input that a formula loads in this way."""
    position, (count, stride) = formula.position.expr, (columns.count, columns.stride)
    results = math.prod(formula.shape)
    ways = {
        Role.BIAS: (count, affine(position // stride % count)),
        Role.RESIDUAL: (results, formula.position),
        Role.SCALAR: (1, Affine()),
        Role.ROW: (results // count, affine(position // (stride * count) * stride + position % stride)),
    }
    return next((role for role, way in ways.items() if way == (element.operand.size, offset(element))), None)


def _is_particular(node: Expr) -> bool:
    """Whether it is a number that is likely to differ between layers, as scales and zero points do.

    Such a number becomes an input, so that layers of one shape share their kernel and its tuning.
    """
    return node.op == "constant" and node.dtype.kind == "float" and node.detail != 0


def _scalar(number: Expr) -> Node:
    """A whole number is held as a short integer, which tells the generator that adding it needs no rounding."""
    is_whole = float(number.detail).is_integer() and abs(number.detail) <= INT16.limits[1]
    return Node.constant(np.array([number.detail], (INT16 if is_whole else number.dtype).numpy))


def _in_order(epilogue: Expr) -> Expr:
    """Put what depends on the sum first in each addition and product, so that equal epilogues are spelled alike."""
    new: dict[Expr, Expr] = {}
    for node in nodes(epilogue):
        arguments = [new[each] for each in node.arguments]
        if node.op in ("add", "mul"):
            arguments.sort(key=lambda each: all(x.name != SUM for x in loads(each)))
        new[node] = Expr(node.op, tuple(arguments), node.dtype, node.detail)
    return new[epilogue]
