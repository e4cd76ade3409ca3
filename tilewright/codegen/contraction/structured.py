"""Packing a symmetric, Hermitian or triangular operand, after which the microkernel sees an ordinary one."""

from dataclasses import dataclass

from tilewright.ir.update import Kind, Structure
from tilewright.schedules.contraction.plan import PanelSource, Plan

from ..builder import Span
from ..values import Index, Pointer, Value, minimum
from ..vectors import Vectors
from .panels import Panels, pack
from .triangle import narrowed


def pack_source(
    vectors: Vectors, plan: Plan, source: PanelSource, home: Panels, packed: Panels, lines: Span, depth: Span
) -> None:
    """Copy a block of `a` or `b`. Of a triangular one, only the steps that each panel's tiles will take are copied."""
    structure, parts, fn = source.access.structure, plan.product.parts, vectors.fn
    if not structure:
        pack(vectors, home, packed, lines, depth)
        return
    lies_along_k = home.layout.depth_stride == parts
    row_stride = home.layout.line_stride * parts if lies_along_k else home.layout.depth_stride
    matrix = _StoredTriangle(vectors, home.origin, row_stride, plan.k.extent, parts, structure, lies_along_k)
    width, name = packed.layout.width, source.axis.name
    for line in fn.loop(lines.start, lines.stop, width):
        panel = {name: Span(line, minimum(line + width, lines.extent), lines.extent), "k": depth}
        needed = narrowed(plan, panel, name, vectors.lanes)["k"]
        for step, steps in fn.tiles(needed, vectors.lanes // parts):
            for offset, count in fn.tiles(Span.whole(width), vectors.lanes):
                square = matrix.square((line + offset) // parts, count // parts, step, steps)
                write = packed.at(line, step) + offset
                for i, vector in enumerate(square):
                    vectors.store(write + i * width, vector, count)


@dataclass(frozen=True)
class _StoredTriangle:
    """Every load is masked to the stored triangle, so the other one, and whatever lies past an edge, reads as zero."""

    vectors: Vectors
    origin: Pointer
    row_stride: Index
    size: int
    parts: int
    structure: Structure
    lies_along_k: bool
    """Whether a stored row is a line of the operand. Otherwise it is a step along k."""

    def square(self, line: Index, lines: int, step: Index, steps: int) -> list[Value]:
        """So many steps of the whole operand, each as a vector of lines. All four count whole numbers."""
        vectors, kind = self.vectors, self.structure.kind
        square = [vectors.zero()] * steps
        for is_mirror in (False, True) if self.structure.is_mirrored else (False,):
            is_along = self.lies_along_k != is_mirror
            row, rows, column, columns = (line, lines, step, steps) if is_along else (step, steps, line, lines)
            is_touched = row < column + columns if self.structure.upper else column < row + rows
            with vectors.fn.when(is_touched, carry=square):
                read = self._rows(row, rows, column, is_mirror)
                read = vectors.transpose(read, self.parts) if is_along else read
                square[:] = [old + new for old, new in zip(square, read, strict=False)] if is_mirror else read[:steps]
        if kind is Kind.UNIT_TRIANGULAR:
            past_diagonal = vectors.counting((line - step) * self.parts)
            square = [past_diagonal.equals(i * self.parts).select(1.0, each) for i, each in enumerate(square)]
        return square

    def _rows(self, row: Index, rows: int, column: Index, is_mirror: bool) -> list[Value]:
        vectors, parts, structure = self.vectors, self.parts, self.structure
        # In each row, so many parts from the start of the diagonal's number on are taken as stored.
        diagonal_parts = {Kind.UNIT_TRIANGULAR: 0, Kind.HERMITIAN: 1}.get(structure.kind, parts) * (not is_mirror)
        past_diagonal = vectors.counting((column - row) * parts)
        has_column = vectors.counting(column * parts) < self.size * parts
        first = self.origin + row * self.row_stride + column * parts
        read = []
        for i in range(rows):
            diagonal = i * parts
            if structure.upper:
                is_stored = past_diagonal >= diagonal + (0 if diagonal_parts else parts)
                if 0 < diagonal_parts < parts:
                    is_stored &= ~past_diagonal.equals(diagonal + 1)
                is_stored &= has_column
            else:
                has_row = vectors.counting(row, step=0) < self.size - i
                is_stored = (past_diagonal < diagonal + diagonal_parts) & has_row
            vector = vectors.load_where(first + i * self.row_stride, is_stored)
            read.append(vector * vectors.repeating(1, -1) if is_mirror and structure.kind is Kind.HERMITIAN else vector)
        return read
