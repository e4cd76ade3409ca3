"""The parts of a plan that change no value's type: a layer's layout, what is fused, its algorithm and its threads.

They are applied after the passes that would undo them.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import replace

from tilewright.ir.contracting import Contracting
from tilewright.ir.conv2d import LAYOUTS, Conv2d
from tilewright.ir.epilogue import SUM
from tilewright.ir.expr import Expr, cast, loads, symbol
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import substitute
from tilewright.ir.operand import Role

from ..passes.fuse_loops import fuse_loops
from ..passes.inlining import transposed
from ..passes.share_results import share_results
from .layers import Network
from .plan import USUAL_LAYOUT, LayerChoice, Plan


def steps_of(network: Network, graph: Graph) -> dict[str, Node]:
    """Each layer's step in a graph that was made from the network's, by the layer's name.

    Passes make new nodes, but they keep a layer's operations and results, and the order of layers that are alike.
    """
    waiting: dict[Hashable, deque[str]] = defaultdict(deque)
    for layer in network.layers.values():
        waiting[_measures(layer.node)].append(layer.name)
    return {names.popleft(): node for node in graph.steps if (names := waiting.get(_measures(node)))}


def restructure(network: Network, graph: Graph, plan: Plan) -> Graph:
    """Give layers their layouts, and part them from their epilogues. Transposes between layers of one layout cancel."""

    def change(node: Node, choice: LayerChoice) -> Node:
        def laid_out(step: Node) -> Node:
            return step if choice.layout == USUAL_LAYOUT else _in_layout(step, choice.layout)

        return _unfused(node, laid_out) if choice.unfused else laid_out(node)

    if all(choice.layout == USUAL_LAYOUT and not choice.unfused for choice in plan.values()):
        return graph
    return fuse_loops(share_results(_rewrite_layers(network, graph, plan, change)))


def mark(network: Network, graph: Graph, plan: Plan) -> Graph:
    """Give the layers of a finished graph their algorithms and their threads."""

    def change(node: Node, choice: LayerChoice) -> Node:
        assert isinstance(node.workload, Contracting)
        return replace(node, workload=node.workload.allowing(choice.fast, False), threads=choice.threads)

    is_marked = any(choice.fast or choice.threads for choice in plan.values())
    return _rewrite_layers(network, graph, plan, change) if is_marked else graph


def epilogue_nest(step: Node, sums: Tensor, operand: Callable[[Role, Tensor], Tensor] = lambda _, x: x) -> Tensor:
    """A contraction's epilogue as a nest on a matrix of `sums`. `operand` may replace each of its other inputs."""
    assert isinstance(step.workload, Contracting)
    epilogue = step.workload.epilogue

    def element(row: Expr, column: Expr) -> Expr:
        places: dict[Role, tuple[Expr | int, ...]] = {
            Role.RESIDUAL: (row, column),
            Role.BIAS: (column,),
            Role.ROW: (row,),
            Role.SCALAR: (0,),
        }

        def value(read: Expr) -> Expr:
            if read.name == SUM:
                return cast(at(sums, row, column), read.dtype)
            node, role = step.named[read.name], read.operand.role
            tensor = operand(role, Tensor(node, sums.shape if role is Role.RESIDUAL else (node.size,)))
            return cast(at(tensor, *places[role]), read.dtype)

        return substitute(epilogue, {read: value(read) for read in loads(epilogue)})

    return loops(sums.shape, element)


def _measures(node: Node) -> Hashable:
    return (node.sized(node.workload.flops), node.size) if isinstance(node.workload, Contracting) else None


def _rewrite_layers(network: Network, graph: Graph, plan: Plan, change: Callable[[Node, LayerChoice], Node]) -> Graph:
    chosen = {node: plan[name] for name, node in steps_of(network, graph).items()}
    in_order = map(chosen.get, graph.steps)  # A rewrite shows each step in turn, but with new inputs.
    return graph.rewrite(lambda node, _: change(node, choice) if (choice := next(in_order)) else None)


def _unfused(node: Node, laid_out: Callable[[Node], Node]) -> Node:
    workload = node.workload
    assert isinstance(workload, Contracting)
    bare, columns = workload.with_epilogue(symbol(SUM, workload.dtype.wide)), workload.output.shape[-1]
    sums = laid_out(Node.of(bare, *(node.named[each.name] for each in bare.inputs)))
    return epilogue_nest(node, Tensor(sums, (node.size // columns, columns))).node


def _in_layout(node: Node, layout: str) -> Node:
    """A convolution whose channels come last, computed in another layout between transposes."""
    usual, block = node.workload, LAYOUTS[layout]
    if not isinstance(usual, Conv2d) or usual.layout != USUAL_LAYOUT:
        return node
    inputs = list(node.inputs)
    for place, operand in enumerate(usual.inputs):
        if operand.role in (Role.DATA, Role.RESIDUAL):
            *pixels, channels = operand.shape
            inputs[place] = transposed(inputs[place], (*pixels, channels // block, block), (0, 3, 1, 2, 4))
    result = Node.of(replace(usual, layout=layout), *inputs)
    return transposed(result, (usual.images, usual.filters // block, *usual.output_size, block), (0, 2, 3, 1, 4))
