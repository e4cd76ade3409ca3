"""An ensemble of small neural networks. scikit-learn fits it, and plain arrays store and evaluate it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tilewright.ir.dtypes import Array

from .features import Table
from .lessons import Course

MEMBERS = 5
_HIDDEN = (96, 48)
_EPOCHS = 30
_GAIN = 4.0
"""Scores are multiplied by this for fitting, which brings their spread near 1."""


@dataclass(frozen=True)
class Network:
    """Every weight and bias has a leading axis over the members."""

    names: Array
    least: Array
    most: Array
    """Each feature's range in training. Beyond it, the networks would extrapolate without evidence."""
    first: Array
    first_bias: Array
    second: Array
    second_bias: Array
    last: Array

    def votes(self, table: Table) -> Array:
        """Each member's score for each row. Scores compare only within one workload."""
        rows = table.rows[:, [table.names.index(name) for name in self.names]]
        hidden = np.maximum(np.clip(rows, self.least, self.most) @ self.first + self.first_bias, 0)
        return np.asarray((np.maximum(hidden @ self.second + self.second_bias, 0) @ self.last)[..., 0])

    @classmethod
    def fit(cls, course: Course, members: int = MEMBERS) -> Self:
        from sklearn.neural_network import MLPRegressor

        rows, scores = course.table.rows, _GAIN * (course.scores - course.table.known_gains)
        middle, spread = rows.mean(axis=0), rows.std(axis=0) + 1e-2
        scaled, weights = (rows - middle) / spread, course.weights / course.weights.mean()
        layers = []
        for seed in range(members):
            member = MLPRegressor(
                hidden_layer_sizes=_HIDDEN,
                alpha=0.3,
                batch_size=min(128, len(rows)),
                learning_rate_init=1.2e-3,
                random_state=np.random.RandomState(seed),
            )
            wanted = course.centred(scores)
            for _ in range(_EPOCHS):
                member.partial_fit(scaled, wanted.astype(np.float32), sample_weight=weights)
                # A workload's offset is free: it is set to whatever suits the network so far.
                wanted = (fitted := member.predict(scaled)) + course.centred(scores - fitted)
            (first, second, last), (first_bias, second_bias, _) = member.coefs_, member.intercepts_
            first = first / spread[:, None]
            layers.append((first, (first_bias - middle @ first)[None], second, second_bias[None], last / _GAIN))
        arrays = (np.array(each, np.float32) for each in zip(*layers, strict=True))
        return cls(np.array(course.table.names), rows.min(axis=0), rows.max(axis=0), *arrays)
