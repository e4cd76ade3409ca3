"""The cost model: the shipped prior, corrected by what the user's own database holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from tilewright.ir.dtypes import Array
from tilewright.schedules.key import Key

from .features import Table
from .lessons import Course, Lesson
from .prior import Prior

MIN_ROWS = 32
"""With fewer stored trials than this, the prior is used uncorrected."""
_TREES = 20
_OTHER_TARGET = 0.2
"""The weight of a trial that was measured for another target."""


@dataclass(frozen=True)
class _Standing:
    """How far the prior is believed."""

    trials: float
    """The prior counts as much as this many of the user's trials."""
    doubt: float
    """The error to expect of the prior, beyond the disagreement among its networks."""


_AT_HOME = _Standing(300, 0.025)
"""The prior was measured on a processor like this one."""
_ABROAD = _Standing(50, 0.05)
"""The prior was measured only on other processors."""
_ABSENT = _Standing(0, 0.12)
"""The prior knows nothing of this family."""


@dataclass(frozen=True)
class Forecast:
    """The predicted logarithm of each row's speed, and its standard deviation.

    All of a workload's scores share an unknown offset, so only their differences mean anything.
    """

    scores: Array
    doubts: Array


class Forecaster(Protocol):
    @property
    def is_informed(self) -> bool:
        """Whether its forecasts say anything."""

    def predict(self, table: Table) -> Forecast: ...


class CostModel:
    """Ranks the schedules of one family on one target.

    The user's trials first set how far the prior is trusted. Trees then learn what it gets wrong.
    """

    def __init__(self, prior: Prior, family: str, key: Key, lessons: Sequence[Lesson] = ()) -> None:
        """Only the target of `key` matters. `lessons` must be of this family, but may be of any workload and target."""
        self._network = prior.networks.get(family)
        if not self._network:
            self._standing = _ABSENT
        else:
            self._standing = _AT_HOME if prior.has_measured(key) else _ABROAD
        self._trust = 1.0
        """The factor on the prior's scores."""
        self._share = 0.0
        """The factor on the trees' corrections. It grows towards 1 with the number of trials."""
        self._trees: list[Any] = []
        self.rows = sum(len(lesson.times) for lesson in lessons)
        if self.rows >= MIN_ROWS:
            target = key.setting.target.name
            self._correct(lessons, [1 if x.key.setting.target.name == target else _OTHER_TARGET for x in lessons])

    @property
    def is_informed(self) -> bool:
        return bool(self._network or self._trees)

    def predict(self, table: Table) -> Forecast:
        votes = self._votes(table)
        prior = votes.mean(axis=0)
        # Each network has an arbitrary offset of its own, which must not count as disagreement.
        disagreement = (votes - votes.mean(axis=1, keepdims=True)).var(axis=0)
        variance = self._trust**2 * disagreement + self._standing.doubt**2
        scores = self._trust * prior
        if self._trees:
            corrections = np.array([tree.predict(table.rows, check_input=False) for tree in self._trees])
            scores += self._share * corrections.mean(axis=0)
            variance += self._share * corrections.var(axis=0) / 4
        return Forecast(scores, np.sqrt(variance))

    def _votes(self, table: Table) -> Array:
        votes = self._network.votes(table) if self._network else np.zeros((1, len(table.rows)))
        return np.asarray(votes + table.known_gains)

    def _correct(self, lessons: Sequence[Lesson], importance: Sequence[float]) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        course = Course.of(lessons, importance)
        expected = course.centred(self._votes(course.table).mean(axis=0))
        scores = course.centred(course.scores)
        evidence = float(np.take(importance, course.groups).sum())
        self._share = evidence / (evidence + self._standing.trials)
        # Regressing the measured scores on the expected ones shows how far the prior can be trusted.
        slope = np.dot(course.weights * expected, scores) / (np.dot(course.weights * expected, expected) + 1e-9)
        self._trust = 1 + self._share * (float(np.clip(slope, 0, 1.5)) - 1)
        forest = ExtraTreesRegressor(_TREES, min_samples_leaf=3, max_features=0.3, max_leaf_nodes=8192, random_state=0)
        self._trees = forest.fit(course.table.rows, scores - self._trust * expected, course.weights).estimators_


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Hold NumPy's BLAS to one thread. Its others would spin after a product, and take cores from the next timing."""
    with _thread_pools().limit(limits=1):
        yield


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()
