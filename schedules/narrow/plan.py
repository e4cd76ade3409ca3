"""The plan of a contraction with narrow weights. It differs from any other in where the operands' panels come from."""

from dataclasses import replace
from functools import cached_property, partial

from tilewright.ir.contracting import Contracting
from tilewright.ir.dtypes import F32
from tilewright.ir.grouped import GroupedContraction
from tilewright.ir.weight_format import WeightFormat, in_panels
from tilewright.targets.instructions import Instruction
from tilewright.targets.target import CpuTarget

from ..contraction.grids import Grids
from ..contraction.legality import check_among, check_plan, require_for
from ..contraction.plan import Axis, PanelSource, Plan, stored_layout
from ..contraction.product import Access
from ..contraction.schedule import Schedule
from ..contraction.stretch import contraction_switch, stretched_schedule
from ..layout import Layout, PanelPacking, ceil_div, round_up
from ..ranges.menu import Switch
from ..storage import Storage
from .product import Narrow, NarrowProduct, instructions_for, narrow_product

_ROW_FACTORS = 2
"""The floats that a row of quantised activations has for each run: its scale, and its term for the zero point."""
_FEW_ROWS_OF_CODES, _FEW_ROWS_OF_HALVES = 12, 20
"""Up to so many rows, unpacking in registers is faster than widening blocks, whatever the panels are."""


class NarrowPlan(Plan):
    product: NarrowProduct

    @cached_property
    def weight_format(self) -> WeightFormat:
        return self.product.weight_format or self.product.format_for(self.instruction, self.schedule.tile_n)

    @property
    def stored_words(self) -> int:
        """In one column."""
        groups, depth = self.product.groups, self.product.depth
        if groups:
            return groups.count(depth) * groups.length(depth) // groups.codes_per_word
        return ceil_div(self.k.extent, self.product.word_steps)

    @property
    def group_steps(self) -> int:
        """The steps along k that share a scale."""
        assert self.product.groups
        return self.product.groups.length(self.product.depth) // self.product.step_elements

    @property
    def factor_layout(self) -> Layout:
        """How the scales lie, and the zero points. Their steps are those of the product."""
        assert self.product.groups
        groups = self.product.groups.count(self.product.depth)
        return replace(Layout.across(self.weight_format.panel, self.n.extent, groups), steps=self.group_steps)

    @property
    def row_words(self) -> int:
        """The words of quantised activations in a packed row. The factors of each run follow them."""
        return round_up(self.k.block_size, self.product.whole_steps)

    @property
    def row_runs(self) -> int:
        return self.row_words // self.product.run

    @property
    def holds_totals(self) -> bool:
        """Whether the scaled sums stay in registers, beside the sums of one run. Otherwise they wait on the stack."""
        return self.free_registers >= self.row_registers * self.vectors

    @cached_property
    def storage(self) -> Storage:
        packed = (in_panels(each, self.weight_format.panel) for each in self.product.weights)
        return Storage([*self.product.stages, *packed], self.scratch.nbytes)

    @property
    def panels(self) -> dict[str, PanelPacking]:
        if self.product.groups:
            return {}  # Codes, scales and zero points are staged into their panels.
        panel, shape = self.weight_format.panel, (self.b.batches, self.n.extent, self.stored_words)
        packing = PanelPacking(shape, stored_layout(self.product.b, "n", panel), replace(self.b.home, steps=1))
        return {self.product.b.home: packing}

    def _source(self, access: Access, axis: Axis, packing: str, prefetch: bool) -> PanelSource:
        product, lines = self.product, axis.block_tiles * axis.tile
        if access is product.b:
            words = Layout.across(self.weight_format.panel, axis.extent, self.stored_words)
            stored = replace(words, steps=product.word_steps)
            if product.widens_blocks:
                widened = Layout.across(axis.tile, lines, self.k.block_size)
                return PanelSource(access, axis, packing, stored, widened, prefetch)
            return PanelSource(access, axis, packing, stored, stored, prefetch=False)  # The microkernel prefetches.
        if not product.block:
            return super()._source(access, axis, packing, prefetch)
        length = self.row_words + _ROW_FACTORS * self.row_runs
        quantised = Layout.along(axis.tile, lines, length, self.line_elements)
        return PanelSource(access, axis, packing, stored_layout(access, axis.name, axis.tile), quantised, prefetch)


def narrow_plan(form: Narrow, schedule: Schedule, target: CpuTarget) -> NarrowPlan:
    """The plan of `schedule`, or a `ScheduleError` that says why it has none."""
    return _checked(_product(form, schedule, target), schedule, target)


def stretched_narrow_plan(workload: Contracting, schedule: Schedule, target: CpuTarget, threads: int) -> NarrowPlan:
    """The plan of a schedule for rows, or images, that each call counts."""
    product = _product(workload.lower(), schedule, target)
    plan = _checked(product, stretched_schedule(product, schedule), target)
    plan.grids = Grids(product, schedule, threads)
    return plan


def narrow_switch(workload: Contracting) -> Switch:
    """A few rows get a kernel of their own too, since the one for many may widen blocks, which only pays for many."""
    switch, form = contraction_switch(workload), workload.lower()
    if len(switch.sizes) == 1 or (isinstance(form, GroupedContraction) and form.block):
        return switch
    few = _FEW_ROWS_OF_CODES if isinstance(form, GroupedContraction) else _FEW_ROWS_OF_HALVES
    return replace(switch, sizes=(*switch.sizes, few))


def _product(form: Narrow, schedule: Schedule, target: CpuTarget) -> NarrowProduct:
    return narrow_product(form, check_among(instructions_for(form, target), F32, schedule, target))


def _checked(product: NarrowProduct, schedule: Schedule, target: CpuTarget) -> NarrowPlan:
    require = partial(require_for, target)
    require(schedule.microkernel == microkernel_for(product.instruction), "narrow weights need vectors along n")
    require(schedule.tile_n % schedule.lanes == 0, "the tile is not whole vectors")
    require(schedule.pack_b == ("block" if product.widens_blocks else "once"), "the instruction decides how b is read")
    plan = NarrowPlan(product, schedule, target)
    if product.block:
        require(schedule.pack_a == "block" and not schedule.prefetch_a, "activations are quantised block by block")
    if not product.widens_blocks:
        require(fits_words(product, schedule.unroll * plan.step), "an iteration must be whole words of one run")
    check_plan(plan)
    return plan


def microkernel_for(instruction: Instruction) -> str:
    return "pairs-n" if instruction.rows > 1 else "outer-n"


def fits_words(product: NarrowProduct, steps: int) -> bool:
    """Whether an unrolled iteration of so many steps unpacks whole stored words, and lies within a run."""
    return steps % product.word_steps == 0 and (not product.groups or product.run % steps == 0)
