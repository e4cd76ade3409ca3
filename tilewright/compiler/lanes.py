"""Spreading a model's kernels over a few streams, so that independent branches run side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.instructions import Location
from tilewright.runtime.cuda_graphs import Placement

MAX_LANES = 4


@dataclass(frozen=True)
class Access:
    location: Location
    nbytes: int
    is_write: bool

    def conflicts_with(self, other: "Access") -> bool:
        own, theirs = self.location, other.location
        if own.space != theirs.space or not (self.is_write or other.is_write) or not (self.nbytes and other.nbytes):
            return False
        return -other.nbytes < theirs.at - own.at < self.nbytes if own.space == "arena" else own.at == theirs.at


def place_in_lanes(calls: Sequence[Sequence[Access]]) -> list[Placement]:
    """Give each call a lane, and what it must wait for in the others. Calls that conflict keep their order.

    A call goes to a lane in which it would delay nothing: one whose calls it must all follow anyway. If there is none,
    it opens a lane, or else takes the one that has stood still for longest.
    """
    lanes: list[list[int]] = []
    behind: list[set[int]] = []
    """For each call, the last call in each lane that is sure to have ended before it does."""
    placements: list[Placement] = []

    def is_before(earlier: int, later: int) -> bool:
        return any(placements[x].lane == placements[earlier].lane and x >= earlier for x in behind[later])

    for number, accesses in enumerate(calls):
        latest = (next((x for x in reversed(lane) if _conflict(calls[x], accesses)), None) for lane in lanes)
        needed = [each for each in latest if each is not None]
        free = (at for at, lane in enumerate(lanes) if any(is_before(lane[-1], each) for each in needed))
        own = next(free, len(lanes))
        if own == MAX_LANES:
            own = min(range(MAX_LANES), key=lambda at: lanes[at][-1])
        lanes += [[] for _ in range(own + 1 - len(lanes))]
        placements.append(Placement(own, [each for each in needed if placements[each].lane != own]))
        known = sorted({number}.union(*(behind[each] for each in (*needed, *lanes[own][-1:]))))
        behind.append(set({placements[each].lane: each for each in known}.values()))
        lanes[own].append(number)
    return placements


def _conflict(first: Sequence[Access], second: Sequence[Access]) -> bool:
    return any(x.conflicts_with(y) for x in first for y in second)
