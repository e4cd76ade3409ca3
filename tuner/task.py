"""The tuning of one workload: its trials, from the search to the database."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import space_for
from tilewright.compiler.staleness import is_stale
from tilewright.database.store import Store
from tilewright.measure.measurement import Measurement
from tilewright.measure.results import Failure, Timing
from tilewright.measure.runner import Runner
from tilewright.schedules.knobs import Knobs

from .experience import Experience
from .history import History
from .referee import Referee
from .search import Search, next_batch
from .standing import Standing
from .strategy import Strategy

DESCENT = 0.25
"""The last part of each stretch of search, in which a guide only refines the best schedule."""


@dataclass
class Task:
    standing: Standing
    store: Store
    runner: Runner
    experience: Experience
    strategy: Strategy
    seed: int
    on_measurement: Callable[[Standing, Measurement], None] = lambda *_: None
    _compiled: dict[Knobs, Artifact] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key = key = self.standing.key
        self.space = space_for(key)
        self.history = History(self.store, key, self.space)
        self.referee = Referee(key, self.space.default, self.history, self.store)
        self.best_ratio = math.inf
        self.read_winner()

    def begin(self) -> None:
        """Make sure that there is a winner to deploy: the verified default, unless something is stored."""
        if not self.history.trials and not self.history.incumbents():
            for default in self._try([self.space.default]):  # None, if another campaign has just tried it.
                self.referee.promote_unopposed(default)
            self.read_winner()
        if self.referee.is_unsettled():
            self._race()

    def explore(self, trials: float, until: float) -> None:
        """Search until this key has `trials` in all, or the clock of `time.monotonic` passes `until`."""
        history, search = self.history, self.search()
        first, start = history.trials, time.monotonic()
        while history.trials < trials and (now := time.monotonic()) < until:
            count = next_batch(history.trials, trials)
            done = max((history.trials + count / 2 - first) / (trials - first), (now - start) / (until - start))
            batch = search.propose(count, is_ending=done > 1 - DESCENT)
            if not batch:
                self.standing.is_exhausted = True
                return
            for trial in self._try(batch, trials, until):
                search.observe(trial.schedule, trial.ratio)

    def confirm(self) -> None:
        """Race the challengers, if there are any."""
        if self.referee.has_challenger():
            self._race()

    def search(self, is_underway: Callable[[Knobs], bool] = lambda _: False) -> Search:
        seed = zlib.crc32(f"{self.seed} {self.key.workload} {self.history.trials}".encode())

        def was_tried(schedule: Knobs) -> bool:
            return is_underway(schedule) or self.history.was_tried(schedule)

        return self.strategy.search(self.key, self.space, self.experience, seed, self.history.times(), was_tried)

    def _race(self) -> None:
        self.note_race(self.referee.race(self.runner, self._compiled))

    def note_race(self, entrants: Sequence[Measurement]) -> None:
        for entrant in entrants:
            if isinstance(entrant.outcome, Failure):
                self.on_measurement(self.standing, entrant)
        self.read_winner()

    def _try(self, batch: Sequence[Knobs], trials: float = math.inf, until: float = math.inf) -> list[Measurement]:
        done: list[Measurement] = []
        for schedule, artifact in zip(batch, self.runner.compile(self.key, batch), strict=True):
            self.history.catch_up()
            if self.history.trials >= trials or (done and time.monotonic() > until):
                break
            if self.history.was_tried(schedule):
                continue
            if isinstance(artifact, Failure):
                trial = Measurement(self.key, schedule, None, artifact)
            else:
                self._compiled[schedule] = artifact
                outcome = self.runner.measure(self.key, artifact, self.best_ratio)
                trial = Measurement(self.key, schedule, artifact, outcome)
            self.store_trial(trial, trials)
            done.append(trial)
        return done

    def store_trial(self, trial: Measurement, trials: float) -> None:
        with self.store.writing():
            self.history.catch_up()  # Another campaign may have got there first.
            if self.history.trials < trials and not self.history.was_tried(trial.schedule):
                self.store.add(
                    "trials",
                    [
                        trial.record(
                            **trial.verdict, strategy=self.strategy.name, searched_within=self.space.max_workspace
                        )
                    ],
                )
                self.history.catch_up()
        self.standing.trials = self.history.trials
        self.standing.trials_made += 1
        self.experience.earn()
        if isinstance(trial.outcome, Timing) and trial.outcome.ratio < self.best_ratio:
            self.best_ratio = trial.outcome.ratio
            self.standing.best_seconds = min(self.standing.best_seconds, trial.outcome.seconds)
        self.on_measurement(self.standing, trial)

    def read_winner(self) -> None:
        standing = self.standing
        standing.trials = self.history.trials
        for incumbent in self.history.incumbents()[:1]:
            record = incumbent.record
            standing.note_winner(record)
            self.best_ratio = math.inf if is_stale(record) else record["ratio"]
