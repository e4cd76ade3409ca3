"""Adding the products of the few weights that were too large to stay in the panels of a kernel with short sums."""

from dataclasses import dataclass
from functools import partial

from tilewright.schedules.contraction.outliers import COLUMN_BITS, ENTRY_WORDS
from tilewright.schedules.contraction.plan import Plan

from ..multiply import Multiplier
from ..values import I64, Index, Pointer, Value, choose
from ..vectors import Vectors
from .epilogue import View
from .microkernel import Tile, accumulate, finish_tile, prefetch_results
from .panels import Lines, window


@dataclass(frozen=True)
class Outliers:
    """One batch's part of the table, and the data that its entries are multiplied by."""

    starts: Pointer
    entries: Pointer
    a: View

    @staticmethod
    def of(plan: Plan, weights: Pointer, batch: Index, a: View) -> "Outliers":
        packing = plan.outlier_packing
        assert packing
        starts = weights + packing.starts_offset + batch % plan.b.batches * plan.n.extent
        return Outliers(starts, weights + packing.entries_offset, a)


def microkernel_with_outliers(vectors: Vectors, plan: Plan, tile: Tile, outliers: Outliers) -> None:
    """Each outlier is one more step along k, for one vector of columns. The last block along k takes them all."""
    fn, multiplier = vectors.fn, Multiplier(vectors, plan.instruction, plan.product.dtype)
    prefetch_results(vectors, plan, tile)
    sums = accumulate(vectors, plan, tile)
    rows = window(outliers.a.origin, outliers.a.access, tile.start["m"], tile.rows, plan.m.tile)
    is_due = tile.depth.stop >= tile.depth.extent
    for j, (offset, count) in enumerate(vectors.split(tile.columns)):
        own_starts = outliers.starts + tile.start["n"] + offset
        first, stop = ((own_starts + column).load().convert("zext", I64) for column in (0, count))
        column = [row[j] for row in sums]
        for number in fn.loop(first, choose(is_due, stop, first), carry=column):
            entry = outliers.entries + number * ENTRY_WORDS
            is_its_lane = (vectors.broadcast(entry) & vectors.lanes - 1).equals(vectors.counting(0))
            weights = is_its_lane.select(vectors.broadcast(entry + 1), 0)
            at_step = rows(entry.load().convert("zext", I64) >> COLUMN_BITS)

            multiplier.outer_product(column, 1, partial(_word, vectors, at_step), [weights].__getitem__)
        for row, total in zip(sums, column, strict=True):
            row[j] = total
    finish_tile(vectors, plan, tile, sums)


def _word(vectors: Vectors, lines: Lines, row: int) -> Value:
    return vectors.broadcast(lines(row, 0))
