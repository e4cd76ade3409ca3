"""Sharing a captured graph between compiled models and PyTorch.

Models and PyTorch's operators take turns. Each node goes into the earliest model after everything that it needs. A
view that leaves a model is made again by PyTorch, so that it shares memory just as it would have.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.graph import Check, Graph, Tensor
from tilewright.ir.sizes import Dim, symbols_in, value_of

from ..ops.movement import transpose
from .calls import Compiled, Crossing, model_function
from .capture import is_mutation, is_view, protect_negative_bases, updates_statistics
from .eager import in_order, with_strides
from .operation import ConstantNeededError, is_python_number, translate
from .tensors import memory_order, stand_in
from .variables import is_size, size_of
from .weights import read_only_array

aten = torch.ops.aten

Build: TypeAlias = Callable[[Graph], Compiled]
"""Compiles one model."""

_START = -1
"""The first turn, which is PyTorch's. The graph's arguments are ready in it."""


@dataclass
class _Part:
    """One model, by the nodes of the captured graph."""

    values: dict[Any, Any] = field(default_factory=dict)
    inputs: dict[Any, Tensor] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    results: dict[Any, None] = field(default_factory=dict)


class Partition:
    def __init__(self, captured: Any, weights: Mapping[int, Any], symbols: Sequence[str]) -> None:
        """`weights` are the arguments that count as constants, by position. `symbols` names the sizes that vary."""
        self._captured, self._symbols = captured, symbols
        arguments = captured.graph.find_nodes(op="placeholder")
        attributes = {x: operator.attrgetter(x.target)(captured) for x in captured.graph.find_nodes(op="get_attr")}
        self._fixed = attributes | {arguments[place]: weight for place, weight in weights.items()}
        self._constants: dict[Any, Tensor] = {}
        self._parts = defaultdict[int, _Part](_Part)
        self._turns: dict[Any, int] = {}
        """Model `n` runs in turn `2n`, and PyTorch in the odd turns."""
        self._views: set[Any] = set()
        self._on_demand: set[Any] = set()
        self._latest_eager_turn = _START
        self.reasons: dict[str, None] = {}
        """What stays with PyTorch."""
        self.needs_constants = False
        """Whether something stays with PyTorch only because it was given a Python float at run time."""
        for node in captured.graph.nodes:
            if node.op == "call_function":
                self._place(node)

    def assemble(self, build: Build, layouts: Sequence[Any] | None) -> Callable[..., Sequence[Any]]:
        """A function of the symbols' values, in one list, and then of the graph's tensors.

        Each result lies in memory as its entry in `layouts` does.
        """
        output = self._captured.graph.output_node()
        results = output.args[0]
        layouts = layouts or [None] * len(results)
        wanted = {x: layout for x, layout in zip(results, layouts, strict=True) if layout is not None}
        # Views and arithmetic on numbers are only computed if something reads them.
        eager_nodes = [node for node, turn in self._turns.items() if turn % 2 and node not in self._on_demand]
        read_by_pytorch = [needed for node in (*eager_nodes, output) for needed in node.all_input_nodes]
        read_by_models = [needed for part in self._parts.values() for needed in part.inputs]
        for node in (*read_by_pytorch, *read_by_models):
            self._request(node)

        host, stored = _Host(self._captured, self._symbols), set[Any]()
        for turn in range(_START, max(self._turns.values(), default=0) + 1):
            if turn in self._parts and (part := self._parts[turn]).results:
                function, inputs, in_place = _compiled(part, build, wanted, self._symbols)
                host.call_model(function, inputs, list(part.results))
                stored |= in_place
            for node in eager_nodes:
                if self._turns[node] == turn and not _writes_back(node):
                    host.value(node)
        host.skip([node for node in eager_nodes if _writes_back(node) and node.args[1] in stored])
        outputs = torch.fx.node.map_arg(results, lambda node: host.result(node, wanted.get(node)))
        for node in filter(_writes_back, eager_nodes):  # Everything else has read the inputs' old values by now.
            host.value(node)
        return host.finish(outputs)

    def _place(self, node: Any) -> None:
        ready = max((self._turns.get(each, _START) for each in node.all_input_nodes), default=_START)
        if is_mutation(node) and not _writes_back(node):
            raise UnsupportedError(f"{node.target}, which changes a tensor in place")
        if updates_statistics(node):
            raise UnsupportedError("a batch norm that is training; call .eval() first")
        if "as_strided" in str(node.target):
            raise UnsupportedError(f"{node.target.overloadpacket}, which depends on how tensors lie in memory")
        if is_view(node):
            self._views.add(node)
        if is_size(node.meta.get("val")):  # It is computed from the symbols, and not from the tensor that has it.
            ready = _START
        is_arithmetic = is_python_number(node) and ready == _START
        if is_view(node) or is_arithmetic:
            self._on_demand.add(node)
        if is_view(node) or node.target is operator.getitem or is_arithmetic:
            self._turns[node] = ready
            return
        turn = ready + ready % 2
        try:
            part = self._parts[turn]
            part.values[node] = translate(node, lambda each: self._value(each, turn), part.checks)
        except UnsupportedError as error:
            if not _writes_back(node):
                self.reasons[str(error)] = None
            self.needs_constants |= isinstance(error, ConstantNeededError)
            # PyTorch's operators keep their order, since some of them draw random numbers.
            turn = self._latest_eager_turn = max(self._latest_eager_turn, ready | 1)
        self._turns[node] = turn

    def _value(self, node: Any, turn: int) -> Any:
        """A node's tensor within the model of this turn: a constant, a value computed there, or a new input."""
        part = self._parts[turn]
        if node in self._fixed:
            if node not in self._constants:
                stand_in(self._fixed[node])  # It refuses the tensors that we cannot read.
                self._constants[node] = Tensor.constant(read_only_array(self._fixed[node]))
            return self._constants[node]
        if node not in part.values:
            if node in self._views or (node.target is operator.getitem and self._turns[node] == turn):
                part.values[node] = translate(node, lambda each: self._value(each, turn), part.checks)
            else:
                shaped, order = stand_in(node.meta.get("val")), _order_of(node)
                part.inputs[node] = stored = Tensor(shaped.node, tuple(shaped.shape[axis] for axis in order))
                part.values[node] = transpose(stored, _inverse(order))
        return part.values[node]

    def _request(self, node: Any) -> None:
        """Makes a node, or what it is a view of, a result of the model that computes it."""
        while node in self._views:
            node = node.args[0]
        if (turn := self._turns.get(node, _START)) % 2 == 0:
            self._value(node, turn)
            self._parts[turn].results[node] = None


class _Host:
    """The FX graph that calls the models and PyTorch's operators. It is built from the captured graph's nodes."""

    def __init__(self, captured: Any, symbols: Sequence[str]) -> None:
        self._captured, self._symbols, self._graph = captured, symbols, torch.fx.Graph()
        self._values = self._graph.placeholder("values_of_symbols")
        tensors = (x for x in captured.graph.find_nodes(op="placeholder") if torch.is_tensor(x.meta.get("val")))
        given = (*tensors, *captured.graph.find_nodes(op="get_attr"))
        self._copies = {node: self._graph.node_copy(node) for node in given}
        self._results: dict[Any, Any] = {}
        self._from_models: set[Any] = set()

    def value(self, node: Any) -> Any:
        if node not in self._copies and is_size(example := node.meta.get("val")):
            self._copies[node] = self._graph.call_function(
                _size_function(size_of(example), self._symbols), (self._values,)
            )
        elif node not in self._copies:
            copy = self._copies[node] = self._graph.node_copy(node, self.value)
            if copy.target is aten.view.default:  # Its input may lie otherwise than tracing predicted.
                copy.target = aten.reshape.default
        return self._copies[node]

    def result(self, node: Any, layout: Any) -> Any:
        if layout is None:
            return self.value(node)
        if node not in self._results:
            self._results[node] = self._laid_out(node, layout)
        return self._results[node]

    def skip(self, writes: Sequence[Any]) -> None:
        """These writes to inputs need not be made, since a model has stored its results there."""
        self._copies |= {node: self.value(node.args[0]) for node in writes}

    def call_model(self, model: Callable[..., Any], inputs: Sequence[Any], results: Sequence[Any]) -> None:
        call = self._graph.call_function(model, (self._values, *map(self._tensor, inputs)))
        self._from_models.update(results)
        for place, node in enumerate(results):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, place))

    def finish(self, outputs: Any) -> Callable[..., Sequence[Any]]:
        self._graph.output(outputs)
        protect_negative_bases(self._graph)
        function: Callable[..., Sequence[Any]] = torch.fx.GraphModule(self._captured, self._graph).forward
        return function

    def _laid_out(self, node: Any, layout: Any) -> Any:
        if not self._symbols:
            return self._graph.call_function(with_strides, (self.value(node), layout.stride()))
        # The strides were seen at one set of sizes, so only the order of a dense result's axes carries over.
        order = tuple(memory_order(layout))
        if node in self._from_models or not layout.permute(order).is_contiguous():
            return self.value(node)
        return self._graph.call_function(in_order, (self.value(node), order))

    def _tensor(self, node: Any) -> Any:
        if not is_python_number(node):
            return self.value(node)
        options = {"dtype": torch.float64, "device": "cpu"}
        return self._graph.call_function(torch.scalar_tensor, (self.value(node),), options)


def _compiled(
    part: _Part, build: Build, layouts: Mapping[Any, Any], symbols: Sequence[str]
) -> tuple[Callable[..., Any], list[Any], set[Any]]:
    """A model as a function of tensors, the nodes that it reads, and the results that it stores in their inputs."""
    orders = {node: memory_order(layouts[node]) if node in layouts else _order_of(node) for node in part.results}
    outputs = {node: Crossing(transpose(part.values[node], order), order) for node, order in orders.items()}
    graph = Graph({}, {node.name: each.stored for node, each in outputs.items()}, tuple(part.checks))
    needed = set(graph.nodes)
    inputs = {node: Crossing(tensor, _order_of(node)) for node, tensor in part.inputs.items() if tensor.node in needed}
    given = {node.name: each.stored for node, each in inputs.items()}
    carriers = _carriers(graph, given)
    model = build(replace(graph, inputs=given | carriers))
    places = {node.name: place for place, node in enumerate(inputs)}
    overwritten = {
        place: places[name]
        for place, (node, result) in enumerate(outputs.items())
        if (name := model.in_place.get(node.name)) and _is_stored_in(node, name) and result.is_plain
    }
    function = model_function(model, symbols, list(inputs.values()), len(carriers), list(outputs.values()), overwritten)
    return function, list(inputs), {node for place, node in enumerate(outputs) if place in overwritten}


def _carriers(graph: Graph, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A model learns its sizes from its inputs' shapes. A symbol that none shows gets an empty input that does."""
    shapes = (each.shape for each in (*inputs.values(), *graph.outputs.values()))
    used = {
        *symbols_in(*itertools.chain(*shapes)),
        *(x for node in graph.steps if node.workload for x in node.workload.symbols),
    }
    shown = {size for each in inputs.values() for size in each.shape}
    return {f"size {x}": Tensor.input((x.size, 0), INT64) for x in sorted(used, key=str) if x.size not in shown}


def _is_stored_in(node: Any, name: str) -> bool:
    """Whether a node is the new value of the input of that name, whose old value nothing else reads."""
    old = node.args[0]
    if not isinstance(old, torch.fx.Node) or (old.op, old.name) != ("placeholder", name):
        return False
    others = [user for user in old.users if user is not node and not is_size(user.meta.get("val"))]
    is_plain = _order_of(old) == list(range(old.meta["val"].dim()))
    return is_plain and len(others) == 1 and _writes_back(others[0]) and others[0].args[:2] == (old, node)


def _size_function(size: Dim, symbols: Sequence[str]) -> Callable[[Sequence[int]], int]:
    def size_in_this_call(values: Sequence[int]) -> int:
        return value_of(size, dict(zip(symbols, values, strict=True)))

    return size_in_this_call


def _writes_back(node: Any) -> bool:
    """Whether this node stores the new value of an input that the graph changes."""
    return node.target is aten.copy_.default


def _order_of(node: Any) -> list[int]:
    return [] if is_python_number(node) else memory_order(node.meta["val"])


def _inverse(order: Sequence[int]) -> list[int]:
    return list(map(order.index, range(len(order))))
