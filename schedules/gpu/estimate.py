"""What a product's step costs a GPU, from the published rates. It orders the starting points, and feeds the model."""

from dataclasses import dataclass

from tilewright.targets.gpus import GROUP_ROWS, WARP, GpuTarget

from ..layout import ceil_div
from .plan import resident_blocks
from .product import ProductStep, TiledProduct
from .warp_groups import GroupStep

_SHARED_RATE = 128
"""The bytes that one unit reads from shared memory in a cycle."""
_GLOBAL_RATE = 32
"""The bytes that one unit reads from global memory in a cycle."""
_LATENCY = 600
"""The cycles that a load from global memory takes to arrive."""
_LAUNCH = 3000
"""The cycles that one more launch costs."""


@dataclass(frozen=True)
class Costs:
    """A product's costs. The first four fields are the cycles that one block spends in one step along k."""

    arithmetic: float
    shared: float
    fetching: float
    waiting: float
    resident: int
    """How many blocks share a unit at once."""
    total: float


def product_costs(step: ProductStep | GroupStep, target: GpuTarget) -> Costs:
    return _group_costs(step, target) if isinstance(step, GroupStep) else _warp_costs(step, target)


def _warp_costs(step: ProductStep, target: GpuTarget) -> Costs:
    schedule = step.schedule
    size = step.a.size
    warps = step.threads // WARP
    if schedule.instruction == "mma":
        multiplies_per_cycle = 2048 // size
        warp_bytes = (schedule.warp_m + schedule.warp_n) * size
    else:
        multiplies_per_cycle = target.lanes // 2 if size == 8 else target.lanes
        warp_bytes = 16 * (schedule.thread_m + schedule.thread_n) * max(size, 4)
    multiplies = schedule.block_m * schedule.block_n * schedule.block_k
    arithmetic = multiplies / multiplies_per_cycle + 2 * warps * sum(step.copies)
    shared = warps * warp_bytes * schedule.block_k / _SHARED_RATE
    fetching = (schedule.block_m * size + schedule.block_n * step.b.size) * schedule.block_k / _GLOBAL_RATE

    rounds = ceil_div(step.blocks, target.units)
    resident = min(rounds, resident_blocks(target, step, step.registers))
    steps_ahead = schedule.stages - 1 if step.a.is_asynchronous and step.b.is_asynchronous else 1
    waiting = _LATENCY / steps_ahead / resident

    # The parts overlap imperfectly, and the more so the fewer warps there are to switch between.
    parts = arithmetic, shared, fetching, waiting
    trip = (max(parts) + 0.15 * sum(parts)) * (1 + 2 / (warps * resident))
    total = rounds * step.trips * trip + ceil_div(rounds, resident) * _LATENCY + _joining(step, target)
    return Costs(*parts, resident, total)


def _group_costs(step: GroupStep, target: GpuTarget) -> Costs:
    """Copying costs the multiplying warps nothing. Every 64 rows read the whole tile of `b` from shared memory."""
    schedule = step.schedule
    arithmetic = schedule.block_m * schedule.block_n * schedule.block_k / (4096 // step.a.size)
    shared = (step.a.nbytes + schedule.block_m // GROUP_ROWS * step.b.nbytes) / _SHARED_RATE
    fetching = step.stage_bytes / _GLOBAL_RATE
    rounds = ceil_div(step.blocks, target.units)
    resident = min(rounds, resident_blocks(target, step, step.registers))
    parts = arithmetic, shared, fetching, _LATENCY / (schedule.stages - 1) / resident
    trip = (max(parts) + 0.15 * sum(parts)) * (1 + 0.25 / (schedule.warp_groups * resident))
    return Costs(*parts, resident, rounds * step.trips * trip + _LATENCY + _joining(step, target))


def _joining(step: TiledProduct, target: GpuTarget) -> float:
    """If k is split, a second launch adds up the partial sums."""
    return _LAUNCH + 2 * step.partial_sums.nbytes / (16 * target.units) if step.partial_sums else 0
