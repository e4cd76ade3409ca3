"""Finishing a tile of a triangular solve: take its sums from the right-hand sides, then substitute in registers.

A tile's rows lie along the triangle and its vectors along the independent right-hand sides. No block of the matrix is
ever inverted, so the solve is as stable as substitution by the diagonal's reciprocals.
"""

from collections.abc import Iterator

from tilewright.ir.update import CALL, Kind
from tilewright.schedules.contraction.plan import Plan

from ..values import Pointer, Value
from ..vectors import Vectors
from .microkernel import Tile, accumulate, prefetch_results
from .scalars import Scalar, combined, swapped


def solve_tile(vectors: Vectors, plan: Plan, tile: Tile) -> None:
    prefetch_results(vectors, plan, tile)
    product = plan.product
    sums = combined(vectors, product, accumulate(vectors, plan, tile), plan.vector_axis)
    alpha = Scalar.of_call(vectors, product, tile.views[CALL].origin, "alpha").one_if(tile.continues)
    results = _Results(vectors, plan, tile)
    for i, j, given in results.load():
        sums[i][j] = alpha.times(given, plus=sums[i][j] * -1.0)

    width, remainders = len(sums[0]), [vector for row in sums for vector in row]
    with vectors.fn.when(tile.completes, carry=remainders):
        rows = [remainders[i : i + width] for i in range(0, len(remainders), width)]
        _substitute(vectors, plan, tile, rows)
        remainders[:] = [vector for row in rows for vector in row]
    results.store([remainders[i : i + width] for i in range(0, len(remainders), width)])


def _substitute(vectors: Vectors, plan: Plan, tile: Tile, rows: list[list[Value]]) -> None:
    """Solve the tile's square of the diagonal. Later tiles read a packed copy of the solution, if there is one."""
    product, parts, side = plan.product, plan.product.parts, plan.row_source.axis.name
    assert product.update and plan.row_source.access.structure
    is_unit = plan.row_source.access.structure.kind is Kind.UNIT_TRIANGULAR
    sign = -1.0 if (product.update.a if side == "m" else product.update.b).conjugated else 1.0
    square, solution = (panel(tile.start[side] // parts) for panel in (tile.row_panel, tile.column_panel))
    order = list(range(len(rows)))[:: -1 if product.runs_backwards(side) else 1]
    for place, i in enumerate(order):
        if not is_unit:
            imaginary = square(2 * i + 1, i).load() * sign if parts == 2 else None
            reciprocal = Scalar(vectors, square(parts * i, i).load(), imaginary).reciprocal()
            rows[i] = list(map(reciprocal.times, rows[i]))
        if plan.column_source.packs_blocks:
            for j, x in enumerate(rows[i]):
                solution(j * vectors.lanes, i).store(x)
        for part in range(parts):
            # A coefficient's real part takes x from a later row, and its imaginary part takes i times x.
            taken = [swapped(x) * vectors.repeating(sign, -sign) if part else x * -1.0 for x in rows[i]]
            for later in order[place + 1 :]:
                coefficient = vectors.broadcast(square(parts * later + part, i))
                rows[later] = [x.multiply_add(coefficient, rest) for x, rest in zip(taken, rows[later], strict=True)]


class _Results:
    """A tile of the result, by row and by vector. Where its vectors do not lie densely, squares are transposed."""

    def __init__(self, vectors: Vectors, plan: Plan, tile: Tile) -> None:
        self.vectors, self.parts, self.tile = vectors, plan.product.parts, tile
        self.axes = (plan.row_source.axis.name, plan.column_source.axis.name)
        self.is_dense = plan.product.is_dense(plan.product.out, self.axes[1])

    def load(self) -> Iterator[tuple[int, int, Value]]:
        for i, j, pointers, count in self._squares():
            square = [self.vectors.load(pointer, count) for pointer in pointers]
            if not self.is_dense:
                square = self.vectors.transpose(square, self.parts)[: count // self.parts]
            yield from ((i + offset, j, vector) for offset, vector in enumerate(square))

    def store(self, rows: list[list[Value]]) -> None:
        for i, j, pointers, count in self._squares():
            square = [row[j] for row in rows[i:]]
            if not self.is_dense:
                square = self.vectors.transpose(square[: count // self.parts], self.parts)
            for pointer, vector in zip(pointers, square, strict=False):
                self.vectors.store(pointer, vector, count)

    def _squares(self) -> Iterator[tuple[int, int, list[Pointer], int]]:
        """Each square's first row, its vector, and the starts and the length of the dense runs that hold it."""
        vectors, parts, out = self.vectors, self.parts, self.tile.views["out"]
        for j, (column, columns) in enumerate(vectors.split(self.tile.columns)):
            for row, rows in vectors.split(self.tile.rows):
                corner = out.at(**dict(zip(self.axes, (row, column), strict=True)))
                across, runs, length = (self.axes[0], rows, columns) if self.is_dense else (self.axes[1], columns, rows)
                yield row // parts, j, [corner.at(**{across: run}).origin for run in range(0, runs, parts)], length
