"""Which schedules the generator accepts. A stored schedule is used for as long as it passes this check."""

from collections.abc import Mapping
from functools import partial

from tilewright.ir.contraction import Contraction, Types
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ScheduleError
from tilewright.targets.instructions import Instruction
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CpuTarget

from .plan import Plan, fits_panels, must_pack
from .product import product_of
from .schedule import ORDERS, PACKINGS, VECTOR_AXES, Schedule

MAX_UNROLL = 16
MAX_PREFETCH_STEPS = 1024


def legal_plan(contraction: Contraction, schedule: Schedule, target: CpuTarget) -> Plan:
    """The plan of `schedule`, or a `ScheduleError` that says why it has none."""
    instruction = check_knobs(contraction.types, schedule, target)
    plan = Plan(product_of(contraction, instruction), schedule, target)
    check_plan(plan)
    return plan


def require_for(target: CpuTarget, condition: bool, rule: str) -> None:
    if not condition:
        raise ScheduleError(f"illegal schedule for {target}: {rule}")


def check_knobs(types: Types, schedule: Schedule, target: CpuTarget, scalable: bool = True) -> Instruction:
    """Check what must hold before a plan can be made, and give the schedule's instruction at its widest."""
    return check_among(target.instructions(types, scalable), types.sum, schedule, target)


def check_among(
    instructions: Mapping[str, Mapping[int, Instruction]], sums: DType, schedule: Schedule, target: CpuTarget
) -> Instruction:
    """As `check_knobs`, if these are the instructions to choose from."""
    require = partial(require_for, target)
    sizes = [v for name, v in vars(schedule).items() if name.startswith(("tile", "block", "threads"))]
    require(all(0 < size < 2**40 for size in sizes), "sizes must be positive")
    require(schedule.microkernel in VECTOR_AXES, "unknown microkernel")
    require(schedule.order in ORDERS and schedule.sweep in ("m", "n"), "unknown loop order")
    require(schedule.pack_a in PACKINGS and schedule.pack_b in PACKINGS, "unknown packing")
    require(1 <= schedule.unroll <= MAX_UNROLL, f"unroll must be from 1 to {MAX_UNROLL}")
    require(0 <= schedule.prefetch_steps <= MAX_PREFETCH_STEPS, "the prefetch distance is out of range")
    require(schedule.threads <= MAX_THREADS, f"more than {MAX_THREADS} threads")
    widths = instructions.get(schedule.instruction, {})
    require(bool(widths), "no such instruction for this type")
    require(schedule.lanes * sums.bits in widths, "no vectors of that width")
    return widths[max(widths)]


def check_plan(plan: Plan) -> None:
    require, product, schedule = partial(require_for, plan.target), plan.product, plan.schedule
    require(plan.instruction.rows == 1 or schedule.microkernel == "pairs-n", "a matrix instruction takes pairs-n")
    require(not plan.instruction.by_lane or plan.step == 1, "only an outer product broadcasts by lane")
    if plan.instruction.short_sums:
        require(schedule.microkernel == "outer-n" and plan.b.prepacked, "short sums need packed panels of weights")
        require(schedule.unroll % plan.instruction.steps == 0, "an unrolled iteration must be whole runs")
    if product.is_scattered:
        require(plan.vector_axis == "n", "vectors cannot run along a window")
        require(schedule.pack_a == "none" and not schedule.prefetch_a, "a window is read where it lies")
        is_whole = product.a.is_even("k") or product.a.run("k") % (schedule.unroll * plan.step) == 0
        require(is_whole, "an unrolled iteration must lie within one run of the window")
    if not product.out.is_even("n"):
        fits = schedule.microkernel in ("outer-n", "tiles") and product.out.run("n") % schedule.lanes == 0
        require(fits, "a vector must lie within one block of the result")
    require(plan.column_source.axis.tile % plan.column_lanes == 0, "the tile is not whole vectors")
    require(plan.free_registers >= 0, "the tile does not fit the registers")
    require(plan.instruction.on_tiles == (schedule.microkernel == "tiles"), "tile registers have their own microkernel")
    if plan.instruction.on_tiles:
        require(schedule.unroll <= schedule.lanes, "an iteration is one instruction deep")
        require(not schedule.prefetch_steps, "tile registers are not fetched ahead by steps")
        require(product.a.is_even("m") or plan.rows % plan.register_height == 0, "a register must lie within one run")
    if schedule.microkernel == "pairs-n":
        require(plan.row_source.layout.depth_stride == 1, "the two steps of a pair must lie side by side in a")
    if wanted := product.weight_format:
        is_read = plan.weight_format == wanted == product.format_for(plan.instruction, wanted.panel)
        require(is_read, f"it does not read weights in the format {wanted}")
        require(fits_panels(schedule.tile_n, schedule.lanes, wanted.panel), "the tile does not fit the panels")
    for axis in plan.axes.values():
        require(axis.block % axis.tile == 0, f"a block along {axis.name} is not whole tiles")
        require(axis.threads <= axis.tiles, f"a thread along {axis.name} has no work")
    for source in plan.sources:
        if source.packing == "none":
            needed = must_pack(product, source.access, schedule.microkernel)
            require(not needed, f"{source.name} is not dense along the vectors, so it must be packed")
        if source.packing == "once":
            require(source.prepacked or plan.batch.extent == 1, "only constants of a batch are packed once")
        if source.packing == "ahead":
            copies = source.stored.line_stride == source.layout.line_stride == 1
            require(copies, "only lines that lie side by side are packed ahead")
        if source.packing == "ahead" or source.prefetch:
            require(plan.level(source) > 0, f"{source.name} has no next block to look ahead to")
