"""What the model learns from: one key's measured schedules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.backends.registry import space_for
from tilewright.ir.dtypes import Array
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .features import Table, describe

FLOOR = math.log(0.4)
"""Slower schedules all count as this slow. How badly one loses says nothing about which one wins."""


@dataclass(frozen=True, eq=False)
class Lesson:
    key: Key
    table: Table
    times: Array
    """In any one unit. All are finite, and there is at least one."""

    @staticmethod
    def of(key: Key, times: Mapping[Knobs, float], space: Space | None = None) -> "Lesson":
        table = describe(key, space or space_for(key), list(times))
        return Lesson(key, table, np.array(list(times.values())))

    def __add__(self, more: "Lesson") -> "Lesson":
        table = replace(self.table, rows=np.vstack([self.table.rows, more.table.rows]))
        return Lesson(self.key, table, np.concatenate([self.times, more.times]))

    @property
    def scores(self) -> Array:
        return scores_of(self.times)


@dataclass(frozen=True)
class Course:
    """The lessons of one family, stacked for fitting."""

    table: Table
    scores: Array
    weights: Array
    groups: Array
    """Each row's lesson."""

    @staticmethod
    def of(lessons: Sequence[Lesson], importance: Sequence[float] | None = None) -> "Course":
        table = replace(lessons[0].table, rows=np.vstack([lesson.table.rows for lesson in lessons]))
        scores = np.concatenate([lesson.scores for lesson in lessons])
        groups = np.repeat(np.arange(len(lessons)), [len(lesson.times) for lesson in lessons])
        return Course(table, scores, weights_of(scores) * (np.take(importance, groups) if importance else 1), groups)

    def centred(self, values: Array) -> Array:
        """Less each lesson's mean. Only differences within a workload are known: its best may not have been found."""
        means = np.bincount(self.groups, self.weights * values) / np.bincount(self.groups, self.weights)
        return np.asarray(values - means[self.groups])


def by_family(lessons: Sequence[Lesson]) -> dict[str, list[Lesson]]:
    families: dict[str, list[Lesson]] = {}
    for lesson in lessons:
        families.setdefault(lesson.table.family, []).append(lesson)
    return families


def scores_of(times: Array) -> Array:
    """The model's label: the logarithm of a schedule's speed over the best on its workload."""
    return np.asarray(np.maximum(np.log(times.min()) - np.log(times), FLOOR))


def weights_of(scores: Array) -> Array:
    """Fast schedules count most, since the order among them is what a search needs."""
    return np.asarray(np.exp(1.5 * scores))
