"""Buffer analysis: one block of memory for every intermediate result and workspace, reused as they die."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.ir.sizes import Dim, is_fixed, maximum, terms_of, typical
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


def lay_out(tensors: Mapping[Hashable, Lifetime], workspaces: Mapping[Hashable, Lifetime]) -> Arena:
    """Where sizes vary, so do offsets: a call only touches as much of the arena as its own sizes need.

    Tensors that grow alike, such as all those of `batch*length` rows, share one region, which is laid out for a single
    row and then stretched. The workspaces come last and all in one place, since no two are in use together.
    """
    if is_fixed(*(each.nbytes for each in (*tensors.values(), *workspaces.values()))):
        return _lay_out_fixed({**tensors, **workspaces})
    offsets: dict[Hashable, Dim] = {}
    start: Dim = 0
    for unit, buffers in _by_unit(tensors).items():
        region = _lay_out_fixed(buffers)
        offsets |= {name: start + offset * unit for name, offset in region.offsets.items()}
        start += region.nbytes * unit
    return Arena(offsets | dict.fromkeys(workspaces, start), start + _largest(x.nbytes for x in workspaces.values()))


def _by_unit(buffers: Mapping[Hashable, Lifetime]) -> dict[Dim, dict[Hashable, Lifetime]]:
    """Write each size as a fixed number of cache lines times a unit, and group the buffers by their units."""
    groups: dict[Dim, dict[Hashable, Lifetime]] = {}
    for name, life in buffers.items():
        factor = math.gcd(*(coefficient for _, coefficient in terms_of(life.nbytes)))
        if is_fixed(life.nbytes) or factor % CACHE_LINE == 0:
            unit = life.nbytes // factor if factor else 1
        else:
            factor, unit = CACHE_LINE, -(-life.nbytes // CACHE_LINE)
        groups.setdefault(unit, {})[name] = replace(life, nbytes=factor)
    return groups


def _largest(sizes: Iterable[Dim]) -> Dim:
    return reduce(maximum, sorted(dict.fromkeys(sizes), key=is_fixed, reverse=True), 0)


def _lay_out_fixed(buffers: Mapping[Hashable, Lifetime]) -> Arena:
    """Place the buffers by first fit, once in order of size and once of size times lifetime. Keep the smaller arena."""
    by_size = sorted(buffers, key=lambda each: -buffers[each].nbytes)
    by_area = sorted(buffers, key=lambda each: -buffers[each].nbytes * (1 + buffers[each].last - buffers[each].first))
    return min((_first_fit(buffers, order) for order in (by_size, by_area)), key=lambda arena: arena.nbytes)


def peak_bytes(buffers: Mapping[Hashable, Lifetime]) -> int:
    """Return the most bytes that are alive at one step. No layout can be smaller than that.

    If sizes vary, it is the step that holds the most at their typical values.
    """
    changes = [pair for x in buffers.values() for pair in ((x.first, x.nbytes), (x.last + 1, -x.nbytes))]
    changes.sort(key=lambda change: (change[0], typical(change[1])))
    return max(itertools.accumulate((change for _, change in changes), initial=0), key=typical)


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
