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
    clocks: list[dict[int, int]] = []
    """Each call's vector clock: by lane, the last call that is sure to have ended when this one has."""
    placements: list[Placement] = []
    for number, accesses in enumerate(calls):
        latest = (next((x for x in reversed(lane) if _conflict(calls[x], accesses)), None) for lane in lanes)
        needed = [each for each in latest if each is not None]
        ended = _merged([clocks[each] for each in needed])
        own = next((at for at, lane in enumerate(lanes) if ended.get(at) == lane[-1]), len(lanes))
        if own == MAX_LANES:
            own = min(range(MAX_LANES), key=lambda at: lanes[at][-1])
        elif own == len(lanes):
            lanes.append([])
        placements.append(Placement(own, [each for each in needed if placements[each].lane != own]))
        clocks.append(_merged([ended, *(clocks[each] for each in lanes[own][-1:]), {own: number}]))
        lanes[own].append(number)
    return placements


def _merged(clocks: Sequence[dict[int, int]]) -> dict[int, int]:
    return {lane: max(each.get(lane, -1) for each in clocks) for clock in clocks for lane in clock}


def _conflict(first: Sequence[Access], second: Sequence[Access]) -> bool:
    return any(x.conflicts_with(y) for x in first for y in second)
