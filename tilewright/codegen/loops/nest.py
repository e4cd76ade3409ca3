"""The loop-nest generator: loops over the result's axes, with one tile of the expression innermost.

Each loop is cut where an operand's border begins or ends, so that the interior's code has no guards. An axis
whose extent is only known at run time is not cut in that way, and its guards become tests and masks.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from tilewright.ir.expr import Expr
from tilewright.ir.indexing import Affine, bounds
from tilewright.ir.sizes import greatest, is_fixed
from tilewright.schedules.loops.plan import LoopPlan

from ..builder import Span
from ..kernel import Frame, Phases
from ..values import Index, both, choose, even_share, maximum, minimum
from .places import Cell, Place, vector_places
from .values import TileValues

_MAX_PIECES = 12
"""The most cuts along one axis. Past this limit or the next, borders are not cut off and guards run as tests."""
_MAX_COPIES = 60
"""The most copies of the tile's code that all the cuts together may cause."""
_TILES_PER_THREAD = 8
"""With so many tiles for each thread, it matters little that some threads get one more."""


def loop_phases(plan: LoopPlan, result: str = "out") -> Phases:
    return [(partial(run_loops, plan, result), plan.threads)]


def run_loops(plan: LoopPlan, result: str, frame: Frame, thread: Index) -> None:
    """Emit one thread's share of a nest, which writes the operand or the staged copy named `result`."""
    _Loops(plan, result, frame).emit(thread)


class _Loops:
    def __init__(self, plan: LoopPlan, result: str, frame: Frame) -> None:
        self._plan = plan
        self._form = plan.form
        self._frame = frame
        self._fn = frame.fn
        self._result = replace(plan.form.result, operand=replace(plan.form.result.operand, name=result))
        self._values = TileValues(frame, plan, self._result)
        self._cuts: dict[Expr, list[int]] = {}
        """For each axis, the numbers of the tiles at which one loop ends and the next begins."""
        copies = 1
        for axis in reversed(self._form.axes):
            if not is_fixed(self._form.extents[axis]):
                copies *= 1 if plan.tile[axis] == 1 else 2
                continue
            whole_tiles = self._form.extents[axis] // plan.tile[axis]
            plain = sorted({0, whole_tiles, plan.tiles(axis)})
            cuts = sorted({*plain, *self._borders(axis)})
            if plan.tile[axis] > 1 and len(cuts) > len(plain):
                # A border of two tiles is cut once more, since the masks of a single tile are constants.
                cuts = sorted([*cuts, *(start + 1 for start, stop in pairwise(cuts) if stop - start == 2)])
            is_affordable = len(cuts) <= _MAX_PIECES and copies * (len(cuts) - 1) <= _MAX_COPIES
            self._cuts[axis] = cuts if is_affordable else plain
            copies *= len(self._cuts[axis]) - 1

    def emit(self, thread: Index) -> None:
        plan = self._plan
        last = self._form.axes[-1]
        spans: dict[Expr, tuple[Index, Index]] = {x: (0, self._frame.size(plan.tiles(x))) for x in self._form.axes}
        spans |= self._shares(thread)
        if not (block := plan.schedule.block):
            self._level(self._form.axes, spans, [{}])
            return
        for start in self._fn.loop(*spans[last], block):
            self._level(self._form.axes, spans | {last: (start, minimum(start + block, spans[last][1]))}, [{}])

    def _shares(self, thread: Index) -> dict[Expr, tuple[Index, Index]]:
        """Share the first of the plan's axes that divides well among the threads, or else the longest one."""
        plan, size = self._plan, self._frame.size
        threads = size(plan.threads)
        tiles = {axis: size(plan.tiles(axis)) for axis in plan.split_axes}
        if len(tiles) == 1 or threads == 1:
            return {plan.split_axis: even_share(tiles[plan.split_axis], thread, threads)}
        enough = threads * _TILES_PER_THREAD
        best: Index = 0
        best_merit: Index = -1
        for number, count in enumerate(tiles.values()):
            merit = choose(count % threads < 1, enough, minimum(count, enough))
            best, best_merit = choose(merit > best_merit, number, best), maximum(merit, best_merit)
        shares = {}
        for number, (axis, count) in enumerate(tiles.items()):
            is_shared = self._fn.index(best).equals(number)
            start, stop = even_share(count, thread, threads)
            shares[axis] = choose(is_shared, start, 0), choose(is_shared, stop, count)
        return shares

    def _level(self, axes: Sequence[Expr], spans: dict[Expr, tuple[Index, Index]], cells: Sequence[Cell]) -> None:
        """Emit the loops over `axes` and the tile inside them. `spans` gives each loop's range, counted in tiles."""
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
        """Emit the loops along one axis, and yield the places of the tile in each."""
        tile = self._plan.tile[axis]
        lanes = self._plan.schedule.lanes
        if axis not in self._cuts:
            yield from self._open_tiles(axis, start, stop)
            return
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

    def _open_tiles(self, axis: Expr, start: Index, stop: Index) -> Iterator[list[Place]]:
        """Likewise for an axis whose extent is only known at run time. Lower tiles take the rows that are left over."""
        tile, extent, schedule = self._plan.tile[axis], self._form.extents[axis], self._plan.schedule
        size = self._frame.size(extent)
        start, stop = start * tile, minimum(stop * tile, size)
        if axis is self._plan.vector_axis:
            yield from vector_places(self._frame, Span(start, stop, size), extent, schedule.lanes, schedule.vectors)
            return
        for rows in dict.fromkeys([tile, 4, 1] if tile > 8 else [tile, 1]):
            if rows <= greatest(extent):
                end = stop if rows == 1 else start + maximum(stop - start, 0) // rows * rows
                for index in self._fn.loop(start, end, rows):
                    yield [Place.at(index, 0, extent - rows).moved(row) for row in range(rows)]
                start = end

    def _borders(self, axis: Expr) -> Iterator[int]:
        """Yield the tiles along an axis at which some guard becomes certain, or stops being so."""
        tile = self._plan.tile[axis]
        tiles = range(self._form.extents[axis] // tile)
        guards = (guard for address in self._form.addresses.values() for guard in address.guards)
        for index, size in (*guards, *self._form.thresholds.values()):
            if (step := index.coefficient(axis)) and self._is_fixed(index, size):
                # These bound the index over the first tile. Each later tile moves them by `step * tile`.
                low, high = self._bounds(Affine.sum([(index, 1), (Affine(((axis, step),)), -1)]))
                low += min(0, step * (tile - 1))
                high += max(0, step * (tile - 1))
                for end, limit in ((low, 0), (high, 0), (low, size), (high, size)):
                    yield bisect_left(tiles, True, key=lambda t: (end + step * tile * t >= limit) == (step > 0))

    def _is_fixed(self, index: Affine, size: int) -> bool:
        """Whether a guard's borders lie in the same place in every call."""
        extents = self._form.extents
        ends = (end for atom, _ in index.terms for end in ((extents[atom],) if atom in extents else bounds(atom)))
        return is_fixed(size, index.constant, *(factor for _, factor in index.terms), *ends)

    def _bounds(self, form: Affine) -> tuple[int, int]:
        """Bound a form by the extents that the axes have after merging."""
        extents = self._form.extents
        low = high = form.constant
        for atom, factor in form.terms:
            ends = (0, extents[atom] - 1) if atom in extents else bounds(atom)
            low += min(factor * end for end in ends)
            high += max(factor * end for end in ends)
        return low, high
