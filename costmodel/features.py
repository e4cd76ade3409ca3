"""Schedules and workloads as the cost model sees them.

Each family of kernels names its own features and traits. This module turns them into tables and distances, and so
needs no change for a new family.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilewright.backends.registry import traits_of
from tilewright.ir.dtypes import Array
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.menu import KNOWN_GAIN, Features
from tilewright.schedules.space import Space

_OTHER_PROCESSOR = 2
"""The distance between two processors that have the same vector unit."""
_OTHER_UNIT = 6


@dataclass(frozen=True)
class Table:
    """The features of some schedules of one family, a row for each."""

    family: str
    names: tuple[str, ...]
    rows: Array
    schedules: Sequence[Knobs] = ()
    """Those of the rows, where a model may need more than their features."""

    @property
    def known_gains(self) -> Array:
        """The part of each row's score that needs no learning."""
        return self.rows[:, self.names.index(KNOWN_GAIN)] if KNOWN_GAIN in self.names else np.zeros(len(self.rows))


def describe(key: Key, space: Space, schedules: Sequence[Knobs]) -> Table:
    described = [space.features(schedule, key.setting.cache == "cold") for schedule in schedules]
    rows = np.array([list(each.values()) for each in described], np.float32)
    return Table(space.family, tuple(described[0]), rows, schedules)


def distance(a: Key, b: Key) -> float:
    """Measure how far apart two keys are, in units of about one doubling of a size.

    The distance is infinite if a schedule for one means nothing for the other.
    """
    ours, theirs = _traits(a), _traits(b)
    if ours.keys() != theirs.keys():
        return math.inf
    x, y = a.setting.target, b.setting.target
    if x.name == y.name:
        machines = 0
    elif getattr(x, "unit", None) == getattr(y, "unit", None):
        machines = _OTHER_PROCESSOR
    else:
        machines = _OTHER_UNIT
    return machines + sum(abs(value - theirs[name]) for name, value in ours.items())


@lru_cache(maxsize=1 << 14)
def _traits(key: Key) -> Features:
    setting = key.setting
    return traits_of(key) | {
        f"on {setting.target.backend}": 0,
        "threads": 2 * math.log2(setting.threads),
        "cold": 2 * (setting.cache == "cold"),
    }
