"""Sharing a captured graph between compiled models and PyTorch.

Models and PyTorch's operators take turns. Each node goes into the earliest model after everything that it needs. A
view that leaves a model is made again by PyTorch, so that it shares memory just as it would have.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.graph import Check, Graph, Tensor

from ..ops.movement import transpose
from . import arithmetic, arrays, layers  # noqa: F401  Each fills the table of translators.
from .call import as_array, as_tensor, stand_in, translate
from .capture import is_mutation, is_view

_NO_WORK = (torch.ops.aten.copy_.default,)
"""It writes a changed input back."""


@dataclass
class _Part:
    values: dict[Any, Any] = field(default_factory=dict)
    inputs: dict[Any, Tensor] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    results: dict[Any, None] = field(default_factory=dict)


class Partition:
    def __init__(self, captured: Any, weights: Mapping[int, Any]) -> None:
        """`weights` are the arguments that count as constants, by position."""
        self._captured, self._arguments = captured, captured.graph.find_nodes(op="placeholder")
        attributes = {x: operator.attrgetter(x.target)(captured) for x in captured.graph.find_nodes(op="get_attr")}
        self._fixed = attributes | {self._arguments[place]: each for place, each in weights.items()}
        self._constants: dict[Any, Tensor] = {}
        self._parts = defaultdict[int, _Part](_Part)
        self._turns: dict[Any, int] = {}
        """Model `n` runs in turn `2n`, and PyTorch in the odd turns."""
        self._views: set[Any] = set()
        self.reasons: dict[str, None] = {}
        """What stays with PyTorch."""
        self._latest = -1
        for node in captured.graph.nodes:
            if node.op == "call_function":
                self._place(node)

    def assemble(self, build: Callable[[Graph], Callable[..., Any]]) -> Callable[..., Sequence[Any]]:
        """A function of the captured graph's arguments. `build` compiles each model."""
        kept = [node for node, turn in self._turns.items() if turn % 2 and node not in self._views]
        for node in (*kept, self._captured.graph.output_node(), *(x for p in self._parts.values() for x in p.inputs)):
            for needed in node.all_input_nodes if node in kept or node.op == "output" else [node]:
                self._request(needed)
        host = torch.fx.Graph()
        made = {
            node: host.node_copy(node) for node in self._captured.graph.nodes if node.op in ("placeholder", "get_attr")
        }

        def materialise(node: Any) -> Any:
            if node not in made:
                made[node] = host.node_copy(node, materialise)
            return made[node]

        for turn in range(-1, max(self._turns.values(), default=0) + 1):
            if turn in self._parts and (part := self._parts[turn]).results:
                inputs, run = _compiled(part, build)
                results = host.call_function(run, tuple(map(materialise, inputs)))
                made |= {x: host.call_function(operator.getitem, (results, at)) for at, x in enumerate(part.results)}
            for node in kept:
                if self._turns[node] == turn and node.target not in _NO_WORK:
                    materialise(node)
        outputs = torch.fx.node.map_arg(self._captured.graph.output_node().args[0], materialise)
        for node in kept:
            materialise(node)
        host.output(outputs)
        function: Callable[..., Sequence[Any]] = torch.fx.GraphModule(self._captured, host).forward
        return function

    def _place(self, node: Any) -> None:
        ready = max((self._turns.get(each, -1) for each in node.all_input_nodes), default=-1)
        if node.target is operator.getitem:
            self._turns[node] = ready
            self._views.update([node] * (node.args[0] in self._views))
            return
        if is_mutation(node) and node.target not in _NO_WORK:
            raise UnsupportedError(f"{node.target}, which changes a tensor in place")
        if "as_strided" in str(node.target):
            raise UnsupportedError(f"{node.target.overloadpacket}, which depends on how tensors lie in memory")
        if is_view(node):
            self._turns[node] = ready
            self._views.add(node)
            return
        turn = ready + ready % 2
        try:
            part = self._parts[turn]
            part.values[node] = translate(node, lambda each: self._value(each, turn), part.checks)
        except UnsupportedError as error:
            self.reasons |= {} if node.target in _NO_WORK else {str(error): None}
            # They keep their order, since some draw random numbers.
            turn = self._latest = max(self._latest, ready | 1)
        self._turns[node] = turn

    def _value(self, node: Any, turn: int) -> Any:
        part = self._parts[turn]
        if node in self._fixed:
            if node not in self._constants:
                stand_in(self._fixed[node])
                self._constants[node] = Tensor.constant(as_array(self._fixed[node]))
            return self._constants[node]
        if node not in part.values:
            if node in self._views or (node.target is operator.getitem and self._turns[node] == turn):
                part.values[node] = translate(node, lambda each: self._value(each, turn), part.checks)
            else:
                example = node.meta.get("val")
                shaped = stand_in(example)
                order = _memory_order(example)
                part.inputs[node] = stored = Tensor(shaped.node, tuple(shaped.shape[axis] for axis in order))
                part.values[node] = transpose(stored, _inverse(order))
        return part.values[node]

    def _request(self, node: Any) -> None:
        while node in self._views:
            node = node.args[0]
        if (turn := self._turns.get(node, -1)) % 2 == 0:
            self._value(node, turn)
            self._parts[turn].results[node] = None


def _compiled(part: _Part, build: Callable[[Graph], Callable[..., Any]]) -> tuple[list[Any], Callable[..., Any]]:
    """The nodes that a model reads, and a function of their tensors. Each tensor lies as PyTorch would have it."""
    orders = [_memory_order(node.meta["val"]) for node in part.results]
    outputs = {x.name: transpose(part.values[x], order) for x, order in zip(part.results, orders, strict=True)}
    needed = set(Graph({}, outputs, tuple(part.checks)).nodes)
    inputs = {node: tensor for node, tensor in part.inputs.items() if tensor.node in needed}
    model = build(Graph({node.name: tensor for node, tensor in inputs.items()}, outputs, tuple(part.checks)))
    entering = [_or_none(_memory_order(node.meta["val"])) for node in inputs]
    leaving = [_or_none(_inverse(order)) for order in orders]

    def permuted(given: Sequence[Array], orders: Sequence[list[int] | None]) -> list[Array]:
        return [array.transpose(order) if order else array for array, order in zip(given, orders, strict=True)]

    def tilewright(*tensors: Any) -> list[Any]:
        results = model(*permuted(list(map(as_array, tensors)), entering))
        return list(map(as_tensor, permuted(results if isinstance(results, tuple) else [results], leaving)))

    return list(inputs), tilewright


def _memory_order(example: Any) -> list[int]:
    """Its axes, outermost first."""
    axes = list(range(example.dim()))
    return axes if example.is_contiguous() or 0 in example.stride() else sorted(axes, key=lambda x: -example.stride(x))


def _inverse(order: Sequence[int]) -> list[int]:
    return list(map(order.index, range(len(order))))


def _or_none(order: list[int]) -> list[int] | None:
    return None if order == sorted(order) else order
