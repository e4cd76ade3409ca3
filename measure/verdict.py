"""Judging a race: who is faster beyond the noise."""

import math
import statistics
from collections.abc import Sequence

from .results import Timing

SIGNIFICANCE = 0.05
MIN_GAIN = 0.003
"""Two copies of one kernel can differ by this much, through where their code happens to lie."""


def relative_time(samples: Sequence[float], others: Sequence[float]) -> float:
    """The median, over rounds in which both were timed, of one's time over the other's."""
    return statistics.median(a / b for a, b in zip(samples, others, strict=True))


def beats(challenger: Timing, incumbent: Timing) -> bool:
    """A one-sided sign test: the challenger won more rounds, by `MIN_GAIN` or more, than chance explains."""
    pairs = list(zip(challenger.samples, incumbent.samples, strict=True))
    wins = sum(ours < (1 - MIN_GAIN) * theirs for ours, theirs in pairs)
    as_lopsided = sum(math.comb(len(pairs), count) for count in range(wins, len(pairs) + 1))
    return bool(as_lopsided / 2 ** len(pairs) < SIGNIFICANCE)
