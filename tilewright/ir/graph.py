"""The graph: workloads applied to flat arrays.

A workload reads each input in its own operand's shape, so reshaping is no operation. Everything that is not a
contraction, an attention or a normalisation is a loop nest. Loops and branches lie flat in it too: see `control.py`.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .control import Control, Measure
from .errors import GraphError
from .node import Node, Tensor, ancestry
from .ordering import Order, order_of
from .sizes import Dim, Symbol, symbols_in, value_of

__all__ = ["Check", "Graph", "Node", "Tensor", "ancestry"]


@dataclass(frozen=True)
class Check:
    """One bool, which is true if the inputs are such that the results would mean nothing."""

    failed: Node
    message: str


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    checks: tuple[Check, ...] = ()
    updates: Mapping[str, Tensor] = field(default_factory=dict)
    """The new value of each input that a call changes in place."""

    @property
    def roots(self) -> list[Node]:
        results = (*self.outputs.values(), *self.updates.values())
        return [*(check.failed for check in self.checks), *(tensor.node for tensor in results)]

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that a call gives through its inputs' shapes, in the order in which a program takes them."""
        return tuple(sorted(symbols_in(*(size for x in self.inputs.values() for size in x.shape)), key=str))

    @property
    def measures(self) -> list[Measure]:
        """The sizes that follow from values, in the order in which a call finds them."""
        return [check.failed.workload for check in self.checks if isinstance(check.failed.workload, Measure)]

    @property
    def has_varying_sizes(self) -> bool:
        return bool(self.symbols or self.measures)

    @cached_property
    def order(self) -> Order:
        return order_of(list(ancestry(self.roots)))

    @property
    def nodes(self) -> Sequence[Node]:
        """Those that a result or a check needs, in the order in which they are computed. The rest is dead."""
        return self.order.nodes

    @property
    def steps(self) -> list[Node]:
        """The nodes that kernels compute."""
        return [node for node in self.nodes if node.is_step]

    @property
    def controls(self) -> list[Control]:
        return [node.workload for node in self.nodes if isinstance(node.workload, Control)]

    def runs(self, node: Node) -> Dim:
        """How often a call computes a node. A loop whose length follows from values counts once."""
        return math.prod(loop.trips for loop in self.order.loops_around(node))

    @cached_property
    def users(self) -> Counter[Node]:
        """How many nodes read each one. Being a result or a check counts too.

        A loop reads what lies outside it again and again. That counts as two readers, so no pass moves it inside.
        """
        readings = (each for node in self.nodes for each in set(node.inputs))
        return Counter([*self.roots, *readings, *self.order.held_until])

    def at(self, values: Mapping[str, int]) -> "Graph":
        """The same steps at fixed sizes, given each symbol's value by name. A step without results is left out."""
        new: dict[Node, Node] = {}
        for node in (*(x.node for x in self.inputs.values()), *self.nodes):
            size, workload = value_of(node.size, values), node.workload
            if not workload:
                new.setdefault(node, node if size == node.size else Node(size, node.dtype))
            elif not size:
                new[node] = Node.constant(np.empty(0, node.dtype.numpy))
            else:
                own = {each.name: value_of(node.sized(each.size), values) for each in workload.symbols}
                new[node] = Node.of(workload.at(own), *(new[each] for each in node.inputs))

        def fixed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {x: Tensor(new[t.node], tuple(value_of(n, values) for n in t.shape)) for x, t in tensors.items()}

        checks = tuple(Check(new[check.failed], check.message) for check in self.checks)
        return Graph(fixed(self.inputs), fixed(self.outputs), checks, fixed(self.updates))

    def rewrite(self, change: Callable[[Node, Callable[[Node], bool]], Node | None]) -> "Graph":
        """Pass each of `steps` through `change`, which sees it with its inputs already changed, and may replace it.

        It is also given a test for whether a node has only one reader.
        """
        new: dict[Node, Node] = {}
        users = Counter[Node]()
        for node in self.nodes:
            inputs = tuple(new[each] for each in node.inputs)
            current = node if inputs == node.inputs else replace(node, inputs=inputs)
            changed = change(current, lambda each: users[each] <= 1) if node.is_step else None
            if changed and (changed.size, changed.dtype) != (node.size, node.dtype):
                raise GraphError(f"a pass changed the result of {node.workload}")
            new[node] = changed or current
            users[new[node]] += self.users[node]
            # A replacement may read what lay further up, beside those that still read it.
            users.update(
                each for each in set(new[node].inputs) - set(inputs) if not self._hands_on(inputs, each, users)
            )
        return self if all(new[root] is root for root in self.roots) else self.with_roots(new)

    def with_roots(self, new: Mapping[Node, Node]) -> "Graph":
        """The graph that has these nodes in place of its results and its checks."""
        outputs, updates = (
            {name: replace(x, node=new[x.node]) for name, x in results.items()}
            for results in (self.outputs, self.updates)
        )
        return Graph(self.inputs, outputs, tuple(Check(new[x.failed], x.message) for x in self.checks), updates)

    @staticmethod
    def _hands_on(absorbed: Sequence[Node], node: Node, users: Counter[Node]) -> bool:
        """Whether one of the nodes that a step took into itself was a reader of `node`, and now is dead."""
        return any(node in each.inputs and users[each] <= 1 for each in absorbed)

    @cached_property
    def labels(self) -> dict[Node, str]:
        constants = (node for node in self.nodes if node.value is not None)
        return (
            {node: f"%{number}" for number, node in enumerate(each for each in self.nodes if each.workload)}
            | {node: f"#{number}" for number, node in enumerate(constants)}
            | {tensor.node: f"@{number}" for number, tensor in enumerate(self.inputs.values())}
        )

    @property
    def digest(self) -> str:
        """It covers what is computed, but not names or the constants' values, which do not change the speed."""
        return hashlib.sha256("\n".join(self._lines()).encode()).hexdigest()[:32]

    def __str__(self) -> str:
        labels = self.labels
        lines = [f"{labels[x.node]} = input {name!r}: {x}" for name, x in self.inputs.items()]
        lines += self._lines()
        lines += [f"check {labels[check.failed]}: {check.message!r}" for check in self.checks]
        lines += [f"update {name!r} = {labels[x.node]}" for name, x in self.updates.items()]
        return "\n".join([*lines, *(f"output {name!r}: {x} = {labels[x.node]}" for name, x in self.outputs.items())])

    def _lines(self) -> Iterator[str]:
        for node in self.nodes:
            if node.workload:
                arguments = [*(self.labels[each] for each in node.inputs), *map(str, node.sizes)]
                indent = "  " * len(self.order.loops_around(node))
                yield f"{indent}{self.labels[node]} = {node.workload} ({', '.join(arguments)})"
            elif node.value is not None:
                yield f"{self.labels[node]} = constant {node.dtype}[{node.size}]"
