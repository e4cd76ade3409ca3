"""Noticing that other work took a benchmark's cores, from the counters that Linux keeps.

Contestants suffer unequally from that: a library whose threads spin for each other can lose a factor of ten.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

MAX_SHARE_TO_PROCESSES = 0.1
MAX_SHARE_TO_HOST = 0.25
"""A virtual machine loses a few percent to its host even when both are quiet, since waking a core counts."""
RESOLUTION = 0.02
"""`/proc/stat` counts in hundredths of a second, so a loss of fewer seconds than this proves nothing."""


@dataclass(frozen=True)
class Counters:
    """Seconds since some fixed time, added up over the cores that this process may use."""

    clock: float
    cores: int
    idle: float
    stolen: float
    """While a virtual machine's host ran something else."""
    own: float
    """This process's processor time, in all its threads."""
    waits: Mapping[str, float]
    """For each thread of this process, how long it was ready to run but had no core."""


def read_counters(proc: Path = Path("/proc")) -> Counters | None:
    """None on a system that does not keep them."""
    try:
        rows = [line.split() for line in (proc / "stat").read_text().splitlines() if line.startswith("cpu")]
        threads = list((proc / "self/task").iterdir())
    except OSError:
        return None
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    # The columns of a core are user, nice, system, idle, iowait, irq, softirq and steal.
    cores = [[int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in row[1:]] for row in rows if row[0] in ours]
    idle, stolen = sum(core[3] + core[4] for core in cores), sum(core[7] for core in cores)
    waits = {}
    for thread in threads:
        with contextlib.suppress(OSError):  # The thread may have ended, or the kernel may keep no such file.
            waits[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return Counters(time.perf_counter(), len(cores), idle, stolen, time.process_time(), waits)


def disturbance(before: Counters | None, after: Counters | None, threads: int) -> str | None:
    """What disturbed a benchmark on so many threads between two readings, if anything did."""
    if not before or not after or not after.cores:
        return None
    seconds, own = after.clock - before.clock, after.own - before.own
    stolen = after.stolen - before.stolen
    others = after.cores * seconds - (after.idle - before.idle) - stolen - own
    if after.waits:
        waited = sum(max(0.0, wait - before.waits.get(thread, 0.0)) for thread, wait in after.waits.items())
    else:
        waited = others - max(0, after.cores - threads) * seconds  # What did not fit on the spare cores.

    # Neither count is enough alone. Other processes may have run on spare cores, and our threads may have waited for
    # each other, as when a peer's threads spin on into the next contestant's turn.
    lost = min(others, waited)
    if lost > max(RESOLUTION, MAX_SHARE_TO_PROCESSES * threads * seconds):
        return f"other processes took {min(1, lost / (threads * seconds)):.0%} of its cores' time"
    # Steal is counted for each core, so it is set against all that ran on them.
    wanted = stolen + own + max(0.0, others)
    if stolen > max(RESOLUTION * after.cores, MAX_SHARE_TO_HOST * wanted):
        return f"the virtual machine's host took {stolen / wanted:.0%} of its cores' time"
    return None
