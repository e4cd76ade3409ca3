"""A contraction on a GPU: one block's pipeline along k, and its epilogue."""

from functools import partial

from tilewright.ir.contraction import SUM
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import load
from tilewright.schedules.gpu.product import ProductStep, dense_run
from tilewright.targets.gpus import ALIGNMENT

from ..elementwise import evaluate
from ..values import Index, Value, element_type
from .copies import SharedTile, copy_tile
from .multiply import Fma, Mma, WarpMultiplier
from .thread import Place, Thread


def run_product(thread: Thread, step: ProductStep) -> None:
    schedule, fn = step.schedule, thread.fn
    ahead = schedule.stages - 1
    part, batch, first_m, first_n = _block_position(thread, step)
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
                copy_tile(thread, step.threads, tile, batch, first, (part * step.trips + trip) * schedule.block_k)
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
        _write(thread, step, part, batch, row + down, column + right, run)


def _block_position(thread: Thread, step: ProductStep) -> tuple[Value, Value, Value, Value]:
    """Return this block's part of k, its batch, and its first row and column."""
    rows, columns = step.tiles["m"], step.tiles["n"]
    group = step.schedule.group
    matrix, tile = thread.block // (rows * columns), thread.block % (rows * columns)
    # Blocks go down each column of a group of rows before they move right. The last group may have fewer rows.
    top = tile // (group * columns) * group
    within = tile % (group * columns)
    height = (top + group > rows).select(rows - top, group)
    row = top + within % height
    column = within.binary(height, "udiv")
    batches = step.tiles["batch"]
    return matrix // batches, matrix % batches, row * step.schedule.block_m, column * step.schedule.block_n


def _write(thread: Thread, step: ProductStep, part: Value, batch: Value, row: Value, column: Value, run: Value) -> None:
    """Finish and store a run of sums, in the widest vectors that the result and the epilogue's inputs all allow."""
    c, schedule = step.contraction, step.schedule
    parts = step.partial_sums
    extras = {} if parts else {each.name: each for each in c.extras}
    widest = c.types.sum.size if parts else max(each.dtype.size for each in (c.out, *c.extras))
    width = min(run.lanes, ALIGNMENT // widest, *(dense_run(each, c.n) for each in (c.out, *extras.values())))
    is_whole = c.extent("m") % schedule.block_m == c.extent("n") % schedule.block_n == 0

    def read(sums: Value, place: Place, symbol: Expr) -> Value:
        return sums if symbol.name == SUM else thread.read(thread.locate(extras[symbol.name], place)[0], width)

    for start in range(0, run.lanes, width):
        with thread.fn.when(is_whole or (row < c.extent("m")) & (column + start < c.extent("n"))):
            place = thread.unravel(batch, c.batch) | thread.unravel(row, c.m) | thread.unravel(column + start, c.n)
            sums = run.shuffle(run, range(start, start + width))
            if parts:
                first, _ = thread.locate(load(parts, 0, *c.out.arguments), place)
                (first + part * c.out.operand.size).store(sums, aligned=True)
            else:
                result = evaluate(thread.fn, c.epilogue, partial(read, sums, place))
                thread.locate(c.out, place)[0].store(result, aligned=True)
