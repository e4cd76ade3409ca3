"""ONNX's branches and loops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx import numpy_helper

from tilewright.ir.assumptions import are_equal, current
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import apply, where
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.size_values import tensor_of_sizes
from tilewright.ir.sizes import Dim, is_fixed, symbols_in

from ..ops.control import Body, ChangingStateError, Turn, repeat, row_of, when
from ..ops.elementwise import axis_of, each, scalar
from ..ops.movement import concatenate, flip, insert_axes, reshape, take_one, transpose
from .node import OnnxNode, translates

MAX_UNROLLED = 1000
"""The most turns of a loop that is written out, since its state changes its shape."""


@translates("If")
def _if(node: OnnxNode) -> Sequence[Tensor]:
    graphs = node.get("then_branch"), node.get("else_branch")
    if not node.is_by_value(0):
        return node.around.run(graphs[not node.sizes(0)[0]], [])
    holds = reshape(node[0], ())
    first = _branch(node, graphs[0], holds)
    second = _branch(node, graphs[1], each(lambda x: apply("not", x), holds))
    return [_chosen(node, holds, *pair) for pair in zip(first, second, strict=True)]


def _branch(node: OnnxNode, graph: Any, condition: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each result with its shape. A size that the branch finds is only known after it, so shapes are results too."""

    def results(has_own_sizes: bool, body: Body) -> list[Tensor]:
        reading = partial(_with_own_sizes, node, body) if has_own_sizes else body.inside
        arrays = node.around.run(graph, [], reading=reading)
        return [*arrays, *(tensor_of_sizes(x.shape, [x.rank]) for x in arrays)]

    try:
        with node.around.attempt():
            both = when(condition, partial(results, False), node.checks)
    except GraphError:
        if not (current().proposed and current().measured):
            raise
        # What the branch needs of a measured size must not be asked of the calls that do not take it.
        current().proposed = []
        both = when(condition, partial(results, True), node.checks)
    return list(zip(both[: len(both) // 2], both[len(both) // 2 :], strict=True))


def _with_own_sizes(node: OnnxNode, body: Body, x: Tensor) -> Tensor:
    """An array as a branch reads it, with a new symbol for each size that follows from values."""

    def own(size: Dim) -> Dim:
        if not any(symbol.name in current().measured for symbol in symbols_in(size)):
            return size
        return node.measure(body.held(tensor_of_sizes([size], ())), "a size in the branch", size)

    shape, inside = tuple(map(own, x.shape)), body.inside(x)
    return inside if shape == x.shape else loops(shape, lambda *i: at(inside, *i))


def _chosen(node: OnnxNode, holds: Tensor, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
    (x, x_sizes), (y, y_sizes) = first, second
    if (x.rank, x.dtype) != (y.rank, y.dtype):
        raise GraphError(f"its branches give {x} and {y}, which differ in their type or their number of dimensions")
    sizes = each(where, holds, x_sizes, y_sizes)
    shape = [
        own if own == other else node.measure(take_one(sizes, 0, axis), "a size")
        for axis, (own, other) in enumerate(zip(x.shape, y.shape, strict=True))
    ]
    return loops(shape, lambda *i: where(at(holds), at(x, *i), at(y, *i)))


@translates("Loop")
def _loop(node: OnnxNode) -> Sequence[Tensor]:
    """A loop that collects results needs to know its length. If its body decides that, it runs once more to count."""
    graph, starts = node.get("body"), node.all_from(2)
    limit, go = (x and reshape(x, ()) for x in (node.optional(0), node.optional(1)))
    true = scalar(1, BOOL)

    def turn(number: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        return node.around.run(graph, [number, true, *state], number)

    def is_next(wanted: Tensor, number: Tensor) -> Tensor:
        return each(lambda x, i, end: x & (i < end), wanted, number, limit) if limit else wanted

    if limit and _never_stops(graph):
        count = each(lambda x, end: where(x, apply("maximum", end, 0), 0), go or true, limit)
    else:
        zero = scalar(0, INT64)
        body = Body(is_next(go or true, zero), node.checks)
        number, *state = map(body.carry, [zero, *starts])
        wanted, *results = turn(number, state)
        following = [each(lambda i: i + 1, number), *results[: len(state)]]
        count, *last = body.close(is_next(reshape(wanted, ()), following[0]), [number, *state], following)
        if not any(map(node.wants, range(len(starts), len(results)))):
            return last
    return _counted(node, node.measure(count, "the number of turns"), starts, lambda i, state: turn(i, state)[1:])


def _never_stops(graph: Any) -> bool:
    """Whether a body's first result is plainly true, so that only the limit ends the loop."""
    name = graph.output[0].name
    for node in reversed(graph.node):
        if name in node.output and node.op_type in ("Identity", "Cast"):
            name = node.input[0]
        elif name in node.output:
            return node.op_type == "Constant" and node.attribute[0].HasField("t") and _is_true(node.attribute[0].t)
    return name == graph.input[1].name or any(x.name == name and _is_true(x) for x in graph.initializer)


def _is_true(tensor: Any) -> bool:
    return bool(numpy_helper.to_array(tensor).all())


def _counted(node: OnnxNode, count: Dim, starts: Sequence[Tensor], turn: Turn) -> Sequence[Tensor]:
    """A short loop whose state changes its shape is written out, turn by turn."""
    try:
        with node.around.attempt():
            return repeat(count, starts, turn, node.checks)
    except ChangingStateError:
        if not is_fixed(count) or not 0 < count <= MAX_UNROLLED:
            raise
    state, rows = list(starts), list[Sequence[Tensor]]()
    for number in range(count):
        results = turn(scalar(number, INT64), state)
        state, rows = list(results[: len(state)]), [*rows, results[len(state) :]]
    return [*state, *(concatenate([insert_axes(x, [0]) for x in column], 0) for column in zip(*rows, strict=True))]


@translates("Scan")
def _scan(node: OnnxNode) -> Sequence[Tensor]:
    graph, scanned = node.get("body"), node.get("num_scan_inputs")
    starts, sequences = node.all[:-scanned], node.all[-scanned:]
    axes = [
        axis_of(axis, x.rank) for x, axis in zip(sequences, node.get("scan_input_axes", [0] * scanned), strict=True)
    ]
    count = sequences[0].shape[axes[0]]
    if not all(are_equal(x.shape[axis], count) for x, axis in zip(sequences, axes, strict=True)):
        raise GraphError(f"the arrays {', '.join(map(str, sequences))} differ in length")
    inputs = list(zip(sequences, axes, node.get("scan_input_directions", [0] * scanned), strict=True))

    def turn(number: Tensor, state: list[Tensor]) -> Sequence[Tensor]:
        from_the_end = each(lambda i: count - 1 - i, number)
        rows = [row_of(x, from_the_end if is_reversed else number, axis) for x, axis, is_reversed in inputs]
        return node.around.run(graph, [*state, *rows], number)

    results = _counted(node, count, starts, turn)
    stacks = results[len(starts) :]
    options = (node.get(f"scan_output_{name}", [0] * len(stacks)) for name in ("axes", "directions"))
    return [*results[: len(starts)], *(_laid_along(*each) for each in zip(stacks, *options, strict=True))]


def _laid_along(stack: Tensor, axis: int, is_reversed: int) -> Tensor:
    order = list(range(1, stack.rank))
    order.insert(axis_of(axis, stack.rank), 0)
    return transpose(flip(stack, [0] * is_reversed), order)
