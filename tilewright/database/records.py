"""Stored records as plain data: their shared columns, and how values are spelled in them."""

import hashlib
import json
import secrets
from datetime import UTC, datetime
from typing import Any, TypeAlias

from tilewright.ir.errors import ScheduleError
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs

from .schema import KEY_COLUMNS

Record: TypeAlias = dict[str, Any]
"""A row with its key's columns, as the `log` and `winners` views give it. JSON columns are text."""

KeyValues: TypeAlias = tuple[Any, ...]
"""A workload's spec, a target's name, a thread count and a cache mode."""

JSON_COLUMNS = ("schedule", "samples", "anchor_samples", "replaces")

STATUSES = ("ok", "wrong", "crash", "timeout", "compile-error")
"""The values of the `status` column."""


def new_record(key: Key) -> Record:
    return {**key_columns(key), "id": secrets.token_hex(10), "created": timestamp(datetime.now(UTC))}


def key_columns(key: Key) -> Record:
    setting = key.setting
    return {
        "workload": str(key.workload),
        "target": setting.target.name,
        "threads": setting.threads,
        "cache": setting.cache,
    }


def goal_columns(key: Key) -> Record:
    return dict(vars(key.setting.goal))


def key_values(record: Record) -> KeyValues:
    return tuple(record[column] for column in KEY_COLUMNS)


def key_and_goal(record: Record) -> tuple[Any, ...]:
    """The values that tell one winner's place from another's."""
    return (*key_values(record), record["objective"], record["max_workspace"])


def to_json(value: object) -> str:
    """Keys are sorted and spaces are left out, so that equal values give equal text."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def write_schedule(schedule: Knobs) -> str:
    return to_json(schedule.knobs())


def read_knobs(text: str) -> dict[str, Any]:
    try:
        knobs = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        knobs = None
    if not isinstance(knobs, dict):
        raise ScheduleError("the stored schedule is not a JSON object")
    return knobs


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def machine_id(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:12]
