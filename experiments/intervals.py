"""Confidence intervals for speed-ups. They cover the noise within one run, and assume nothing of its distribution."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

CONFIDENCE = 0.95


class Speedup(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> str:
        """It is rounded outwards, so that it never looks narrower than it is."""
        low, high = math.floor(round(100 * self.low, 6)), math.ceil(round(100 * self.high, 6))
        return f"{low / 100:.2f}-{high / 100:.2f}"


def median_speedup(theirs: Sequence[float], ours: Sequence[float]) -> Speedup:
    """The median over the rounds of their time over ours.

    Each round's ratio is as likely to lie above the true median as below it. So the interval leaves out as many of the
    least and greatest ratios as the binomial distribution allows. With eight rounds or fewer, that is none.
    """
    ratios = sorted(their / our for their, our in zip(theirs, ours, strict=True))
    rounds, left_out = len(ratios), 0
    while 2 * sum(math.comb(rounds, below) for below in range(left_out + 2)) / 2**rounds <= 1 - CONFIDENCE:
        left_out += 1
    return Speedup(statistics.median(ratios), ratios[left_out], ratios[-1 - left_out])


def least_speedup(speedups: Sequence[Speedup]) -> Speedup:
    """The speed-up over the fastest peer. Within the noise, the fastest may be another peer at each end."""
    return Speedup(*map(min, zip(*speedups, strict=True)))


def geometric_mean(speedups: Sequence[Speedup]) -> Speedup:
    """Workloads are timed one after another, so their errors count as independent, and add as squares."""
    mean = statistics.geometric_mean(each.value for each in speedups)
    below = math.hypot(*(math.log(each.value / each.low) for each in speedups)) / len(speedups)
    above = math.hypot(*(math.log(each.high / each.value) for each in speedups)) / len(speedups)
    return Speedup(mean, mean * math.exp(-below), mean * math.exp(above))
