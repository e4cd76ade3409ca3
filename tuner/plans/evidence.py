"""A user's samples as evidence of a plan's distance, on inputs that the search has never seen."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from scipy.stats import t as student

from tilewright.compiler.precision.distance import as_tuple, distance
from tilewright.ir.dtypes import Array

T = TypeVar("T")

_HELD_OUT_SHARE = 1 / 3
_STRIDE = math.sqrt(2) - 1
"""Being irrational, it keeps in step with no cycle among the samples, such as one through their classes."""
_MOST_SAMPLES = 96
"""Every plan runs on so many at most, and the exact results of so many are kept."""
_NEW_INPUTS = 8
_CONFIDENCE = 0.95
"""The mean distance of `_NEW_INPUTS` new inputs is to stay under the stored one with this probability."""
_LONE_MARGIN = 1.25
"""One sample says nothing of how much inputs differ, so its distance is raised by this factor."""
FARTHEST = 1e9
"""It stands for an infinite distance, which a database cannot hold."""


def is_held_out(number: int, count: int) -> bool:
    """Whether a sample is kept from calibration. A third is, from all parts of the list, and at least one."""
    return (count - 1 - number) * _STRIDE % 1 < _HELD_OUT_SHARE


def for_calibration(samples: Sequence[T]) -> list[T]:
    return [each for number, each in enumerate(samples) if not is_held_out(number, len(samples))]


@dataclass(frozen=True)
class Distances:
    """A plan's distance on each sample, in order."""

    values: Sequence[float]

    @property
    def columns(self) -> dict[str, float]:
        return {"distance": self.bound, "worst": min(max(self.values), FARTHEST), "samples": len(self.values)}

    @property
    def bound(self) -> float:
        """The mean that new inputs are unlikely to exceed: a prediction interval, with the spread of all samples."""
        values = [min(each, FARTHEST) for each in self.values]
        if len(values) == 1:
            return values[0] * _LONE_MARGIN
        held_out = [each for number, each in enumerate(values) if is_held_out(number, len(values))]
        error = statistics.stdev(values) * math.sqrt(1 / len(held_out) + 1 / _NEW_INPUTS)
        mean = max(statistics.fmean(held_out), statistics.fmean(values))
        return mean + float(student.ppf(_CONFIDENCE, len(values) - 1)) * error


@dataclass(frozen=True, eq=False)
class Evidence:
    """The samples, and the exact model that gives their right results."""

    samples: Sequence[Sequence[Array]]
    exact: Callable[..., Any]

    def distances(self, model: Callable[..., Any]) -> Distances:
        results = (as_tuple(model(*inputs)) for inputs in self._used)
        return Distances(list(map(distance, results, self._exact_results)))

    @property
    def _used(self) -> Sequence[Sequence[Array]]:
        """Samples are held out by their place from the end, so these keep their roles."""
        return self.samples[-_MOST_SAMPLES:]

    @cached_property
    def _exact_results(self) -> list[tuple[Array, ...]]:
        return [as_tuple(self.exact(*inputs)) for inputs in self._used]
