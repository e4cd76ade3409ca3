"""Compute at compile time what does not depend on the inputs."""

from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError
from tilewright.ir.formula import Formula
from tilewright.ir.graph import Graph, Node
from tilewright.ir.interpreter import MAX_FOLDED, constant_value
from tilewright.ir.loops import Loops

from .inlining import is_copy

_SMALL = 4096

_derived: MutableMapping[Node, MutableMapping[Hashable, Node]] = WeakKeyDictionary()


def derived(source: Node, recipe: Hashable, make: Callable[[], Array]) -> Node:
    """A constant made from another. It is made only once for as long as some graph holds it."""
    known = _derived.setdefault(source, WeakValueDictionary())
    return known.get(recipe) or known.setdefault(recipe, Node.constant(make()))


def fold_constants(graph: Graph) -> Graph:
    """A fill or a broadcast stays a formula, which its readers then take in."""
    return _fold(graph, keeps_broadcasts=True)


def fold_leftovers(graph: Graph) -> Graph:
    """Now a small fill or broadcast that nothing took in is stored."""
    return _fold(graph, keeps_broadcasts=False)


def _fold(graph: Graph, keeps_broadcasts: bool) -> Graph:
    fixed: set[Node] = set()

    def fold(node: Node, _: object) -> Node | None:
        varies = bool(node.workload and node.workload.symbols)
        if varies or not all(each.value is not None or each in fixed for each in node.inputs):
            is_simpler = any(each.value is not None and each.size == 1 for each in node.inputs)
            return formula.node() if is_simpler and (formula := Formula.of(node)) else None
        points = node.workload.nest.points if isinstance(node.workload, Loops) else node.size
        is_spread = isinstance(node.workload, Loops) and (is_copy(node) or node.workload.nest.value.op == "constant")
        small = 1 if keeps_broadcasts and is_spread else _SMALL
        is_larger = node.size > max(small, sum(each.size for each in node.inputs))
        if is_larger or (small == 1 and fixed.intersection(node.inputs)) or points > MAX_FOLDED:
            fixed.update([node] * (points <= MAX_FOLDED))
            return None
        recipe = node.workload, *node.inputs[1:]
        is_lasting = node.inputs and node.inputs[0].value is not None and node.inputs[0] not in node.inputs[1:]
        return derived(node.inputs[0] if is_lasting else node, recipe, lambda: np.asarray(constant_value(node)))

    graph = graph.rewrite(fold)
    for check in graph.checks:
        if check.failed.value is not None and check.failed.value.any():
            raise GraphError(check.message)
    return replace(graph, checks=tuple(check for check in graph.checks if check.failed.value is None))
