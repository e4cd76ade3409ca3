"""Running a program with the recorder in it."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.database.files import PathLike
from tilewright.ir.files import write_file
from tilewright.ir.units import show_seconds
from tilewright.targets.host import host_target

from .launch import Launcher, command_words, preloadable, writable_path
from .ledger import Ledger, read_ledger
from .libraries import interposable, recording_library
from .recorder import LEDGER_BYTES, LEDGER_VARIABLE

SHOWN_ROWS = 10


@dataclass(frozen=True)
class Recording:
    returncode: int
    """Negative if a signal ended the program."""
    calls: list[dict[str, Any]]
    """The lines of the call record."""
    seconds: float
    blas_seconds: float
    summary: str


def record_program(launcher: Launcher, command: Sequence[PathLike], output: PathLike) -> Recording:
    words, path = command_words(command), writable_path(output)
    with preloadable(recording_library(interposable(host_target()))) as preload:
        ledger_path = preload.shared_file(LEDGER_BYTES)
        start = time.monotonic()
        status = launcher.run(words, preload.added_to(launcher.environment()) | {LEDGER_VARIABLE: str(ledger_path)})
        seconds = time.monotonic() - start
        ledger = read_ledger(ledger_path.read_bytes())
    calls = [call.as_json() for call in ledger.calls]
    write_file(path, "".join(json.dumps(call) + "\n" for call in calls).encode())
    return Recording(status, calls, seconds, ledger.busy_seconds, _summary(ledger, seconds))


def _summary(ledger: Ledger, wall_seconds: float) -> str:
    """Time by routine and shape, and then BLAS's share of the run."""
    if not ledger.calls:
        return (
            "no BLAS calls were seen; they are not if BLAS is linked statically, "
            "or if the program runs with a cleared environment"
        )
    counts: Counter[tuple[str, str]] = Counter()
    seconds: dict[tuple[str, str], float] = {}
    for call in ledger.calls:
        kind = call.routine, call.shape
        counts[kind] += call.count
        seconds[kind] = seconds.get(kind, 0) + call.seconds
    total = sum(seconds.values()) or 1.0
    kinds = sorted(seconds, key=lambda kind: -seconds[kind])
    rows = [(*kind, counts[kind], seconds[kind]) for kind in kinds[:SHOWN_ROWS]]
    if rest := kinds[SHOWN_ROWS:]:
        rows.append(("", f"{len(rest):,} more", sum(counts[x] for x in rest), sum(seconds[x] for x in rest)))
    cells = [("routine", "shape", "calls", "time", "of BLAS")]
    cells += [(name, shape, f"{n:,}", show_seconds(time), f"{time / total:.1%}") for name, shape, n, time in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.ljust, str.ljust, str.rjust, str.rjust, str.rjust]
    lines = ["  ".join(align(x, width) for align, x, width in zip(aligns, row, widths, strict=True)) for row in cells]
    tunable = sum(call.seconds for call in ledger.calls if call.workload) / total
    share = f"{min(ledger.busy_seconds / wall_seconds, 1):.0%} of the run's {show_seconds(wall_seconds)}"
    return "\n".join([*lines, f"BLAS took {share}, and {tunable:.0%} of its time was in calls that can be tuned"])
