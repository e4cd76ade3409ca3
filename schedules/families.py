"""Showing stored knobs whose workload is not at hand."""

import contextlib
import json

from tilewright.ir.errors import ScheduleError

from .algorithms.plans import AlgorithmSchedule
from .attention.plan import AttentionSchedule
from .choices import Choices
from .contraction.schedule import Schedule
from .gpu.loops import GpuLoopSchedule
from .gpu.product import GpuSchedule
from .knobs import Knobs
from .loops.plan import LoopSchedule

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
