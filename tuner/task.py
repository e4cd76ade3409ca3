"""The tuning of one workload: its trials, and the races that decide its winner."""

import itertools
import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..backends.protocols import Artifact
from ..backends.registry import backend_for
from ..database.records import Measurement, to_json
from ..database.store import Store
from ..measure.results import Failure, Timing
from ..measure.runner import Runner
from ..measure.timing import LONG_CALL, MIN_RACE_ROUNDS
from ..measure.verdict import beats, relative_time
from ..schedules.schedule import Schedule
from .history import History
from .search import Search
from .standing import Standing

BATCH = 8
FINALISTS = 4
RACE_SECONDS = 0.8
WITHIN_NOISE = 1.02
"""A trial within this factor of the winner's time may really be the faster one."""


@dataclass
class Task:
    standing: Standing
    store: Store
    runner: Runner
    strategy: str
    seed: int
    on_measurement: Callable[[Standing, Measurement], None]
    _compiled: dict[Schedule, Artifact] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key = key = self.standing.key
        self.space = backend_for(key.setting.target).space(key.workload, key.setting.target, key.setting.threads)
        self.history = History(self.store, key, self.space)
        self._best_ratio = math.inf
        self._read_winner()

    def begin(self) -> None:
        """Make sure that there is a winner to deploy: the verified default, unless something is stored."""
        if not self.history.trials and not self.history.incumbents():
            for default in self._try([self.space.default]):  # None, if another campaign has just tried it.
                with self.store.writing():
                    if isinstance(default.outcome, Timing) and not self.history.incumbents():
                        self._promote(
                            default, default.outcome.ratio, default.outcome.ratio, self.history.promotion_ids()
                        )
        if self._is_unsettled():
            self.confirm()

    def explore(self, trials: float, until: float) -> None:
        """Search until this key has `trials` in all, or the clock of `time.monotonic` passes `until`."""
        history = self.history
        seed = zlib.crc32(f"{self.seed} {self.key.workload} {history.trials}".encode())
        search = Search(self.space, self.strategy, seed, history.times(), history.was_tried)
        while history.trials < trials and time.monotonic() < until:
            batch = search.propose(int(min(BATCH, trials - history.trials)))
            if not batch:
                self.standing.is_exhausted = True
                return
            for trial in self._try(batch, trials, until):
                search.observe(trial.schedule, trial.outcome.ratio if isinstance(trial.outcome, Timing) else math.inf)

    def has_challenger(self) -> bool:
        """Whether a race could change the winner."""
        times, retimed = self.history.times(), self.history.retimed()
        incumbents = [incumbent.schedule for incumbent in self.history.incumbents()]
        bar = WITHIN_NOISE * times.get(incumbents[0], math.inf) if incumbents else math.inf
        return any(times[s] <= bar and s not in retimed and s not in incumbents for s in self._fastest(times))

    def race_seconds(self) -> float:
        """About how long `confirm` takes."""
        call = self.standing.winner_seconds if math.isfinite(self.standing.winner_seconds) else 0.0
        calls = MIN_RACE_ROUNDS * (1 if call > LONG_CALL else 2) + 2
        return 1.0 + 10 * call + max(RACE_SECONDS, calls * (self._finalists + 2) * call)

    @property
    def _finalists(self) -> int:
        return FINALISTS // 2 if LONG_CALL < self.standing.winner_seconds < math.inf else FINALISTS

    def _fastest(self, times: dict[Schedule, float]) -> list[Schedule]:
        """The finalists. One is picked by seconds: a busy core flatters the ratio of a kernel that waits on memory."""
        ranked = sorted((each for each in times if math.isfinite(times[each])), key=times.__getitem__)
        leaders = ranked[: self._finalists - 1]
        others = (each for each in (*self.history.quickest(), *ranked) if each in ranked and each not in leaders)
        return [*leaders, *itertools.islice(others, 1)]

    def confirm(self) -> None:
        """Race the incumbent, the default and the finalists. Only a win beyond the noise changes the winner."""
        # A winner that another campaign promotes meanwhile is not in this race, so it must not be replaced.
        times, replaced = self.history.times(), self.history.promotion_ids()
        incumbents = [incumbent.schedule for incumbent in self.history.incumbents()]
        schedules = list(dict.fromkeys([*incumbents, self.space.default, *self._fastest(times)]))
        entrants = self._race(schedules)
        timings = {entry.schedule: entry.outcome for entry in entrants if isinstance(entry.outcome, Timing)}
        # The first to finish is the incumbent, or the default if there is none. Pairing with it gives each ratio.
        holder = next(iter(timings), None)
        ratios = {s: timings[holder].ratio * relative_time(timings[s], timings[holder]) for s in timings if holder}
        records = [entry.record(**entry.verdict, ratio=ratios.get(entry.schedule)) for entry in entrants]
        with self.store.writing():
            self.store.add("retimings", records)
            if holder:
                faster = [schedule for schedule in timings if beats(timings[schedule], timings[holder])]
                winner = min(faster, key=ratios.__getitem__, default=holder)
                if [winner] != incumbents or self._is_unsettled():
                    self._promote(
                        entrants[schedules.index(winner)], ratios[winner], ratios.get(self.space.default), replaced
                    )
        self._read_winner()

    def _is_unsettled(self) -> bool:
        """Whether there is no winner, or it is stale, or a merge gave it rivals."""
        incumbents = self.history.incumbents()
        return len(incumbents) != 1 or incumbents[0].is_stale

    def _try(self, batch: Sequence[Schedule], trials: float = math.inf, until: float = math.inf) -> list[Measurement]:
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
                trial = Measurement(
                    self.key, schedule, artifact, self.runner.measure(self.key, artifact, self._best_ratio)
                )
            self._store_trial(trial, trials)
            done.append(trial)
        return done

    def _store_trial(self, trial: Measurement, trials: float) -> None:
        with self.store.writing():
            self.history.catch_up()  # Another campaign may have got there first.
            if self.history.trials < trials and not self.history.was_tried(trial.schedule):
                self.store.add("trials", [trial.record(**trial.verdict, strategy=self.strategy)])
                self.history.catch_up()
        self.standing.trials = self.history.trials
        self.standing.trials_made += 1
        if isinstance(trial.outcome, Timing) and trial.outcome.ratio < self._best_ratio:
            self._best_ratio = trial.outcome.ratio
            self.standing.best_seconds = min(self.standing.best_seconds, trial.outcome.seconds)
        self.on_measurement(self.standing, trial)

    def _race(self, schedules: Sequence[Schedule]) -> list[Measurement]:
        missing = [schedule for schedule in schedules if schedule not in self._compiled]
        built = self._compiled | dict(zip(missing, self.runner.compile(self.key, missing), strict=True))
        artifacts = {s: artifact for s in schedules if isinstance(artifact := built[s], Artifact)}
        outcomes: dict[Schedule, Timing | Failure] = {s: x for s in schedules if isinstance(x := built[s], Failure)}
        outcomes.update(zip(artifacts, self.runner.race(self.key, list(artifacts.values()), RACE_SECONDS), strict=True))
        entrants = [Measurement(self.key, s, artifacts.get(s), outcomes[s]) for s in schedules]
        for entrant in entrants:
            if isinstance(entrant.outcome, Failure):
                self.on_measurement(self.standing, entrant)
        return entrants

    def _promote(self, winner: Measurement, ratio: float, default_ratio: float | None, replaced: list[str]) -> None:
        record = winner.record(
            ratio=ratio,
            default_ratio=default_ratio,
            objective="latency",
            max_workspace=None,
            trials=self.history.trials,
            replaces=to_json(replaced),
        )
        self.store.add("promotions", [record])
        self._read_winner()

    def _read_winner(self) -> None:
        standing = self.standing
        standing.trials = self.history.trials
        for incumbent in self.history.incumbents()[:1]:
            record = incumbent.record
            standing.winner_seconds = standing.best_seconds = record["seconds"]
            standing.gain = (record["default_ratio"] or record["ratio"]) / record["ratio"]
            standing.last_gain_at = min(record["trials"], standing.trials)  # An export brings no trials.
            self._best_ratio = math.inf if incumbent.is_stale else record["ratio"]
