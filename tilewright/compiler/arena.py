"""Buffer analysis: one block of memory for every intermediate result and workspace, reused as they die."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tilewright.schedules.layout import round_up
from tilewright.targets.target import CACHE_LINE


@dataclass(frozen=True)
class Lifetime:
    first: int
    last: int
    """The steps at which a buffer is written, and last read."""
    nbytes: int


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Hashable, int]
    nbytes: int


def lay_out(buffers: Mapping[Hashable, Lifetime]) -> Arena:
    """Each buffer takes the lowest gap among those that live with it. Of two orders, the tighter result is kept."""
    by_size = sorted(buffers, key=lambda each: -buffers[each].nbytes)
    by_area = sorted(buffers, key=lambda each: -buffers[each].nbytes * (1 + buffers[each].last - buffers[each].first))
    return min((_first_fit(buffers, order) for order in (by_size, by_area)), key=lambda arena: arena.nbytes)


def peak_bytes(buffers: Mapping[Hashable, Lifetime]) -> int:
    """The most that is alive at one step, which no layout can beat."""
    changes = sorted(pair for x in buffers.values() for pair in ((x.first, x.nbytes), (x.last + 1, -x.nbytes)))
    alive = peak = 0
    for _, change in changes:
        peak = max(peak, alive := alive + change)
    return peak


def _first_fit(buffers: Mapping[Hashable, Lifetime], order: list[Hashable]) -> Arena:
    offsets: dict[Hashable, int] = {}
    at_step: dict[int, list[tuple[int, int]]] = {}
    for name in order:
        life, start = buffers[name], 0
        steps, size = range(life.first, life.last + 1), round_up(life.nbytes, CACHE_LINE)
        for begin, end in sorted({taken for step in steps for taken in at_step.get(step, ())}):
            if start + size <= begin:
                break
            start = max(start, end)
        offsets[name] = start
        for step in steps:
            at_step.setdefault(step, []).append((start, start + size))
    return Arena(offsets, max((end for taken in at_step.values() for _, end in taken), default=0))
