"""The loop along k for weights that are unpacked in registers.

With weights by group, the products of one run are summed as they are, in integers if the activations are quantised.
Those sums are then scaled, and added to totals in f32.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

from llvmlite import ir

from tilewright.ir.dtypes import F32, INT16, INT32
from tilewright.ir.weight_format import Groups
from tilewright.schedules.layout import ceil_div
from tilewright.schedules.narrow.plan import NarrowPlan
from tilewright.targets.target import CACHE_LINE

from ..builder import Span
from ..contraction.microkernel import Iteration, Tile
from ..contraction.multiply import Multiplier
from ..values import I32, VOID, Index, Pointer, Value, bits_of, call, element_type
from ..vectors import Vectors
from .activations import row_factor
from .weights import FRACTION_SPAN, Codes, Factors, FloatCodes, TableCodes, unpack_half, unpack_integers


class NarrowTile:
    """One tile's sums. A flat list of them goes by row, then by vector."""

    def __init__(self, vectors: Vectors, plan: NarrowPlan, tile: Tile) -> None:
        self.vectors, self.plan, self.tile, self.fn = vectors, plan, tile, vectors.fn
        product, instruction = plan.product, plan.instruction
        self.width = ceil_div(tile.columns, plan.column_lanes)
        self.count = ceil_div(tile.rows, instruction.rows) * self.width
        self.sums = replace(vectors, element=I32) if product.block else vectors
        # Codes are unsigned, so it is the columns that an instruction with an unsigned operand gets there.
        self.multiplier = Multiplier(self.sums, instruction, INT32 if product.block else F32, instruction.unsigned_a)
        is_native = instruction.features <= self.fn.module.target.features
        self.has_short_sums = bool(instruction.widened_by) and is_native
        self.spare_registers = plan.free_registers + plan.row_registers * plan.vectors - self.count

    def accumulate(self) -> list[list[Value]]:
        totals = [self.vectors.zero()] * self.count
        if not self.plan.product.groups:
            for stretch in self.tile.stretches(self.tile.depth, totals):
                self._add_products(totals, stretch, 0, {})
        elif self.spare_registers >= self.count:
            for k, steps in self.fn.tiles(self.tile.depth, self.plan.product.run, carry=totals):
                for number, (term, scales) in enumerate(self._run(k, steps)):
                    totals[number] = term.multiply_add(scales, totals[number])
        else:
            totals = self._totals_in_memory()
        return [totals[start : start + self.width] for start in range(0, self.count, self.width)]

    def _totals_in_memory(self) -> list[Value]:
        lanes = self.vectors.lanes
        home = self.fn.local(self.vectors.element, self.count * lanes, CACHE_LINE)
        # An empty `asm` takes the address, or LLVM would keep the totals as values and spill others in their place.
        self.fn.builder.asm(ir.FunctionType(VOID, [home.address.type]), "", "r", [home.address.raw], side_effect=True)
        places = [home + number * lanes for number in range(self.count)]
        for place in places:
            place.store(self.vectors.zero())
        for k, steps in self.fn.tiles(self.tile.depth, self.plan.product.run):
            for place, (term, scales) in zip(places, self._run(k, steps), strict=True):
                place.store(term.multiply_add(scales, place.load(lanes)))
        return [place.load(lanes) for place in places]

    def _run(self, k: Index, steps: int) -> Iterator[tuple[Value, Value]]:
        """Sum one run's products. Give each sum in f32, less its zero point's part, and its columns' scales."""
        plan, tile, lanes = self.plan, self.tile, self.vectors.lanes
        groups = plan.product.groups
        assert groups
        factors = Factors.at(self.vectors, plan, tile.views, tile.start["n"], k)
        for start in factors.starts:
            self.prefetch(start, 0, plan.factor_layout.steps // plan.product.word_steps)
        zero = self.fn.zeros(element_type(INT16), 2 * lanes) if self.has_short_sums else self.sums.zero()
        sums = [zero] * self.count
        looks_up = self._looks_up(groups)
        codes = {} if plan.product.block else self._float_codes(groups, factors, looks_up)
        self._add_products(sums, Span.whole(steps), k, codes)
        scales, zeros = (cache(partial(self._for_columns, each)) for each in (factors.scales, factors.zeros))
        for_rows, row_sum = cache(partial(self._for_rows, k)), cache(partial(self._row_sum, k, steps))
        for number, total in enumerate(sums):
            i, j = divmod(number, self.width)
            if plan.product.block:
                yield self._scaled(total, partial(for_rows, i), zeros(j)), scales(j)
            elif looks_up and groups.zeros:
                yield (groups.middle - zeros(j)).multiply_add(row_sum(i), total), scales(j)
            else:
                yield total, scales(j)

    def _looks_up(self, groups: Groups) -> bool:
        """A table leaves zero points to be applied to each sum, which only pays in a tile of few rows."""
        return TableCodes.suits(self.vectors, groups) and (not groups.zeros or self.tile.rows <= self.width)

    def _float_codes(self, groups: Groups, factors: Factors, looks_up: bool) -> dict[int, Codes]:
        """By each vector's first column. To take several codes from one shifted word needs a register for each."""
        span = FRACTION_SPAN if self.spare_registers >= self.width else groups.bits
        return {
            line: TableCodes(self.vectors, groups) if looks_up else FloatCodes(groups, factors.zeros(line), span)
            for line, _ in self.vectors.split(self.tile.columns)
        }

    def _row_sum(self, k: Index, steps: int, i: int) -> Value:
        """The sum of a row's activations in one run, in every lane."""
        vectors, lines = self.vectors, self.tile.row_panel(k)
        parts = (vectors.load(lines(i, step), count) for step, count in vectors.split(steps))
        return reduce(Value.__add__, parts).folded(Value.__add__).spread(vectors.lanes)

    def _add_products(self, sums: list[Value], depth: Span, first: Index, codes: Mapping[int, Codes]) -> None:
        plan = self.plan
        for k, steps in self.fn.tiles(depth, plan.schedule.unroll * plan.step, carry=sums):
            words = _Unpacking(self, first + k, steps, codes)
            for step in range(0, steps, plan.step):
                self.multiplier.outer_product(sums, self.width, partial(words.row, step), partial(words.column, step))
                if codes:  # Or LLVM would unpack many steps ahead, and spill them.
                    self.vectors.settle(sums[-1:])

    def _scaled(self, total: Value, row: Callable[[int], Value], zeros: Value | None) -> Value:
        """Integer sums times their rows' scale. `row` gives each of the two floats that the rows have for this run."""
        product, lanes = self.plan.product, self.vectors.lanes
        assert product.groups
        if self.has_short_sums and (widening := self.plan.instruction.widened_by):
            total = call(total.builder, widening, ir.VectorType(I32, lanes), [total.raw, total.like(1).raw])
        floats = total.each("sitofp", self.vectors.element)
        if zeros is not None:
            return (zeros - product.code_shift).multiply_add(row(1), floats * row(0))
        return floats * row(0) if product.code_shift else floats.multiply_add(row(0), row(1))

    def _for_rows(self, k: Index, i: int, which: int) -> Value:
        """One of the rows' floats for the run at `k`, in the lanes of those rows' sums."""
        plan, tile, height = self.plan, self.tile, self.plan.instruction.rows
        lines = tile.row_panel(tile.depth.start)
        rows = (min(i * height + row, tile.rows - 1) for row in range(height))
        first, *second = (
            self.vectors.broadcast(row_factor(plan, lines(row, 0), k - tile.depth.start, which)) for row in rows
        )
        return first.shuffle(second[0], (0, 1, 4, 5)) if second else first

    def _for_columns(self, read: Callable[[int], Value | None], j: int) -> Any:
        """A value for each column, in the lanes of those columns' sums."""
        step = self.plan.step
        values = read(j // step * self.vectors.lanes)
        if values is None or step == 1:
            return values
        return values.shuffle(values, [j % 2 * 2 + lane % 2 for lane in range(4)])

    def prefetch(self, pointer: Pointer, line: int, words: int = 1) -> None:
        """Fetch what will be read later in place of `pointer`, each of whose steps covers so many stored words."""
        plan, schedule, panel = self.plan, self.plan.schedule, self.plan.weight_format.panel
        if line * bits_of(pointer.element) % (8 * CACHE_LINE):
            return
        if schedule.prefetch_steps:
            (pointer + ceil_div(schedule.prefetch_steps, words) * panel).prefetch(level=1)
        if schedule.prefetch_b:
            (pointer + max(panel, schedule.tile_n) * (plan.stored_words // words)).prefetch(level=2)


class _Unpacking(Iteration):
    """An unrolled iteration whose columns come from stored words."""

    plan: NarrowPlan

    def __init__(self, owner: NarrowTile, k: Index, steps: int, codes: Mapping[int, Codes]) -> None:
        super().__init__(owner.vectors, owner.plan, owner.tile, k, steps)
        self.owner = owner
        self.codes = codes

    def row(self, step: int, i: int) -> Value:
        return super().row(step, i).each("bitcast", self.owner.sums.element)

    def column(self, step: int, j: int) -> Value:
        return super().column(step, j).each("bitcast", self.owner.sums.element)

    def words(self, line: int, step: int) -> Value:
        """The stored word is loaded again for each step. Holding it would cost registers that sums need."""
        plan, product, pointer = self.plan, self.plan.product, self.columns(line, step)
        word, place = pointer.load(self.vectors.lanes), step % product.word_steps
        if not place:
            self.owner.prefetch(pointer, line)
        if not product.groups:
            return unpack_half(plan, word, place)
        if product.block:
            return unpack_integers(plan, word, place).each("bitcast", self.vectors.element)
        return self.codes[line].unpack(word, place)
