"""Deciding one key's winner. It is the incumbent until another beats it in a race, beyond the noise."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.backends.protocols import Artifact
from tilewright.compiler.staleness import is_stale
from tilewright.database.records import goal_columns, to_json
from tilewright.database.store import Store
from tilewright.measure.measurement import Measurement
from tilewright.measure.results import Failure, Timing
from tilewright.measure.runner import Runner
from tilewright.measure.timing import LONG_CALL, MIN_RACE_ROUNDS
from tilewright.measure.verdict import beats, relative_time
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs

from .history import History

FINALISTS = 4
RACE_SECONDS = 0.8
WITHIN_NOISE = 1.02
"""A trial within this factor of the winner's time may really be the faster one."""


@dataclass(frozen=True)
class LineUp:
    schedules: Sequence[Knobs]
    """The incumbents, the default and the finalists."""
    incumbents: list[Knobs]
    replaced: list[str]
    """The promotions so far. A winner that another campaign promotes during the race must not be replaced."""


@dataclass(frozen=True)
class Referee:
    key: Key
    default: Knobs
    history: History
    store: Store

    def is_unsettled(self) -> bool:
        """Whether there is no winner, or it is stale, or a merge gave it rivals."""
        incumbents = self.history.incumbents()
        return len(incumbents) != 1 or is_stale(incumbents[0].record)

    def has_challenger(self) -> bool:
        """Whether a race could change the winner."""
        times, retimed = self.history.times(), self.history.retimed()
        incumbents = [incumbent.schedule for incumbent in self.history.incumbents()]
        bar = WITHIN_NOISE * times.get(incumbents[0], math.inf) if incumbents else math.inf
        # One that has been re-timed has lost already, unless that was for another goal, and it is clearly faster.
        rivals = (each for each in self._finalists(times) if each not in incumbents)
        return any(times[each] <= (bar / WITHIN_NOISE**2 if each in retimed else bar) for each in rivals)

    def race_seconds(self) -> float:
        """About how long a race takes: starting a process, the reference, and every entrant's rounds."""
        call = self._call_seconds()
        calls = MIN_RACE_ROUNDS * (1 if call > LONG_CALL else 2) + 2
        return 1.0 + 10 * call + max(RACE_SECONDS, calls * (self._places() + 2) * call)

    def promote_unopposed(self, trial: Measurement) -> None:
        """Make a verified trial the winner if there is none."""
        with self.store.writing():
            if isinstance(trial.outcome, Timing) and not self.history.incumbents():
                self._promote(trial, trial.outcome.ratio, trial.outcome.ratio, self.history.promotion_ids())

    def race(self, runner: Runner, compiled: Mapping[Knobs, Artifact]) -> list[Measurement]:
        """Re-time the line-up here, store the outcome, and give the entrants."""
        line_up = self.line_up()
        return self.decide(line_up, runner.race_schedules(self.key, line_up.schedules, RACE_SECONDS, compiled))

    def line_up(self) -> LineUp:
        replaced = self.history.promotion_ids()
        incumbents = [incumbent.schedule for incumbent in self.history.incumbents()]
        schedules = list(dict.fromkeys([*incumbents, self.default, *self._finalists(self.history.times())]))
        return LineUp(schedules, incumbents, replaced)

    def decide(
        self, line_up: LineUp, results: Sequence[tuple[Artifact | None, Timing | Failure]], machine: str | None = None
    ) -> list[Measurement]:
        entrants = {s: Measurement(self.key, s, *x, machine) for s, x in zip(line_up.schedules, results, strict=True)}
        timings = {s: entrant.outcome for s, entrant in entrants.items() if isinstance(entrant.outcome, Timing)}
        # The first sound entrant holds the title: the incumbent, or else the default.
        holder = next(iter(timings), None)
        ratios = _paired_ratios(timings, timings[holder]) if holder else {}
        with self.store.writing():
            self.store.add("retimings", [x.record(**x.verdict, ratio=ratios.get(s)) for s, x in entrants.items()])
            if holder:
                faster = [schedule for schedule in timings if beats(timings[schedule], timings[holder])]
                winner = min(faster, key=ratios.__getitem__, default=holder)
                if [winner] != line_up.incumbents or self.is_unsettled():
                    self._promote(entrants[winner], ratios[winner], ratios.get(self.default), line_up.replaced)
        return list(entrants.values())

    def _call_seconds(self) -> float:
        return next((float(incumbent.record["seconds"]) for incumbent in self.history.incumbents()), 0.0)

    def _places(self) -> int:
        return FINALISTS // 2 if self._call_seconds() > LONG_CALL else FINALISTS

    def _finalists(self, times: Mapping[Knobs, float]) -> list[Knobs]:
        """The last is picked by seconds: a busy core flatters the ratio of a kernel that waits on memory."""
        ranked = sorted((each for each in times if math.isfinite(times[each])), key=times.__getitem__)
        leaders = ranked[: self._places() - 1]
        others = (each for each in (*self.history.quickest(), *ranked) if each in ranked and each not in leaders)
        return [*leaders, *itertools.islice(others, 1)]

    def _promote(self, winner: Measurement, ratio: float, default_ratio: float | None, replaced: list[str]) -> None:
        record = winner.record(
            ratio=ratio,
            default_ratio=default_ratio,
            **goal_columns(self.key),
            trials=self.history.trials,
            replaces=to_json(replaced),
        )
        self.store.add("promotions", [record])


def _paired_ratios(timings: Mapping[Knobs, Timing], holder: Timing) -> dict[Knobs, float]:
    """Ratios to the anchor by way of the holder, whose rounds pair with everyone's."""
    return {s: holder.ratio * relative_time(timing.samples, holder.samples) for s, timing in timings.items()}
