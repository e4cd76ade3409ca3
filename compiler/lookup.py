"""Choosing a workload's schedule from the tuning database."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.registry import backend_for
from ..database.records import Record, key_columns, read_schedule, to_json
from ..database.store import Store
from ..ir.errors import Error, MissError, ScheduleError
from ..ir.expr import ACTIVATIONS
from ..schedules.key import Key
from ..schedules.schedule import Schedule


@dataclass(frozen=True)
class Choice:
    key: Key
    schedule: Schedule
    origin: str
    """`tuned` for the exact winner, `borrowed` for a close relative's, or `default`."""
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
    """The exact winner; else one from the other cache mode or another epilogue; else the default."""
    setting = key.setting
    space = backend_for(setting.target).space(key.workload, setting.target, setting.threads)
    relatives = [
        str(replace(key.workload, bias=bias, activation=activation))
        for bias in (False, True)
        for activation in (None, *ACTIVATIONS)
    ]
    rows = store.select(
        """SELECT * FROM winners WHERE workload IN (SELECT value FROM json_each(:relatives))
            AND objective = 'latency' AND max_workspace IS NULL
            ORDER BY workload != :workload, cache != :cache, workload""",
        key_columns(key) | {"relatives": to_json(relatives)},
    )
    reason = _why_missing(store.path, key, rows)
    for row in rows:
        if (row["target"], row["threads"]) != (setting.target.name, setting.threads):
            continue
        is_exact = key_columns(key).items() <= row.items()
        try:
            schedule = space.plan(read_schedule(row["schedule"])).schedule
        except ScheduleError as error:
            reason = f"its stored winner cannot be used: {error}" if is_exact else reason
            continue
        return Choice(key, schedule, "tuned" if is_exact else "borrowed", store.path, row, "" if is_exact else reason)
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
    others = [
        f"{row['target']} with threads={row['threads']}, cache={row['cache']}"
        for row in rows
        if row["workload"] == str(key.workload)
    ]
    return f"{path} has it only for {'; '.join(others[:4])}" if others else f"it is not in {path}"
