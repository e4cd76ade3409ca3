"""Showing stored knobs whose workload is not at hand."""

import contextlib
import json

from ..ir.errors import ScheduleError
from .knobs import Knobs
from .schedule import Schedule

FAMILIES: tuple[type[Knobs], ...] = (Schedule,)


def show_schedule(knobs: object) -> str:
    if not isinstance(knobs, dict):
        return str(knobs)
    for family in FAMILIES:
        with contextlib.suppress(ScheduleError):
            return str(family.from_knobs(knobs))
    return json.dumps(knobs)
