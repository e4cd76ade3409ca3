"""What a schedule is chosen for."""

import math
from dataclasses import dataclass

from tilewright.ir.arguments import one_of
from tilewright.ir.units import parse_bytes

OBJECTIVES = ("latency", "memory")


@dataclass(frozen=True)
class Goal:
    objective: str = "latency"
    """`memory` asks for the fastest of the schedules that need the least workspace."""
    max_workspace: int | None = None

    @staticmethod
    def resolve(objective: str | None = None, max_workspace: int | str | None = None) -> "Goal":
        cap = None if max_workspace is None else parse_bytes("max_workspace", max_workspace)
        return Goal(one_of("objective", objective or "latency", OBJECTIVES), cap)

    def may_borrow_from(self, other: "Goal") -> bool:
        """Whether a schedule that won under `other` is a fair choice under this goal.

        It is not if `other` is stricter, because a winner under tight limits may be far slower than the default.
        """
        if "memory" in (self.objective, other.objective):
            return self.objective == "memory"
        ours, theirs = (math.inf if goal.max_workspace is None else goal.max_workspace for goal in (self, other))
        return ours <= theirs

    @property
    def flags(self) -> list[str]:
        """The command-line flags that ask for this goal. Defaults are left out."""
        flags = []
        if self.objective != "latency":
            flags.append(f"--objective {self.objective}")
        if self.max_workspace is not None:
            flags.append(f"--max-workspace {self.max_workspace}")
        return flags

    def __str__(self) -> str:
        cap = "" if self.max_workspace is None else f" within {self.max_workspace:,} bytes"
        return self.objective + cap
