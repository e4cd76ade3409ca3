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
"""The lowest score. Slower schedules get it too, since how badly one loses says nothing about which one wins."""


@dataclass(frozen=True, eq=False)
class Lesson:
    key: Key
    table: Table
    times: Array
    """The time of each row, in any one unit. There is at least one, and all are finite."""

    @staticmethod
    def of(key: Key, times: Mapping[Knobs, float], space: Space | None = None) -> "Lesson":
        table = replace(describe(key, space or space_for(key), list(times)), schedules=())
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
    """For each row, the number of the lesson that it came from."""

    @staticmethod
    def of(lessons: Sequence[Lesson], importance: Sequence[float] | None = None) -> "Course":
        table = replace(lessons[0].table, rows=np.vstack([lesson.table.rows for lesson in lessons]))
        scores = np.concatenate([lesson.scores for lesson in lessons])
        groups = np.repeat(np.arange(len(lessons)), [len(lesson.times) for lesson in lessons])
        weights = weights_of(scores)
        if importance:
            weights = weights * np.take(importance, groups)
        return Course(table, scores, weights, groups)

    def centred(self, values: Array) -> Array:
        """Subtract each lesson's weighted mean.

        Only differences within a lesson are meaningful, because its workload's best schedule may not be among them.
        """
        means = np.bincount(self.groups, self.weights * values) / np.bincount(self.groups, self.weights)
        return np.asarray(values - means[self.groups])


def by_family(lessons: Sequence[Lesson]) -> dict[str, list[Lesson]]:
    families: dict[str, list[Lesson]] = {}
    for lesson in lessons:
        families.setdefault(lesson.table.family, []).append(lesson)
    return families


def scores_of(times: Array) -> Array:
    """Return the model's labels: the logarithm of each schedule's speed, relative to the best one's."""
    return np.asarray(np.maximum(np.log(times.min()) - np.log(times), FLOOR))


def weights_of(scores: Array) -> Array:
    """Weigh fast schedules most, since the order among them is what a search needs."""
    return np.asarray(np.exp(1.5 * scores))
