"""A cost model that the user gives, in place of ours."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.ir.errors import Error
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .features import Table, describe
from .model import Forecast

DOUBT = 0.05
"""It states no uncertainty. The workload's own trials soon show how large its errors are."""


class OwnModel:
    """Calls `function(workload, schedules, features)` for the time of each schedule, in any unit.

    If it has a method `fit`, that is first given the same three arguments for the measured schedules, and their times.
    """

    is_informed = True

    def __init__(self, function: Any, key: Key, space: Space, times: Mapping[Knobs, float]) -> None:
        self._function, self._workload = function, str(key.workload)
        measured = {schedule: time for schedule, time in times.items() if math.isfinite(time)}
        if measured and hasattr(function, "fit"):
            self._call(function.fit, describe(key, space, list(measured)), list(measured.values()))

    def predict(self, table: Table) -> Forecast:
        answer = self._call(self._function, table)
        try:
            times = np.asarray(answer, float)
        except (TypeError, ValueError):
            times = np.zeros(0)
        if times.shape != (len(table.rows),) or not (np.isfinite(times) & (times > 0)).all():
            raise Error(f"the cost model must give a positive, finite time for each of its {len(table.rows)} schedules")
        return Forecast(-np.log(times), np.full(len(times), DOUBT))

    def _call(self, function: Callable[..., Any], table: Table, *more: object) -> Any:
        features = [dict(zip(table.names, row, strict=True)) for row in table.rows.tolist()]
        try:
            return function(self._workload, [schedule.knobs() for schedule in table.schedules], features, *more)
        except Exception as error:
            raise Error(f"the cost model failed on {self._workload} with {error!r}; mend it") from error
