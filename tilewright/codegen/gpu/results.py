"""The results of a product on a GPU: the order of their tiles, and the epilogue."""

from functools import partial

from tilewright.ir.contraction import SUM
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import load
from tilewright.schedules.gpu.operands import dense_run
from tilewright.schedules.gpu.product import TiledProduct
from tilewright.targets.gpus import ALIGNMENT

from ..elementwise import evaluate
from ..values import Value
from .thread import Place, Thread


def tile_position(step: TiledProduct, number: Value) -> tuple[Value, Value, Value, Value]:
    """Return a tile's part of k, its batch, and its first row and column."""
    rows, columns = step.tiles["m"], step.tiles["n"]
    group = step.schedule.group
    matrix, tile = number // (rows * columns), number % (rows * columns)
    # Blocks go down each column of a group of rows before they move right. The last group may have fewer rows.
    top = tile // (group * columns) * group
    within = tile % (group * columns)
    height = (top + group > rows).select(rows - top, group)
    row = top + within % height
    column = within.binary(height, "udiv")
    batches = step.tiles["batch"]
    return matrix // batches, matrix % batches, row * step.schedule.block_m, column * step.schedule.block_n


def store_run(
    thread: Thread, step: TiledProduct, part: Value, batch: Value, row: Value, column: Value, run: Value
) -> None:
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
