"""Apply elementwise steps to a contraction's results while they are still in registers."""

import math
from collections.abc import Callable

from tilewright.ir.contraction import SUM
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.expr import Expr, loads, nodes, symbol
from tilewright.ir.formula import Formula, node_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import affine, guards, offset, substitute
from tilewright.ir.loops import Loops
from tilewright.ir.matmul import Matmul
from tilewright.ir.workload import Fused

_MAX_EXTRAS = 9


def fuse_epilogues(graph: Graph) -> Graph:
    def fuse(node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
        found = contraction_in(node, is_sole)
        return finished(*found) if found else None

    return graph.rewrite(fuse)


def is_open(node: Node) -> bool:
    """Whether it is a contraction with no epilogue yet."""
    return isinstance(node.workload, Matmul | Conv2d) and node.workload.epilogue.op == "load"


def contraction_in(node: Node, is_sole: Callable[[Node], bool]) -> tuple[Node, Expr, dict[str, Node]] | None:
    """If a loop nest could be an input's epilogue: that input, the epilogue, and the nodes that this names."""
    if not isinstance(node.workload, Loops) or node.workload.nest.value.reduces:
        return None
    for source in reversed(node.inputs):
        workload = source.workload
        fits = (source.size, source.dtype) == (node.size, node.dtype) and is_sole(source)
        if fits and isinstance(workload, Matmul | Conv2d) and is_open(source):
            formula = Formula.of(node)
            if formula and (found := _epilogue(formula, source, workload)):
                return source, *found
    return None


def finished(source: Node, epilogue: Expr, extras: dict[str, Node]) -> Node:
    """A contraction with another epilogue, whose inputs are numbered afresh."""
    assert isinstance(source.workload, Fused)
    renamed: dict[Expr, Expr] = {}
    given: dict[str, Node] = {}
    for each in loads(epilogue):
        if each.name != SUM:
            kind = each.name.rstrip("0123456789")
            count = sum(name.startswith(kind) for name in given)
            name = f"{kind}{count + 1 if count else ''}"
            renamed[each], given[name] = symbol(name, each.dtype), extras[each.name]
    workload = source.workload.with_epilogue(substitute(epilogue, renamed))
    return Node.of(workload, *source.inputs[:2], *(given[each.name] for each in workload.inputs[2:]))


def _epilogue(formula: Formula, source: Node, workload: Matmul | Conv2d) -> tuple[Expr, dict[str, Node]] | None:
    columns = workload.n if isinstance(workload, Matmul) else workload.filters
    pixels = math.prod(workload.output_size) if isinstance(workload, Conv2d) and workload.layout == "nchw" else 1
    column = affine(formula.position.expr // pixels % columns)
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
        is_bias = node.operand.size == columns and offset(node) == column
        if node_of(node) is source or not (is_bias or formula.is_in_place(node)) or len(extras) == _MAX_EXTRAS:
            return None
        name = f"{'bias' if is_bias else 'residual'}{len(extras)}"
        symbols[node], extras[name] = symbol(name, node.dtype), node_of(node)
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
