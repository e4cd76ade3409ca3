"""Addressing an operand's panels, and copying them from one layout into another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from tilewright.schedules.contraction.product import Access
from tilewright.schedules.layout import Layout

from ..builder import Span
from ..values import Index, Pointer, Value, minimum
from ..vectors import Vectors

Lines: TypeAlias = Callable[[int, int], Pointer]
"""From a line of a tile, and a few steps further along k, to the word there."""
Panel: TypeAlias = Callable[[Index], Lines]
"""One tile's lines, from a step along k on."""


@dataclass(frozen=True)
class Panels:
    """An operand, or one block of it, whose line `first_line` and step `first_step` lie at `origin`."""

    origin: Pointer
    layout: Layout
    first_line: Index = 0
    first_step: Index = 0
    is_subdivided: bool = False
    """Whether tiles are narrower than panels, so that a tile may begin inside one."""

    def at(self, line: Index, step: Index) -> Pointer:
        """Where the tile that begins with `line` reaches `step` along k."""
        layout, lines = self.layout, line - self.first_line
        if self.is_subdivided:
            across: Index = layout.line_offset(lines)
        elif isinstance(layout.line_stride, Value):  # The call supplies it.
            across = lines * layout.line_stride
        elif layout.panel_stride % layout.width == 0:
            across = lines * (layout.panel_stride // layout.width)
        else:
            across = lines // layout.width * layout.panel_stride
        along: Index = layout.depth_offset(step - self.first_step)
        return self.origin + across + along

    def panel(self, line: Index, first_step: Index, is_opaque: bool = False) -> Panel:
        start, layout = self.at(line, first_step), self.layout
        start = start.opaque() if is_opaque else start

        def from_step(k: Index) -> Lines:
            here = start + layout.depth_offset(k - first_step)
            return cache(lambda line, step: here + layout.depth_offset(step) + layout.line_offset(line))

        return from_step


def window(origin: Pointer, access: Access, row: Index, rows: int, tile: int) -> Panel:
    """Rows of an operand that lies unevenly along m or k. An unrolled iteration stays within one run of k."""
    if access.is_even("m") or access.run("m") % tile == 0:
        first = origin + access.offset("m", row)
        starts = [first + i * access.stride("m") for i in range(rows)]
    else:
        starts = [origin + access.offset("m", row + i) for i in range(rows)]

    def from_step(k: Index) -> Lines:
        offset = access.offset("k", k)
        moved = cache(lambda base: Pointer(base, origin.element) + offset)
        return lambda line, step: moved(starts[line].base) + (starts[line].offset + step * access.stride("k"))

    return from_step


def pack(vectors: Vectors, source: Panels, packed: Panels, lines: Span, depth: Span) -> None:
    """Copy a block. Each way of copying reads the source in the order in which it is stored."""
    if source.layout.line_stride == packed.layout.line_stride == 1:
        for step in vectors.fn.loop(depth.start, depth.stop):
            copy_step(vectors, source, packed, lines, step)
    else:
        _copy_squares(vectors, source, packed, lines, depth)


def copy_step(vectors: Vectors, source: Panels, packed: Panels, lines: Span, step: Index) -> None:
    """Copy one step along k, where lines lie side by side in both layouts."""
    width = packed.layout.width
    for line, size in vectors.fn.masked_tiles(lines, width):
        read, write = source.at(line, step), packed.at(line, step)
        for offset, count in _vectors_of(vectors, size, width):
            vector = vectors.load(read + offset, count)
            vectors.store(write + offset, vector, min(vectors.lanes, width - offset))


def _vectors_of(vectors: Vectors, size: Index, most: int) -> Sequence[tuple[int, Index]]:
    """Cut `size` elements into vectors. If only `most` is known of that number, the later vectors may be empty."""
    return vectors.split(size) if isinstance(size, int) else [(at, size - at) for at, _ in vectors.split(most)]


def _copy_squares(vectors: Vectors, source: Panels, packed: Panels, lines: Span, depth: Span) -> None:
    """Move up to a vector's worth of lines by as many steps at a time, transposed if the layouts differ."""
    fn, old, new = vectors.fn, source.layout, packed.layout
    read_along, write_along, parts = old.is_along, new.line_stride != 1, 2 if old.paired else 1

    def each(count: Index, most: int) -> list[Index]:
        """The first `count` numbers. If that is only known at run time, the last is repeated up to `most`."""
        return list(range(count)) if isinstance(count, int) else [minimum(count - 1, i) for i in range(most)]

    for line, size in fn.masked_tiles(lines, new.width):
        for offset, count in _lines_of(vectors, size, new.width):
            for step, steps in fn.masked_tiles(depth, vectors.lanes // parts):
                own_lines, own_steps = each(count, min(vectors.lanes, new.width)), each(steps, vectors.lanes)
                read = source.at(line, step) + offset * old.line_stride
                write = packed.at(line, step) + offset * new.line_stride
                if isinstance(lines.extent, Value) or isinstance(depth.extent, Value):
                    read, write = read.opaque(), write.opaque()
                if read_along:
                    square = [vectors.load(read + i * old.line_stride, steps * parts) for i in own_lines[::parts]]
                else:
                    square = [vectors.load(read + i * old.depth_stride, count) for i in own_steps]
                if read_along != write_along:
                    square = vectors.transpose(square, parts)
                if write_along:
                    for i, vector in _in_writing_order(own_lines, square):
                        (write + i * new.line_stride).store(vector)
                else:
                    used = vectors.lanes if new.width % vectors.lanes == 0 else count
                    for i, vector in _in_writing_order(own_steps, square):
                        vectors.store(write + i * new.depth_stride, vector, used)


def _lines_of(vectors: Vectors, size: Index, most: int) -> Iterator[tuple[Index, Index]]:
    """Emit the loop over a panel's `size` lines, a vector's worth at a time."""
    if isinstance(size, int):
        return vectors.fn.tiles(Span.whole(size), vectors.lanes)
    starts = vectors.fn.loop(0, size, vectors.lanes) if most > vectors.lanes else [0]
    return ((start, minimum(size - start, vectors.lanes)) for start in starts)


def _in_writing_order(places: Sequence[Index], square: Sequence[Value]) -> list[tuple[Index, Value]]:
    """Where a place may be repeated, the vector that belongs there comes first, so it must be written last."""
    pairs = list(zip(places, square, strict=False))
    return pairs if isinstance(places[0], int) else pairs[::-1]
