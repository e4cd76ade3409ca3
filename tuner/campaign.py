"""A campaign: one budget, spent in turns on the workloads where it is expected to save the most time."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilewright.backends.registry import space_for
from tilewright.database.store import Store
from tilewright.ir.errors import Error
from tilewright.measure.measurement import this_machine
from tilewright.measure.runner import OutOfTimeError, Runner
from tilewright.schedules.key import Key

from .experience import Experience
from .progress import Progress
from .referee import RACE_SECONDS
from .standing import Standing, heaviest_first
from .strategy import Strategy
from .task import Task

TURN_TRIALS = 32
MAX_TURN_TRIALS = 4 * TURN_TRIALS
GRACE_SECONDS = 1.2
"""How long after the deadline a job may still finish. Abandoning a race would waste its whole turn."""
SHORTEST_TURN = 0.5
"""Seconds of search that are worth starting a turn for."""
TRIAL_OVERHEAD_SECONDS, CALLS_IN_A_TRIAL = 0.15, 8
"""A trial is guessed to take a fixed time, and so many calls of the kernel."""


@dataclass(frozen=True)
class Budget:
    trials: float
    """For each workload, stored ones included."""
    deadline: float
    """On the clock of `time.monotonic`."""
    patience: float = math.inf
    """A workload is left once so many trials have passed since its last gain."""


@dataclass
class Campaign:
    standings: Sequence[Standing]
    store: Store
    runner: Runner
    experience: Experience
    progress: Progress
    budget: Budget
    strategy: Strategy = field(default_factory=Strategy)
    seed: int = 0
    check: Callable[[Key], object] = space_for
    """Raises an `Error` for a key that cannot be tuned. A key is checked when the campaign first gets to it."""
    _checked: set[Standing] = field(default_factory=set, init=False)

    def run(self) -> None:
        self.runner.deadline = self.budget.deadline + GRACE_SECONDS
        self.store.add_machine(this_machine())
        with contextlib.suppress(OutOfTimeError):
            self._spend()
        if missing := sum(not math.isfinite(standing.winner_seconds) for standing in self.standings):
            self.progress.say(f"warning: {missing} of {len(self.standings)} workloads have no winner yet")

    def _spend(self) -> None:
        for standing in self._urgent():
            self._settle(standing)
        candidates = list(self.standings)
        while self._has_time_for_a_turn() and (candidates := list(filter(self._is_open, candidates))):
            standing = max(candidates, key=expected_saving)
            if not self._take_turn(standing, rivals=len(candidates)):
                candidates.remove(standing)
        self._use_the_rest()
        for standing in self._unvisited():
            self._settle(standing)

    def _urgent(self) -> list[Standing]:
        """The workloads that need a winner, the heaviest first, and then those whose last race a stop cut off.

        The others are not even opened yet, so that a short run on many workloads gets on from where the last ended.
        """
        settled = [each for each in self.standings if each.is_settled]
        cut_off = [each for each in settled if each.trials > 1 and each.has_unraced_trials and not self._is_open(each)]
        return [*heaviest_first(each for each in self.standings if not each.is_settled), *cut_off]

    def _unvisited(self) -> list[Standing]:
        """Workloads that have all their trials may still need a race, as when another goal's trials are faster."""
        return [each for each in self.standings if each not in self._checked and not self._is_open(each)]

    def _settle(self, standing: Standing) -> None:
        """Make sure that it has a winner. If it will get no more trials, race those that it has."""
        if task := self._task(standing):
            task.begin()
            if standing.trials > 1 and not self._is_open(standing):
                task.confirm()

    def _is_open(self, standing: Standing) -> bool:
        has_trials = standing.trials < min(self.budget.trials, standing.last_gain_at + self.budget.patience)
        return has_trials and not standing.is_exhausted and not standing.is_dropped

    def _has_time_for_a_turn(self) -> bool:
        return self.budget.deadline - time.monotonic() >= SHORTEST_TURN + RACE_SECONDS

    def _take_turn(self, standing: Standing, rivals: int) -> bool:
        """Search for a while, and race what was found. Gives False if there is no time left for both."""
        start, task = time.monotonic(), self._task(standing)
        if not task:
            return False
        race = task.referee.race_seconds()
        spare = self.budget.deadline - start - race
        if spare < SHORTEST_TURN:
            return False
        if spare < 3 * race:  # No other turn would fit after this one.
            task.explore(self.budget.trials, start + spare)
        else:
            # Turns grow with the trials made, since gains become rare and so fewer races are needed.
            goal = standing.trials + min(max(standing.trials, TURN_TRIALS), MAX_TURN_TRIALS)
            # Under a tight budget a turn is short, so that every workload gets one. It is still longer than its race.
            seconds = max(2 * race, spare / rivals)
            patience = standing.last_gain_at + self.budget.patience
            task.explore(min(self.budget.trials, goal - goal % TURN_TRIALS, patience), start + seconds)
        task.confirm()
        standing.seconds_spent += time.monotonic() - start
        self.progress.update(standing)
        return True

    def _use_the_rest(self) -> None:
        """With long kernels, seconds may be left in which trials fit and a race does not. The next run races them."""
        standing = max(filter(self._is_open, self.standings), key=expected_saving, default=None)
        has_time = self.budget.deadline - time.monotonic() > 2 * GRACE_SECONDS
        if standing and has_time and (task := self._task(standing)):
            task.explore(self.budget.trials, self.budget.deadline - GRACE_SECONDS)
            if task.referee.has_challenger():
                self.progress.say(f"{standing.key.workload}: its last trials will be raced by the next run")

    def _task(self, standing: Standing) -> Task | None:
        """Gives None for a workload that turns out not to be tunable."""
        if time.monotonic() > self.budget.deadline:
            raise OutOfTimeError
        if standing not in self._checked:
            self._checked.add(standing)
            try:
                self.check(standing.key)
            except Error as error:
                self._drop(standing, str(error))
        if standing.is_dropped:
            return None
        task = Task(
            standing, self.store, self.runner, self.experience, self.strategy, self.seed, self.progress.measured
        )
        self.progress.update(standing)
        return task

    def _drop(self, standing: Standing, reason: str) -> None:
        if not standing.is_dropped:
            standing.is_dropped = True
            self.progress.say(f"warning: skipped {standing.key.workload}: {reason}")


def expected_saving(standing: Standing) -> float:
    """The count-weighted time that one more second of search on this workload is expected to save.

    The share that a trial gains falls with the trials made so far, and with those made since the last gain.
    """
    if not math.isfinite(standing.winner_seconds):
        return math.inf if standing.trials < TURN_TRIALS else 0.0
    share = 1 / ((standing.trials + TURN_TRIALS) * (standing.trials - standing.last_gain_at + TURN_TRIALS))
    guess = TRIAL_OVERHEAD_SECONDS + CALLS_IN_A_TRIAL * standing.winner_seconds
    # The first trial of the heaviest workload also waits for the workers to start, which says nothing about the next.
    seconds_a_trial = (
        (standing.seconds_spent + guess) / (standing.trials_made + 1) if standing.trials_made > 1 else guess
    )
    return standing.count * standing.winner_seconds * share / max(seconds_a_trial, guess / 2)
