"""A measured schedule, and the record that the database keeps of it."""

import math
import os
import platform
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import backend_for
from tilewright.codegen.probes import ANCHOR_VERSION
from tilewright.database.records import Record, goal_columns, machine_id, new_record, to_json, write_schedule
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.targets.host import host_target, processor_name
from tilewright.targets.limits import usable_memory

from .results import Failure, Timing


@dataclass(frozen=True)
class Measurement:
    key: Key
    schedule: Knobs
    artifact: Artifact | None
    outcome: Timing | Failure | None
    """None for a schedule that was only predicted."""
    machine: str | None = None
    """The description of the machine that measured it. None stands for this machine."""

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
        """Its time over the anchor's. That is infinite for a failure."""
        return self.outcome.ratio if isinstance(self.outcome, Timing) else math.inf

    @property
    def verdict(self) -> dict[str, str]:
        return asdict(self.outcome) if isinstance(self.outcome, Failure) else {"status": "ok", "detail": ""}


def prediction(key: Key, schedule: Knobs, workspace_bytes: int, replaced: list[str]) -> Record:
    """A promotion with no time, which ranks below every measured one."""
    return Measurement(key, schedule, None, None).record(
        **goal_columns(key), workspace_bytes=workspace_bytes, default_ratio=None, trials=0, replaces=to_json(replaced)
    )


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


def _write_seconds(samples: tuple[float, ...]) -> str:
    return to_json([float(f"{sample:.5g}") for sample in samples])
