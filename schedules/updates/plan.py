"""An update's plan, and the rules that it adds to those of a contraction."""

from functools import cached_property, partial

from tilewright.ir.update import Matrix, Update
from tilewright.targets.target import CpuTarget

from ..contraction.legality import check_knobs, check_plan, require_for
from ..contraction.plan import Plan
from ..contraction.schedule import Schedule
from ..storage import Storage, offsets_of
from .product import is_vector, update_product


class UpdatePlan(Plan):
    def __init__(self, update: Update, schedule: Schedule, target: CpuTarget) -> None:
        super().__init__(update_product(update), schedule, target)
        self.update = update
        vectors = list(filter(is_vector, update.matrices))
        sizes = [update.batch * each.rows * update.number.size for each in vectors]
        _, *offsets, self._end = offsets_of([self.scratch.nbytes, *sizes])
        self.gathered: dict[Matrix, int] = dict(zip(vectors, offsets, strict=True))
        """For each vector, the bytes from the start of the scratch to the room for a dense copy of it."""

    @cached_property
    def storage(self) -> Storage:
        return Storage((), self._end)


def legal_update_plan(update: Update, schedule: Schedule, target: CpuTarget) -> UpdatePlan:
    """The plan of `schedule`, or a `ScheduleError` that says why it has none."""
    require = partial(require_for, target)
    product = update_product(update)
    check_knobs(product.types, schedule, target, scalable=False)
    require(schedule.tile_m % product.parts == schedule.tile_n % product.parts == 0, "a tile splits a complex number")
    plan = UpdatePlan(update, schedule, target)
    check_plan(plan)
    is_outer = schedule.microkernel in ("outer-m", "outer-n")
    for source in plan.sources:
        if source.access.structure:
            require(is_outer, "only an outer product reads a symmetric or triangular operand")
        if source.access.structure or product.triangle:
            require(source.packing != "ahead", "the blocks of a triangle are not packed ahead")
        if source.access.paired and plan.vector_axis == "k":
            require(source.packing == "none", "a dot product reads complex numbers where they lie")
    if product.out.structure:
        require(1 in (plan.m.threads, plan.n.threads), "threads share a triangle along one of its sides")
    if side := product.ordered_axis:
        require(plan.axes[side].threads == plan.k.threads == 1, "threads cannot share work that is done in order")
        is_whole = plan.axes[side].tile // product.parts % schedule.unroll == 0
        require(is_whole, "a tile's square of the diagonal is not whole unrolled iterations")
    if update.solves:
        require(plan.row_source.axis.name == side, "substitution goes from one row of a tile to the next")
        require(plan.column_source.packing != "once", "a solution cannot be packed before it is known")
    return plan
