"""ONNX's recurrent layers.

One product takes the inputs of all steps through their weights. A loop then has only the product with the state left.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.expr import Expr, cast, where
from tilewright.ir.graph import Tensor

from ..ops.control import repeat, row_of
from ..ops.elementwise import clamp, convert, each, element_check, full, is_same_shape, widen
from ..ops.movement import concatenate, insert_axes, reshape, swap_axes, take_one, take_ranges, transpose
from ..ops.products import matmul
from .activations import activation
from .node import OnnxNode, translates

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each array has its gates side by side along the last axis."""

    node: OnnxNode
    hidden: int
    recurrent: Tensor
    late_bias: Tensor
    """What is added to the product with the state, if it cannot be added ahead."""
    peepholes: Tensor | None
    activations: Sequence[Callable[[Expr], Expr]]

    def gates(self, x: Tensor, first: int, stop: int | None = None) -> Tensor:
        return take_ranges(x, {x.rank - 1: range(first * self.hidden, (stop or first + 1) * self.hidden)})

    def clipped(self, x: Expr) -> Expr:
        limit = self.node.get("clip", None)
        return x if limit is None else clamp(x, -limit, limit)


_Step: TypeAlias = Callable[[_Cell, Tensor, Sequence[Tensor]], list[Tensor]]
"""From the inputs' share of the gates and the state, to the next state. Its first array is the step's result."""


def _plain_step(cell: _Cell, given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (f,) = cell.activations
    return [each(lambda x, h: f(cell.clipped(x + h)), given, matmul(state[0], cell.recurrent))]


def _gru_step(cell: _Cell, given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (f, g), (h,) = cell.activations, state
    resets_late = cell.node.get("linear_before_reset", 0)
    own = matmul(h, cell.recurrent if resets_late else cell.gates(cell.recurrent, 0, 2))
    update, reset = (
        each(lambda x, y: f(cell.clipped(x + y)), cell.gates(given, gate), cell.gates(own, gate)) for gate in (0, 1)
    )
    if resets_late:
        recalled = each(lambda r, y, b: r * (y + b), reset, cell.gates(own, 2), cell.late_bias)
    else:
        recalled = matmul(each(Expr.__mul__, reset, h), cell.gates(cell.recurrent, 2))
    new = each(lambda x, y: g(cell.clipped(x + y)), cell.gates(given, 2), recalled)
    return [each(lambda z, fresh, old: (1 - z) * fresh + z * old, update, new, h)]


def _lstm_step(cell: _Cell, given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """The gates are in the order input, output, forget, cell."""
    (f, g, squash), (h, c) = cell.activations, state
    own = matmul(h, cell.recurrent)

    def gate(number: int, function: Callable[[Expr], Expr], memory: Tensor | None = None) -> Tensor:
        total = each(Expr.__add__, cell.gates(given, number), cell.gates(own, number))
        if cell.peepholes and memory:
            total = each(lambda x, p, m: x + p * m, total, cell.gates(cell.peepholes, number), memory)
        return each(lambda x: function(cell.clipped(x)), total)

    admitted = gate(0, f, c)
    kept = each(lambda i: 1 - i, admitted) if cell.node.get("input_forget", 0) else gate(2, f, c)
    memory = each(lambda k, old, i, new: k * old + i * new, kept, c, admitted, gate(3, g))
    return [each(lambda o, m: o * squash(m), gate(1, f, memory), memory), memory]


@dataclass(frozen=True)
class _Kind:
    gates: int
    states: int
    activations: Sequence[str]
    step: _Step


_KINDS: Mapping[str, _Kind] = {
    "RNN": _Kind(1, 1, ["Tanh"], _plain_step),
    "GRU": _Kind(3, 1, ["Sigmoid", "Tanh"], _gru_step),
    "LSTM": _Kind(4, 2, ["Sigmoid", "Tanh", "Tanh"], _lstm_step),
}


@translates(*_KINDS)
def _recurrent(node: OnnxNode) -> Sequence[Tensor]:
    if (direction := node.get("direction", "forward")) not in _DIRECTIONS:
        raise GraphError(f"its direction must be one of {', '.join(_DIRECTIONS)}, not {quote(direction)}")
    kind, ways, is_batch_first = _KINDS[node.proto.op_type], _DIRECTIONS[direction], node.get("layout", 0)

    def time_first(x: Tensor) -> Tensor:
        return widen(swap_axes(x, 0, 1) if is_batch_first else x)

    x, hidden = time_first(node[0]), node[2].shape[-1]
    (steps, batch, features), width = x.shape, kind.gates * hidden
    shape = (len(ways), batch, hidden)
    firsts = [time_first(y) if (y := node.optional(5 + n)) else full(shape, 0, x.dtype) for n in range(kind.states)]
    bias = widen(node.optional(3) or full((len(ways), 2 * width), 0, x.dtype))
    wanted = {node[1]: (len(ways), width, features), node[2]: (len(ways), width, hidden), bias: (len(ways), 2 * width)}
    for given, sizes in (wanted | dict.fromkeys(firsts, shape)).items():
        if not is_same_shape(given.shape, sizes):
            raise GraphError(f"it needs an array of shape {sizes} in place of {given}")
    if lengths := node.optional(4):
        message = f"a length that {node.label} is given lies outside its sequence"
        node.checks.append(element_check(lengths, lambda n: (n < 0) | (cast(n, INT64) > steps), message))

    supplies = [iter(node.get(f"activation_{each}", [])) for each in ("alpha", "beta")]
    names = [each.decode(errors="replace") for each in node.get("activations", [])] or list(kind.activations) * len(
        ways
    )
    functions, per_way = [activation(name, *supplies) for name in names], len(kind.activations)
    results = []
    for way, is_reversed in enumerate(ways):
        cell, given = _prepared(node, way, x, bias, functions[way * per_way : (way + 1) * per_way])
        results.append(_run(cell, kind.step, given, [_of_way(y, way) for y in firsts], is_reversed))
    *lasts, whole = (concatenate([insert_axes(y, [y.rank - 2]) for y in ys], -3) for ys in zip(*results, strict=True))
    if is_batch_first:
        whole, lasts = transpose(whole, (2, 0, 1, 3)), [swap_axes(y, 0, 1) for y in lasts]
    return [convert(y, node[0].dtype) for y in (whole, *lasts)]


def _of_way(x: Tensor, way: int) -> Tensor:
    return reshape(widen(take_one(x, 0, way)), x.shape[1:])


def _prepared(
    node: OnnxNode, way: int, x: Tensor, bias: Tensor, activations: Sequence[Callable[[Expr], Expr]]
) -> tuple[_Cell, Tensor]:
    """One direction's cell, and what the inputs and the biases give its gates in each step."""
    hidden, halves = node[2].shape[-1], reshape(_of_way(bias, way), (2, -1))
    first, second = _of_way(halves, 0), _of_way(halves, 1)
    late = take_ranges(second, {0: range(second.shape[0] - hidden, second.shape[0])})
    if node.get("linear_before_reset", 0):
        second = concatenate([take_ranges(second, {0: range(2 * hidden)}), full([hidden], 0, x.dtype)], 0)
    given = each(Expr.__add__, matmul(x, transpose(_of_way(node[1], way))), each(Expr.__add__, first, second))
    peepholes = _of_way(node[7], way) if node.optional(7) else None
    return _Cell(node, hidden, transpose(_of_way(node[2], way)), late, peepholes, activations), given


def _run(cell: _Cell, step: _Step, given: Tensor, starts: Sequence[Tensor], is_reversed: bool) -> list[Tensor]:
    """The last state, and then the results of all steps. Beyond its length, a sequence keeps its state and gives 0."""
    node = cell.node
    lengths = insert_axes(convert(node[4], INT64), [1]) if node.optional(4) else None

    def turn(number: Tensor, state: list[Tensor]) -> Sequence[Tensor]:
        new = step(cell, row_of(given, number), state)
        if not lengths:
            return *new, new[0]
        is_within = each(Expr.__lt__, number, lengths)
        kept = [each(where, is_within, *pair) for pair in zip(new, state, strict=True)]
        return *kept, each(lambda holds, h: where(holds, h, 0), is_within, kept[0])

    *lasts, whole = repeat(given.shape[0], starts, turn, node.checks, is_reversed)
    if lengths:  # As in ONNX Runtime, an empty sequence ends in a state of zeros.
        lasts = [each(lambda n, y: where(n > 0, y, 0), lengths, y) for y in lasts]
    return [*lasts, whole]
