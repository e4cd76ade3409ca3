"""What one workload's own trials add to the cost model's forecast: a Gaussian process over its errors.

Schedules with similar features are taken to have similar errors. So a trial also informs about its
neighbours, and a batch spreads out, since measuring one candidate removes the doubt about those like it.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import Array

from .lessons import scores_of

_OFFSET, _SLOPE = 0.5, 0.25
"""The deviations of an error that all schedules share, and of one in proportion to their forecasts."""
_REACH = 1.2
"""The distance over which errors stay alike. Two random schedules lie about 1.4 apart."""
_NOISE, _NOISE_OF_LOSERS = 0.008, 0.12
"""A timing's deviation, and what is added for each unit of score below the best."""
_FIRST_GUESS = 4
"""The forecast's own doubts weigh as much as this many trials' errors."""


@dataclass(frozen=True)
class Points:
    """Schedules as the process sees them. `places` are their scaled features."""

    places: Array
    scores: Array
    doubts: Array

    def __getitem__(self, indices: Array) -> "Points":
        return Points(self.places[indices], self.scores[indices], self.doubts[indices])


class Belief:
    def __init__(self, measured: Points, times: Array) -> None:
        """A failed trial's time is infinite. There may be no trials."""
        self._measured, self._level, self._scale = measured, 0.0, 1.0
        scores = scores_of(times) if np.isfinite(times).any() else np.zeros(len(times))
        noise = (_NOISE - _NOISE_OF_LOSERS * scores) ** 2
        if len(times):
            self._level = float(np.average(measured.scores, weights=1 / noise))
        errors = scores - (measured.scores - self._level)
        self._inverse = np.linalg.inv(self._covariance(measured, measured) + np.diag(noise))
        # Errors may be larger than the forecast expects, as on a processor that it has not met.
        surprise = float(errors @ self._inverse @ errors)
        self._scale = max(0.5, (surprise + _FIRST_GUESS) / (len(times) + _FIRST_GUESS))
        self._inverse = np.linalg.inv(self._covariance(measured, measured) + np.diag(noise))
        self._pull = self._inverse @ errors

    def scores(self, points: Points) -> Array:
        """The logarithm of each one's expected speed over the best trial's."""
        return np.asarray(points.scores - self._level + self._covariance(points, self._measured) @ self._pull)

    def choose(self, points: Points, count: int, optimism: float) -> list[int]:
        """One after another, the point whose score is highest if `optimism` deviations are added."""
        known = self._covariance(points, self._measured)
        explained = known @ self._inverse
        scores = points.scores + known @ self._pull
        variance = self._scale * (points.doubts**2 + (_SLOPE * (points.scores - self._level)) ** 2) + _OFFSET**2
        variance = variance - np.einsum("ij,ij->i", explained, known)
        chosen: list[int] = []
        settled: list[Array] = []
        for _ in range(min(count, len(scores))):
            hope = scores + optimism * np.sqrt(np.maximum(variance, 0))
            hope[chosen] = -np.inf
            chosen.append(best := int(hope.argmax()))
            shared = self._covariance(points, points[np.array([best])])[:, 0] - explained @ known[best]
            shared -= sum(each * each[best] for each in settled)
            settled.append(shared / np.sqrt(max(shared[best], 0) + _NOISE**2))
            variance = variance - settled[-1] ** 2
        return chosen

    def _covariance(self, a: Points, b: Points) -> Array:
        squares = np.square(a.places).sum(axis=1)[:, None] + np.square(b.places).sum(axis=1) - 2 * a.places @ b.places.T
        alike = np.exp(np.sqrt(np.maximum(squares, 0)) / -_REACH) * np.outer(self._scale * a.doubts, b.doubts)
        return np.asarray(
            alike + _OFFSET**2 + self._scale * _SLOPE**2 * np.outer(a.scores - self._level, b.scores - self._level)
        )
