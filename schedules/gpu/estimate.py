"""What a product's step costs a GPU, from the published rates. It orders the starting points, and feeds the model."""

from dataclasses import dataclass

from tilewright.targets.gpus import WARP, GpuTarget

from ..layout import ceil_div
from .plan import resident_blocks
from .product import ProductStep

_SHARED_RATE, _GLOBAL_RATE = 128, 32
"""A unit's bytes in a cycle."""
_LATENCY, _LAUNCH = 600, 3000


@dataclass(frozen=True)
class Costs:
    """The first four are cycles of one block's step along k."""

    arithmetic: float
    shared: float
    fetching: float
    waiting: float
    resident: int
    total: float


def product_costs(step: ProductStep, target: GpuTarget) -> Costs:
    s, size, warps = step.schedule, step.a.size, step.threads // WARP
    if s.instruction == "mma":
        rate, read = 2048 // size, (s.warp_m + s.warp_n) * size
    else:
        rate, read = target.lanes // (2 if size == 8 else 1), 16 * (s.thread_m + s.thread_n) * max(size, 4)
    arithmetic = s.block_m * s.block_n * s.block_k / rate + 2 * warps * sum(step.copies)
    shared = warps * read * s.block_k / _SHARED_RATE
    fetching = (s.block_m * size + s.block_n * step.b.size) * s.block_k / _GLOBAL_RATE
    rounds = ceil_div(step.blocks, target.units)
    resident = min(rounds, resident_blocks(target, step, step.registers))
    waiting = _LATENCY / (s.stages - 1 if step.a.is_asynchronous and step.b.is_asynchronous else 1) / resident
    # The parts overlap imperfectly, and the more so the fewer warps there are to switch between.
    parts = arithmetic, shared, fetching, waiting
    trip = (max(parts) + 0.15 * sum(parts)) * (1 + 2 / (warps * resident))
    joining = _LAUNCH + 2 * parts_of.nbytes / (16 * target.units) if (parts_of := step.partial_sums) else 0
    return Costs(*parts, resident, rounds * step.trips * trip + ceil_div(rounds, resident) * _LATENCY + joining)
