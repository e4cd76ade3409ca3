"""Search strategies on the real machine. Each run starts from an empty database, and every result is re-timed."""

import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import space_for
from tilewright.compiler.lookup import look_up
from tilewright.costmodel.features import describe
from tilewright.costmodel.model import CostModel
from tilewright.costmodel.prior import NO_PRIOR, shipped_prior
from tilewright.database.store import Store
from tilewright.ir.errors import Error
from tilewright.measure.measurement import Measurement
from tilewright.measure.results import Timing
from tilewright.measure.runner import Runner
from tilewright.measure.verdict import relative_time
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.tuner.campaign import Budget, Campaign
from tilewright.tuner.experience import Experience
from tilewright.tuner.predict import predict
from tilewright.tuner.progress import Progress
from tilewright.tuner.referee import FINALISTS
from tilewright.tuner.standing import Standing
from tilewright.tuner.strategy import Strategy
from tilewright.tuner.task import Task

from .curves import CHECKPOINTS, UNAIDED, Step

TRIALS = {"guided": 64, UNAIDED: 64, "tpe": 128, "random": 128}
SHORT_TRIALS, SHORT_SEEDS = 8, 3
TURN = 32
TOP = 5
RACES = 3


def study(key: Key, folder: Path) -> dict[str, Any]:
    """Shares of the reference, as JSON. Each strategy's trials are added to a database of its own in `folder`."""
    runs = {name: _search(key, name, folder / f"{name.replace(', ', '-').replace(' ', '-')}.db") for name in TRIALS}
    results = {
        "default": [space_for(key).default],
        "pick": [_campaign(key, 0, 0)],
        "short": [_campaign(key, SHORT_TRIALS, seed) for seed in range(SHORT_SEEDS)],
    }
    ranked = _ranked_by_the_prior(key, [schedule for run in runs.values() for schedule, _, _ in run])[:TOP]
    finalists = {
        name: {count: _fastest(run[:count])[:FINALISTS] for count in CHECKPOINTS if count <= len(run)}
        for name, run in runs.items()
    }
    given = [*(each for group in results.values() for each in group), *ranked]
    leaders = [each for by_count in finalists.values() for group in by_count.values() for each in group]
    with Runner() as runner:
        # Winners are chosen in races of their own: the luckiest of the races that judge would be too fast.
        times = _race(runner, key, [*given, *leaders], 1)
        best_by = {name: _winners(by_count, times) for name, by_count in finalists.items()}
        times = _race(runner, key, sorted(times, key=times.__getitem__)[:8], 2)
        reference = min(times, key=times.__getitem__)
        times = _race(runner, key, [reference, *given, *(x for best in best_by.values() for x in best.values())], RACES)
    curves = {
        name: [vars(Step(count, runs[name][count - 1][2], 1 / times[each])) for count, each in best.items()]
        for name, best in best_by.items()
    }
    shares = {name: statistics.geometric_mean(1 / times[each] for each in group) for name, group in results.items()}
    shares |= {"top-1": 1 / times[ranked[0]], f"top-{TOP}": max(1 / times[each] for each in ranked)}
    return shares | {"reference": str(reference), "trials": sum(map(len, runs.values())), "curves": curves}


def _search(key: Key, name: str, kept: Path) -> list[tuple[Knobs, float, float]]:
    """Each trial's schedule and ratio, and the seconds until it ended."""
    run: list[tuple[Knobs, float, float]] = []

    def note(_: Standing, trial: Measurement) -> None:
        run.append((trial.schedule, trial.ratio, time.monotonic() - start))

    with tempfile.TemporaryDirectory() as scratch, Store.for_writing(Path(scratch, "db")) as store, Runner() as runner:
        experience, start = Experience(store, NO_PRIOR if name == UNAIDED else shipped_prior()), time.monotonic()
        task = Task(Standing(key, 1), store, runner, experience, Strategy(name.partition(",")[0]), 0, note)
        task.begin()
        # The guide descends at the end of each turn. The samplers lose nothing by having only one.
        for goal in (SHORT_TRIALS, TURN, TRIALS[name]) if name.startswith("guided") else (TRIALS[name],):
            task.explore(min(goal, TRIALS[name]), math.inf)
        with Store.for_writing(kept) as keeper:
            keeper.merge([store])
    return run


def _campaign(key: Key, trials: int, seed: int) -> Knobs:
    """What `tilewright tune --trials N` would deploy."""
    standings = [Standing(key, 1)]
    with tempfile.TemporaryDirectory() as scratch, Store.for_writing(Path(scratch, "db")) as store, Runner() as runner:
        if trials:
            progress, experience = Progress(standings, trials, math.inf, quiet=True), Experience(store, shipped_prior())
            Campaign(standings, store, runner, experience, progress, Budget(trials, math.inf), seed=seed).run()
        else:
            list(predict(standings, store, seed))
        return look_up(store, key).schedule


def _ranked_by_the_prior(key: Key, schedules: Sequence[Knobs]) -> list[Knobs]:
    table = describe(key, space_for(key), list(dict.fromkeys(schedules)))
    scores = CostModel(shipped_prior(), table.family, key).predict(table).scores
    return [table.schedules[place] for place in scores.argsort()[::-1]]


def _fastest(run: Sequence[tuple[Knobs, float, float]]) -> list[Knobs]:
    return [schedule for schedule, _, _ in sorted(run, key=lambda trial: trial[1])]


def _winners(finalists: Mapping[int, Sequence[Knobs]], times: Mapping[Knobs, float]) -> dict[int, Knobs]:
    """As in a campaign, each checkpoint's finalists race the winner so far."""
    fastest = partial(min, key=times.__getitem__)
    return dict(zip(finalists, itertools.accumulate(map(fastest, finalists.values()), fastest), strict=True))


def _race(runner: Runner, key: Key, entrants: Sequence[Knobs], races: int) -> Mapping[Knobs, float]:
    """Each one's time over the first's: the median of some races, each in a fresh process."""
    schedules = list(dict.fromkeys(entrants))
    artifacts = [each for each in runner.compile(key, schedules) if isinstance(each, Artifact)]
    outcomes = []
    for _ in range(races):
        timings = [each for each in runner.race(key, artifacts, seconds=1.2) if isinstance(each, Timing)]
        if len(timings) < len(schedules):
            raise Error(f"a schedule of {key.workload} failed when it was re-timed")
        outcomes.append([relative_time(timing.samples, timings[0].samples) for timing in timings])
    return dict(zip(schedules, map(statistics.median, zip(*outcomes, strict=True)), strict=True))
