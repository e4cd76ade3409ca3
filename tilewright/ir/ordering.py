"""The order in which a graph's nodes are computed, and the loops that each of them lies in."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .control import Carry, Loop, Measure, Repeat, Result
from .node import Node
from .sizes import Symbol, symbols_in


@dataclass(frozen=True)
class Order:
    nodes: Sequence[Node]
    """Each loop is one run of them: its `Carry` nodes, its body, its `Repeat`, and its `Result` nodes."""
    enclosing: Mapping[Node, tuple[Loop, ...]] = field(default_factory=dict)
    """The loops that compute a node in each turn, outermost first. A loop's own `Carry` nodes come before it."""
    held_until: Mapping[Node, Node] = field(default_factory=dict)
    """For each node that a loop reads from outside itself, the `Repeat` of the last such loop."""

    def loops_around(self, node: Node) -> tuple[Loop, ...]:
        return self.enclosing.get(node, ())


def order_of(nodes: Sequence[Node]) -> Order:
    """`nodes` come after their inputs. They keep that order, except that each loop is gathered where it ends."""
    ends = {node.workload.loop: node for node in nodes if isinstance(node.workload, Repeat)}
    if not ends:
        return Order(nodes)
    scopes, members, results = _scopes(nodes), defaultdict[Loop | None, list[Node]](list), defaultdict(list)
    for node in nodes:
        if isinstance(node.workload, Result):
            results[node.inputs[0]].append(node)
        elif not isinstance(node.workload, Carry):
            members[max(scopes[node], key=lambda loop: loop.number, default=None)].append(node)

    def run(loops: tuple[Loop, ...]) -> Iterator[tuple[Node, tuple[Loop, ...]]]:
        for node in members[loops[-1] if loops else None]:
            if isinstance(end := node.workload, Repeat):
                yield from ((each, loops) for each in node.inputs[: end.carried])
                yield from run((*loops, end.loop))
                yield node, (*loops, end.loop)
                yield from ((each, loops) for each in results[node])
            else:
                yield node, loops

    enclosing = dict(run(()))
    held_until = {}
    for node, loops in enclosing.items():
        for each in node.inputs:
            # An input that is made outside some of a node's loops is read again in each of their turns. A `Carry` comes
            # before its loop, but counts as made in it.
            shared_loops = len(enclosing[each]) + (1 if isinstance(each.workload, Carry) else 0)
            if len(loops) > shared_loops:
                held_until[each] = ends[loops[shared_loops]]
    return Order(list(enclosing), enclosing, held_until)


def _scopes(nodes: Sequence[Node]) -> dict[Node, frozenset[Loop]]:
    """The loops on whose state each node depends, through its inputs or through a size that was measured."""
    scopes: dict[Node, frozenset[Loop]] = {}
    measured: dict[Symbol, frozenset[Loop]] = {}
    for node in nodes:
        workload = node.workload
        symbols = symbols_in(*node.sizes) if node.sizes or not workload else workload.symbols
        scope = frozenset[Loop]().union(*map(scopes.__getitem__, node.inputs), *(measured.get(x, ()) for x in symbols))
        if isinstance(workload, Carry):
            scope |= {workload.loop}
        elif isinstance(workload, Repeat):
            scope -= {workload.loop}
            measured = {symbol: own - {workload.loop} for symbol, own in measured.items()}
        elif isinstance(workload, Measure):
            measured[workload.symbol] = scope
        scopes[node] = scope
    return scopes
