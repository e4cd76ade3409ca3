"""How well the cost model ranks schedules of workloads that it has not learned from, and by which features."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir.custom import Custom
from tilewright.ir.dtypes import Array
from tilewright.schedules.key import Key

from .lessons import Course, Lesson, by_family
from .model import CostModel
from .prior import Prior

MIN_TRIALS = 8
"""With fewer, a workload's ranking says too little. A user's own kernel is listed even so, as it may have no more."""
FOLDS = 4
_SHUFFLED_ROWS = 1500


@dataclass(frozen=True)
class Ranking:
    """One key's trials. Speeds are shares of the best measured, and of the best predicted."""

    key: Key
    measured: Array
    predicted: Array
    in_prior: bool
    """The prior has learned from this workload, so it cannot be held out."""
    is_informed: bool = True
    """The model had something to learn from. For a user's own kernel, that takes trials on other shapes."""

    @property
    def is_counted(self) -> bool:
        """Whether it counts in the means."""
        return not self.in_prior and self.is_informed and len(self.measured) >= MIN_TRIALS

    def top(self, count: int) -> float:
        """The best speed among the `count` trials that the model ranks first. Ties do not favour it."""
        return float(self.measured[np.lexsort((self.measured, -self.predicted))[:count]].max())

    @property
    def chance(self) -> float:
        """The typical speed of a trial picked blindly."""
        return float(np.exp(np.log(self.measured).mean()))


@dataclass(frozen=True)
class Accuracy:
    rankings: Sequence[Ranking]
    importance: Mapping[str, float]
    """Each feature's share of the error that is added when its values are shuffled within workloads."""

    @property
    def held_out(self) -> list[Ranking]:
        return [ranking for ranking in self.rankings if ranking.is_counted]

    def top(self, count: int) -> float | None:
        return _geometric_mean([ranking.top(count) for ranking in self.held_out])

    @property
    def chance(self) -> float | None:
        return _geometric_mean([ranking.chance for ranking in self.held_out])


def cross_validate(prior: Prior, lessons: Sequence[Lesson], only: Container[Key] | None = None) -> Accuracy:
    """Rank each key's trials by a model that has seen nothing of its workload, under any setting or epilogue."""
    seen = {survey.key.workload.bare for survey in prior.surveys}
    rankings, damage = [], Counter[str]()
    for family, related in by_family(lessons).items():
        workloads = dict.fromkeys(lesson.key.workload.bare for lesson in related)
        fold_of = {workload: number % FOLDS for number, workload in enumerate(workloads)}
        trials: dict[tuple[int, str], list[Lesson]] = {}
        for lesson in related:
            key = lesson.key
            has_enough = len(lesson.times) >= MIN_TRIALS or isinstance(key.workload, Custom)
            if has_enough and (only is None or key in only):
                trials.setdefault((fold_of[key.workload.bare], key.setting.target.name), []).append(lesson)
        for (fold, _), tested in trials.items():
            training = [lesson for lesson in related if fold_of[lesson.key.workload.bare] != fold]
            model = CostModel(prior, family, tested[0].key, training)
            for lesson in tested:
                scores = model.predict(lesson.table).scores
                measured, predicted = lesson.times.min() / lesson.times, np.exp(scores - scores.max())
                in_prior = lesson.key.workload.bare in seen
                rankings.append(Ranking(lesson.key, measured, predicted, in_prior, model.is_informed))
            damage.update(_damage(model, Course.of(tested)))
    rankings.sort(key=lambda ranking: (str(ranking.key.workload), str(ranking.key.setting)))
    return Accuracy(rankings, {name: value / (+damage).total() for name, value in (+damage).most_common()})


def _damage(model: CostModel, course: Course) -> dict[str, float]:
    step = math.ceil(len(course.scores) / _SHUFFLED_ROWS)
    rows, groups = course.table.rows[::step].copy(), np.unique(course.groups[::step], return_inverse=True)[1]
    course = Course(replace(course.table, rows=rows), course.scores[::step], course.weights[::step], groups)
    shuffled = np.lexsort((np.random.default_rng(0).random(len(groups)), groups))

    def error() -> float:
        return step * float(course.weights @ course.centred(model.predict(course.table).scores - course.scores) ** 2)

    damage, intact = {}, error()
    for column, name in zip(rows.T, course.table.names, strict=True):
        values = column.copy()
        column[:] = values[shuffled]
        damage[name] = error() - intact if (column != values).any() else 0.0
        column[:] = values
    return damage


def _geometric_mean(values: Sequence[float]) -> float | None:
    return float(np.exp(np.log(values).mean())) if values else None
