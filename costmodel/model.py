"""The learned model: an ensemble of trees, whose disagreement is its uncertainty."""

from collections.abc import Sequence

import numpy as np
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

from ..ir.dtypes import Array
from ..schedules.plan import Plan
from .features import features

_TREES = 32
_FLOOR = 0.6
"""Slower schedules all count as this slow. How badly one loses says nothing about which one wins."""


def describe(plans: Sequence[Plan]) -> Array:
    return np.array([list(features(plan).values()) for plan in plans], np.float32)


class CostModel:
    """Predicts speed as a share of the best measured on the same workload."""

    def __init__(self, described: Array, times: Sequence[float], seed: int) -> None:
        """A failed trial's time is infinite."""
        speeds = np.maximum(min(times) / np.array(times), _FLOOR)
        rng = np.random.RandomState(seed)
        # Trees are grown one by one: on so few rows, a forest's own bookkeeping costs ten times their fit.
        with config_context(skip_parameter_validation=True):
            self._trees = [
                ExtraTreeRegressor(max_features=0.5, random_state=rng).fit(
                    described, speeds, sample_weight=speeds**2 * rng.exponential(size=len(speeds)), check_input=False
                )
                for _ in range(_TREES)
            ]

    def predict(self, described: Array) -> tuple[Array, Array]:
        """The expected speed of each row, and its standard deviation."""
        votes = np.array([tree.predict(described, check_input=False) for tree in self._trees])
        return votes.mean(axis=0), votes.std(axis=0)
