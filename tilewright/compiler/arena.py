"""Buffer analysis: one block of memory for every intermediate result and workspace, reused as they die."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tilewright.schedules.layout import round_up
from tilewright.targets.target import CACHE_LINE


@dataclass(frozen=True)
class Lifetime:
    first: int
    """The step that writes the buffer."""
    last: int
    """The last step that reads it."""
    nbytes: int


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Hashable, int]
    nbytes: int


def lay_out(buffers: Mapping[Hashable, Lifetime]) -> Arena:
    """Place the buffers by first fit, once in order of size and once of size times lifetime. Keep the smaller arena."""
    by_size = sorted(buffers, key=lambda each: -buffers[each].nbytes)
    by_area = sorted(buffers, key=lambda each: -buffers[each].nbytes * (1 + buffers[each].last - buffers[each].first))
    return min((_first_fit(buffers, order) for order in (by_size, by_area)), key=lambda arena: arena.nbytes)


def peak_bytes(buffers: Mapping[Hashable, Lifetime]) -> int:
    """Return the most bytes that are alive at one step. No layout can be smaller than that."""
    changes = sorted(pair for x in buffers.values() for pair in ((x.first, x.nbytes), (x.last + 1, -x.nbytes)))
    alive = peak = 0
    for _, change in changes:
        alive += change
        peak = max(peak, alive)
    return peak


def _first_fit(buffers: Mapping[Hashable, Lifetime], order: list[Hashable]) -> Arena:
    """Give each buffer in turn the lowest gap among the placed buffers whose lifetimes overlap its own."""
    offsets: dict[Hashable, int] = {}
    at_step: dict[int, list[tuple[int, int]]] = {}
    for name in order:
        life = buffers[name]
        steps = range(life.first, life.last + 1)
        size = round_up(life.nbytes, CACHE_LINE)
        start = 0
        for begin, end in sorted({taken for step in steps for taken in at_step.get(step, ())}):
            if start + size <= begin:
                break
            start = max(start, end)
        offsets[name] = start
        for step in steps:
            at_step.setdefault(step, []).append((start, start + size))
    return Arena(offsets, max((end for taken in at_step.values() for _, end in taken), default=0))
