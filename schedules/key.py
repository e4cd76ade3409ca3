"""The key under which the tuner stores a schedule and the compiler looks for one."""

from dataclasses import dataclass

from ..ir.arguments import one_of, whole_number
from ..ir.workload import Workload
from ..targets.host import resolve_target
from ..targets.limits import MAX_THREADS, usable_cores
from ..targets.target import Target

CACHE_MODES = ("hot", "cold")


@dataclass(frozen=True)
class Setting:
    """The conditions under which a workload runs."""

    target: Target
    threads: int
    cache: str = "hot"
    """`cold` if the weights come from memory on every call."""

    @staticmethod
    def resolve(target: str | None = None, threads: int | None = None, cache: str | None = None) -> "Setting":
        """Check what a user asked for, and fill in the defaults."""
        threads = usable_cores() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
        return Setting(resolve_target(target or "host"), threads, one_of("cache", cache or "hot", CACHE_MODES))

    @property
    def flags(self) -> str:
        return f"--target {self.target} --threads {self.threads} --cache {self.cache}"

    def __str__(self) -> str:
        return f"{self.target}, {self.threads} thread{'s' * (self.threads > 1)}, {self.cache} cache"


@dataclass(frozen=True)
class Key:
    workload: Workload
    setting: Setting
