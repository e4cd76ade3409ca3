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


@dataclass(frozen=True)
class Table:
    """The features of some schedules of one family, a row for each."""

    family: str
    names: tuple[str, ...]
    rows: Array

    @property
    def known_gains(self) -> Array:
        """The part of each row's score that needs no learning."""
        return self.rows[:, self.names.index(KNOWN_GAIN)] if KNOWN_GAIN in self.names else np.zeros(len(self.rows))


def describe(key: Key, space: Space, schedules: Sequence[Knobs]) -> Table:
    described = [space.features(schedule, key.setting.cache == "cold") for schedule in schedules]
    rows = np.array([list(each.values()) for each in described], np.float32)
    return Table(space.family, tuple(described[0]), rows)


def distance(a: Key, b: Key) -> float:
    """About how many doublings of one size lie between two keys. Infinite if their schedules do not carry over."""
    ours, theirs = _traits(a), _traits(b)
    if ours.keys() != theirs.keys():
        return math.inf
    x, y = a.setting.target, b.setting.target
    machines = 0 if x.name == y.name else 2 if getattr(x, "unit", None) == getattr(y, "unit", None) else 6
    return machines + sum(abs(value - theirs[name]) for name, value in ours.items())


@lru_cache(maxsize=1 << 14)
def _traits(key: Key) -> Features:
    setting = key.setting
    return traits_of(key) | {
        f"on {setting.target.backend}": 0,
        "threads": 2 * math.log2(setting.threads),
        "cold": 2 * (setting.cache == "cold"),
    }
