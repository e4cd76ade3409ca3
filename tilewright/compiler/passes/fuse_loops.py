"""Fuse loop nests into their readers, wherever that saves more in memory traffic than it repeats in arithmetic."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

from tilewright.ir.expr import Expr, cost, loads, nodes
from tilewright.ir.formula import Formula
from tilewright.ir.functions import REDUCTIONS
from tilewright.ir.graph import Graph, Node
from tilewright.ir.loops import Loops
from tilewright.ir.nest import Nest
from tilewright.schedules.loops.form import form_of

from .fuse_epilogues import contraction_in, is_open
from .inlining import inline, is_copy

_TRAFFIC, _ROW_TRAFFIC = 6, 16
"""The operations that storing an element and loading it again are worth, and the passes over a row that follow."""
_MAX_NODES, _MAX_DEPTH, _MAX_INPUTS, _MAX_SPEC = 160, 50, 16, 3000


def fuse_elementwise(graph: Graph) -> Graph:
    """What could become a contraction's epilogue is only fused into what still could."""
    return _until_settled(graph, keeps_epilogues=True)


def fuse_loops(graph: Graph) -> Graph:
    return _until_settled(graph, keeps_epilogues=False)


def _until_settled(graph: Graph, keeps_epilogues: bool) -> Graph:
    """When a node's readers fuse with each other, it has one left, into which it may fuse in turn."""
    refused: set[object] = set()
    while (fused := graph.rewrite(partial(_fuse, keeps_epilogues, refused))) is not graph:
        graph = fused
    return graph


def _fuse(keeps_epilogues: bool, refused: set[object], node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
    for producer in dict.fromkeys(node.inputs):
        reader, inner = node.workload, producer.workload
        if not isinstance(reader, Loops) or not isinstance(inner, Loops) or producer not in node.inputs:
            continue
        is_free = is_copy(producer) or inner.nest.value.op == "constant"
        finishes = keeps_epilogues and not is_free and contraction_in(producer, is_sole) is not None
        if finishes and any(map(is_open, filter(is_sole, node.inputs))):
            continue  # One nest cannot finish two contractions.
        attempt = (reader, inner, node.inputs.index(producer), finishes)
        if not (is_free or is_sole(producer)) or attempt in refused:
            continue
        fused = _try(node, producer, finishes)
        saving = producer.size * (_ROW_TRAFFIC if inner.nest.value.reduces else _TRAFFIC)
        if fused and (is_free or _work(fused) <= _work(node) + _work(producer) + saving):
            if fused in producer.inputs:
                return fused
            node = fused
        else:
            refused.add(attempt)
    return node


def _try(node: Node, producer: Node, finishes: bool) -> Node | None:
    formula = Formula.of(node)
    if not formula or len(node.inputs) + len(producer.inputs) > _MAX_INPUTS:
        return None
    assert isinstance(producer.workload, Loops)
    other = producer.workload.nest.value
    if formula.value.depth + other.depth > _MAX_DEPTH or len(nodes(formula.value, other)) > _MAX_NODES:
        return None
    fused = inline(
        formula, producer, lambda reader, x: not finishes or (reader.is_in_place(x) and not reader.value.reduces)
    )
    if not fused or len({each.operand for each in loads(fused.value)}) > _MAX_INPUTS:
        return None
    new = fused.node()
    return new if new in producer.inputs or len(str(new.workload)) <= _MAX_SPEC else None


def _work(node: Node) -> float:
    return _nest_work(node.workload.nest) if isinstance(node.workload, Loops) else 0


@lru_cache(maxsize=1024)
def _nest_work(nest: Nest) -> float:
    """Operations as the generator places them: only what holds a reduction is taken out of inner loops."""
    form = form_of(nest)

    def times(node: Expr) -> int:
        own = {*node.axes, *(node.detail if node.op in REDUCTIONS else ())}
        deepest = max((place for place, each in enumerate(nest.axes) if each in own), default=-1)
        is_hoisted = node.reduces or not own <= set(nest.axes) or not own
        return math.prod(each.extent for each in own.union(nest.axes[: deepest + 1] if is_hoisted else nest.axes))

    computed = nodes(nest.value, children=lambda node: () if node in form.kept.values() else form.parts(node))
    return sum(cost(node) * times(node) for node in computed if node not in form.kept.values())
