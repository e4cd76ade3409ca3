"""Tiles for weights by group.

The products of one run along k are summed as they are, in integers if the activations are quantised. Those sums are
then scaled, and added to totals in f32.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial, reduce

from llvmlite import ir

from tilewright.ir.dtypes import INT16, INT32
from tilewright.schedules.narrow.plan import NarrowPlan
from tilewright.targets.target import CACHE_LINE

from ..builder import Span
from ..contraction.microkernel import Iteration, Tile
from ..multiply import Multiplier
from ..values import I32, VOID, Index, Value, element_type
from ..vectors import Vectors
from .activations import OFFSET, SCALE, row_factor
from .microkernel import NarrowTile, Prefetcher
from .weights import FRACTION_SPAN, Factors, FloatCodes, TableCodes, unpack_integers


class _GroupedTile(NarrowTile):
    def __init__(self, vectors: Vectors, plan: NarrowPlan, tile: Tile) -> None:
        super().__init__(vectors, plan, tile)
        assert plan.product.groups
        self.groups = plan.product.groups
        self.spare_registers = plan.free_registers + plan.row_registers * plan.vectors - self.count

    @abstractmethod
    def sums_of_run(self, k: Index, steps: int, factors: Factors) -> Iterator[Value]:
        """Sum one run's products. Give each sum in f32, with all applied to it but its columns' scales."""

    def totals(self) -> list[Value]:
        if self.spare_registers < self.count:
            return self._totals_in_memory()
        totals = [self.vectors.zero()] * self.count
        for k, steps in self.fn.tiles(self.tile.depth, self.plan.product.run, carry=totals):
            totals[:] = [x.multiply_add(y, total) for total, (x, y) in zip(totals, self._run(k, steps), strict=True)]
        return totals

    def _totals_in_memory(self) -> list[Value]:
        lanes = self.vectors.lanes
        home = self.fn.local(self.vectors.element, self.count * lanes, CACHE_LINE)
        # An empty `asm` takes the address, or LLVM would keep the totals as values and spill others in their place.
        self.fn.builder.asm(ir.FunctionType(VOID, [home.address.type]), "", "r", [home.address.raw], side_effect=True)
        places = [home + number * lanes for number in range(self.count)]
        for place in places:
            place.store(self.vectors.zero())
        for k, steps in self.fn.tiles(self.tile.depth, self.plan.product.run):
            for place, (sums, scales) in zip(places, self._run(k, steps), strict=True):
                place.store(sums.multiply_add(scales, place.load(lanes)))
        return [place.load(lanes) for place in places]

    def _run(self, k: Index, steps: int) -> Iterator[tuple[Value, Value]]:
        """Each sum of a run, and its columns' scales."""
        plan, layout = self.plan, self.plan.factor_layout
        factors = Factors.at(self.vectors, plan, self.tile.views, self.tile.start["n"], k)
        prefetch = Prefetcher(plan, layout, k)
        for line, _ in self.vectors.split(self.tile.columns):
            for start in factors.starts:
                prefetch(start + layout.line_offset(line), line % layout.width)
        scales = cache(lambda j: self.by_column(factors.scales(self.line_of(j)), j))
        for number, sums in enumerate(self.sums_of_run(k, steps, factors)):
            yield sums, scales(number % self.width)

    def line_of(self, j: int) -> int:
        """The first column of the stored vector that a row's sum `j` takes its columns from."""
        return j // self.plan.step * self.vectors.lanes

    def by_column(self, values: Value, j: int) -> Value:
        """Move the columns' values to the lanes of their sums. A matrix instruction's have two columns of two rows."""
        return values if self.plan.step == 1 else values.shuffle(values, [j % 2 * 2 + lane % 2 for lane in range(4)])


class FloatTile(_GroupedTile):
    """Codes become floats, and meet the activations as they are."""

    def sums_of_run(self, k: Index, steps: int, factors: Factors) -> Iterator[Value]:
        vectors, groups = self.vectors, self.groups
        # A table leaves zero points to be applied to each sum, which only pays in a tile of few rows.
        looks_up = TableCodes.suits(vectors, groups) and (not groups.zeros or self.tile.rows <= self.width)
        # To take several codes from one shifted word needs a register for each vector.
        span = FRACTION_SPAN if self.spare_registers >= self.width else groups.bits
        self._codes = {
            line: TableCodes(vectors, groups) if looks_up else FloatCodes(groups, factors.zeros(line), span)
            for line, _ in vectors.split(self.tile.columns)
        }
        sums = [vectors.zero()] * self.count
        self.add_products(sums, Span.whole(steps), k)
        row_sum, zeros_of = cache(partial(self._row_sum, k, steps)), cache(factors.zeros)
        for number, total in enumerate(sums):
            i, j = divmod(number, self.width)
            zeros = zeros_of(self.line_of(j)) if looks_up else None
            yield (groups.middle - zeros).multiply_add(row_sum(i), total) if zeros else total

    def unpack(self, word: Value, line: int, place: int) -> Value:
        return self._codes[line].unpack(word, place)

    def add_step(self, sums: list[Value], words: Iteration, step: int) -> None:
        super().add_step(sums, words, step)
        self.vectors.settle(sums[-1:])  # Or LLVM would unpack many steps ahead, and spill them.

    def _row_sum(self, k: Index, steps: int, i: int) -> Value:
        """The sum of a row's activations in one run, in every lane."""
        vectors, lines = self.vectors, self.tile.row_panel(k)
        parts = (vectors.load(lines(i, step), count) for step, count in vectors.split(steps))
        return reduce(Value.__add__, parts).folded(Value.__add__).spread(vectors.lanes)


class IntegerTile(_GroupedTile):
    """Codes meet quantised activations, and each run's sums are exact."""

    def __init__(self, vectors: Vectors, plan: NarrowPlan, tile: Tile) -> None:
        super().__init__(vectors, plan, tile)
        # Codes are unsigned, so it is the columns that an instruction with an unsigned operand gets there.
        integers = replace(vectors, element=I32)
        self.multiplier = Multiplier(integers, plan.instruction, INT32, swapped=plan.instruction.unsigned_a)

    def sums_of_run(self, k: Index, steps: int, factors: Factors) -> Iterator[Value]:
        multiplier, shift = self.multiplier, self.plan.product.code_shift
        are_short = multiplier.is_native and self.plan.instruction.widened_by
        zero = self.fn.zeros(element_type(INT16), 2 * self.vectors.lanes) if are_short else multiplier.vectors.zero()
        sums = [zero] * self.count
        self.add_products(sums, Span.whole(steps), k)
        by_row, zeros_of = cache(partial(self._by_row, k)), cache(factors.zeros)
        for number, total in enumerate(sums):
            i, j = divmod(number, self.width)
            floats = (multiplier.widened(total) if are_short else total).each("sitofp", self.vectors.element)
            if zeros := zeros_of(self.line_of(j)):
                yield self.by_column(zeros - shift, j).multiply_add(by_row(i, OFFSET), floats * by_row(i, SCALE))
            elif shift:  # That was the middle code, so no zero point is left.
                yield floats * by_row(i, SCALE)
            else:
                yield floats.multiply_add(by_row(i, SCALE), by_row(i, OFFSET))

    def unpack(self, word: Value, line: int, place: int) -> Value:
        return unpack_integers(self.plan, word, place)

    def _by_row(self, k: Index, i: int, which: int) -> Value:
        """One of the floats that packed rows have for the run at `k`, in the lanes of those rows' sums."""
        plan, tile, height = self.plan, self.tile, self.plan.instruction.rows
        lines = tile.row_panel(tile.depth.start)
        rows = (min(i * height + row, tile.rows - 1) for row in range(height))
        first, *second = (
            self.vectors.broadcast(row_factor(plan, lines(row, 0), k - tile.depth.start, which)) for row in rows
        )
        return first.shuffle(second[0], (0, 1, 4, 5)) if second else first
