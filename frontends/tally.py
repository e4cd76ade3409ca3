"""The workloads that a set of sources names, and how often."""

from collections import Counter
from dataclasses import dataclass, field

from ..ir.workload import Workload


@dataclass
class Tally:
    counts: Counter[Workload] = field(default_factory=Counter)
    """In the order of first mention."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Calls that are no workload of ours, by reason."""

    def notes(self) -> list[str]:
        return [f"skipped {reason} ({count} call{'s' * (count > 1)})" for reason, count in self.skipped.items()]
