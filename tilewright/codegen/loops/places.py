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
    """If not 0, it is the first of so many that a vector's lanes stand for."""

    @staticmethod
    def at(index: Index, low: int = 0, high: int = 0) -> "Place":
        """The bounds are for an index that is only known when the code runs."""
        return Place(None, index, index, index) if isinstance(index, int) else Place(index, 0, low, high)

    def moved(self, by: int, count: int = 0) -> "Place":
        return Place(self.base, self.offset + by, self.low + by, self.high + by, count)


Cell: TypeAlias = Mapping[Expr, Place]
"""One value of a tile. An axis that is not in it has only index 0."""

FIRST = Place.at(0)


def vector_axis(node: Expr, cell: Cell) -> Expr | None:
    """The axis along which a node's lanes differ, if they do."""
    return next((axis for axis, place in cell.items() if place.count and axis in node.axes), None)


@dataclass(frozen=True)
class Position:
    """An affine index in one cell: `constant`, plus multiples of values, plus `stride` for each lane."""

    terms: tuple[tuple[Value, int], ...]
    """Each is a scalar, or a vector where its lanes differ irregularly."""
    constant: int
    low: int
    high: int
    """These bound the first lane."""
    stride: int
    is_regular: bool

    def within(self, size: int, lane: int = 0) -> bool | None:
        """Whether a lane's index lies in a dimension of this size, if that is known."""
        low, high = self.low + lane * self.stride, self.high + lane * self.stride
        return True if low >= 0 and high < size else False if high < 0 or low >= size else None

    def index(self, lane: int = 0) -> Index:
        """Without `constant`, which is better added last."""
        parts = ((value.lane(lane) if value.is_vector else value) * factor for value, factor in self.terms)
        return sum(parts)
