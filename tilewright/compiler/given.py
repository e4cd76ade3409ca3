"""Schedules that the user gives, in place of those in the database."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.backends.registry import space_for
from tilewright.ir.errors import ScheduleError, quote
from tilewright.ir.spec import parse_spec

from .lookup import Choice

_FORMS = "a mapping of knobs, as `Kernel.schedule` gives, that as JSON, or a file that holds the JSON"


def read_schedule(given: object) -> Mapping[str, Any]:
    """A kernel's knobs, or for a model the knobs of some of its kernels by their specs."""
    if isinstance(given, str | Path):
        try:
            is_text = isinstance(given, str) and given.lstrip().startswith("{")
            given = json.loads(str(given) if is_text else Path(given).expanduser().read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ScheduleError(f"cannot read the schedule {quote(given)}: {error}; give {_FORMS}") from None
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ScheduleError(f"schedule must be {_FORMS}, not {quote(given)}")
    return given


def with_given(choices: Sequence[Choice], schedule: Mapping[str, Any], is_model: bool) -> list[Choice]:
    if not is_model:
        return [_given(choice, schedule) for choice in choices]
    if not all(":" in name for name in schedule):
        raise ScheduleError("a model has many kernels, so give a schedule for each by its spec, as in {spec: knobs}")
    by_workload = {parse_spec(spec): read_schedule(knobs) for spec, knobs in schedule.items()}
    for unknown in by_workload.keys() - {choice.key.workload for choice in choices}:
        raise ScheduleError(f"the model has no kernel {unknown}; `tilewright tasks` lists those that it has")
    return [_given(x, by_workload[x.key.workload]) if x.key.workload in by_workload else x for x in choices]


def _given(choice: Choice, knobs: Mapping[str, Any]) -> Choice:
    """The knobs that are left out keep the default's values. An illegal schedule is refused, and never adapted."""
    key, space = choice.key, space_for(choice.key)
    default = space.default.knobs()
    for unknown in knobs.keys() - default.keys():
        raise ScheduleError(f"{key.workload} has no knob {quote(unknown)}; its knobs are {', '.join(default)}")
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in knobs.items()}
    try:
        schedule = space.read(default | plain)
    except ScheduleError as error:
        raise ScheduleError(
            f"cannot use that schedule for {key.workload}: {error}; start from the default, {json.dumps(default)}"
        ) from None
    if schedule.threads > key.setting.threads:
        raise ScheduleError(f"that schedule uses {schedule.threads} threads; compile with threads={schedule.threads}")
    return replace(choice, schedule=schedule, origin="given", record=None, reason="", adaptation="")
