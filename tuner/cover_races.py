"""Racing the kernels of a range at fixed sizes, to tell where to switch between them and which cover wins."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import space_for
from tilewright.database.records import goal_columns, to_json
from tilewright.database.store import Store
from tilewright.ir.sizes import OPEN, greatest
from tilewright.measure.measurement import Measurement
from tilewright.measure.results import Failure, Timing
from tilewright.measure.runner import Runner
from tilewright.measure.verdict import relative_time
from tilewright.schedules.key import Key
from tilewright.schedules.ranges.cover import Cover

from .history import History
from .range_sizes import Probe
from .switching import PIECE_COST, best_switches, losses

RACE_SECONDS = 0.15
"""At each size."""


@dataclass(frozen=True)
class Entrant:
    cover: Cover
    up_to: int = OPEN
    """It only races at sizes up to this."""


class CoverRaces:
    """Measures covers of one range at fixed sizes. A cover that fails is recorded, reported and left out."""

    def __init__(self, key: Key, store: Store, runner: Runner, warn: Callable[[str], None]) -> None:
        self._key, self._store, self._runner, self._warn = key, store, runner, warn
        self._space = space_for(key)
        self._artifacts: dict[Cover, Artifact] = {}
        self._failed: set[Cover] = set()

    def join(self, entrants: Sequence[Entrant], probes: Sequence[Probe]) -> Cover | None:
        """The cover that takes each entrant's first piece where that is the best."""
        self._compile([each.cover for each in entrants])
        rows = [self._race([x.cover for x in entrants if probe.size <= x.up_to], probe) for probe in probes]
        entrants = [each for each in entrants if each.cover not in self._failed]
        if not any(each.up_to == OPEN for each in entrants):
            return None
        seconds = [[_paired_seconds(row, each.cover) for each in entrants] for row in rows]
        pieces = [replace(entrants[at].cover.pieces[0], up_to=up_to) for at, up_to in best_switches(probes, seconds)]
        return replace(entrants[0].cover, pieces=tuple(pieces))

    def decide(self, covers: Sequence[Cover], probes: Sequence[Probe], trials: int) -> None:
        """Race whole covers, and promote the winner. The first sound one holds the title."""
        replaced = History(self._store, self._key, self._space).promotion_ids()
        self._compile(covers)
        if trials:
            self._verify_switches(covers[-1], probes)
        rows = [self._race(covers, probe) for probe in probes]
        if not (covers := [each for each in covers if each not in self._failed]):
            return
        table = losses(probes, [[_paired_seconds(row, each) for each in covers] for row in rows])
        loss = dict(zip(covers, map(sum, zip(*table, strict=True)), strict=True))
        winner = min(covers, key=lambda each: loss[each] + PIECE_COST * (each != covers[0]))
        weights = [probe.calls for probe in probes] if any(probe.calls for probe in probes) else None
        seconds = statistics.fmean([row[winner].seconds for row in rows], weights)
        ratio = statistics.fmean([row[winner].ratio for row in rows], weights)
        default = loss.get(cast(Cover, self._space.default))
        record = self._measurement(winner, None).record(
            **goal_columns(self._key),
            seconds=seconds,
            ratio=ratio,
            default_ratio=None if default is None else ratio * math.exp(default - loss[winner]),
            trials=trials,
            replaces=to_json(replaced),
        )
        self._store.add("promotions", [record])

    def _verify_switches(self, cover: Cover, probes: Sequence[Probe]) -> None:
        for size in (piece.up_to + step for piece in cover.pieces[:-1] for step in (0, 1)):
            nearest = min(probes, key=lambda each: abs(each.size - size))
            if size != nearest.size and size < probes[-1].size:
                self._race([cover], Probe({**nearest.values, cover.by: size}, size), seconds=0)

    def _compile(self, covers: Sequence[Cover]) -> None:
        missing = [each for each in covers if each not in self._artifacts and each not in self._failed]
        for cover, outcome in zip(missing, self._runner.compile(self._key, missing), strict=True):
            if isinstance(outcome, Failure):
                self._fail(cover, outcome)
            else:
                self._artifacts[cover] = outcome

    def _race(self, covers: Sequence[Cover], probe: Probe, seconds: float = RACE_SECONDS) -> dict[Cover, Timing]:
        """Verify covers at one size, and time them side by side."""
        covers = [each for each in covers if each not in self._failed]
        key = Key(self._key.workload.at(probe.values), self._key.setting)
        artifacts = [self._artifacts[each].at(probe.values) for each in covers]
        timings = {}
        for cover, outcome in zip(covers, self._runner.race(key, artifacts, seconds, afresh=False), strict=True):
            if isinstance(outcome, Failure):
                self._fail(cover, replace(outcome, detail=f"as {key.workload}: {outcome.detail}"))
            else:
                timings[cover] = outcome
        return timings

    def _fail(self, cover: Cover, failure: Failure) -> None:
        self._failed.add(cover)
        trial = self._measurement(cover, failure)
        self._store.add("trials", [trial.record(**trial.verdict, strategy="cover", searched_within=None)])
        self._warn(f"warning: {self._key.workload}: {failure.status}: {failure.detail} [{cover}]")

    def _measurement(self, cover: Cover, outcome: Failure | None) -> Measurement:
        artifact = self._artifacts.get(cover)
        largest = artifact and replace(artifact, workspace_bytes=min(greatest(artifact.workspace_bytes), 2**62))
        return Measurement(self._key, cover, largest, outcome)


def _paired_seconds(timings: dict[Cover, Timing], cover: Cover) -> float:
    """A cover's time by way of the first entrant, whose rounds pair with everyone's. Infinite if it did not race."""
    if cover not in timings:
        return math.inf
    first = next(iter(timings.values()))
    return first.seconds * relative_time(timings[cover].samples, first.samples)
