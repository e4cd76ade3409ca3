"""A contraction on a GPU in which every thread both copies and multiplies: one block's pipeline along k."""

from tilewright.schedules.gpu.product import ProductStep

from ..values import Index, element_type
from .copies import SharedTile, copy_tile
from .multiply import Fma, Mma, WarpMultiplier
from .results import store_run, tile_position
from .thread import Thread


def run_product(thread: Thread, step: ProductStep) -> None:
    schedule, fn = step.schedule, thread.fn
    ahead = schedule.stages - 1
    part, batch, first_m, first_n = tile_position(step, thread.block)
    across = schedule.block_n // schedule.warp_n
    warp_m = thread.warp // across * schedule.warp_m
    warp_n = thread.warp % across * schedule.warp_n
    multiplier: WarpMultiplier = Mma(thread, step) if schedule.instruction == "mma" else Fma(thread, step)

    def tiles(trip: Index) -> tuple[SharedTile, SharedTile]:
        memory = thread.shared() + trip % schedule.stages * (step.a.nbytes + step.b.nbytes)
        return SharedTile.of(step.a, memory), SharedTile.of(step.b, memory + step.a.nbytes)

    def fetch(trip: Index) -> None:
        """Begin a trip's copies. Even a trip past the end closes a group, because `wait` counts groups."""
        with fn.when(trip < step.trips):
            for tile, first in zip(tiles(trip), (first_m, first_n), strict=True):
                copy_tile(thread, step.threads, tile, batch, (first, (part * step.trips + trip) * schedule.block_k))
        thread.end_group()

    for early in range(ahead):
        fetch(early)
    sums = [fn.zeros(element_type(step.contraction.types.sum), multiplier.run)] * len(multiplier.places)
    for trip in fn.loop(thread.index(0), step.trips, carry=sums):
        thread.wait(ahead - 1)
        thread.barrier()  # Everyone's copies for this trip have arrived, and everyone has left the last trip's tiles.
        fetch(trip + ahead)
        a, b = tiles(trip)
        multiplier.accumulate(sums, a.moved(warp_m, 0), b.moved(warp_n, 0))

    row = first_m + warp_m + multiplier.origin[0]
    column = first_n + warp_n + multiplier.origin[1]
    for (down, right), run in zip(multiplier.places, sums, strict=True):
        store_run(thread, step, part, batch, row + down, column + right, run)
