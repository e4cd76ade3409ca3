"""Positions in a loop nest, with what is known of them while generating."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir.expr import Expr
from tilewright.ir.sizes import Dim, at_most, greatest

from ..builder import Span
from ..kernel import Frame
from ..sizes import Sizes
from ..values import Index, Value, maximum, minimum


@dataclass(frozen=True)
class Place:
    """An index along one axis: `base + offset`, which lies from `low` to `high`."""

    base: Value | None
    offset: int
    low: Dim
    high: Dim
    count: int = 0
    """If this is not 0, the place is a vector: its lanes stand for this many consecutive indices."""
    limit: Value | None = None
    """If this is set, the vector may cross the end of its axis, and only so many of its lanes exist."""

    @staticmethod
    def at(index: Index, low: Dim = 0, high: Dim = 0) -> "Place":
        """Make a place. `low` and `high` bound an index that is only known at run time."""
        return Place(None, index, index, index) if isinstance(index, int) else Place(index, 0, low, high)

    def moved(self, by: int, count: int = 0) -> "Place":
        return Place(self.base, self.offset + by, self.low + by, self.high + by, count)


Cell: TypeAlias = Mapping[Expr, Place]
"""Where one scalar or vector of a tile lies along each axis. An axis that is left out is at index 0."""

FIRST = Place.at(0)


def vector_places(
    frame: Frame, span: Span, extent: Dim, lanes: int, vectors: int, carry: list[Value] | None = None
) -> Iterator[list[Place]]:
    """Emit the loops along an axis whose extent is only known at run time, and yield the vectors of each one's tile.

    Whole tiles come first. Single vectors follow, the last of which is masked.
    """
    fn, start = frame.fn, span.start
    unit = fn.module.target.unit
    # Where masks cost nothing, one loop serves all the single vectors.
    for count in dict.fromkeys([vectors] if unit.masked_stores else [vectors, 1]):
        if (size := count * lanes) <= greatest(extent):
            stop = start + maximum(span.stop - start, 0) // size * size
            for index in fn.loop(start, stop, size, carry):
                yield [Place.at(index, 0, extent - size).moved(at, lanes) for at in range(0, size, lanes)]
            start = stop
    for index in fn.loop(start, span.stop, lanes, carry):
        limit = fn.index(minimum(span.stop - index, lanes))
        yield [Place(fn.index(index), 0, 0, extent - 1, lanes, limit)]


def vector_axis(node: Expr, cell: Cell) -> Expr | None:
    """Return the axis along which a node's lanes differ, or None if it is the same in all lanes."""
    return next((axis for axis, place in cell.items() if place.count and axis in node.axes), None)


@dataclass(frozen=True)
class Position:
    """An affine index in one cell: `constant`, plus multiples of values, plus `stride` for each lane."""

    terms: tuple[tuple[Value, Dim], ...]
    """Pairs of a value and its factor. A value is a scalar, or a vector if its lanes are not evenly spaced."""
    constant: Dim
    low: Dim
    high: Dim
    """`low` and `high` bound the index in the first lane."""
    stride: Dim
    is_regular: bool

    def within(self, size: Dim, lane: int = 0) -> bool | None:
        """Whether a lane's index lies in a dimension of this size, or None if that is only known at run time."""
        low, high = self.low + lane * self.stride, self.high + lane * self.stride
        if at_most(0, low) and at_most(high + 1, size):
            return True
        if at_most(high, -1) or at_most(size, low):
            return False
        return None

    def index(self, size: Sizes, lane: int = 0) -> Index:
        """Emit the sum of the terms. The caller adds `constant` last, so that it can fold into the addressing."""
        parts = ((value.lane(lane) if value.is_vector else value) * size(factor) for value, factor in self.terms)
        return sum(parts)
