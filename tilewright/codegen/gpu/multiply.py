"""The two ways in which a warp multiplies its tiles. Each holds a thread's sums as short runs along n."""

import itertools
from collections.abc import Iterator
from typing import Protocol

from tilewright.schedules.gpu.operands import SharedFeed
from tilewright.schedules.gpu.product import ProductStep
from tilewright.targets.gpus import ALIGNMENT, TENSOR_DEPTH

from ..casts import convert
from ..values import Value
from .copies import SharedTile
from .fragments import halves_of, load_terms, multiply_terms
from .thread import Thread


class WarpMultiplier(Protocol):
    origin: tuple[Value, Value]
    """The row and the column of this thread's first result in its warp's tile."""
    places: list[tuple[int, int]]
    """The row and the column of each run of sums, relative to `origin`."""
    run: int
    """How many neighbouring columns one run has."""

    def accumulate(self, sums: list[Value], a: SharedTile, b: SharedTile) -> None:
        """Add one step's product to `sums`. The tiles start at the warp's first row and column."""


class Fma:
    """Multiplies by outer products. The threads' lines interleave, so that a warp's reads fall on different banks."""

    def __init__(self, thread: Thread, step: ProductStep) -> None:
        schedule = step.schedule
        self._thread = thread
        self._step = step
        down, across = schedule.warp_m // schedule.thread_m, schedule.warp_n // schedule.thread_n
        rows = _run(step.a, schedule.thread_m)
        self.run = _run(step.b, schedule.thread_n)
        # These pairs have one entry for `a` and one for `b`.
        self._runs = (rows, self.run)
        self._starts = range(0, schedule.warp_m, down * rows), range(0, schedule.warp_n, across * self.run)
        self.origin = thread.lane // across * rows, thread.lane % across * self.run
        self.places = [(m + i, n) for m in self._starts[0] for i in range(rows) for n in self._starts[1]]

    def accumulate(self, sums: list[Value], a: SharedTile, b: SharedTile) -> None:
        for rows, columns in zip(self._steps(a, 0), self._steps(b, 1), strict=True):
            splats = [each.shuffle(each, [lane] * self.run) for each in rows for lane in range(each.lanes)]
            for at, (row, column) in enumerate((x, y) for x in splats for y in columns):
                sums[at] = row.multiply_add(column, sums[at])

    def _steps(self, tile: SharedTile, side: int) -> Iterator[list[Value]]:
        """Yield this thread's runs for each k. A tile that is dense along k gives several steps in one read."""
        feed = tile.feed
        own = tile.moved(self.origin[side], 0)
        wide = self._step.contraction.types.sum
        together = min(4, ALIGNMENT // feed.size) if feed.layout == "k" else 1
        for k in range(0, feed.depth, together):
            read = (self._thread.read(own.moved(x, k).start, together * self._runs[side]) for x in self._starts[side])
            runs = [convert(each, feed.source.element.dtype, wide, self._thread.fn.module.target) for each in read]
            for step in range(together):
                yield [each.shuffle(each, [step]) for each in runs] if together > 1 else runs


def _run(feed: SharedFeed, lines: int) -> int:
    return 1 if feed.layout == "k" else min(lines, 4, ALIGNMENT // feed.size)


class Mma:
    """Multiplies on the tensor cores with `mma.sync`."""

    run = 2

    def __init__(self, thread: Thread, step: ProductStep) -> None:
        self._thread = thread
        self._schedule = step.schedule
        self._dtype = step.contraction.a.dtype
        self.origin = thread.lane // 4, thread.lane % 4 * 2
        self.places = [(m, n) for m in range(0, step.schedule.warp_m, 8) for n in range(0, step.schedule.warp_n, 8)]

    def accumulate(self, sums: list[Value], a: SharedTile, b: SharedTile) -> None:
        schedule, thread = self._schedule, self._thread
        for k in range(0, schedule.block_k, TENSOR_DEPTH // self._dtype.size):
            rows = {m: load_terms(thread, a, m, k) for m in range(0, schedule.warp_m, 16)}
            squares = {n: load_terms(thread, b, n, k) for n in range(0, schedule.warp_n, 16)}
            columns = {n + 8 * at: half for n, four in squares.items() for at, half in enumerate(halves_of(four))}
            for m, n in itertools.product(rows, columns):
                slots = [(self.places.index((row, n)), lane) for row in (m, m + 8) for lane in (0, 1)]
                before = [sums[at].lane(lane) for at, lane in slots]
                after = multiply_terms(thread, self._dtype, [(rows[m], columns[n])], before)
                for (at, lane), value in zip(slots, after, strict=True):
                    sums[at] = sums[at].with_lane(lane, value)
