"""What measuring a candidate gives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.ir.dtypes import Array

CALM = 1.05
"""A round is calm if the anchor, before and after it, ran within this factor of its best."""


@dataclass(frozen=True)
class Failure:
    status: str
    """One of the database's `STATUSES`, other than `ok`."""
    detail: str


@dataclass(frozen=True)
class Timing:
    """Seconds a call in each round, and the anchor's seconds before each round and after the last."""

    samples: tuple[float, ...]
    anchors: tuple[float, ...]
    preempted: float = 0.0
    """The share of the time for which other processes had this one's core."""

    @property
    def seconds(self) -> float:
        return self._typical(np.array(self.samples))

    @cached_property
    def ratio(self) -> float:
        """The time in units of the anchor's, which drifts far less than seconds do."""
        anchors = np.array(self.anchors)
        return self._typical(np.array(self.samples) / np.minimum(anchors[:-1], anchors[1:]))

    def _typical(self, values: Array) -> float:
        """The lower quartile of the calm rounds: disturbances only ever add time."""
        anchors = np.array(self.anchors)
        around = np.maximum(anchors[:-1], anchors[1:])
        return float(np.quantile(values[around <= CALM * around.min()], 0.25))
