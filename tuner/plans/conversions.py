"""The passes over tensors that a mixture of choices needs between its layers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tilewright.compiler.passes.inlining import is_copy
from tilewright.compiler.precision.layers import Layer, Network
from tilewright.compiler.precision.plan import USUAL_LAYOUT, Form
from tilewright.ir.graph import Node
from tilewright.ir.sizes import typical

from .solver import Conversion, Pick

NARROW_DATA = (Form.BF16, Form.INT8_STATIC, Form.INT8_DYNAMIC)
"""The forms that read their data in another type. Those by group convert it within their kernels."""


def conversions_among(network: Network, costs: Mapping[Pick, float]) -> list[Conversion]:
    """`costs` has, for every pick on offer, what it costs to convert the layer's data for it."""
    offers = _Offers(network, costs)
    return [each for node in network.graph.nodes for each in (*offers.narrowing(node), *offers.transposing(node))]


class _Offers:
    def __init__(self, network: Network, costs: Mapping[Pick, float]) -> None:
        self._network, self._costs = network, costs
        by_name = {layer.name: node for node, layer in network.layers.items()}
        self._picks: dict[Node, list[Pick]] = defaultdict(list)
        for pick in costs:
            self._picks[by_name[pick[0]]].append(pick)

    def narrowing(self, node: Node) -> Iterator[Conversion]:
        """A layer that is itself narrow writes another type for nothing, but only if all its readers take that one."""
        network = self._network
        layers = [x for reader in network.readers[node] if (x := network.layers.get(reader)) and x.data.node is node]
        if not layers:
            return
        for form in NARROW_DATA:
            needing = {each: self._with_form(each, form) for each in network.readers[node]}
            if not (wanted := [needing[layer.node] for layer in layers if needing[layer.node]]):
                continue
            producer = network.before_pooling(layers[0].data).node
            can_write = form is not Form.INT8_DYNAMIC and node not in network.graph.roots
            writing = [pick for pick in self._picks[producer] if can_write and pick[1].form in NARROW_DATA]
            causes = [(own, other) for own in wanted for other in (writing, *needing.values()) if other is not own]
            yield Conversion(self._costs[wanted[0][0]], causes)

    def transposing(self, node: Node) -> Iterator[Conversion]:
        """A tensor is transposed into each layout that a reader has and its producer has not, and back."""
        readers = self._network.readers[node]
        if node.value is not None or is_copy(node):  # A transpose merges with one that is there already.
            return
        offered = {pick[1].layout: pick for each in (node, *readers) for pick in self._picks[each]}
        for layout, example in offered.items():
            if layout != USUAL_LAYOUT:
                cost = self._costs[example] * self._size_over_that_of(node, example)
                own, theirs = self._with_layout(node, layout), [self._with_layout(each, layout) for each in readers]
                yield Conversion(cost, [(each, own) for each in theirs])
                yield Conversion(cost, [(own, each) for each in theirs])

    def _size_over_that_of(self, node: Node, pick: Pick) -> float:
        layer: Layer = next(each for each in self._network.layers.values() if each.name == pick[0])
        return typical(node.size) / typical(layer.data.node.size)

    def _with_form(self, node: Node, form: Form) -> list[Pick]:
        return [pick for pick in self._picks[node] if pick[1].form is form]

    def _with_layout(self, node: Node, layout: str) -> list[Pick]:
        return [pick for pick in self._picks[node] if pick[1].layout == layout]
