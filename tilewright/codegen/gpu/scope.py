"""Expressions as one GPU thread computes them, each held as a vector of one lane."""

from collections import ChainMap
from collections.abc import Iterator, Sequence

from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr, nodes
from tilewright.ir.functions import REDUCTIONS
from tilewright.ir.indexing import affine
from tilewright.schedules.gpu.loops import extent_of
from tilewright.targets.gpus import WARP

from ..elementwise import compute, constant, function
from ..values import I8, I64, Pointer, Value, both
from .thread import Place, Thread


class Scope:
    """The indices and values that are known inside some loops.

    Each node is computed in the outermost scope that binds all its axes.
    """

    def __init__(self, thread: Thread, place: ChainMap[Expr, Value], values: ChainMap[Expr, Value]) -> None:
        self.thread = thread
        self.fn = thread.fn
        self.place = place
        self.values = values

    @staticmethod
    def of(thread: Thread, place: Place) -> "Scope":
        """A scope in which no value is known yet."""
        return Scope(thread, ChainMap(dict(place)), ChainMap())

    def bind(self, axes: Sequence[Expr], position: Value) -> None:
        self.place.update(self.thread.unravel(position, axes))

    def loop(
        self, body: Expr, axes: Sequence[Expr], start: Value, step: int, carry: list[Value] | None = None
    ) -> Iterator["Scope"]:
        """Emit one loop over all of `axes`, after the parts of `body` that do not depend on them."""
        known = set(self.place) - set(axes)
        for node in nodes(body, children=lambda each: () if each.axes <= known else _parts(each)):
            if node.axes <= known:
                self.value(node)
        for position in self.fn.loop(start, extent_of(axes), step, carry):
            assert isinstance(position, Value)
            # An outer loop may run over the same axes, and what it computed from them does not hold in here.
            values = ChainMap({node: x for node, x in self.values.items() if node.axes <= known})
            inner = Scope(self.thread, self.place.new_child(), values)
            inner.bind(axes, position)
            yield inner

    def reduce(self, node: Expr, start: Value, step: int) -> Value:
        """Reduce every `step`th term from `start` on, which is one thread's part of a reduction."""
        low, high = node.dtype.limits
        neutral = {"sum": -0.0 if node.dtype.is_real else 0, "prod": 1, "min": high}.get(node.op, low)
        total = [constant(self.fn, neutral, node.dtype)]
        for inner in self.loop(node.arguments[0], node.detail, start, step, total):
            total[0] = _combine(self.thread, node, total[0], inner.value(node.arguments[0]))
        return total[0]

    def value(self, node: Expr) -> Value:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def store(self, element: Expr, value: Value, mask: Value | bool = True) -> None:
        """Store to an element where the mask holds, unless it lies outside its operand."""
        pointer, inside = self._locate(element)
        with self.fn.when(both(mask, inside)):
            pointer.store(value.each("zext", I8) if element.dtype == BOOL else value, aligned=True)

    def _compute(self, node: Expr) -> Value:
        if node.op == "axis":
            return self.place[node].convert("sext", I64).splat(1)
        if node.op in REDUCTIONS:
            return self.reduce(node, self.thread.index(0), 1)
        if node.op == "load":
            return self._load(node)[0]
        if node.op == "pad":
            value, inside = self._load(node.arguments[0])
            fill = self.value(node.arguments[1])
            return inside.select(value, fill) if isinstance(inside, Value) else value
        return compute(self.fn, node, list(map(self.value, node.arguments)))

    def _locate(self, node: Expr) -> tuple[Pointer, Value | bool]:
        atoms = {atom: self.thread.as_index(self.value(atom).lane(0)) for atom in _parts(node)}
        return self.thread.locate(node, self.place.new_child(atoms))

    def _load(self, node: Expr) -> tuple[Value, Value | bool]:
        pointer, inside = self._locate(node)
        value = self.thread.read(pointer, 1, inside)
        if node.dtype == BOOL:
            value = ~value.equals(0)
        return value, inside


def _parts(node: Expr) -> Sequence[Expr]:
    if node.op != "load":
        return node.arguments
    return [atom for index in node.arguments for atom, _ in affine(index).terms if atom.op != "axis"]


def _combine(thread: Thread, node: Expr, x: Value, y: Value) -> Value:
    return function(thread.fn, REDUCTIONS[node.op].combines, node.dtype, x, y)


def join(thread: Thread, node: Expr, part: Value, team: int) -> Value:
    """Combine a team's partial results, so that every member has the whole.

    A warp combines its own by butterfly shuffles. Several warps then exchange theirs through shared memory.
    """
    for power in range(min(team, WARP).bit_length() - 1):
        part = _combine(thread, node, part, thread.swap(part, 1 << power))
    if (warps := team // WARP) < 2:
        return part
    words = thread.shared().to(I64)
    thread.barrier()  # The words may still hold the last reduction's parts.
    with thread.fn.when(thread.lane.equals(0)):
        (words + thread.warp).store(part.each("zext", I8) if node.dtype == BOOL else part, aligned=True)
    thread.barrier()
    mine = (words + thread.warp // warps * warps + thread.lane % warps).to(I8 if node.dtype == BOOL else part.element)
    part = thread.read(mine, 1)
    return join(thread, node, ~part.equals(0) if node.dtype == BOOL else part, warps)
