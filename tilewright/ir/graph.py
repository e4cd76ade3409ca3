"""The graph: workloads applied to flat arrays.

A workload reads each input in its own operand's shape, so reshaping is no operation. Everything that is not a
contraction, an attention or a normalisation is a loop nest.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .dtypes import Array, DType, stored_dtype_of
from .errors import GraphError
from .operand import Operand, Role
from .sizes import Dim, Symbol, greatest, least, symbols_in, value_of
from .workload import Workload

MAX_BYTES = 2**46


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A flat array: an input, a constant with a `value`, or the result of a `workload` on other nodes."""

    size: int
    dtype: DType
    workload: Workload | None = None
    inputs: tuple["Node", ...] = ()
    value: Array | None = None
    sizes: tuple[Dim, ...] = ()
    """The values of a generic workload's symbols. Until the last pass there are none: workloads use the graph's own."""
    threads: int | None = None
    """The most threads for this step, if a plan gives it fewer than the model has. It is set after the passes."""

    def __post_init__(self) -> None:
        if least(self.nbytes) > MAX_BYTES:
            raise GraphError(f"an array of {self.size:,} elements is too large for any machine's memory")
        wanted = [(self.sized(each.size), each.dtype) for each in self.workload.inputs] if self.workload else []
        if (given := [(each.size, each.dtype) for each in self.inputs]) != wanted:
            listed = ", ".join(f"{size} of {dtype}" for size, dtype in given)
            raise GraphError(f"{self.workload} cannot take {listed or 'nothing'}")

    @staticmethod
    def of(workload: Workload, *inputs: "Node") -> "Node":
        return Node(workload.output.size, workload.output.dtype, workload, inputs)

    @staticmethod
    def constant(array: Array) -> "Node":
        if (dtype := stored_dtype_of(array)) is None:
            raise GraphError(f"arrays of {array.dtype} are not supported")
        return Node(array.size, dtype, value=np.require(array, dtype.numpy, ["C", "A"]).reshape(-1))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def sized(self, size: Dim) -> Dim:
        """Express a size of its workload in the graph's symbols."""
        if not self.sizes or not self.workload:
            return size
        return value_of(size, {each.name: x for each, x in zip(self.workload.symbols, self.sizes, strict=True)})

    @property
    def weights(self) -> "Node | None":
        """The input that its workload multiplies by, if it has one."""
        operands = self.workload.inputs if self.workload else ()
        return next((node for x, node in zip(operands, self.inputs, strict=True) if x.role is Role.WEIGHTS), None)

    @property
    def named(self) -> dict[str, "Node"]:
        """Its inputs, by their operands' names."""
        return {
            x.name: node for x, node in zip(self.workload.inputs if self.workload else (), self.inputs, strict=True)
        }


@dataclass(frozen=True)
class Tensor:
    node: Node
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if math.prod(self.shape) != self.node.size or min(map(greatest, self.shape), default=0) < 0:
            raise GraphError(f"{self.node.size} elements cannot have the shape {self.shape}")

    @staticmethod
    def input(shape: Sequence[int], dtype: DType) -> "Tensor":
        return Tensor(Node(math.prod(shape), dtype), tuple(shape))

    @staticmethod
    def constant(array: Array) -> "Tensor":
        return Tensor(Node.constant(array), array.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def operand(self, name: str) -> Operand:
        return Operand(name, self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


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

    @property
    def roots(self) -> list[Node]:
        return [*(check.failed for check in self.checks), *(tensor.node for tensor in self.outputs.values())]

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that a call gives through its inputs' shapes, in the order in which a program takes them."""
        return tuple(sorted(symbols_in(*(size for x in self.inputs.values() for size in x.shape)), key=str))

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that a result or a check needs, in an order in which they can be computed. The rest is dead."""
        return list(ancestry(self.roots))

    @property
    def steps(self) -> list[Node]:
        return [node for node in self.nodes if node.workload]

    @cached_property
    def users(self) -> Counter[Node]:
        """How many nodes read each one. Being a result or a check counts too."""
        return Counter([*self.roots, *(each for node in self.nodes for each in set(node.inputs))])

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
        return Graph(fixed(self.inputs), fixed(self.outputs), checks)

    def rewrite(self, change: Callable[[Node, Callable[[Node], bool]], Node | None]) -> "Graph":
        """Pass each step through `change`, which sees it with its inputs already changed, and may replace it.

        It is also given a test for whether a node has only one reader.
        """
        new: dict[Node, Node] = {}
        users = Counter[Node]()
        for node in self.nodes:
            inputs = tuple(new[each] for each in node.inputs)
            current = node if inputs == node.inputs else replace(node, inputs=inputs)
            changed = change(current, lambda each: users[each] <= 1) if node.workload else None
            if changed and (changed.size, changed.dtype) != (node.size, node.dtype):
                raise GraphError(f"a pass changed the result of {node.workload}")
            new[node] = changed or current
            users[new[node]] += self.users[node]
            # A replacement may read what lay further up, beside those that still read it.
            users.update(
                each for each in set(new[node].inputs) - set(inputs) if not self._hands_on(inputs, each, users)
            )
        if all(new[root] is root for root in self.roots):
            return self
        outputs = {name: Tensor(new[tensor.node], tensor.shape) for name, tensor in self.outputs.items()}
        return Graph(self.inputs, outputs, tuple(Check(new[check.failed], check.message) for check in self.checks))

    @staticmethod
    def _hands_on(absorbed: Sequence[Node], node: Node, users: Counter[Node]) -> bool:
        """Whether one of the nodes that a step took into itself was a reader of `node`, and now is dead."""
        return any(node in each.inputs and users[each] <= 1 for each in absorbed)

    @cached_property
    def labels(self) -> dict[Node, str]:
        constants = (node for node in self.nodes if node.value is not None)
        return (
            {node: f"%{number}" for number, node in enumerate(self.steps)}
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
        return "\n".join([*lines, *(f"output {name!r}: {x} = {labels[x.node]}" for name, x in self.outputs.items())])

    def _lines(self) -> Iterator[str]:
        for node in self.nodes:
            if node.workload:
                arguments = [*(self.labels[each] for each in node.inputs), *map(str, node.sizes)]
                yield f"{self.labels[node]} = {node.workload} ({', '.join(arguments)})"
            elif node.value is not None:
                yield f"{self.labels[node]} = constant {node.dtype}[{node.size}]"


def ancestry(roots: Iterable[Node], is_known: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Each node once, after its inputs. It keeps its own stack, since a graph may be thousands deep."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen and not is_known(node):
            seen.add(node)
            stack += [(node, True), *((each, False) for each in reversed(node.inputs))]
