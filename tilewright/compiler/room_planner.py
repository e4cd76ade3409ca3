"""Choosing the room for sizes that follow from values. Loading a model imports this module, but not LLVM."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tilewright.ir.dtypes import Array
from tilewright.ir.sizes import Symbol

from .description import Description

T = TypeVar("T")

FIRST_ROOM = 256


class NeedsRoomError(Exception):
    """A run stopped, since a size exceeded its room."""


class RoomPlanner:
    """Rooms only grow, so a model soon stops running anything twice. Room that a call does not touch costs nothing."""

    def __init__(self, description: Description) -> None:
        self._measured, self._chosen = list(description.rooms), description.chosen_rooms
        self._rooms = {room.name: _within(room, FIRST_ROOM) for room in self._chosen.values()}

    def run(self, attempt: Callable[[Mapping[str, int]], T], found: Array) -> tuple[T, dict[str, int]]:
        """Repeat `attempt`, which is given rooms and fills `found`, until they suffice. Give all the sizes too."""
        rooms = self._rooms
        while True:
            try:
                result = attempt(rooms)
            except NeedsRoomError:
                rooms = self._grown(rooms, found.tolist())
            else:
                self._rooms = rooms
                return result, rooms | {x.name: size for x, size in zip(self._measured, found.tolist(), strict=True)}

    def _grown(self, rooms: Mapping[str, int], found: Sequence[int]) -> dict[str, int]:
        sizes = dict(zip(self._measured, found, strict=True))
        short = {room: sizes[each] for each, room in self._chosen.items() if sizes[each] > rooms[room.name]}
        assert short, "a size cannot exceed its bound"
        return {**rooms, **{room.name: _within(room, size + size // 2) for room, size in short.items()}}


def _within(symbol: Symbol, size: int) -> int:
    return max(symbol.low, min(size, symbol.high))
