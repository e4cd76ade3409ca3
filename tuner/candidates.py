"""The schedules that the guided strategy has in view, each with its features and its forecast."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.costmodel.belief import Points
from tilewright.costmodel.features import Table, describe
from tilewright.costmodel.model import Forecaster
from tilewright.ir.dtypes import Array
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

_COMPANY = 32


class Candidates:
    """Describing a schedule costs a hundred times more than scoring it again, so none is forgotten."""

    def __init__(self, key: Key, space: Space, model: Forecaster, first: Sequence[Knobs]) -> None:
        """`first` should spread over the space, since they set the scale of each feature."""
        self._key, self._space, self._model = key, space, model
        self.schedules = list(dict.fromkeys(first))
        self._numbers = {schedule: number for number, schedule in enumerate(self.schedules)}
        self._around: dict[Knobs, Array] = {}
        self._first = table = describe(key, space, tuple(self.schedules))
        spread = table.rows.std(axis=0)
        self._varies = spread > 1e-4
        self._middle, self._unit = table.rows.mean(axis=0), (spread + 0.05) * np.sqrt(self._varies.sum())
        self.points = self._points(table)

    def add(self, schedules: Iterable[Knobs]) -> Array:
        """Their numbers, which index `schedules` and `points`."""
        known = len(self.schedules)
        numbers = [self._numbers.setdefault(schedule, len(self._numbers)) for schedule in schedules]
        if len(self._numbers) > known:
            self.schedules = list(self._numbers)
            more = self._points(describe(self._key, self._space, self.schedules[known:]))
            self.points = Points(
                *map(np.concatenate, zip(vars(self.points).values(), vars(more).values(), strict=True))
            )
        return np.array(numbers, int)

    def around(self, schedule: Knobs) -> Array:
        """The numbers of its neighbours."""
        if schedule not in self._around:
            self._around[schedule] = self.add(self._space.neighbours(schedule))
        return self._around[schedule]

    def is_explored(self, schedule: Knobs) -> bool:
        return schedule in self._around

    def _points(self, table: Table) -> Points:
        # The model tells doubt from disagreement about differences, so it always gets some rows to compare with.
        rows, first = table.rows, self._first
        schedules = [*table.schedules, *first.schedules[:_COMPANY]]
        forecast = self._model.predict(
            replace(first, rows=np.vstack([rows, first.rows[:_COMPANY]]), schedules=schedules)
        )
        places = (rows - self._middle)[:, self._varies] / self._unit[self._varies]
        return Points(places.astype(float), forecast.scores[: len(rows)], forecast.doubts[: len(rows)])
