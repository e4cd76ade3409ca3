"""Showing a campaign as it runs, on standard error: a live table on a terminal, plain lines elsewhere."""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

from tilewright.ir.errors import Error
from tilewright.ir.units import gflops, show_duration, show_seconds
from tilewright.measure.measurement import Measurement
from tilewright.measure.results import Failure
from tilewright.schedules.knobs import Knobs

from .standing import Standing

REDRAW_SECONDS = 0.25
LINE_SECONDS = 5.0
MAX_SUMMARY_LINES = 500
"""With more workloads than this, the closing summary lists only some of those that this run measured."""
BUSY = 0.2
"""If other processes take this share of the core from recent trials, their times are not to be trusted."""
BUSY_WARNING_SECONDS = 300.0


class Progress:
    """It has no thread of its own, so it never draws during a timing. Warnings are shown even if it is `quiet`."""

    def __init__(self, standings: Sequence[Standing], trials: float, deadline: float, quiet: bool = False) -> None:
        self._standings, self._trials, self._deadline, self._quiet = standings, trials, deadline, quiet
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        is_live = self._console.is_interactive and not quiet
        self._live = Live(console=self._console, auto_refresh=False, transient=True) if is_live else None
        self._start = time.monotonic()
        self._shown = self._warned = -math.inf
        self._preempted: deque[float] = deque(maxlen=8)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
        shown = self._standings
        if len(shown) > MAX_SUMMARY_LINES:
            shown = [each for each in shown if each.trials_made][:MAX_SUMMARY_LINES]
        for standing in shown:
            self.tell(self._line(standing))
        if others := len(self._standings) - len(shown):
            self.tell(f"{others} more workloads are not shown")

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def tell(self, message: str) -> None:
        if not self._quiet:
            self.say(message)

    def measured(self, standing: Standing, trial: Measurement) -> None:
        if isinstance(trial.outcome, Failure):
            self.say(
                f"warning: {trial.key.workload}: {trial.outcome.status}: {trial.outcome.detail} [{trial.schedule}]"
            )
        elif trial.outcome:
            self._preempted.append(trial.outcome.preempted)
            self._warn_if_busy()
        self.update(standing)

    def predicted(self, standing: Standing, pick: Knobs | Error | None) -> None:
        if isinstance(pick, Error):
            self.say(f"warning: skipped {standing.key.workload}: {pick}")
        else:
            self.tell(f"{standing.key.workload}: {'predicted, not measured' if pick else 'keeps its measured winner'}")

    def update(self, current: Standing) -> None:
        now = time.monotonic()
        if self._quiet or now - self._shown < (REDRAW_SECONDS if self._live else LINE_SECONDS) or not current.trials:
            return
        self._shown = now
        if self._live:
            self._live.update(self._table(current), refresh=True)
        else:
            self.say(f"[{self._clock()}] {self._line(current)}")

    def _warn_if_busy(self) -> None:
        lost = statistics.median(self._preempted) if len(self._preempted) >= 4 else 0.0
        if lost > BUSY and time.monotonic() - self._warned > BUSY_WARNING_SECONDS:
            self._warned = time.monotonic()
            self.say(
                f"warning: this machine is too busy to measure well: other processes took {lost:.0%} of the "
                "time from recent trials; stop them, or tune later"
            )

    def _cells(self, standing: Standing) -> tuple[str, str, str, str]:
        trials = f"{standing.trials}/{self._trials}" if math.isfinite(self._trials) else str(standing.trials)
        rate = gflops(standing.key.workload.flops, standing.best_seconds)
        return trials, show_seconds(standing.best_seconds), f"{rate:.1f}", f"{standing.gain:.2f}x"

    def _line(self, standing: Standing) -> str:
        trials, best, rate, gain = self._cells(standing)
        head = f"{standing.key.workload}: {trials} {'trial' if trials == '1' else 'trials'}"
        if standing.is_exhausted:
            head += " (all there are)"
        if not math.isfinite(standing.best_seconds):
            return f"{head}, no winner yet"
        return f"{head}, best {best} ({rate} GFLOP/s), {gain} the default"

    def _clock(self) -> str:
        now = time.monotonic()
        left = self._deadline - now
        if (made := sum(each.trials_made for each in self._standings)) >= 4:
            to_do = sum(max(0, self._trials - each.trials) for each in self._standings if not each.is_exhausted)
            left = min(left, to_do * (now - self._start) / made)
        elapsed = show_duration(now - self._start)
        return f"{elapsed}, {show_duration(left)} left" if math.isfinite(left) else elapsed

    def _table(self, current: Standing) -> RenderableType:
        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column("workload", overflow="fold")
        for heading in ("count", "trials", "best", "GFLOP/s", "gain"):
            table.add_column(heading, justify="right", no_wrap=True)
        room = max(1, self._console.height - 4)
        first = max(0, min(self._standings.index(current) - room // 2, len(self._standings) - room))
        for standing in self._standings[first : first + room]:
            cells = (str(standing.key.workload), str(standing.count), *self._cells(standing))
            table.add_row(*cells, style="bold cyan" if standing is current else "")
        count = len(self._standings)
        return Group(
            table,
            f"{count} {'workloads' if count > 1 else 'workload'} on {current.key.setting}; {self._clock()}",
        )
