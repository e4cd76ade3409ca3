"""Choosing a workload's schedule from the tuning database."""

import contextlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from tilewright.backends.registry import space_for
from tilewright.database.records import Record, goal_columns, key_columns, read_knobs, to_json
from tilewright.database.store import KEY_OF, Store
from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error, MissError, ScheduleError
from tilewright.ir.units import gflops, show_seconds
from tilewright.schedules.algorithms.plans import BLAS
from tilewright.schedules.goal import Goal
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs


@dataclass(frozen=True)
class Choice:
    key: Key
    schedule: Knobs
    origin: str
    """`tuned` for the exact winner, `borrowed` for a close relative's, `predicted` or `default`."""
    database: Path
    record: Record | None = None
    reason: str = ""
    """Why there is no exact winner."""

    @property
    def is_miss(self) -> bool:
        return self.origin != "tuned"

    @property
    def calls_library(self) -> bool:
        return self.schedule.knobs().get("algorithm") == BLAS

    @property
    def explanation(self) -> str:
        record = self.record
        if record is None:
            return f"miss, so the default schedule: {self.reason}"
        if self.origin == "predicted":
            return f"miss, so predicted by the cost model and never measured: {self.reason}"
        if self.is_miss:
            return f"miss, so borrowed from {record['workload']} ({record['cache']} cache): {self.reason}"
        if record["model"]:
            return f"hit, chosen by timing this whole model, in {self.database} on {record['created'][:10]}"
        seconds = record["seconds"]
        speed = f", {show_seconds(seconds)} ({gflops(self.key.workload.flops, seconds):.1f} GFLOP/s)" if seconds else ""
        return f"hit, tuned in {self.database} on {record['created'][:10]}{speed}"

    @property
    def tune_command(self) -> str:
        workload, database = shlex.quote(str(self.key.workload)), shlex.quote(str(self.database))
        workload = "FILE.py:NAME --shape ..." if isinstance(self.key.workload, Custom) else workload
        return f"tilewright tune {workload} {self.key.setting.flags} --db {database}"


def look_up(store: Store, key: Key, model: str = "") -> Choice:
    """A model's own override, by its graph's digest, unless the workload has had a new winner since."""
    choice = _look_up(store, key)
    overrides = (
        store.select(
            f"""SELECT * FROM overrides WHERE key = {KEY_OF} AND model = :model AND created > :since
            AND objective = :objective AND max_workspace IS :max_workspace ORDER BY created DESC, id LIMIT 1""",
            key_columns(key)
            | goal_columns(key)
            | {"model": model, "since": choice.record["created"] if choice.record and not choice.is_miss else ""},
        )
        if model
        else []
    )
    with contextlib.suppress(ScheduleError):
        for row in overrides:
            if (schedule := space_for(key).read(read_knobs(row["schedule"]))) != choice.schedule:
                return Choice(key, schedule, "tuned", store.path, row)
    return choice


def _look_up(store: Store, key: Key) -> Choice:
    """The exact winner; else one for another goal, cache mode or epilogue; else a prediction; else the default."""
    setting, space, exact = key.setting, space_for(key), key_columns(key) | goal_columns(key)
    relatives = list(map(str, key.workload.relatives()))
    rows = store.select(
        """SELECT * FROM keys CROSS JOIN contenders USING (key)
            WHERE workload IN (SELECT value FROM json_each(:relatives))
            ORDER BY ratio IS NULL, workload != :workload, cache != :cache,
                objective != :objective OR max_workspace IS NOT :max_workspace,
                workload, anchor_version DESC, ratio, id""",
        exact | {"relatives": to_json(relatives)},
    )
    reason = _why_missing(store.path, key, rows)
    tighter = []
    for row in rows:
        is_exact, is_measured = exact.items() <= row.items(), row["ratio"] is not None
        is_here = (row["target"], row["threads"]) == (setting.target.name, setting.threads)
        if not is_here:
            continue
        try:
            schedule = space.read(read_knobs(row["schedule"]))
        except ScheduleError as error:
            reason = f"its stored winner cannot be used: {error}" if is_exact else reason
            continue
        if is_exact and is_measured:
            return Choice(key, schedule, "tuned", store.path, row)
        choice = Choice(key, schedule, "borrowed" if is_measured else "predicted", store.path, row, reason)
        if setting.goal.may_borrow_from(Goal(row["objective"], row["max_workspace"])):
            if is_measured:
                return choice
            break
        if is_measured:
            tighter.append((choice, row["workspace_bytes"] if row["objective"] == "memory" else row["max_workspace"]))
    else:
        choice = Choice(key, space.default, "default", store.path, None, reason)
    # A winner under a tighter cap has met the likes of this choice only if that fits the cap too.
    needed = space.plan(choice.schedule).workspace_bytes
    return next((winner for winner, cap in tighter if needed <= (cap or 0)), choice)


def refuse_miss(choice: Choice, others: int = 0) -> None:
    if choice.is_miss:
        raise MissError(
            f"strict: no tuned schedule for {choice.key.workload} on {choice.key.setting}: {choice.reason}; "
            f"run `{choice.tune_command}`" + f", or tune the whole model, in which {others} more miss" * (others > 0)
        )


def record_miss(choice: Choice, path: Path) -> None:
    """Append a missed workload to a shape list. One short write to an appended file is atomic."""
    if choice.is_miss and not isinstance(choice.key.workload, Custom):  # Its spec is no source.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b", buffering=0) as file:
                is_open_line = (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n"
                line = f"{choice.key.workload}  # missed with {choice.key.setting.flags}\n"
                file.write((f"\n{line}" if is_open_line else line).encode())
        except OSError as error:
            raise Error(f"cannot record a miss in {path}: {error.strerror}") from None


def _why_missing(path: Path, key: Key, rows: list[Record]) -> str:
    if not path.exists():
        return f"there is no database at {path}"
    own = [row for row in rows if row["workload"] == str(key.workload)]
    others = dict.fromkeys(
        f"{row['target']} with threads={row['threads']}, cache={row['cache']}"
        + (f", for {goal}" if (goal := Goal(row["objective"], row["max_workspace"])) != key.setting.goal else "")
        for row in own
        if row["ratio"] is not None
    )
    if others:
        return f"{path} has it only for {'; '.join(list(others)[:4])}"
    return f"{path} has only a prediction for it" if own else f"it is not in {path}"
