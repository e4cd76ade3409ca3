"""A campaign: one budget, spent in turns on the workloads where it is expected to save the most time."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.database.records import new_record
from tilewright.database.store import Store
from tilewright.measure.measurement import this_machine
from tilewright.measure.runner import OutOfTimeError, Runner

from .experience import Experience
from .progress import Progress
from .standing import Standing
from .task import Task

TURN_TRIALS = 32
GRACE_SECONDS = 1.2
"""How long after the deadline a job may still finish. Abandoning a race would waste its whole turn."""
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
    experience: Experience
    progress: Progress
    budget: Budget
    strategy: str = "guided"
    seed: int = 0

    def run(self) -> None:
        self.runner.deadline = self.budget.deadline + GRACE_SECONDS
        with self.store.writing():
            self.store.add_machine(this_machine())
            self.store.add("uses", (new_record(s.key) | {"count": s.count, "name": s.name} for s in self.standings))
        with contextlib.suppress(OutOfTimeError):
            self._spend()
        if missing := sum(not math.isfinite(standing.winner_seconds) for standing in self.standings):
            self.progress.say(f"warning: {missing} of {len(self.standings)} workloads have no winner yet")

    def _spend(self) -> None:
        self._begin()
        candidates = list(self.standings)
        while candidates := [each for each in candidates if self._is_open(each)]:
            standing = max(candidates, key=expected_saving)
            if not self._take_turn(standing, rivals=len(candidates)):
                candidates.remove(standing)
        self._use_the_rest()

    def _begin(self) -> None:
        """Give every workload a winner, the heaviest first. Then finish the races that a stop cut off."""
        for standing in sorted(self.standings, key=lambda each: -each.count * each.key.workload.flops):
            self._task(standing).begin()
        for standing in self.standings:
            if standing.trials > 1 and not self._is_open(standing):
                self._task(standing).confirm()

    def _is_open(self, standing: Standing) -> bool:
        return standing.trials < self.budget.trials and not standing.is_exhausted

    def _take_turn(self, standing: Standing, rivals: int) -> bool:
        """Search for a while, and race what was found. False if there is no time left for both."""
        start, task = time.monotonic(), self._task(standing)
        race = task.referee.race_seconds()
        spare = self.budget.deadline - start - race
        if spare < SHORTEST_TURN:
            return False
        if spare < 3 * race:  # No other turn would fit after this one.
            task.explore(self.budget.trials, start + spare)
        else:
            # Turns grow with the trials made, since gains, and so the need for races, become rare.
            goal = standing.trials + min(max(standing.trials, TURN_TRIALS), 4 * TURN_TRIALS)
            # Under a tight budget they are short, so that others get theirs, but races must not take it all.
            task.explore(min(self.budget.trials, goal - goal % TURN_TRIALS), start + max(2 * race, spare / rivals))
        task.confirm()
        standing.seconds_spent += time.monotonic() - start
        self.progress.update(standing)
        return True

    def _use_the_rest(self) -> None:
        """With long kernels, seconds may be left in which trials fit and a race does not. The next run races them."""
        standing = max(filter(self._is_open, self.standings), key=expected_saving, default=None)
        if standing and self.budget.deadline - time.monotonic() > 2 * GRACE_SECONDS:
            task = self._task(standing)
            task.explore(self.budget.trials, self.budget.deadline - GRACE_SECONDS)
            if task.referee.has_challenger():
                self.progress.say(f"{standing.key.workload}: its last trials will be raced by the next run")

    def _task(self, standing: Standing) -> Task:
        if time.monotonic() > self.budget.deadline:
            raise OutOfTimeError
        task = Task(
            standing, self.store, self.runner, self.experience, self.strategy, self.seed, self.progress.measured
        )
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
