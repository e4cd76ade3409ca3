"""Showing stored knobs whose workload is not at hand."""

import contextlib
import json

from ..ir.errors import ScheduleError
from .algorithm_plans import AlgorithmSchedule
from .attention_plan import AttentionSchedule
from .choices import Choices
from .gpu.loops import GpuLoopSchedule
from .gpu.product import GpuSchedule
from .knobs import Knobs
from .loop_plan import LoopSchedule
from .schedule import Schedule

FAMILIES: tuple[type[Knobs], ...] = (
    Schedule,
    AlgorithmSchedule,
    LoopSchedule,
    AttentionSchedule,
    GpuSchedule,
    GpuLoopSchedule,
    Choices,
)


def show_schedule(knobs: object) -> str:
    if not isinstance(knobs, dict):
        return str(knobs)
    for family in FAMILIES:
        with contextlib.suppress(ScheduleError):
            return str(family.from_knobs(knobs))
    return json.dumps(knobs)
