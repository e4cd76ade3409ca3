"""The key under which the tuner stores a schedule and the compiler looks for one."""

from dataclasses import dataclass, field

from tilewright.ir.arguments import one_of, whole_number
from tilewright.ir.workload import Workload
from tilewright.targets.limits import MAX_THREADS, usable_cores
from tilewright.targets.lookup import resolve_target
from tilewright.targets.target import CpuTarget, Target

from .goal import Goal

CACHE_MODES = ("hot", "cold")


@dataclass(frozen=True)
class Setting:
    """The conditions under which a workload runs.

    Settings that differ only in their goal share their trials, but each has its own winner.
    """

    target: Target
    threads: int
    cache: str = "hot"
    """This is `cold` if the weights come from main memory on every call, and `hot` if they stay in the caches."""
    goal: Goal = field(default_factory=Goal)

    @staticmethod
    def resolve(
        target: Target | str | None = None,
        threads: int | None = None,
        cache: str | None = None,
        objective: str | None = None,
        max_workspace: int | str | None = None,
    ) -> "Setting":
        """Check what a user asked for, and fill in the defaults."""
        threads = usable_cores() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
        cache = one_of("cache", cache or "hot", CACHE_MODES)
        resolved = target if isinstance(target, Target) else resolve_target(target or "host")
        if not isinstance(resolved, CpuTarget):
            threads = 1  # This counts the host's threads. A device's threads are chosen by its schedules.
        return Setting(resolved, threads, cache, Goal.resolve(objective, max_workspace))

    @property
    def flags(self) -> str:
        return " ".join([f"--target {self.target} --threads {self.threads} --cache {self.cache}", *self.goal.flags])

    @property
    def machine(self) -> str:
        if not isinstance(self.target, CpuTarget):
            return self.target.name
        noun = "threads" if self.threads > 1 else "thread"
        return f"{self.target.name}, {self.threads} {noun}"

    def __str__(self) -> str:
        goal = f", for {self.goal}" if self.goal.flags else ""
        return f"{self.machine}, {self.cache} cache{goal}"


@dataclass(frozen=True)
class Key:
    workload: Workload
    setting: Setting
