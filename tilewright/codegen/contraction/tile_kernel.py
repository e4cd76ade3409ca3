"""The microkernel for instructions on tile registers, each of which multiplies two small matrices.

A tile's sums are a grid of such registers. They are written to the stack when the loop along k ends, and vectors
finish them from there. Where the registers are not to be had, vectors also do the multiplying, on the same panels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from tilewright.schedules.contraction.plan import Plan
from tilewright.targets.target import CACHE_LINE

from ..amx import TileRegisters, ask_permission
from ..builder import Span
from ..multiply import Multiplier
from ..values import Index, Pointer, Value, negated
from ..vectors import Vectors
from .microkernel import Tile, finish_tile, prefetch_results

_ROWS_AT_ONCE = 4
"""So many rows of sums are finished in one loop body, unless they must be transposed."""


@dataclass(frozen=True)
class _Matrix:
    """What one register is loaded from."""

    first_row: Pointer
    stride: int


class TileKernel:
    """One function's use of the registers. `close` must follow its last tile."""

    def __init__(self, vectors: Vectors, plan: Plan) -> None:
        self.vectors, self.plan, self.fn = vectors, plan, vectors.fn
        self.side = vectors.lanes
        """A whole register is a square with this side."""
        self.depth = plan.schedule.unroll
        """The words along k that one instruction takes."""
        self.width = plan.vectors * self.side
        self.sums = self.fn.local(vectors.element, plan.rows * self.width, CACHE_LINE)
        self.edges = self.fn.local(vectors.element, (plan.row_registers + plan.vectors) * self.side**2, CACHE_LINE)
        """Room for each operand of the last step along k, if that is short."""
        self.registers = TileRegisters(self.fn)
        has_registers = plan.instruction.features <= self.fn.module.target.all_features
        self.is_granted: Value | bool = has_registers and ask_permission(self.fn)

    def __call__(self, tile: Tile) -> None:
        prefetch_results(self.vectors, self.plan, tile)
        if self.is_granted is not False:
            with self.fn.when(self.is_granted):
                self._sum_in_registers(tile)
        with self.fn.when(negated(self.is_granted)):
            self._sum_with_vectors(tile)
        self._finish(tile)

    def close(self) -> None:
        if self.is_granted is not False:
            self.registers.release()

    def _sum_in_registers(self, tile: Tile) -> None:
        registers, intrinsic = self.registers, self.plan.instruction.intrinsic
        assert intrinsic
        rows, columns = self._row_parts(tile), self.vectors.split(tile.columns)
        grid = list(product(range(len(rows)), range(len(columns))))
        first_a, first_b = len(grid), len(grid) + len(rows)
        registers.shape(
            [(rows[i][1], columns[j][1]) for i, j in grid]
            + [(count, self.depth) for _, count in rows]
            + [(self.depth, count) for _, count in columns]
        )
        for number in range(len(grid)):
            registers.zero(number)
        # While tiles follow one another along one axis, the other operand's panel stays in the first-level cache.
        streams_a, streams_b = (self.plan.streams(source) for source in self.plan.sources)
        for a, b in self._steps(tile):
            for number, (i, j) in enumerate(grid):
                if j == 0:
                    registers.load(first_a + i, a[i].first_row, a[i].stride, streams_a)
                if i == 0:
                    registers.load(first_b + j, b[j].first_row, b[j].stride, streams_b)
                registers.multiply(intrinsic, number, first_a + i, first_b + j)
        for number, (i, j) in enumerate(grid):
            registers.store(number, self.sums + rows[i][0] * self.width + columns[j][0], self.width)

    def _sum_with_vectors(self, tile: Tile) -> None:
        """The instruction's portable meaning: each row of sums gains the products of one row of `a` with all of `b`."""
        fn, vectors, columns = self.fn, self.vectors, self.vectors.split(tile.columns)
        assert self.plan.instruction.for_one_row
        multiplier = Multiplier(vectors, self.plan.instruction.for_one_row, self.plan.product.dtype)
        for start in fn.loop(0, tile.rows * self.width, self.side):
            (self.sums + start).store(vectors.zero())
        for a, b in self._steps(tile):
            for matrix, (first, count) in zip(a, self._row_parts(tile), strict=True):
                for row in fn.loop(0, count):
                    places = [self.sums + (row + first) * self.width + start for start, _ in columns]
                    sums = [place.load(self.side) for place in places]
                    for step in fn.loop(0, self.depth, carry=sums):
                        word = vectors.broadcast(matrix.first_row + row * matrix.stride + step)
                        lines = [
                            vectors.load(each.first_row + step * each.stride, used)
                            for each, (_, used) in zip(b, columns, strict=True)
                        ]
                        multiplier.outer_product(sums, len(lines), [word].__getitem__, lines.__getitem__)
                    for place, total in zip(places, sums, strict=True):
                        place.store(total)

    def _row_parts(self, tile: Tile) -> list[tuple[int, Index]]:
        """The first row, and the number of rows, in each register of `a`."""
        height = self.plan.register_height
        *whole, last = range(0, tile.rows, height)
        return [*((first, height) for first in whole), (last, (tile.height or tile.rows) - last)]

    def _steps(self, tile: Tile) -> Iterator[tuple[list[_Matrix], list[_Matrix]]]:
        """The loop along k. It gives the matrices of `a` and of `b` for each step."""
        row_stride, depth_stride = self.plan.a.layout.line_stride, self.plan.b.layout.depth_stride
        rows, columns = self._row_parts(tile), self.vectors.split(tile.columns)
        for stretch in tile.stretches(tile.depth, []):
            for k, words in self.fn.tiles(stretch, self.depth):
                row_lines, column_lines = tile.row_panel(k), tile.column_panel(k)
                a = [_Matrix(row_lines(first, 0), row_stride) for first, _ in rows]
                b = [_Matrix(column_lines(first, 0), depth_stride) for first, _ in columns]
                if words < self.depth:
                    a = [self._padded(i, a[i], count, words) for i, (_, count) in enumerate(rows)]
                    b = [self._padded(len(a) + j, b[j], words, count) for j, (_, count) in enumerate(columns)]
                yield a, b

    def _padded(self, slot: int, matrix: _Matrix, rows: Index, words: int) -> _Matrix:
        """A copy that zeros fill to a whole square. Reshaping the registers for a short step would lose the sums."""
        copy = self.edges + slot * self.side**2
        for row in self.fn.loop(0, rows):
            (copy + row * self.side).store(self.vectors.load(matrix.first_row + row * matrix.stride, words))
        for row in self.fn.loop(rows, self.side):
            (copy + row * self.side).store(self.vectors.zero())
        return _Matrix(copy, self.side)

    def _finish(self, tile: Tile) -> None:
        is_transposed = not self.plan.product.is_dense(self.plan.product.out, "n")
        for first, count in self.fn.tiles(Span.whole(tile.rows), self.side if is_transposed else _ROWS_AT_ONCE):
            start = self.sums + first * self.width
            sums = [
                [(start + row * self.width + column).load(self.side) for column, _ in self.vectors.split(tile.columns)]
                for row in range(count)
            ]
            views = {name: view.at(m=first) for name, view in tile.views.items()}
            finish_tile(self.vectors, self.plan, replace(tile, rows=count, views=views), sums)
