"""Fuse loop nests into their readers, wherever that saves more in memory traffic than it repeats in arithmetic."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, cost, loads, nodes
from tilewright.ir.formula import Formula
from tilewright.ir.functions import REDUCTIONS
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import affine
from tilewright.ir.loops import Loops
from tilewright.ir.nest import Nest
from tilewright.ir.sizes import typical
from tilewright.schedules.loops.form import form_of

from .fuse_epilogues import contraction_in, is_open
from .inlining import inline, is_copy
from .repeats import remembered

_TRAFFIC = 6
"""Storing an element and loading it again costs as much as this many operations."""
_ROW_TRAFFIC = 16
"""The same cost for the result of a nest with reductions, which also stands for the further passes over its rows."""

# These limits on a fused nest keep its compile time and its spec short.
_MAX_NODES = 160
_MAX_DEPTH = 50
_MAX_INPUTS = 16
_MAX_SPEC = 3000


def fuse_elementwise(graph: Graph) -> Graph:
    """Fuse loop nests, but never so that a nest which could be a contraction's epilogue no longer can."""
    return _until_settled(graph, keeps_epilogues=True)


def fuse_loops(graph: Graph) -> Graph:
    """At fixed sizes this also fuses the parts of a concatenation, and what is assigned to a slice."""
    return _until_settled(graph, keeps_epilogues=False)


def _until_settled(graph: Graph, keeps_epilogues: bool) -> Graph:
    """Fuse until nothing changes. Once a node's readers have fused into one, the node may fuse into that in turn."""
    refused: set[object] = set()
    while (fused := graph.rewrite(partial(_fuse, keeps_epilogues, refused))) is not graph:
        graph = fused
    return graph


def _fuse(keeps_epilogues: bool, refused: set[object], node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
    """Fuse into a node each of its producers that is worth it. `refused` remembers the attempts that were not."""
    for producer in dict.fromkeys(node.inputs):
        reader, inner = node.workload, producer.workload
        if not isinstance(reader, Loops) or not isinstance(inner, Loops) or producer not in node.inputs:
            continue
        # A copy or a constant costs nothing to repeat, so it may fuse into any number of readers.
        is_free = is_copy(producer) or inner.nest.value.op == "constant" or _is_counting(inner)
        finishes = keeps_epilogues and not is_free and _finishes(producer, is_sole)
        if finishes and any(map(is_open, filter(is_sole, node.inputs))):
            continue  # One nest cannot finish two contractions.
        attempt = (reader, inner, node.inputs.index(producer), finishes)
        if not (is_free or is_sole(producer)) or attempt in refused:
            continue
        saving = typical(producer.size) * (_ROW_TRAFFIC if inner.nest.value.reduces else _TRAFFIC)
        options = finishes, not (keeps_epilogues or reader.symbols or inner.symbols)
        fused = remembered((_try, options), [node, producer], partial(_try, node, producer, *options))
        if fused and (is_free or _work(fused) <= _work(node) + _work(producer) + saving):
            if fused in producer.inputs:
                return fused
            node = fused
        else:
            refused.add(attempt)
    return node


def _finishes(node: Node, is_sole: Callable[[Node], bool]) -> bool:
    """Whether a nest could be the epilogue of a contraction that it reads."""
    sources = [each for each in node.inputs if is_sole(each) and is_open(each)]
    if not sources:
        return False
    return bool(remembered(_finishes, [node, *sources], lambda: node if contraction_in(node, is_sole) else None))


def _is_counting(workload: Loops) -> bool:
    """Whether it gives evenly spaced numbers that depend on sizes. At a fixed shape they would be a constant."""
    value = workload.nest.value
    return bool(workload.symbols) and value.dtype == INT64 and affine(value).is_plain


def _try(node: Node, producer: Node, finishes: bool, across_borders: bool) -> Node | None:
    """Inline a producer within the limits. If it `finishes` a contraction, the result must stay elementwise in it."""
    formula = Formula.of(node)
    if not formula or len(node.inputs) + len(producer.inputs) > _MAX_INPUTS:
        return None
    assert isinstance(producer.workload, Loops)
    other = producer.workload.nest.value
    if formula.value.depth + other.depth > _MAX_DEPTH or len(nodes(formula.value, other)) > _MAX_NODES:
        return None

    def may_inline(reader: Formula, element: Expr) -> bool:
        return not finishes or (reader.is_in_place(element) and not reader.value.reduces)

    fused = inline(formula, producer, may_inline, across_borders)
    if not fused or len({each.operand for each in loads(fused.value)}) > _MAX_INPUTS:
        return None
    new = fused.node()
    return new if new in producer.inputs or len(str(new.workload)) <= _MAX_SPEC else None


def _work(node: Node) -> float:
    return _nest_work(node.workload.typical.nest) if isinstance(node.workload, Loops) else 0


@lru_cache(maxsize=1024)
def _nest_work(nest: Nest) -> float:
    """Count a nest's operations as the generator places them, which hoists only the nodes that hold a reduction."""
    form = form_of(nest)

    def times(node: Expr) -> int:
        own = {*node.axes, *(node.detail if node.op in REDUCTIONS else ())}
        deepest = max((place for place, each in enumerate(nest.axes) if each in own), default=-1)
        is_hoisted = node.reduces or not own <= set(nest.axes) or not own
        enclosing = nest.axes[: deepest + 1] if is_hoisted else nest.axes
        return math.prod(each.extent for each in own.union(enclosing))

    def is_free(node: Expr) -> bool:
        return node in form.kept.values() or form.is_settled(node)

    computed = nodes(nest.value, children=lambda node: () if is_free(node) else form.parts(node))
    return sum(cost(node) * times(node) for node in computed if not is_free(node))
