"""Where to switch between kernels, given what each of them took at each of some sizes."""

import math
from collections.abc import Sequence
from itertools import pairwise

from tilewright.ir.sizes import OPEN

from .range_sizes import Probe

PIECE_COST = 0.004
"""Another piece must save this share of the time. That keeps noise from adding code."""
_UNCALLED_WEIGHT = 0.02
"""The weight of a size that the user's lengths hardly have, so that a call of that size is still not slow."""

Times = Sequence[Sequence[float]]
"""By probe, then by kernel. The time is infinite where a kernel does not serve that size."""


def losses(probes: Sequence[Probe], seconds: Times) -> list[list[float]]:
    """The logarithm of each time over the best at its size, by weights that add up to 1.

    A size weighs as much as its share of the user's time. If no lengths were given, all weigh the same.
    """
    spent = [probe.calls * min(row) for probe, row in zip(probes, seconds, strict=True)]
    weights = [max(each / (sum(spent) or 1), _UNCALLED_WEIGHT) for each in spent]
    shares = [weight / sum(weights) for weight in weights]
    return [[share * math.log(each / min(row)) for each in row] for share, row in zip(shares, seconds, strict=True)]


def best_switches(probes: Sequence[Probe], seconds: Times) -> list[tuple[int, int]]:
    """The kernels that cover the sizes with the least loss, in order: each one's number, and its greatest size."""
    kernels = range(len(seconds[0]))
    # For each kernel, the best way to serve the sizes so far that ends with it.
    paths: list[tuple[float, list[int]]] = [(0.0, []) for _ in kernels]
    for row in losses(probes, seconds):
        leader = min(paths)
        ways = (min(paths[kernel], (leader[0] + PIECE_COST, leader[1])) for kernel in kernels)
        paths = [(loss + row[kernel], [*path, kernel]) for kernel, (loss, path) in enumerate(ways)]
    path = min(paths)[1]
    switches = [
        (
            before,
            _crossing(probes[at].size, probes[at + 1].size, *(row[before] / row[after] for row in seconds[at:][:2])),
        )
        for at, (before, after) in enumerate(pairwise(path))
        if before != after
    ]
    return [*switches, (path[-1], OPEN)]


def _crossing(low: int, high: int, ratio_at_low: float, ratio_at_high: float) -> int:
    """The greatest size at which one kernel is the faster, if the ratio of the two times follows a power law."""
    if ratio_at_low >= 1 or not 0 < ratio_at_low < ratio_at_high < math.inf:
        return low
    share = math.log(ratio_at_low) / math.log(ratio_at_low / ratio_at_high)
    return min(int(low * (high / low) ** min(share, 1)), high - 1)
