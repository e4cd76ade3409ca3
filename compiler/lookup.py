"""Choosing a workload's schedule from the tuning database."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from ..backends.registry import space_for
from ..database.records import Record, goal_columns, key_columns, read_knobs, to_json
from ..database.store import Store
from ..ir.errors import Error, MissError, ScheduleError
from ..schedules.goal import Goal
from ..schedules.key import Key
from ..schedules.knobs import Knobs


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
    def tune_command(self) -> str:
        return f"tilewright tune {self.key.workload} {self.key.setting.flags} --db {shlex.quote(str(self.database))}"


def look_up(store: Store, key: Key) -> Choice:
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
    for row in rows:
        is_exact, is_measured = exact.items() <= row.items(), row["ratio"] is not None
        is_here = (row["target"], row["threads"]) == (setting.target.name, setting.threads)
        if not is_here or not setting.goal.may_borrow_from(Goal(row["objective"], row["max_workspace"])):
            continue
        try:
            schedule = space.read(read_knobs(row["schedule"]))
        except ScheduleError as error:
            reason = f"its stored winner cannot be used: {error}" if is_exact else reason
            continue
        if is_exact and is_measured:
            return Choice(key, schedule, "tuned", store.path, row)
        return Choice(key, schedule, "borrowed" if is_measured else "predicted", store.path, row, reason)
    return Choice(key, space.default, "default", store.path, None, reason)


def refuse_miss(choice: Choice) -> None:
    if choice.is_miss:
        raise MissError(
            f"strict: no tuned schedule for {choice.key.workload} on {choice.key.setting}: {choice.reason}; "
            f"run `{choice.tune_command}`"
        )


def record_miss(choice: Choice, path: Path) -> None:
    """Append a missed workload to a shape list. One short write to an appended file is atomic."""
    if choice.is_miss:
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
