"""The microkernel: one tile of sums, held in registers while it runs along k.

Edge tiles come from the same code, with fewer rows, fewer vectors or a partial last vector.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from ..ir.expr import SUM
from ..schedules.layout import Layout
from ..schedules.plan import Plan
from .builder import Span
from .epilogue import Strip, View, apply_epilogue
from .values import Index, Pointer, Value
from .vectors import Vectors

_SPARE_REGISTERS = 4
"""With fewer left over, the order of loads and arithmetic is not left to LLVM."""


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    row_panel: Pointer
    column_panel: Pointer
    depth: Span
    stretches: Callable[[Span, list[Value]], Iterator[Span]]
    """Cuts the depth into the stretches between which the nest does other work, carrying the sums."""
    views: Mapping[str, View]
    """The epilogue's inputs, and the result, seen from the tile's first element."""
    continues: Value | bool
    """Whether the result already holds sums from earlier blocks along k."""
    completes: Value | bool
    """Whether these are the last sums, so that the epilogue is due."""


def microkernel(vectors: Vectors, plan: Plan, tile: Tile) -> None:
    fn, contraction = vectors.fn, plan.contraction
    out = tile.views[contraction.out.name]
    strips = _strips(vectors, plan, tile)
    if plan.schedule.prefetch_out:
        for strip in strips[:: max(1, plan.line_elements // vectors.lanes)]:
            out.at(**strip.position).origin.prefetch(level=1, write=True)

    results = _arrange(vectors, plan, tile, _accumulate(vectors, plan, tile))
    if tile.continues is not False:
        with fn.when(tile.continues, carry=results):
            for index, strip in enumerate(strips):
                results[index] += strip.load(vectors, out)
    if tile.completes is not False and contraction.epilogue != SUM:
        with fn.when(tile.completes, carry=results):
            for index, strip in enumerate(strips):
                results[index] = apply_epilogue(vectors, contraction, tile.views, strip, results[index])
    for strip, result in zip(strips, results, strict=True):
        strip.store(vectors, out, result)


def _accumulate(vectors: Vectors, plan: Plan, tile: Tile) -> list[list[Value]]:
    """The loop along k. It gives the sums by row, then by vector."""
    row_layout, column_layout = plan.row_source.layout, plan.column_source.layout
    width = len(range(0, tile.columns, plan.column_lanes))
    sums = [vectors.zero()] * (tile.rows * width)

    def load(pointer: Pointer, layout: Layout, count: int) -> Value:
        is_padded = layout.padded and (plan.vector_axis == "k" or layout.width % vectors.lanes == 0)
        vector = vectors.load(pointer, vectors.lanes if is_padded else min(count, vectors.lanes))
        ahead = plan.schedule.prefetch_steps * plan.step
        if ahead and pointer.offset % plan.line_elements < vectors.lanes:
            (pointer + ahead * layout.depth_stride).prefetch(level=1)
        return vector

    def multiply(rows: Pointer, columns: Pointer, steps: int) -> None:
        """One round of multiply-accumulates, with `steps` left along k."""

        def row(i: int) -> Value:
            pointer = rows + i * row_layout.line_stride
            if plan.vector_axis == "k":
                return load(pointer, row_layout, steps)
            return vectors.broadcast(pointer) if plan.step == 1 else vectors.broadcast_pair(pointer, steps)

        @cache
        def across(index: int, step: int) -> Value:
            line = index * vectors.lanes
            pointer = columns + line + step * column_layout.depth_stride
            return load(pointer, column_layout, tile.columns - line) if step < steps else vectors.zero()

        def column(j: int) -> Value:
            if plan.vector_axis == "k":
                return load(columns + j * column_layout.line_stride, column_layout, steps)
            return across(j, 0) if plan.step == 1 else vectors.interleave(across(j // 2, 0), across(j // 2, 1), j % 2)

        _outer_product(vectors, sums, tile.rows, width, row, column)

    for stretch in tile.stretches(tile.depth, sums):
        for k, steps in vectors.fn.tiles(stretch, plan.schedule.unroll * plan.step, carry=sums):
            rows = tile.row_panel + (k - tile.depth.start) * row_layout.depth_stride
            columns = tile.column_panel + (k - tile.depth.start) * column_layout.depth_stride
            for offset in range(0, steps, plan.step):
                multiply(
                    rows + offset * row_layout.depth_stride,
                    columns + offset * column_layout.depth_stride,
                    steps - offset,
                )
    return [sums[start : start + width] for start in range(0, len(sums), width)]


def _outer_product(
    vectors: Vectors,
    sums: list[Value],
    rows: int,
    width: int,
    row: Callable[[int], Value],
    column: Callable[[int], Value],
) -> None:
    """Each operand is loaded at its first use. The shorter side stays in registers as the other streams by."""
    row, column = cache(row), cache(column)
    lines = [[(i, j) for j in range(width)] for i in range(rows)]
    for line in lines if width <= rows else zip(*lines, strict=True):
        for i, j in line:
            sums[i * width + j] = column(j).multiply_add(row(i), sums[i * width + j])
        if len(sums) + min(rows, width) + _SPARE_REGISTERS > vectors.unit.registers:
            vectors.settle([sums[i * width + j] for i, j in line])


def _stores_along_columns(plan: Plan) -> bool:
    return plan.vector_axis == "k" or plan.contraction.is_dense(plan.contraction.out, plan.vector_axis)


def _strips(vectors: Vectors, plan: Plan, tile: Tile) -> list[Strip]:
    """The tile cut into vectors that lie densely in the result."""
    sides = [(plan.row_source.axis.name, tile.rows), (plan.column_source.axis.name, tile.columns)]
    (outer, lines), (inner, length) = sides if _stores_along_columns(plan) else reversed(sides)
    strips = []
    for line in range(lines):
        for start, count in vectors.split(length):
            position: dict[str, Index] = {outer: line, inner: start}
            strips.append(Strip(position, inner, count))
    return strips


def _arrange(vectors: Vectors, plan: Plan, tile: Tile, sums: list[list[Value]]) -> list[Value]:
    """The sums as one vector for each strip."""
    if plan.vector_axis == "k":
        return [vectors.sum_each(row[j : j + n]) for row in sums for j, n in vectors.split(tile.columns)]
    if plan.step == 2:
        sums = [[vectors.sum_pairs(*row[j : j + 2]) for j in range(0, len(row), 2)] for row in sums]
    if _stores_along_columns(plan):
        return [vector for row in sums for vector in row]
    results = []
    for j, (_, columns) in enumerate(vectors.split(tile.columns)):
        squares = [vectors.transpose([row[j] for row in sums[i : i + n]]) for i, n in vectors.split(tile.rows)]
        results += [square[column] for column in range(columns) for square in squares]
    return results
