"""Which nodes of a graph lie in the same memory, and for how long each such buffer is needed.

A loop's state stays in one buffer from its first value to its result, unless an old value is still to be read when the
new one is written. Then the new one is copied there at the end of the turn. An input that the call updates is
such state too, and a scatter works in place by the same rule.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.control import Carry, Measure, Repeat, Result
from tilewright.ir.expr import loads
from tilewright.ir.formula import position_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import offset
from tilewright.ir.loops import Loops

from .arena import Lifetime

_NEVER = -1


@dataclass(frozen=True)
class Spare:
    """A buffer that holds an array's next value while the state that it lies in is overwritten."""

    carry: Node


@dataclass(frozen=True)
class Move:
    source: Node | Spare
    destination: Node | Spare
    nbytes: int


class Buffers:
    def __init__(self, graph: Graph, outside: Collection[Node]) -> None:
        """`outside` are the nodes that the caller gives memory for. Neither they nor constants are overwritten."""
        self.lifetimes: dict[Hashable, Lifetime] = {}
        """Of each buffer in the arena, by the node that is first to lie in it. Times count the graph's `nodes`."""
        self.moves = defaultdict[Node, list[Move]](list)
        """The copies that each `Carry` and each `Repeat` makes."""
        self._graph, self._owners = graph, dict[Node, Node]()
        updates = [(graph.inputs[name].node, new.node) for name, new in graph.updates.items()]
        self._times = {node: time for time, node in enumerate(graph.nodes)}
        self._last_reads = self._find_last_reads() | {new: len(graph.nodes) for _, new in updates}
        self._next_values = {carry: new for node in graph.nodes for carry, new in _turns(node)}
        self._states = {new: carry for carry, new in self._next_values.items() if new is not carry}
        self._states |= {new: old for old, new in updates}
        # A call that fails must change no input, so each counts as needed until after the last check.
        after_checks = max((self._times[check.failed] + 1 for check in graph.checks), default=_NEVER)
        self._busy_until = {old: max(self._last_reads.get(old, _NEVER), after_checks) for old, _ in updates}
        """For each buffer that is ours to write, the last time at which its present value is needed."""
        for node in graph.nodes:
            if isinstance(node.workload, Repeat):
                self.moves[node] = self._stores(_turns(node), self._times[node])
            elif node.workload and node not in outside and not isinstance(node.workload, Measure):
                self._lay(node, self._host_of(node) or node)
        self.last_moves = self._stores(updates, len(graph.nodes))
        """The copies that end the call."""

    def owner(self, node: Node) -> Node:
        """The node that names the memory in which this one lies."""
        return self._owners.get(node, node)

    def _find_last_reads(self) -> dict[Node, int]:
        last = dict(self._times)
        for node, time in self._times.items():
            read = node.inputs[node.workload.carried :] if isinstance(node.workload, Repeat) else node.inputs
            last |= dict.fromkeys(read, time)
        return last | {x: max(last[x], self._times[end]) for x, end in self._graph.order.held_until.items()}

    def _host_of(self, node: Node) -> Node | None:
        """An earlier node whose memory this one may take."""
        workload, time = node.workload, self._times[node]
        assert workload
        if isinstance(workload, Result):
            return node.inputs[0].inputs[workload.place]
        if isinstance(workload, Carry):
            first = node.inputs[0] if node.inputs else None
            if first and not (self._next_values[node] is node or self._is_free(first, time + 1)):
                self.moves[node].append(Move(first, node, node.nbytes))
                return None
            return first
        if workload.overwritable and (old := node.named[workload.overwritable.name]).size == node.size:
            is_read_once = list(map(self.owner, node.inputs)).count(self.owner(old)) == 1
            if is_read_once and self._is_free(old, time + 1):
                return old
        if not (state := self._states.get(node)):
            return None
        return state if self._is_free(state, time + 1 if self._works_in_place(node, state) else time) else None

    def _works_in_place(self, node: Node, state: Node) -> bool:
        """Whether a step reads each element of a buffer only for the result that would take its place."""
        if not isinstance(node.workload, Loops) or (nest := node.workload.nest).value.reduces:
            return False
        own, named = position_of(nest.axes), node.named
        read = (x for x in loads(nest.value) if self.owner(named[x.name]) is self.owner(state))
        return all(offset(x) == own and x.dtype == node.dtype for x in read)

    def _is_free(self, node: Node, time: int) -> bool:
        """Whether a node's memory is ours to write, and nothing reads it from this time on."""
        owner = self.owner(node)
        return owner in self._busy_until and self._busy_until[owner] < time

    def _lay(self, node: Node, host: Node) -> None:
        owner = self._owners[node] = self.owner(host)
        if owner is node:
            self.lifetimes[node] = Lifetime(self._times[node], self._times[node], node.nbytes)
        if owner is node or owner in self._busy_until:
            self._busy_until[owner] = max(self._busy_until.get(owner, 0), self._last_reads[node])
            self._keep(owner, self._last_reads[node])

    def _keep(self, owner: Node, time: int) -> None:
        if life := self.lifetimes.get(owner):
            self.lifetimes[owner] = replace(life, last=max(life.last, time))

    def _stores(self, pairs: Sequence[tuple[Node, Node]], time: int) -> list[Move]:
        """The copies that give each array of some state its new value, all as if at once."""
        moved = [(carry, new) for carry, new in pairs if self.owner(carry) is not self.owner(new)]
        overwritten = {self.owner(carry) for carry, _ in moved}
        saving, storing = [], []
        for carry, new in moved:
            source = Spare(carry) if self.owner(new) in overwritten else new
            if isinstance(source, Spare):
                self.lifetimes[source] = Lifetime(time, time, new.nbytes)
                saving.append(Move(new, source, new.nbytes))
            storing.append(Move(source, carry, new.nbytes))
        for carry, _ in pairs:
            self._keep(self.owner(carry), time)
        return saving + storing


def _turns(node: Node) -> list[tuple[Node, Node]]:
    """For a loop's `Repeat`, each `Carry` with its next value."""
    count = node.workload.carried if isinstance(node.workload, Repeat) else 0
    return list(zip(node.inputs[:count], node.inputs[count : 2 * count], strict=True))
