"""The fixed sizes that stand for a range: those at which schedules are searched, and those at which they compete."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.sizes import OPEN, Symbol, typical, value_of
from tilewright.ir.workload import Workload

from .lengths import Calls

_USUAL_END = 512
"""Where an open range is taken to end, unless the user's lengths go further."""
_MAX_FLOPS, _MAX_BYTES = 10**10, 1 << 27
"""Larger sizes are measured only if the user's lengths have them. They are served as the largest measured one is."""
_LEAST_SHARE = 0.02
"""Sizes with less than this share of the work are not worth a search of their own."""


@dataclass(frozen=True)
class Probe:
    """One size, which stands for those within a factor of about 1.4."""

    values: Mapping[str, int]
    size: int
    """The value of the symbol that picks the piece."""
    calls: int = 0
    """How many of the user's calls it stands for."""


def probes_of(workload: Workload, by: Symbol, calls: Calls) -> list[Probe]:
    """One for each doubling of the size, in ascending order. Where the user's calls fall, it is the median of them."""
    names = [each.name for each in workload.symbols]
    octaves: dict[int, list[Probe]] = defaultdict(list)
    for point, count in calls.items():
        values = dict(zip(names, point, strict=True))
        if min(point) >= 0 and value_of(workload.output.size, values) and values[by.name]:
            octaves[values[by.name].bit_length()].append(Probe(values, values[by.name], count))
    probes = {octave: _median(workload, members) for octave, members in octaves.items()}
    others = _median(workload, list(probes.values())).values if probes else _usual_values(workload, by)
    for size in _ladder(by):
        values = {**others, by.name: size}
        if not probes or _is_affordable(workload, values):
            probes.setdefault(size.bit_length(), Probe(values, size))
    return [probes[octave] for octave in sorted(probes)]


def searched_sizes(workload: Workload, probes: Sequence[Probe], most: int) -> list[Probe]:
    """Up to `most` of the probes: where the user's calls have their work, or else evenly spread from end to end."""
    called = [probe for probe in probes if probe.calls]
    if not called:
        count = min(most, (len(probes) + 2) // 2)
        places = {round(step * (len(probes) - 1) / max(count - 1, 1)) for step in range(count)}
        return [probes[place] for place in sorted(places)]
    work = [probe.calls * _work(workload, probe.values) for probe in called]
    chosen: list[Probe] = []
    for own, probe in sorted(zip(work, called, strict=True), key=lambda each: -each[0]):
        is_new = all(max(probe.size, x.size) > 2 * min(probe.size, x.size) or x.size == 1 for x in chosen)
        if not chosen or (own >= _LEAST_SHARE * sum(work) and (is_new or probe.size == 1)):
            chosen.append(probe)
    return sorted(chosen[:most], key=lambda each: each.size)


def calls_nearest(searched: Sequence[Probe], probes: Sequence[Probe]) -> list[int]:
    """How many of the user's calls lie nearest to each searched size."""
    counts = Counter[int]()
    for probe in probes:
        counts[min(searched, key=lambda each: abs(math.log(each.size / probe.size))).size] += probe.calls
    return [counts[each.size] for each in searched]


def _ladder(symbol: Symbol) -> list[int]:
    """Both ends, and between them odd sizes such as 11, 23 and 47, which favour no height of tile."""
    low = max(symbol.low, 1)
    high = max(_USUAL_END, 4 * low) if symbol.high == OPEN else symbol.high
    between = (3 * 2**power - 1 for power in range(high.bit_length()))
    return [low, *(size for size in between if low < size < high), high]


def _usual_values(workload: Workload, by: Symbol) -> dict[str, int]:
    """Typical values for the other symbols. The outer ones are halved until a call is small enough to measure."""
    values = {each.name: typical(each.size) for each in workload.symbols}
    for symbol in (each for each in workload.symbols if each != by):
        while values[symbol.name] > max(symbol.low, 1) and not _is_affordable(workload, values, margin=16):
            values[symbol.name] = max(symbol.low, values[symbol.name] // 2)
    return values


def _is_affordable(workload: Workload, values: Mapping[str, int], margin: int = 1) -> bool:
    """Whether a call is small, beyond the weights that even the least one must read."""
    least = {each.name: each.low for each in workload.symbols}
    nbytes = value_of(workload.nbytes, values) - value_of(workload.nbytes, least)
    return margin * value_of(workload.flops, values) <= _MAX_FLOPS and margin * nbytes <= _MAX_BYTES


def _work(workload: Workload, values: Mapping[str, int]) -> int:
    """A rough measure of a call's time, in which moving a byte counts as much as four operations."""
    return value_of(workload.flops, values) + 4 * value_of(workload.nbytes, values)


def _median(workload: Workload, members: Sequence[Probe]) -> Probe:
    total, passed = sum(each.calls for each in members), 0
    for probe in sorted(members, key=lambda each: _work(workload, each.values)):
        passed += probe.calls
        if 2 * passed >= total:
            break
    return Probe(probe.values, probe.size, total)
