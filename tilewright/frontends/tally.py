"""The workloads that some sources name, and how often."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilewright.ir.allowance import EXACT, Allowance
from tilewright.ir.errors import Error
from tilewright.ir.graph import Graph
from tilewright.ir.workload import Workload

from .models import ModelSource

MAX_WORKLOADS = 100_000
MAX_NAMES, MAX_NAME = 4, 200
MAX_REASONS = 50
"""With these limits, a log of any length is read in bounded memory."""


class Missed(NamedTuple):
    target: str
    threads: int
    cache: str
    objective: str | None
    max_workspace: str | None


class SkippedError(Exception):
    """A well-formed call that is no workload of ours. The message says what it is."""


class TooManyError(Error):
    pass


@dataclass
class Tally:
    counts: Counter[Workload] = field(default_factory=Counter)
    """In the order of first mention."""
    skipped: Counter[str] = field(default_factory=Counter)
    """What was left out, by reason."""

    names: dict[Workload, list[str]] = field(default_factory=dict)
    """The first few names that users gave each workload."""

    missed_with: dict[Workload, set[Missed]] = field(default_factory=dict)
    """The setting of each recorded miss."""

    models: list[tuple[ModelSource, Graph]] = field(default_factory=list)
    """With their graphs after the passes."""

    def add_model(self, source: ModelSource, graph: Graph) -> None:
        self.models.append((source, graph))
        for node in graph.steps:
            assert node.workload
            self.add(node.workload, 1, Path(source.name).name)

    def add(self, workload: Workload, count: int = 1, *names: str) -> None:
        self.counts[workload] += count
        for name in filter(None, names):
            known = self.names.setdefault(workload, [])
            if name[:MAX_NAME] not in known and len(known) < MAX_NAMES:
                known.append(name[:MAX_NAME])
        if len(self.counts) > MAX_WORKLOADS:
            raise TooManyError(f"the sources name over {MAX_WORKLOADS:,} distinct workloads; split them")

    def skip(self, reason: str, count: int = 1) -> None:
        is_listed = reason in self.skipped or len(self.skipped) < MAX_REASONS
        self.skipped[reason if is_listed else "for other reasons"] += count

    def include(self, other: "Tally", allowance: Allowance = EXACT) -> None:
        for workload, count in other.counts.items():
            self.add(allowance.workload(workload), count, *other.names.get(workload, ()))
        for workload, settings in other.missed_with.items():
            self.missed_with.setdefault(allowance.workload(workload), set()).update(settings)
        self.skipped.update(other.skipped)

    def name(self, workload: Workload) -> str:
        return ", ".join(self.names.get(workload, ()))

    def notes(self) -> list[str]:
        return [f"skipped ({count}x): {reason}" for reason, count in self.skipped.items()]
