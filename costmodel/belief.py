"""What one workload's own trials add to the cost model's forecast: a Gaussian process over its errors.

Schedules with similar features are taken to have similar errors. So a trial also informs about its
neighbours, and a batch spreads out, since measuring one candidate removes the doubt about those like it.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import Array

from .lessons import scores_of

_OFFSET = 0.5
"""The standard deviation of an error that all schedules share."""
_SLOPE = 0.25
"""The standard deviation of an error that grows in proportion to the forecast."""
_REACH = 1.2
"""The distance over which errors stay alike. Two random schedules lie about 1.4 apart."""
_NOISE = 0.008
"""The standard deviation of the best trial's timing."""
_NOISE_OF_LOSERS = 0.12
"""What a timing's standard deviation gains for each unit of score below the best."""
_FIRST_GUESS = 4
"""In estimating how large errors are, the forecast's own doubts count as much as this many trials."""


@dataclass(frozen=True)
class Points:
    """Schedules as the process sees them: their scaled features, and the forecast's scores and deviations."""

    places: Array
    scores: Array
    doubts: Array

    def __getitem__(self, indices: Array) -> "Points":
        return Points(self.places[indices], self.scores[indices], self.doubts[indices])


class Belief:
    """The posterior of the Gaussian process, given the trials so far."""

    def __init__(self, measured: Points, times: Array) -> None:
        """Condition on the trials. There may be none, and the time of a failed one is infinite."""
        self._measured = measured
        self._level = 0.0
        self._scale = 1.0
        scores = scores_of(times) if np.isfinite(times).any() else np.zeros(len(times))
        noise = (_NOISE - _NOISE_OF_LOSERS * scores) ** 2
        if len(times):
            self._level = float(np.average(measured.scores, weights=1 / noise))
        errors = scores - (measured.scores - self._level)
        self._inverse = np.linalg.inv(self._covariance(measured, measured) + np.diag(noise))
        # Errors may be larger than the forecast expects, as on a processor that it has not met. So the covariance is
        # scaled to fit them, and then inverted again.
        surprise = float(errors @ self._inverse @ errors)
        self._scale = max(0.5, (surprise + _FIRST_GUESS) / (len(times) + _FIRST_GUESS))
        self._inverse = np.linalg.inv(self._covariance(measured, measured) + np.diag(noise))
        self._pull = self._inverse @ errors

    def scores(self, points: Points) -> Array:
        """Return the logarithm of each point's expected speed, relative to the best trial's."""
        return np.asarray(points.scores - self._level + self._covariance(points, self._measured) @ self._pull)

    def choose(self, points: Points, count: int, optimism: float) -> list[int]:
        """Pick a batch by upper confidence bound, which is a score plus `optimism` standard deviations.

        After each pick, the variances shrink as if that point had been measured.
        """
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
            best = int(hope.argmax())
            chosen.append(best)
            # This is one step of a Cholesky factorisation of the posterior covariance, and `settled` holds its columns.
            shared = self._covariance(points, points[np.array([best])])[:, 0] - explained @ known[best]
            shared -= sum(each * each[best] for each in settled)
            settled.append(shared / np.sqrt(max(shared[best], 0) + _NOISE**2))
            variance = variance - settled[-1] ** 2
        return chosen

    def _covariance(self, a: Points, b: Points) -> Array:
        """Sum three kinds of error: one that nearby points share, one that all share, and one of the wrong slope."""
        squares = np.square(a.places).sum(axis=1)[:, None] + np.square(b.places).sum(axis=1) - 2 * a.places @ b.places.T
        distances = np.sqrt(np.maximum(squares, 0))
        local = np.exp(distances / -_REACH) * np.outer(self._scale * a.doubts, b.doubts)
        sloped = self._scale * _SLOPE**2 * np.outer(a.scores - self._level, b.scores - self._level)
        return np.asarray(local + _OFFSET**2 + sloped)
