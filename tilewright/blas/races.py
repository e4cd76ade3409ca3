"""Races between our kernels and a program's own library: how they are stored, and the rows that they earn in a table.

A race is stored as an override, like what timing a whole model teaches. Its `model` names the library and the
conditions, its samples are ours, and its anchor is the library. So the latest race of a kind holds, in whatever order
databases are merged, and exports carry it.
"""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import backend_for, space_for
from tilewright.compiler.cache import cached
from tilewright.database.records import Record, read_knobs
from tilewright.database.store import Store
from tilewright.frontends.recorded import BETAS
from tilewright.ir.errors import Error
from tilewright.ir.routines import Routine
from tilewright.ir.spec import parse_spec
from tilewright.ir.update import SLOTS
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.knobs import Knobs
from tilewright.targets.target import CpuTarget

from .binding import FINGERPRINT_BYTES
from .table import ANY, ANY_UNALIASED, Row
from .words import python_hash_of

MARGIN = 0.97
"""The largest share of the library's time, as the median over rounds, with which our kernel wins."""
SIGNIFICANCE = 0.05

_LABEL = re.compile(r"blas library=([0-7][0-9a-f]{15}) beta=(0|1|other) scattered=([0-9]{1,18})")


@dataclass(frozen=True)
class Conditions:
    """What a race holds for, beside its key."""

    library: int
    """The library's fingerprint."""
    beta: str
    scattered: int

    @property
    def label(self) -> str:
        return f"blas library={self.library:016x} beta={self.beta} scattered={self.scattered}"


@dataclass(frozen=True)
class Race:
    workload: Routine
    setting: Setting
    conditions: Conditions
    is_won: bool
    record: Record

    def kernel(self) -> Artifact | None:
        """The code that ran in the race, or None if the schedule no longer compiles to it."""
        key = Key(self.workload, self.setting)
        try:
            artifact = compile_kernel(key, space_for(key).read(read_knobs(self.record["schedule"])))
        except Error:
            return None
        return artifact if artifact.code_hash == self.record["code_hash"] else None


def wins(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Ours must also be ahead in more rounds than chance explains, and at its best, which noise touches least."""
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    rounds, ahead = len(ratios), sum(ratio < 1 for ratio in ratios)
    chance = sum(math.comb(rounds, count) for count in range(ahead, rounds + 1)) / 2**rounds
    return bool(chance < SIGNIFICANCE) and statistics.median(ratios) <= MARGIN and min(ours) < min(theirs)


def fingerprint_of(library: Path) -> int:
    with library.open("rb") as file:
        head = file.read(FINGERPRINT_BYTES).ljust(FINGERPRINT_BYTES, b"\0")
    return python_hash_of(np.frombuffer(head, np.uint64).tolist()) >> 1 | 1


def compile_kernel(key: Key, schedule: Knobs) -> Artifact:
    workload, target = key.workload, key.setting.target
    assert isinstance(target, CpuTarget)
    identity = f"{workload} {schedule!r} {target} {target.caches} {target.triple}"
    code = cached(identity, lambda: backend_for(target).compile(workload, schedule, target).code)
    return Artifact(code, space_for(key).plan(schedule).workspace_bytes)


def stored_races(store: Store, target: CpuTarget, workloads: Collection[Routine] | None = None) -> list[Race]:
    """The latest race of each kind on this target. A record that someone has damaged counts as none."""
    sql = "SELECT * FROM overrides WHERE target = ? AND model GLOB 'blas *' ORDER BY created, id"
    latest = {}
    for record in store.select(sql, [target.name]):
        try:
            workload, label = parse_spec(record["workload"]), _LABEL.fullmatch(record["model"])
            setting = Setting.resolve(target, record["threads"])
            is_won = wins(json.loads(record["samples"]), json.loads(record["anchor_samples"]))
        except (Error, ValueError, TypeError, ZeroDivisionError):
            continue
        if label and isinstance(workload, Routine) and (workloads is None or workload in workloads):
            conditions = Conditions(int(label[1], 16), label[2], int(label[3]))
            latest[workload, setting.threads, conditions] = Race(workload, setting, conditions, is_won, record)
    return list(latest.values())


def rows_of(races: Iterable[Race], target: int = 0) -> tuple[list[Row], int]:
    """The rows that some races earn, and the number of those won whose code has changed since.

    Each race decides for its own leading dimensions and beta. A shape that has won all its races against a library
    also serves that library's calls with others.
    """
    rivalries = defaultdict(list)
    for race in races:
        rivalry = (race.workload.bare, race.setting.threads, race.conditions.library, race.conditions.scattered)
        rivalries[rivalry].append(race)
    rows, stale = [], 0
    for group in rivalries.values():
        exact = [exact_row(each.workload, each.setting.threads, each.conditions, target) for each in group]
        exact = [
            replace(row, kernel=race.kernel()) if race.is_won else row for row, race in zip(exact, group, strict=True)
        ]
        stale += sum(race.is_won and not row.kernel for row, race in zip(exact, group, strict=True))
        rows += exact
        if all(row.kernel for row in exact):
            leading = tuple(ANY if ld == ANY else ANY_UNALIASED for ld in exact[0].leading)
            rows.append(replace(exact[0], beta=ANY, leading=leading))
    return rows, stale


def exact_row(workload: Routine, threads: int, conditions: Conditions, target: int = 0) -> Row:
    """The row for just what a race covers. It has no kernel yet."""
    strided = {matrix.name: matrix.leading for matrix in workload.matrices if matrix.rows > 1}
    leading = tuple(strided.get(slot, ANY) for slot in SLOTS)
    beta = BETAS.index(conditions.beta)
    return Row(workload, None, target, conditions.library, threads, beta, leading, conditions.scattered)
