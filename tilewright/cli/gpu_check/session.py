"""Running checks one after another in a child process, within a budget of time, whatever becomes of each."""

import time
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tilewright.measure.worker import Lost, Worker

from .report import Entry, Finding, Report

SHORTEST_SECONDS = 2.0
"""With less time left than this, a check is not begun."""


class Session:
    """This process never compiles or touches the GPU, so no crash or hang in a check can reach it."""

    def __init__(self, report: Report, seconds: float, show: Callable[[str], None] = print) -> None:
        self._report, self._seconds, self._show = report, seconds, show
        self._start = time.monotonic()
        self._section, self._deadline = "", self._start + seconds
        self._worker: Worker | None = None

    @property
    def seconds_left(self) -> float:
        """In this section."""
        return self._deadline - time.monotonic()

    def begin(self, section: str, until: float) -> None:
        """Start a section that ends when the share `until` of the whole budget is spent.

        Time that one section does not use passes to the next, and one in which every check hangs cannot take it all.
        """
        self._section, self._deadline = section, self._start + until * self._seconds

    def run(self, name: str, limit: float, check: str, *arguments: Any) -> Entry:
        """Run the function `check`, given as `module.function` within this package, for at most `limit` seconds."""
        allowed = min(limit, self.seconds_left)
        if allowed < min(limit, SHORTEST_SECONDS):
            return self.skip(name, "no time was left")
        entry, start = self._add(name, Finding(status="running")), time.monotonic()
        self._worker = self._worker or Worker({})
        self._worker.submit(allowed, _run_check, check, arguments)
        result = self._worker.result()
        if not isinstance(result, Lost):
            entry.finding = result
        elif result.cause == "timeout" and allowed < limit:
            entry.finding = Finding(f"the time ran out after {allowed:.0f} s of it", "not run")
        else:
            entry.finding = Finding(f"{result.cause}: {result.detail}", "FAILED")
        if isinstance(result, Lost) or result.status == "FAILED":
            self.close()  # After a fault on the GPU, every later call in that process would fail too.
        entry.seconds = time.monotonic() - start
        return self._finish(entry)

    def skip(self, name: str, reason: str) -> Entry:
        return self._finish(self._add(name, Finding(reason, "not run")))

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _add(self, name: str, finding: Finding) -> Entry:
        self._report.entries.append(Entry(self._section, name, finding))
        self._report.write()
        return self._report.entries[-1]

    def _finish(self, entry: Entry) -> Entry:
        self._report.write()
        self._show(f"{entry.finding.status:8}{entry.name}  {entry.finding.summary}".rstrip())
        return entry


def _run_check(check: str, arguments: tuple[Any, ...]) -> Finding:
    """The child imports the check itself, so a missing package fails only the checks that need it."""
    module, _, function = check.rpartition(".")
    try:
        finding: Finding = getattr(import_module(f".{module}", __package__), function)(*arguments)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return Finding(f"{type(error).__name__}: {first_line}"[:300], "FAILED", traceback.format_exc())
    return finding
