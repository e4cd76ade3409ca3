"""The records that a campaign stores. None is ever changed or removed."""

import hashlib
import json
import math
import os
import platform
import secrets
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import backend_for
from tilewright.codegen.probes import ANCHOR_VERSION
from tilewright.ir.errors import ScheduleError
from tilewright.measure.results import Failure, Timing
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.targets.host import host_target, processor_name
from tilewright.targets.limits import usable_memory

Record: TypeAlias = dict[str, Any]
"""A row with its key's columns, as the `log` and `winners` views give it. JSON columns are text."""

JSON_COLUMNS = ("schedule", "samples", "anchor_samples", "replaces")


@dataclass(frozen=True)
class Measurement:
    key: Key
    schedule: Knobs
    artifact: Artifact | None
    outcome: Timing | Failure | None
    """None for a schedule that was only predicted."""
    machine: str | None = None
    """The description of the one that measured it, if that is not this one."""

    def record(self, **more: Any) -> Record:
        """The columns that trials, re-timings and promotions share, under a new id."""
        timing = self.outcome if isinstance(self.outcome, Timing) else None
        return {
            **new_record(self.key),
            "schedule": write_schedule(self.schedule),
            "seconds": timing and timing.seconds,
            "ratio": timing and timing.ratio,
            "samples": _write_seconds(timing.samples if timing else ()),
            "anchor_samples": _write_seconds(timing.anchors if timing else ()),
            "anchor_version": ANCHOR_VERSION,
            "generator_version": backend_for(self.key.setting.target).version,
            "code_hash": self.artifact and self.artifact.code_hash,
            "workspace_bytes": self.artifact and self.artifact.workspace_bytes,
            "machine": machine_id(self.machine or this_machine()),
            "model": "",
            **more,
        }

    @property
    def ratio(self) -> float:
        """Infinite for a failure."""
        return self.outcome.ratio if isinstance(self.outcome, Timing) else math.inf

    @property
    def verdict(self) -> dict[str, str]:
        return asdict(self.outcome) if isinstance(self.outcome, Failure) else {"status": "ok", "detail": ""}


def prediction(key: Key, schedule: Knobs, workspace_bytes: int, replaced: list[str]) -> Record:
    """A promotion with no time, which ranks below every measured one."""
    return Measurement(key, schedule, None, None).record(
        **goal_columns(key), workspace_bytes=workspace_bytes, default_ratio=None, trials=0, replaces=to_json(replaced)
    )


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
    return asdict(key.setting.goal)


def to_json(value: object) -> str:
    """One spelling for each value, so that equal values are equal text."""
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


@cache
def this_machine() -> str:
    """A description of this machine, as JSON. It names no host and no user."""
    return to_json(
        {
            "processor": processor_name(),
            "target": host_target().name,
            "cores": os.cpu_count(),
            "memory_gib": round(usable_memory() / 2**30),
            "cache_bytes": asdict(host_target().caches),
            "system": f"{platform.system()} {platform.machine()}",
            "llvm": ".".join(map(str, llvm.llvm_version_info)),
        }
    )


def machine_id(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:12]


def _write_seconds(samples: tuple[float, ...]) -> str:
    return to_json([float(f"{sample:.5g}") for sample in samples])
