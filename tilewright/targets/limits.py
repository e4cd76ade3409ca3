"""How many cores and how much memory this process may really use, and the sizes that hold on every target."""

import os
from collections.abc import Iterator
from pathlib import Path

from tilewright.ir.errors import Error

MAX_THREADS = 256
CACHE_LINE = 64


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores in this process's affinity mask, up to what its control groups' quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, max(1, quota[0] // quota[1]))
    return min(cores, MAX_THREADS)


def usable_memory(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limits)


def require_memory(nbytes: int, purpose: str) -> None:
    if nbytes > (memory := usable_memory()):
        raise Error(
            f"{purpose} needs {nbytes / 2**30:,.1f} GiB of memory and this machine has {memory / 2**30:,.1f} GiB; "
            "split the workload into smaller ones"
        )


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the control groups, of version 1 or 2, whose limits bind this process."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Read the limits in these files. The absence of a limit is spelled `max` or `-1`, and is left out."""
    words = [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
    return [int(word) for word in words if word.isdigit()]
