"""Refusing or recording a workload that has no tuned schedule, as `strict` and `record_misses` ask."""

import os
from pathlib import Path

from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error, MissError

from .lookup import Choice


def refuse_miss(choice: Choice, others: int = 0) -> None:
    if choice.is_miss:
        whole = f", or tune the whole model, in which {others} more miss" if others > 0 else ""
        raise MissError(
            f"strict: no tuned schedule for {choice.key.workload} on {choice.key.setting}: {choice.reason}; "
            f"run `{choice.tune_command}`{whole}"
        )


def record_miss(choice: Choice, path: Path) -> None:
    """Append a missed workload to a shape list. One short write to an appended file is atomic."""
    if choice.is_miss and not isinstance(choice.key.workload, Custom):  # A kernel's spec cannot be tuned.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b", buffering=0) as file:
                is_open_line = (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n"
                line = f"{choice.key.workload}  # missed with {choice.key.setting.flags}\n"
                file.write((f"\n{line}" if is_open_line else line).encode())
        except OSError as error:
            raise Error(f"cannot record a miss in {path}: {error.strerror}") from None
