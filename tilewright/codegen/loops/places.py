"""Positions in a loop nest, with what is known of them while generating."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir.expr import Expr

from ..values import Index, Value


@dataclass(frozen=True)
class Place:
    """An index along one axis: `base + offset`, which lies from `low` to `high`."""

    base: Value | None
    offset: int
    low: int
    high: int
    count: int = 0
    """If this is not 0, the place is a vector: its lanes stand for this many consecutive indices."""

    @staticmethod
    def at(index: Index, low: int = 0, high: int = 0) -> "Place":
        """Make a place. `low` and `high` bound an index that is only known at run time."""
        return Place(None, index, index, index) if isinstance(index, int) else Place(index, 0, low, high)

    def moved(self, by: int, count: int = 0) -> "Place":
        return Place(self.base, self.offset + by, self.low + by, self.high + by, count)


Cell: TypeAlias = Mapping[Expr, Place]
"""Where one scalar or vector of a tile lies along each axis. An axis that is left out is at index 0."""

FIRST = Place.at(0)


def vector_axis(node: Expr, cell: Cell) -> Expr | None:
    """Return the axis along which a node's lanes differ, or None if it is the same in all lanes."""
    return next((axis for axis, place in cell.items() if place.count and axis in node.axes), None)


@dataclass(frozen=True)
class Position:
    """An affine index in one cell: `constant`, plus multiples of values, plus `stride` for each lane."""

    terms: tuple[tuple[Value, int], ...]
    """Pairs of a value and its factor. A value is a scalar, or a vector if its lanes are not evenly spaced."""
    constant: int
    low: int
    high: int
    """`low` and `high` bound the index in the first lane."""
    stride: int
    is_regular: bool

    def within(self, size: int, lane: int = 0) -> bool | None:
        """Whether a lane's index lies in a dimension of this size, or None if that is only known at run time."""
        low, high = self.low + lane * self.stride, self.high + lane * self.stride
        if low >= 0 and high < size:
            return True
        if high < 0 or low >= size:
            return False
        return None

    def index(self, lane: int = 0) -> Index:
        """Emit the sum of the terms. The caller adds `constant` last, so that it can fold into the addressing."""
        parts = ((value.lane(lane) if value.is_vector else value) * factor for value, factor in self.terms)
        return sum(parts)
