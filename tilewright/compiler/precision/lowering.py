"""Rewriting a graph so that each layer and table has the form that a plan gives it.

A layer becomes a bare contraction between steps that convert, and a nest for its epilogue. The passes then fuse these
again, as they do for a model that was quantised before it was read.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.frontends.ops.elementwise import convert, each, scalar
from tilewright.frontends.ops.grouped import GroupedWeights, grouped_matmul, grouped_rows, round_weights
from tilewright.frontends.ops.movement import take_one
from tilewright.frontends.ops.quantisation import dequantise, quantise
from tilewright.ir.dtypes import BF16, F32, INT8, UINT8, Array, DType
from tilewright.ir.expr import Expr, cast, loads, reduce, where, widened
from tilewright.ir.formula import Formula, at, node_of
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import pad, substitute
from tilewright.ir.operand import Role

from ..passes.fold_constants import derived
from .arranging import epilogue_nest
from .codings import Coding, round_by_filter
from .dynamic import quantised_columns, quantised_data
from .layers import Layer, Network, Table, pooled_element
from .plan import GROUPED, Form, Plan

GROUP = 32
"""The weights in a group, and the activations in a block."""
SWITCHES = "switches of layers"


def lower(network: Network, plan: Plan, codings: Mapping[Tensor, Coding], switches: Tensor | None = None) -> Graph:
    """`codings` must cover what the static layers read.

    `switches` becomes a last input, with a bool for each layer. A layer then has its form only while its bool is true,
    so one compiled model can show each layer's error by itself.
    """
    return _Lowering(network, plan, codings).graph(switches)


class _Lowering:
    """Its methods take the nodes and tensors of the old graph, and give those of the new one."""

    def __init__(self, network: Network, plan: Plan, codings: Mapping[Tensor, Coding]) -> None:
        self._network, self._codings = network, codings
        self._forms = {part.node: form for part in network.parts if (form := plan[part.name].form) is not Form.GIVEN}
        self._new: dict[Node, Node] = {}
        self._narrowed: dict[tuple[Tensor, Form], Tensor] = {}
        self._grouped: dict[tuple[Node, Form], GroupedWeights] = {}

    def graph(self, switches: Tensor | None) -> Graph:
        old, new = self._network.graph, self._new
        numbers = {node: number for number, node in enumerate(self._network.layers)}
        for node in old.nodes:
            given = replace(node, inputs=tuple(new[each] for each in node.inputs)) if node.inputs else node
            if node in self._forms and (layer := self._network.layers.get(node)):
                result = self._finished(layer, self._sums(layer, self._forms[node]))
                if switches:
                    result = each(where, take_one(switches, 0, numbers[node]), result, Tensor(given, result.shape))
                new[node] = result.node
            elif tables := [each for each in node.inputs if each in self._forms and each in self._network.tables]:
                new[node] = self._looking_up(given, [self._network.tables[each] for each in tables])
            else:
                new[node] = given
        return replace(old.with_roots(new), inputs={**old.inputs, SWITCHES: switches} if switches else old.inputs)

    def _wide(self, tensor: Tensor) -> Tensor:
        return Tensor(self._new[tensor.node], tensor.shape)

    def _sums(self, layer: Layer, form: Form) -> Tensor:
        """The layer's results before its epilogue, in f32."""
        data = self._wide(layer.data)
        weights = self._wide(Tensor(layer.node.inputs[1], layer.workload.inputs[1].shape))
        if form in GROUPED:
            return grouped_matmul(data, self._in_groups(layer, form), GROUP)
        if form is Form.INT8_STATIC:
            coding = self._codings[layer.data]
            steps = dequantise(self._narrow(layer.data, form), scalar(1, F32), scalar(coding.zero, UINT8))
            return _integer_sums(layer, steps, coding)
        if form is Form.INT8_DYNAMIC and layer.weights is not None:
            return _integer_sums(layer, quantised_data(self._network, layer, data), None)
        if form is Form.INT8_DYNAMIC:
            return _product(layer, quantised_data(self._network, layer, data), quantised_columns(weights))
        data = self._narrow(layer.data, form) if form is Form.BF16 else convert(data, F32)
        return _product(layer, data, _converted(weights, F32 if form is Form.F32 else BF16))

    def _finished(self, layer: Layer, sums: Tensor) -> Tensor:
        """Apply the layer's epilogue, in its own type."""
        form = self._forms[layer.node]

        def operand(role: Role, tensor: Tensor) -> Tensor:
            return self._residual(tensor, form) if role is Role.RESIDUAL else self._wide(tensor)

        return epilogue_nest(layer.node, sums, operand)

    def _residual(self, tensor: Tensor, form: Form) -> Tensor:
        if not self._is_only_narrow(tensor, form):
            return self._wide(tensor)
        if form is Form.BF16:
            return self._narrow(tensor, form)
        coding = self._codings[tensor]
        return dequantise(self._narrow(tensor, form), Tensor.constant(coding.scales), scalar(coding.zero, UINT8))

    def _is_only_narrow(self, tensor: Tensor, form: Form) -> bool:
        """Whether the layer that computes a tensor can write it narrow, since only layers of its own form read it.

        A transformer's residual stream stays wide, since errors pile up in it and a normalisation reads it too.
        """
        network = self._network
        peers = {node for node in network.layers if self._forms.get(node) is form}
        if not (form is Form.BF16 or (form is Form.INT8_STATIC and tensor in self._codings)):
            return False
        return network.before_pooling(tensor).node in peers and network.is_read_only_by(tensor.node, peers)

    def _narrow(self, tensor: Tensor, form: Form) -> Tensor:
        """A tensor as bf16 or as static codes. Narrowing keeps the order of values, so it goes before a max-pool."""
        if (tensor, form) not in self._narrowed:
            source = self._network.before_pooling(tensor)
            if form is Form.BF16:
                narrow = convert(self._wide(source), BF16)
            else:
                coding, values = self._codings[tensor], convert(self._wide(source), F32)
                narrow = quantise(values, Tensor.constant(coding.scales), scalar(coding.zero, UINT8))
            self._narrowed[tensor, form] = narrow if source == tensor else _pooled(tensor, narrow)
        return self._narrowed[tensor, form]

    def _in_groups(self, part: Layer | Table, form: Form) -> GroupedWeights:
        """A table and the layer that has its weights share one copy."""
        if isinstance(part, Table):
            source, matrix = part.head.node.inputs[1] if part.head else part.node, part.values
        else:
            assert part.weights is not None
            source, matrix = part.node.inputs[1], part.weights[0, :, :, 0]
        if (source, form) not in self._grouped:
            self._grouped[source, form] = round_weights(matrix, GROUPED[form], GROUP)
        return self._grouped[source, form]

    def _looking_up(self, node: Node, tables: list[Table]) -> Node:
        """A nest of the new graph that reads some tables, with each in its form."""
        formula = Formula.of(node)
        assert formula
        for table in tables:
            rows = {x: self._entry(table, x) for x in loads(formula.value) if node_of(x) is table.node}
            formula = Formula(formula.axes, substitute(formula.value, rows))
        return formula.node()

    def _entry(self, table: Table, element: Expr) -> Expr:
        form, (row, column) = self._forms[table.node], element.arguments
        if form is Form.BF16_WEIGHTS:
            return cast(at(_converted(Tensor(table.node, table.shape), BF16), row, column), element.dtype)
        indices = Formula(tuple(sorted(row.axes, key=lambda axis: int(axis.name[1:]))), row)
        rows = grouped_rows(self._in_groups(table, form), Tensor(indices.node(), indices.shape))
        return cast(at(rows, *indices.axes, column), element.dtype)


def _product(layer: Layer, data: Tensor, weights: Tensor) -> Tensor:
    workload = replace(layer.workload.bare, dtype=data.dtype, weight_dtype=weights.dtype)
    return Tensor(Node.of(workload, data.node, weights.node), layer.result.shape)


def _integer_sums(layer: Layer, data: Tensor, coding: Coding | None) -> Tensor:
    rounded, shape = round_by_filter(layer, coding), layer.workload.inputs[1].shape
    scales = rounded.scales.reshape(-1, 1, 1, 1) if layer.is_convolution else rounded.scales
    weights = dequantise(Tensor.constant(rounded.codes.reshape(shape)), Tensor.constant(scales), scalar(0, INT8))
    sums = _product(layer, data, weights)
    if rounded.correction is None:
        return sums
    return each(lambda total, shift: total + shift, sums, Tensor.constant(rounded.correction))


def _converted(weights: Tensor, dtype: DType) -> Tensor:
    values: Array | None = weights.node.value
    if values is None or weights.dtype == dtype:
        return convert(weights, dtype)
    return Tensor(derived(weights.node, dtype, lambda: values.astype(dtype.numpy)), weights.shape)


def _pooled(pool: Tensor, source: Tensor) -> Tensor:
    """The same max-pool, of a tensor of another type."""
    formula = Formula.of(pool.node)
    assert formula
    element = pooled_element(formula.value)
    assert element
    pixel = pad(at(Tensor(source.node, element.operand.shape), *element.arguments), source.dtype.limits[0])
    largest = cast(reduce("max", widened(pixel), *formula.value.detail), source.dtype)
    return Tensor(Formula(formula.axes, largest).node(), pool.shape)
