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
    """An ensemble's weights and biases. Each array of them has a leading axis over the members."""

    names: Array
    least: Array
    most: Array
    """Features are clipped to their range in training, since beyond it the networks would extrapolate blindly."""
    first: Array
    first_bias: Array
    second: Array
    second_bias: Array
    last: Array

    def votes(self, table: Table) -> Array:
        """Return each member's score for each row. Scores can be compared only within one workload."""
        rows = table.rows[:, [table.names.index(name) for name in self.names]]
        hidden = np.maximum(np.clip(rows, self.least, self.most) @ self.first + self.first_bias, 0)
        hidden = np.maximum(hidden @ self.second + self.second_bias, 0)
        return np.asarray((hidden @ self.last)[..., 0])

    @classmethod
    def fit(cls, course: Course, members: int = MEMBERS) -> Self:
        from sklearn.neural_network import MLPRegressor

        rows = course.table.rows
        scores = _GAIN * (course.scores - course.table.known_gains)
        weights = course.weights / course.weights.mean()
        middle = rows.mean(axis=0)
        spread = rows.std(axis=0) + 1e-2
        scaled = (rows - middle) / spread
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
                # Each workload's scores have an unknown offset, so it is refitted to the network after every epoch.
                fitted = member.predict(scaled)
                wanted = fitted + course.centred(scores - fitted)
            first, second, last = member.coefs_
            first_bias, second_bias, _ = member.intercepts_
            # The scaling of the features is folded into the first layer, and that of the scores into the last.
            first = first / spread[:, None]
            first_bias = first_bias - middle @ first
            layers.append((first, first_bias[None], second, second_bias[None], last / _GAIN))
        arrays = (np.array(each, np.float32) for each in zip(*layers, strict=True))
        return cls(np.array(course.table.names), rows.min(axis=0), rows.max(axis=0), *arrays)
