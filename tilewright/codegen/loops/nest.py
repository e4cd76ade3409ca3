"""The loop-nest generator: loops over the result's axes, with one tile of the expression innermost.

Each loop is cut where an operand's border begins or ends, so that the interior's code has no guards.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from tilewright.ir.expr import Expr
from tilewright.ir.indexing import Affine, bounds
from tilewright.schedules.loops.plan import LoopPlan

from ..kernel import Frame, Phases
from ..values import Index, both, choose, even_share, minimum
from .places import Cell, Place
from .values import TileValues

_MAX_PIECES = 12
_MAX_COPIES = 60
"""Of the tile's code. Beyond these limits loops are not cut, and guards are tested as the code runs."""


def loop_phases(plan: LoopPlan, result: str = "out") -> Phases:
    return [(partial(run_loops, plan, result), plan.schedule.threads)]


def run_loops(plan: LoopPlan, result: str, frame: Frame, thread: Index) -> None:
    """One thread's share of a nest, written to the operand or the staged copy named `result`."""
    _Loops(plan, result, frame).emit(thread)


class _Loops:
    def __init__(self, plan: LoopPlan, result: str, frame: Frame) -> None:
        self._plan, self._form, self._fn = plan, plan.form, frame.fn
        self._result = replace(plan.form.result, operand=replace(plan.form.result.operand, name=result))
        self._values = TileValues(frame, plan, self._result)
        self._cuts: dict[Expr, list[int]] = {}
        copies = 1
        for axis in reversed(self._form.axes):
            plain = sorted({0, self._form.extents[axis] // plan.tile[axis], plan.tiles(axis)})
            cuts = sorted({*plain, *self._borders(axis)})
            # A short border is written out tile by tile, since lanes are then masked by constants.
            cuts += [stop - 1 for start, stop in pairwise(cuts) if stop - start == 2 and len(cuts) > len(plain)] * (
                plan.tile[axis] > 1
            )
            self._cuts[axis] = (
                sorted(cuts) if len(cuts) <= _MAX_PIECES and copies * (len(cuts) - 1) <= _MAX_COPIES else plain
            )
            copies *= len(self._cuts[axis]) - 1

    def emit(self, thread: Index) -> None:
        plan, last = self._plan, self._form.axes[-1]
        spans: dict[Expr, tuple[Index, Index]] = {axis: (0, plan.tiles(axis)) for axis in self._form.axes}
        tiles, split = plan.tiles(plan.split_axis), plan.schedule.split
        spans[plan.split_axis] = even_share(tiles, thread, split)
        if not (block := plan.schedule.block):
            self._level(self._form.axes, spans, [{}])
            return
        for start in self._fn.loop(*spans[last], block):
            self._level(self._form.axes, spans | {last: (start, minimum(start + block, spans[last][1]))}, [{}])

    def _level(self, axes: Sequence[Expr], spans: dict[Expr, tuple[Index, Index]], cells: Sequence[Cell]) -> None:
        """`spans` count tiles."""
        value = self._form.nest.value
        if not axes:
            for cell, result in zip(cells, self._values.of(value, cells), strict=True):
                self._values.memory.store(self._result, cell, result)
            return
        self._values.hoist(value, cells)
        for places in self._tiles(axes[0], *spans[axes[0]]):
            with self._values.scope():
                self._level(axes[1:], spans, [{**cell, axes[0]: place} for cell in cells for place in places])

    def _tiles(self, axis: Expr, start: Index, stop: Index) -> Iterator[list[Place]]:
        """Emit the loops along one axis, and give the places in each one's tile."""
        tile, lanes = self._plan.tile[axis], self._plan.schedule.lanes
        for first, end in pairwise(self._cuts[axis]):
            size = min(tile, self._form.extents[axis] - first * tile)
            if axis is self._plan.vector_axis:
                steps = [(at, min(lanes, size - at)) for at in range(0, size, lanes)]
            else:
                steps = [(at, 0) for at in range(size)]
            if end - first == 1:
                with self._fn.when(both(start <= first, stop > first)):
                    yield [Place.at(first * tile).moved(*step) for step in steps]
                continue
            for index in self._fn.loop(choose(start > first, start, first) * tile, minimum(stop, end) * tile, tile):
                yield [Place.at(index, first * tile, (end - 1) * tile).moved(*step) for step in steps]

    def _borders(self, axis: Expr) -> Iterator[int]:
        """The tiles at which some guard becomes, or stops being, certain."""
        tile, tiles = self._plan.tile[axis], range(self._form.extents[axis] // self._plan.tile[axis])
        for address in self._form.addresses.values():
            for index, size in address.guards:
                if step := index.coefficient(axis):
                    low, high = self._bounds(Affine.sum([(index, 1), (Affine(((axis, step),)), -1)]))
                    low, high = low + min(0, step * (tile - 1)), high + max(0, step * (tile - 1))
                    for end, limit in ((low, 0), (high, 0), (low, size), (high, size)):
                        yield bisect_left(tiles, True, key=lambda t: (end + step * tile * t >= limit) == (step > 0))

    def _bounds(self, form: Affine) -> tuple[int, int]:
        extents = self._form.extents
        ends = [
            [factor * end for end in ((0, extents[x] - 1) if x in extents else bounds(x))] for x, factor in form.terms
        ]
        return form.constant + sum(map(min, ends)), form.constant + sum(map(max, ends))
