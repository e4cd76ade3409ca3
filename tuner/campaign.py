"""A campaign: one budget, spent in turns on the workloads where it is expected to save the most time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..database.records import new_record, this_machine
from ..database.store import Store
from ..measure.runner import OutOfTimeError, Runner
from .progress import Progress
from .standing import Standing
from .task import Task

TURN_TRIALS = 32
SHORTEST_TURN = 0.5
"""Seconds of search that are worth starting a turn for."""


@dataclass(frozen=True)
class Budget:
    trials: float
    """For each workload, stored ones included."""
    deadline: float
    """On the clock of `time.monotonic`."""


@dataclass
class Campaign:
    standings: Sequence[Standing]
    store: Store
    runner: Runner
    progress: Progress
    budget: Budget
    strategy: str = "guided"
    seed: int = 0

    def run(self) -> None:
        with self.store.writing():
            self.store.add_machine(this_machine())
            self.store.add("uses", (new_record(s.key) | {"count": s.count, "name": s.name} for s in self.standings))
        try:
            self._begin()
            candidates = list(self.standings)
            while candidates := [each for each in candidates if self._is_open(each)]:
                standing = max(candidates, key=expected_saving)
                if not self._take_turn(standing, rivals=len(candidates)):
                    candidates.remove(standing)
        except OutOfTimeError:
            pass

    def _begin(self) -> None:
        """Give every workload a winner, the heaviest first. Then finish the races that a stop cut off."""
        for standing in sorted(self.standings, key=lambda each: -each.count * each.key.workload.flops):
            self._task(standing).begin()
        for standing in self.standings:
            if standing.trials > 1 and not self._is_open(standing) and (task := self._task(standing)).has_challenger():
                task.confirm()

    def _is_open(self, standing: Standing) -> bool:
        return standing.trials < self.budget.trials and not standing.is_exhausted

    def _take_turn(self, standing: Standing, rivals: int) -> bool:
        """Search for a while, and race what was found. False if there is no time left for both."""
        start, task = time.monotonic(), self._task(standing)
        spare = self.budget.deadline - start - task.race_seconds()
        if spare < SHORTEST_TURN:
            return False
        # Under a tight budget turns are short, so that others get theirs, but not so short that races take it all.
        seconds = min(spare, max(2 * task.race_seconds(), spare / rivals))
        trials = max(TURN_TRIALS, min(standing.trials, 4 * TURN_TRIALS))
        if spare - seconds < SHORTEST_TURN + task.race_seconds() and spare < 4 * task.race_seconds():
            seconds, trials = spare, 1 << 30  # No other turn would fit after this one.
        task.explore(
            int(min(self.budget.trials, (standing.trials + trials) // TURN_TRIALS * TURN_TRIALS)), start + seconds
        )
        if task.has_challenger():
            task.confirm()
        standing.seconds_spent += time.monotonic() - start
        self.progress.update(standing)
        return True

    def _task(self, standing: Standing) -> Task:
        if time.monotonic() > self.budget.deadline:
            raise OutOfTimeError
        task = Task(standing, self.store, self.runner, self.strategy, self.seed, self.progress.measured)
        self.progress.update(standing)
        return task


def expected_saving(standing: Standing) -> float:
    """The count-weighted time that one more second of search on this workload is expected to save.

    The share that a trial gains falls with the trials made so far, and with those made since the last gain.
    """
    if not math.isfinite(standing.winner_seconds):
        return math.inf if standing.trials < TURN_TRIALS else 0.0
    share = 1 / ((standing.trials + TURN_TRIALS) * (standing.trials - standing.last_gain_at + TURN_TRIALS))
    guess = 0.15 + 8 * standing.winner_seconds
    seconds_a_trial = (standing.seconds_spent + guess) / (standing.trials_made + 1)
    return standing.count * standing.winner_seconds * share / max(seconds_a_trial, guess / 2)
