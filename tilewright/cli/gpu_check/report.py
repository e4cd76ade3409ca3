"""The report of a GPU check. It is written anew after every step, so a run that is cut off leaves all that it found."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Status = Literal["passed", "FAILED", "not run", "running"]


@dataclass(frozen=True)
class Finding:
    """What one check gives."""

    summary: str = ""
    status: Status = "passed"
    details: str = ""
    """A failure's whole story, such as its traceback."""
    value: object = None
    """What later checks need to know."""


@dataclass
class Entry:
    section: str
    name: str
    finding: Finding
    seconds: float = 0.0


@dataclass
class Report:
    path: Path
    entries: list[Entry] = field(default_factory=list)
    is_finished: bool = False

    @property
    def failures(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.finding.status == "FAILED"]

    @property
    def verdict(self) -> str:
        counts = Counter(entry.finding.status for entry in self.entries)
        tally = f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['not run']} not run."
        return tally if self.is_finished else f"The check has not finished. So far {tally}"

    def write(self) -> None:
        self.path.write_text("".join(f"{line}\n" for line in self._lines()), encoding="utf-8")

    def _lines(self) -> Iterator[str]:
        yield from ("# GPU check", "", self.verdict)
        for section in dict.fromkeys(entry.section for entry in self.entries):
            yield from ("", f"## {section}", "", "| Check | Result | Seconds | Finding |", "|---|---|---|---|")
            for entry in self.entries:
                if entry.section == section:
                    yield _row([f"`{entry.name}`", entry.finding.status, f"{entry.seconds:.1f}", entry.finding.summary])
        explained = [entry for entry in self.failures if entry.finding.details]
        if explained:
            yield from ("", "## Failures in detail")
        for entry in explained:
            yield from ("", f"{entry.section}, `{entry.name}`:", "")
            yield from (f"    {line}" for line in entry.finding.details.splitlines())


def _row(cells: Sequence[str]) -> str:
    escaped = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"
