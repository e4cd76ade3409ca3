"""The workloads that some sources name, how often each is called, and what was left out."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilewright.ir.allowance import EXACT, Allowance
from tilewright.ir.errors import Error
from tilewright.ir.graph import Graph
from tilewright.ir.sizes import typical
from tilewright.ir.workload import Workload

from .models import ModelSource
from .recorded import RecordedCall

# These limits bound the memory that reading takes, however long a log is.
MAX_WORKLOADS = 100_000
MAX_NAMES = 4
MAX_NAME_LENGTH = 200
MAX_REASONS = 50


class Missed(NamedTuple):
    """The setting under which the compiler looked a workload up and found no winner."""

    target: str
    threads: int
    cache: str
    objective: str | None
    max_workspace: str | None


class SkippedError(Exception):
    """A well-formed call that no workload can express. The message says what the call is."""


class TooManyError(Error):
    pass


@dataclass
class Tally:
    counts: Counter[Workload] = field(default_factory=Counter)
    """The number of calls of each workload, in the order of first mention."""

    stated: set[Workload] = field(default_factory=set)
    """The workloads whose count comes from a log, a list or a model. A bare spec or a suite states no count."""

    seconds: defaultdict[Workload, float] = field(default_factory=lambda: defaultdict(float))
    """The time that logs report for all the calls of each workload."""

    names: dict[Workload, list[str]] = field(default_factory=dict)
    """The first few names that users gave each workload."""

    missed_with: dict[Workload, set[Missed]] = field(default_factory=dict)
    """The settings of each workload that comes from a file of recorded misses."""

    recorded: dict[Workload, list[RecordedCall]] = field(default_factory=dict)
    """The calls of each workload that comes from a call record, with their libraries and threads."""

    models: list[tuple[ModelSource, Graph]] = field(default_factory=list)
    """Each model, with the graph whose steps were counted."""

    skipped: Counter[str] = field(default_factory=Counter)
    """The number of calls or rows that were left out, by reason."""

    skipped_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The time that logs report for the calls that were left out, by reason."""

    def add(self, workload: Workload, count: int | None = None, *names: str, seconds: float | None = None) -> None:
        """Count calls of a workload. With no `count`, it is one call and the count is not taken as stated."""
        self.counts[workload] += 1 if count is None else count
        if count is not None:
            self.stated.add(workload)
        if seconds is not None:
            self.seconds[workload] += seconds
        self._add_names(workload, *names)
        check_workload_count(len(self.counts))

    def add_model(self, source: ModelSource, graph: Graph) -> None:
        self.models.append((source, graph))
        for node in graph.steps:
            assert node.workload
            self.add(node.workload, max(1, typical(graph.runs(node))), Path(source.name).name)

    def add_recorded(self, call: RecordedCall) -> None:
        if call.workload is None:
            self.skip(f"{call.routine[:MAX_NAME_LENGTH]}: {call.reason[:MAX_NAME_LENGTH]}", call.count, call.seconds)
        else:
            self.add(call.workload, call.count * max(call.scattered, 1), seconds=call.seconds)
            self.recorded.setdefault(call.workload, []).append(call)

    def skip(self, reason: str, count: int = 1, seconds: float | None = None) -> None:
        if reason not in self.skipped and len(self.skipped) >= MAX_REASONS:
            reason = "for other reasons"
        self.skipped[reason] += count
        if seconds is not None:
            self.skipped_seconds[reason] += seconds

    def skip_workload(self, workload: Workload, reason: str) -> None:
        """Report a counted workload as skipped, with its calls and its logged time. It stays in `counts`."""
        self.skip(reason, self.counts[workload], self.seconds.pop(workload, None))

    def include(self, other: "Tally", allowance: Allowance = EXACT) -> None:
        """Add all of another tally, whose workloads are given the options that `allowance` allows."""
        for original, count in other.counts.items():
            workload = allowance.workload(original)
            self.counts[workload] += count
            self._add_names(workload, *other.names.get(original, ()))
            if original in other.stated:
                self.stated.add(workload)
            if original in other.seconds:
                self.seconds[workload] += other.seconds[original]
        check_workload_count(len(self.counts))
        for original, settings in other.missed_with.items():
            self.missed_with.setdefault(allowance.workload(original), set()).update(settings)
        for original, calls in other.recorded.items():
            self.recorded.setdefault(allowance.workload(original), []).extend(calls)
        for reason, count in other.skipped.items():
            self.skip(reason, count, other.skipped_seconds.get(reason))

    def recorded_threads(self, workload: Workload) -> list[int]:
        """The numbers of threads with which a recorded program's library ran a workload, fewest first."""
        return sorted({call.threads for call in self.recorded.get(workload, ())})

    def name(self, workload: Workload) -> str:
        return ", ".join(self.names.get(workload, ()))

    def notes(self) -> list[str]:
        """One line for each reason for skipping, with its count and, where logs give times, its share of them."""
        logged = sum(self.seconds.values()) + sum(self.skipped_seconds.values())
        notes = []
        for reason, count in self.skipped.items():
            note = f"skipped ({count}x): {reason}"
            if logged and reason in self.skipped_seconds:
                note += f" ({self.skipped_seconds[reason] / logged:.1%} of the logged time)"
            notes.append(note)
        return notes

    def _add_names(self, workload: Workload, *names: str) -> None:
        for name in filter(None, names):
            known = self.names.setdefault(workload, [])
            shortened = name[:MAX_NAME_LENGTH]
            if shortened not in known and len(known) < MAX_NAMES:
                known.append(shortened)


def check_workload_count(count: int) -> None:
    if count > MAX_WORKLOADS:
        raise TooManyError(f"the sources name over {MAX_WORKLOADS:,} distinct workloads; split them")
