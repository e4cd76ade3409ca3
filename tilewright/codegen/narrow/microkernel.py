"""The loop along k for weights that are unpacked in registers."""

from abc import ABC, abstractmethod
from functools import partial

from tilewright.schedules.layout import Layout, ceil_div
from tilewright.schedules.narrow.plan import NarrowPlan
from tilewright.targets.target import CACHE_LINE

from ..builder import Span
from ..contraction.microkernel import Iteration, Tile
from ..multiply import Multiplier
from ..values import Index, Pointer, Value, bits_of, choose
from ..vectors import Vectors
from .weights import unpack_half


class NarrowTile(ABC):
    """One tile's sums. A flat list of them goes by row, then by vector."""

    def __init__(self, vectors: Vectors, plan: NarrowPlan, tile: Tile) -> None:
        self.vectors, self.plan, self.tile, self.fn = vectors, plan, tile, vectors.fn
        self.width = ceil_div(tile.columns, plan.column_lanes)
        self.count = ceil_div(tile.rows, plan.instruction.rows) * self.width
        self.multiplier = Multiplier(vectors, plan.instruction, plan.product.dtype)

    def accumulate(self) -> list[list[Value]]:
        """The sums in f32, by row and then by vector."""
        totals = self.totals()
        return [totals[start : start + self.width] for start in range(0, self.count, self.width)]

    @abstractmethod
    def totals(self) -> list[Value]: ...

    @abstractmethod
    def unpack(self, word: Value, line: int, place: int) -> Value:
        """The instruction's word for one of the steps in a stored word, whose first column in the tile is `line`."""

    def add_products(self, sums: list[Value], depth: Span, first: Index = 0) -> None:
        """Emit the loop over some steps along k, which are counted from `first`."""
        plan = self.plan
        for k, steps in self.fn.tiles(depth, plan.schedule.unroll * plan.step, carry=sums):
            words = _Unpacking(self, first + k, steps)
            for step in range(0, steps, plan.step):
                self.add_step(sums, words, step)

    def add_step(self, sums: list[Value], words: Iteration, step: int) -> None:
        self.multiplier.outer_product(sums, self.width, partial(words.row, step), partial(words.column, step))


class HalfTile(NarrowTile):
    def totals(self) -> list[Value]:
        sums = [self.vectors.zero()] * self.count
        for stretch in self.tile.stretches(self.tile.depth, sums):
            self.add_products(sums, stretch)
        return sums

    def unpack(self, word: Value, line: int, place: int) -> Value:
        return unpack_half(self.plan, word, place)


class Prefetcher:
    """Fetches packed panels ahead of a tile that has reached the step `k`. The panels may be those of scales.

    `prefetch_steps` looks so many stored words ahead, and `prefetch_b` looks at the same place in the next tile.
    """

    def __init__(self, plan: NarrowPlan, layout: Layout, k: Index) -> None:
        schedule, length = plan.schedule, layout.panel_stride // layout.depth_stride
        to_next_tile = ceil_div(schedule.tile_n, layout.width) * layout.panel_stride
        self._distances: dict[int, Index] = {2: to_next_tile} if schedule.prefetch_b else {}
        """By the level of the cache."""
        if ahead := ceil_div(schedule.prefetch_steps * plan.product.word_steps, layout.steps):
            self._distances[1] = ahead * layout.depth_stride
            # The panel that follows in memory may be one of this tile's own, so at its end a panel skips those.
            if own_panels := to_next_tile - layout.panel_stride:
                self._distances[1] += choose(k // layout.steps >= length - ahead, own_panels, 0)

    def __call__(self, pointer: Pointer, line: int) -> None:
        """Fetch what comes after the vector at `pointer`, if its column `line` in the tile begins a cache line."""
        if line * bits_of(pointer.element) % (8 * CACHE_LINE) == 0:
            for level, distance in self._distances.items():
                (pointer + distance).prefetch(level)


class _Unpacking(Iteration):
    """An unrolled iteration whose columns come from stored words."""

    def __init__(self, owner: NarrowTile, k: Index, steps: int) -> None:
        super().__init__(owner.vectors, owner.plan, owner.tile, k, steps)
        self._owner, self._prefetch = owner, Prefetcher(owner.plan, owner.plan.b.layout, k)

    def row(self, step: int, i: int) -> Value:
        return super().row(step, i).each("bitcast", self._owner.multiplier.vectors.element)

    def column(self, step: int, j: int) -> Value:
        return super().column(step, j).each("bitcast", self._owner.multiplier.vectors.element)

    def words(self, line: int, step: int) -> Value:
        """The stored word is loaded again for each step. Holding it would cost registers that sums need."""
        pointer, place = self.columns(line, step), step % self._owner.plan.product.word_steps
        word = pointer.load(self.vectors.lanes)
        if not place:
            self._prefetch(pointer, line)
        return self._owner.unpack(word, line, place).each("bitcast", self.vectors.element)
