"""The parts of a model whose precision can be lowered: its products and convolutions, and its embedding tables.

They are found after fusion, so a layer includes its epilogue, and the channels of every tensor come last. The steps in
a loop or a branch are no layers, since samples could not show their values from outside.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import Array
from tilewright.ir.expr import Expr, loads
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import guards
from tilewright.ir.loops import Loops
from tilewright.ir.matmul import Matmul
from tilewright.ir.operand import Role


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    node: Node
    workload: Matmul | Conv2d

    @property
    def data(self) -> Tensor:
        """As a matrix with a column for each channel."""
        return _by_channel(self.node.inputs[0], self.workload.inputs[0].shape[-1])

    @property
    def result(self) -> Tensor:
        return _by_channel(self.node, self.filters)

    @property
    def residuals(self) -> list[Tensor]:
        given = zip(self.workload.inputs, self.node.inputs, strict=True)
        return [_by_channel(node, self.filters) for operand, node in given if operand.role is Role.RESIDUAL]

    @property
    def filters(self) -> int:
        return self.workload.output.shape[-1]

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.workload, Conv2d)

    @cached_property
    def weights(self) -> Array | None:
        """Its weights as `by_channel` shows them, if they are one constant matrix or one bank of filters."""
        values = self.node.inputs[1].value
        is_batched = isinstance(self.workload, Matmul) and self.workload.batch != 1
        return None if values is None or is_batched else self.by_channel(values)

    def by_channel(self, array: Array) -> Array:
        """A view of an array that lies as the weights do, with the axes group, filter, channel and tap."""
        workload = self.workload
        if isinstance(workload, Matmul):
            return array.reshape(workload.k, workload.n).T[None, :, :, None]
        groups = workload.groups
        return array.reshape(groups, workload.filters // groups, workload.channels // groups, -1)

    def __str__(self) -> str:
        return str(self.workload.bare)


@dataclass(frozen=True, eq=False)
class Table:
    """A constant matrix whose rows are looked up by indices that the model is given or computes."""

    name: str
    node: Node
    shape: tuple[int, ...]
    head: Layer | None
    """The layer that has the same weights, as the last layer of a language model often does."""

    @property
    def values(self) -> Array:
        assert self.node.value is not None
        return self.node.value.reshape(self.shape)

    def __str__(self) -> str:
        return f"embedding:{'x'.join(map(str, self.shape))}"


class Network:
    """A graph with its layers and tables. Their names follow from their order, so they hold for inputs of any size."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        straight = (node for node in graph.steps if not graph.order.loops_around(node))
        found = ((node, workload) for node in straight if (workload := _float_contraction(node)))
        self.layers = {node: Layer(f"layer{number}", node, x) for number, (node, x) in enumerate(found)}
        self.readers = defaultdict[Node, list[Node]](list)
        for node in graph.nodes:
            for each in dict.fromkeys(node.inputs):
                self.readers[each].append(node)
        self.tables = {
            node: Table(f"table{number}", node, shape, self._head_of(node, shape))
            for number, (node, shape) in enumerate(self._looked_up())
        }

    @property
    def parts(self) -> list[Layer | Table]:
        return [*self.tables.values(), *self.layers.values()]

    def is_read_only_by(self, node: Node, readers: set[Node]) -> bool:
        return node not in self.graph.roots and readers.issuperset(self.readers[node])

    def before_pooling(self, tensor: Tensor) -> Tensor:
        """The tensor that this one is the max-pool of, if nothing else reads that. Otherwise it is this one."""
        node, channels = tensor.node, tensor.shape[-1]
        if not isinstance(node.workload, Loops) or not (element := pooled_element(node.workload.nest.value)):
            return tensor
        channel = node.workload.nest.axes[-1]
        keeps_channels = element.arguments[-1] is channel and channel.extent == element.operand.shape[-1] == channels
        is_own = len(node.inputs) == 1 and self.is_read_only_by(node.inputs[0], {node})
        return _by_channel(node.inputs[0], channels) if keeps_channels and is_own else tensor

    def _looked_up(self) -> Iterator[tuple[Node, tuple[int, ...]]]:
        """The constants that nothing reads but by looking up rows, with their shapes."""
        for node in self.graph.nodes:
            if node.value is None or not node.dtype.is_real or node in self.graph.roots:
                continue
            if not all(isinstance(reader.workload, Loops) for reader in self.readers[node]):
                continue
            elements = [each for reader in self.readers[node] for each in _loads_of(node, reader)]
            shapes = {each.operand.shape for each in elements}
            if len(shapes) == 1 and all(map(_is_look_up, elements)):
                yield node, shapes.pop()

    def _head_of(self, table: Node, shape: tuple[int, ...]) -> Layer | None:
        assert table.value is not None
        for layer in self.layers.values():
            if layer.weights is None or layer.weights.shape != (1, *shape, 1) or layer.is_convolution:
                continue
            if np.array_equal(layer.weights[0, :, :, 0], table.value.reshape(shape)):
                return layer
        return None


def pooled_element(value: Expr) -> Expr | None:
    """The load whose largest value an expression takes, if it is a max-pool."""
    if value.op != "max":
        return None
    term = value.arguments[0]
    if term.op == "pad" and term.arguments[1].op == "constant" and term.arguments[1].detail == -np.inf:
        return term.arguments[0]
    return term if term.op == "load" and not guards(term) else None


def _float_contraction(node: Node) -> Matmul | Conv2d | None:
    workload = node.workload
    if isinstance(workload, Matmul):
        has_channels_last = not (workload.ta or workload.tb)
    elif isinstance(workload, Conv2d):
        has_channels_last = workload.layout == "nhwc" and not workload.fill
    else:
        return None
    return workload if has_channels_last and workload.dtype.is_real else None


def _by_channel(node: Node, channels: int) -> Tensor:
    return Tensor(node, (node.size // channels, channels))


def _loads_of(source: Node, reader: Node) -> list[Expr]:
    assert isinstance(reader.workload, Loops)
    return [each for each in loads(reader.workload.nest.value) if reader.named[each.name] is source]


def _is_look_up(element: Expr) -> bool:
    if len(element.arguments) != 2:
        return False
    row, column = element.arguments
    return bool(loads(row)) and column.op == "axis" and column not in row.axes
