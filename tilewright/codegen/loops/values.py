"""A loop nest's expression, computed for all the cells of a tile together."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Expr, nodes
from tilewright.ir.functions import REDUCTIONS, identity
from tilewright.ir.indexing import Affine
from tilewright.ir.rows import is_never_positive
from tilewright.ir.sizes import Dim, greatest, is_fixed
from tilewright.schedules.layout import ceil_div
from tilewright.schedules.loops.form import Address
from tilewright.schedules.loops.plan import Dot, LoopPlan

from ..builder import Span
from ..codes import Rounding
from ..elementwise import compute, compute_each, constant, function, has_long_chains, same_width
from ..kernel import Frame
from ..lockstep import in_lockstep
from ..multiply import Multiplier
from ..transcendental import exp_of_nonpositive
from ..values import I64, Index, Value, constant_vector
from ..vectors import Vectors
from .memory import Memory
from .places import FIRST, Cell, Place, vector_axis, vector_places
from .words import Interleaver


class TileValues:
    """Each node is computed once for each combination of the places that it depends on.

    A value has the schedule's lanes if it depends on the axis that is in vectors, and otherwise one.
    """

    def __init__(self, frame: Frame, plan: LoopPlan, result: Address) -> None:
        self._frame = frame
        self._fn = frame.fn
        self._plan = plan
        self._form = plan.form
        self._result = result
        self._lanes = plan.schedule.lanes
        self._known = ChainMap[Any, Any]()
        self._interleaver = plan.instruction and Interleaver(frame.fn, plan.instruction)
        self.memory = Memory(frame, plan, self._known, lambda atom, cell: self.of(atom, [cell])[0])

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards the values emitted inside, since those of a loop or a branch cannot be used after it."""
        self._known.maps.insert(0, {})
        yield
        self._known.maps.pop(0)

    def hoist(self, expr: Expr, cells: Sequence[Cell]) -> None:
        """Compute now each reduction that needs no further axis, and what follows from it."""
        for node in nodes(expr, children=self._form.parts):
            if node.reduces and set(self._form.live(node.axes)) <= cells[0].keys():
                self.of(node, cells)

    def of(self, node: Expr, cells: Sequence[Cell]) -> list[Value]:
        """Return a node's value in each cell. Cells that agree on the node's axes share one value."""
        own = [{axis: place for axis, place in cell.items() if axis in node.axes} for cell in cells]
        keys = [(node, frozenset(cell.items())) for cell in own]
        if missing := {key: cell for key, cell in zip(keys, own, strict=True) if key not in self._known}:
            self._known.update(zip(missing, self._compute(node, list(missing.values())), strict=True))
        return [self._known[key] for key in keys]

    def _compute(self, node: Expr, cells: Sequence[Cell]) -> list[Value]:
        if node in self._plan.kept.values():
            return [self.memory.reload(self._result, cell, self._form.axes[-1]) for cell in cells]
        if node.op == "axis":
            return [self._indices(cell.get(node, FIRST)) for cell in cells]
        if node.op == "size":
            return [self._fn.index(self._frame.size(node.detail)).splat(1)] * len(cells)
        if node.op == "load":
            return self.memory.load(node, cells)
        if node.op == "pad":
            return [self._padded(node, cell) for cell in cells]
        if node.op == "where" and any(self._settled(node.arguments[0], cell) is not None for cell in cells):
            return [self._chosen(node, cell) for cell in cells]
        if node.op in REDUCTIONS:
            return self._reduce(node, cells)
        if node.op == "exp" and is_never_positive(node.arguments[0]) and not self._plan.target.unit.scale:
            return in_lockstep(exp_of_nonpositive, self.of(node.arguments[0], cells))
        if rounding := Rounding.of(node):
            return rounding.codes(self._each(rounding.arguments, cells), self._fn.module.target)
        if node.op == "add" and node.dtype.is_real and (product := _product_among(node.arguments)):
            left, right = node.arguments
            other = right if left is product else left
            return [_multiply_add(*parts) for parts in self._each((*product.arguments, other), cells)]
        return compute_each(self._fn, node, self._each(node.arguments, cells))

    def _each(self, arguments: Sequence[Expr], cells: Sequence[Cell]) -> list[tuple[Value, ...]]:
        """Return, for each cell, the values of all the arguments."""
        return list(zip(*(self.of(each, cells) for each in arguments), strict=True)) or [()] * len(cells)

    def _indices(self, place: Place) -> Value:
        lanes = self._lanes if place.count else 1
        steps = self._fn.value(constant_vector(I64, tuple(range(place.offset, place.offset + lanes))))
        return place.base.splat(lanes) + steps if place.base else steps

    def _chosen(self, node: Expr, cell: Cell) -> Value:
        """Where a cell's place settles the condition, the other choice is not computed."""
        condition, if_true, if_false = node.arguments
        if (holds := self._settled(condition, cell)) is None:
            return compute(self._fn, node, self._each(node.arguments, [cell])[0])
        return self.of(if_true if holds else if_false, [cell])[0].spread(self._lanes if vector_axis(node, cell) else 1)

    def _settled(self, condition: Expr, cell: Cell) -> bool | None:
        if condition.op == "and":
            parts = [self._settled(each, cell) for each in condition.arguments]
            return False if False in parts else None if None in parts else True
        guard = self._form.thresholds.get(condition)
        return self.memory.holds(guard, cell) if guard else None

    def _padded(self, node: Expr, cell: Cell) -> Value:
        inside = self.memory.inside(node.arguments[0], cell)
        loaded, fill = node.arguments
        if isinstance(inside, bool):
            value = self.of(loaded if inside else fill, [cell])[0]
        else:
            value = Value.select(*same_width(inside, *self._each(node.arguments, [cell])[0]))
        return value.spread(self._lanes if vector_axis(node, cell) else 1)

    def _reduce(self, node: Expr, cells: Sequence[Cell]) -> list[Value]:
        """Emit a reduction's loops, with all the cells' sums carried through them together."""
        fn = self._fn
        extents = self._form.extents
        loops, unrolled, across = self._plan.loops(node)
        lanes = self._lanes if across or vector_axis(node, cells[0]) else 1
        # A reduction that has vectors of its own keeps several sums for each cell, to hide the latency of adding.
        spread = min(self._plan.schedule.vectors, ceil_div(greatest(extents[across]), lanes)) if across else 1
        sums = [constant(fn, identity(node.op, node.dtype), node.dtype).spread(lanes)] * (len(cells) * spread)

        def run(depth: int, cells: Sequence[Cell]) -> None:
            self.hoist(node.arguments[0], cells)
            if depth < len(loops):
                axis = loops[depth]
                for index in fn.loop(0, self._frame.size(extents[axis]), carry=sums):
                    place = Place.at(index, 0, extents[axis] - 1)
                    with self.scope():
                        run(depth + 1, [{**cell, axis: place} for cell in cells])
            elif across:
                for vectors in self._along(extents[across], spread, sums):
                    with self.scope():
                        if has_long_chains(fn, node.arguments[0]):  # In lockstep now, and remembered for each fold.
                            self.of(node.arguments[0], [{**cell, across: x} for x in vectors for cell in cells])
                        for number, place in enumerate(vectors):
                            terms = [{**cell, across: place} for cell in cells]
                            sums[number::spread] = self._fold(
                                node, sums[number::spread], terms, place.limit or place.count
                            )
            else:
                for tap in itertools.product(*(range(extents[axis]) for axis in unrolled)):
                    places = dict(zip(unrolled, map(Place.at, tap), strict=True))
                    sums[:] = self._fold(node, sums, [{**cell, **places} for cell in cells], lanes)

        run(0, cells)
        if not across:
            return sums
        return [self._gathered(node, sums[at : at + spread]) for at in range(0, len(sums), spread)]

    def _along(self, extent: Dim, vectors: int, sums: list[Value]) -> Iterator[list[Place]]:
        """Emit the loops along a reduced axis, and yield the vectors that each takes at a time."""
        lanes, span = self._lanes, Span.whole(self._frame.size(extent))
        if not is_fixed(extent):
            yield from vector_places(self._frame, span, extent, lanes, vectors, sums)
            return
        for start, size in self._fn.tiles(span, lanes * vectors, carry=sums):
            first = Place.at(start, 0, extent // size * size - size)
            yield [first.moved(at, min(lanes, size - at)) for at in range(0, size, lanes)]

    def _fold(self, node: Expr, sums: Sequence[Value], cells: Sequence[Cell], count: Index) -> list[Value]:
        """Fold one more term into the first `count` lanes of each sum."""
        term = node.arguments[0]
        for (address, ahead), cell in itertools.product(self._plan.prefetches.get(node, ()), cells):
            self.memory.prefetch(address, cell, ahead)
        if node in self._plan.kept:
            # The terms are stored in the result's row, from where the result's own pass will reload them.
            last = self._form.axes[-1]
            steps = tuple((node.detail[0] if axis is last else axis, step) for axis, step in self._result.offset.terms)
            for cell, value in zip(cells, self.of(term, cells), strict=True):
                self.memory.store(replace(self._result, offset=Affine(steps)), cell, value)
        if dots := self._plan.dots.get(node):
            folded = [self._add_dots(total, dots, cell) for total, cell in zip(sums, cells, strict=True)]
        elif node.op == "sum" and term.op == "mul" and node not in self._plan.kept:
            factors = self._each(term.arguments, cells)
            folded = [_multiply_add(*parts, x) for parts, x in zip(factors, sums, strict=True)]
        else:
            folded = [self._combine(node, x, value) for x, value in zip(sums, self.of(term, cells), strict=True)]
        if count == sums[0].lanes:
            return folded
        used = Vectors(self._fn, sums[0].element, sums[0].lanes).first(count)
        return [used.select(new, old) for new, old in zip(folded, sums, strict=True)]

    def _add_dots(self, total: Value, dots: Sequence[Dot], cell: Cell) -> Value:
        assert self._plan.instruction and self._interleaver
        multiplier = Multiplier(Vectors(self._fn, total.element, total.lanes), self._plan.instruction, INT32)
        sums = [total]
        for dot in dots:
            elements = tuple(self.of(each, [cell])[0] for each in dot.elements)
            if elements not in self._known:  # Overlapping windows have loaded the very same values.
                wide = [each.spread(total.lanes) for each in elements]
                self._known[elements] = self._interleaver.words(wide, dot.elements[0].dtype)
            data, weights = [self._known[elements]], [self.of(dot.word, [cell])[0].spread(total.lanes)]
            multiplier.outer_product(sums, 1, data.__getitem__, weights.__getitem__)
        return sums[0]

    def _combine(self, node: Expr, total: Value, term: Value) -> Value:
        if node.op == "nanmax":  # The total is never NaN.
            term = term.spread(total.lanes)
            return (term > total).select(term, total)
        return function(self._fn, REDUCTIONS[node.op].combines, node.dtype, total, term)

    def _gathered(self, node: Expr, sums: list[Value]) -> Value:
        """Combine all the lanes of all the sums into one value."""
        while len(sums) > 1:
            sums = [*sums[2:], self._combine(node, *sums[:2])]
        return sums[0].folded(partial(self._combine, node))


def _product_among(terms: Sequence[Expr]) -> Expr | None:
    return next((term for term in terms if term.op == "mul"), None)


def _multiply_add(*parts: Value) -> Value:
    return Value.multiply_add(*same_width(*parts))
