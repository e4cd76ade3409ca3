"""`tilewright.tune`."""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from tilewright.backends.registry import device_for
from tilewright.compiler.precision.request import Precision
from tilewright.database.files import PathLike, database_path
from tilewright.database.store import Store
from tilewright.frontends.models import Reading, Shapes, is_model
from tilewright.frontends.sources import WorkloadSource, as_list, open_sources
from tilewright.frontends.tally import Tally
from tilewright.ir.allowance import Allowance
from tilewright.ir.arguments import whole_number
from tilewright.ir.errors import Error
from tilewright.ir.units import parse_duration
from tilewright.measure.cluster import Cluster
from tilewright.measure.runner import Runner
from tilewright.schedules.key import Key, Setting
from tilewright.tuner.agenda import Agenda, check_key
from tilewright.tuner.lengths import Lengths, calls_at
from tilewright.tuner.strategy import Strategy

if TYPE_CHECKING:
    from tilewright.tuner.plans.campaign import ModelCampaign

DEFAULT_TRIALS = 128
REFINING_SECONDS, REFINING_SHARE = 45, 0.15
"""The most that is kept for timing whole models at the end, in seconds and as a share of the time that is left."""
CHECKING_SHARE = 0.05
"""Of a time limit, the share that may go on checking workloads at the start. The rest are checked when reached."""
ROUNDING_SHARE, ARRANGING_SHARE = 0.6, 0.2
"""The most of a time limit that goes on finding models' plans, with an error budget and without."""
LEAST_TO_ARRANGE = {"trials": 32, "seconds": 30}
"""A smaller campaign does better to spend all that it has on kernels."""


def tune(
    sources: WorkloadSource | Iterable[WorkloadSource],
    *,
    shapes: Shapes | None = None,
    inputs: object = None,
    constants: Mapping[str, object] | None = None,
    lengths: Lengths | None = None,
    db: PathLike | None = None,
    trials: int | None = None,
    time: str | float | timedelta | None = None,
    strategy: str = "guided",
    seed: int = 0,
    target: str | None = None,
    threads: int | None = None,
    cache: str | None = None,
    objective: str | None = None,
    max_workspace: int | str | None = None,
    cluster: str | None = None,
    quiet: bool = False,
    fast: bool = False,
    blas: bool = False,
    precision: str | None = None,
    samples: Iterable[object] | None = None,
    tolerance: float | None = None,
    patience: int | None = None,
    sampler: object = None,
    cost_model: object = None,
    fallback: bool = False,
    function: str | None = None,
) -> list[dict[str, Any]]:
    """Run a campaign, or resume one, and return the winners as `tilewright best` lists them.

    Every trial is stored at once, so an interrupted campaign loses nothing.

    Args:
        sources: Specs, suites (`suite:paper`), shape lists, logs, or whatever `compile` takes: one, or a list of them.
        shapes, inputs, constants, fallback, function: For a model or a function, as `compile` takes them.
            A kernel of your own is verified and timed on the values in `inputs`.
        lengths: For a range of sizes, those that calls really have, as in `[9, 31, 9, 120]`. With several ranges,
            such a list for each by its name. Without them, every size in a range counts alike.
        db: By default `TILEWRIGHT_DB`, or a file in the user's data folder.
        trials: The total for each workload, stored ones included. 128 if there is no `time` either.
            With 0, the cost model's pick is stored as a prediction, for any target.
        time: This run's wall time, in seconds or as in `"8h"`.
        strategy: `guided` by the cost model, or optuna's `tpe` or `random`.
        tolerance: How far a model's results may lie from the exact ones, such as 0.05. With `samples`, the campaign
            chooses each layer's precision and algorithm. Without them, it tunes the plan that is stored.
        patience: Leave a workload once so many trials in a row have gained nothing, and stop when all are left.
        sampler: Any optuna sampler, in place of a strategy. It may also be named, as in `"cmaes"` or `"FILE.py:NAME"`.
        cost_model: A function to guide the search in place of our model, or its `"FILE.py:NAME"`. It is called with a
            spec, a list of schedules' knobs and a list of their features, and gives each one's time in any unit.
        seed: For the search. Measurements vary, so two runs still differ.
        target: `host` (the default), or another processor or a GPU whose code this machine can run.
        threads: By default, the cores that this process may use.
        cache: `cold` if the weights will come from memory on every call. By default `hot`, but cold for a model
            whose weights exceed the cache.
        objective: `latency` (the default), or `memory` for the fastest schedule with the least workspace.
        max_workspace: A cap on the workspace, in bytes or as in `"64K"`.
        cluster: The address of a Dask scheduler, whose workers then make the trials. The target and the threads
            are by default the workers'.
        quiet: Show warnings only, and no progress.
        fast, blas: Also try what these allow, as `compile` describes.
        precision, samples: As `compile` takes them. The scales that samples give are stored, so that it needs none.
    """
    deadline = math.inf if time is None else monotonic() + parse_duration(time)
    limit = DEFAULT_TRIALS if time is None else math.inf
    limit = limit if trials is None else whole_number("trials", trials, 0, 10**9)
    endurance = math.inf if patience is None else whole_number("patience", patience, 1, 10**9)
    seed = whole_number("seed", seed, 0, 2**63 - 1)
    searching = Strategy(strategy, sampler, cost_model, seed)
    flags = {
        "target": target,
        "threads": threads,
        "cache": cache,
        "objective": objective,
        "max_workspace": max_workspace,
    }
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    setting = Setting.resolve(**given)  # Mistakes are reported before any slow step.
    asked, allowance = Precision.of(precision, samples, db, tolerance), Allowance(bool(fast), bool(blas))
    sources = as_list(sources)
    if not any(map(is_model, sources)):
        asked.refuse_without_model()
    asked.refuse_idle_samples()
    if inputs is None and asked.samples and (not shapes or any(map(callable, sources))):
        inputs = asked.samples[0].example

    contents = list(open_sources(sources, shapes, inputs, constants, Reading.of(function, fallback, setting.threads)))
    with Cluster(cluster) if cluster is not None and limit else nullcontext() as remote:
        if remote:
            given["target"], given["threads"] = remote.settle(target, threads)
        agenda = Agenda(contents, given, asked, allowance)
        run = _Run(agenda, lengths, database_path(db), remote, limit, deadline, endurance, searching, seed, quiet)
        return run.winners()


@dataclass(frozen=True)
class _Run:
    """optuna takes a second to import, so the methods import the tuner only when mistakes have been reported."""

    agenda: Agenda
    lengths: Lengths | None
    path: Path
    cluster: Cluster | None
    trials: float
    deadline: float
    patience: float
    strategy: Strategy
    seed: int
    quiet: bool

    @property
    def _measures(self) -> bool:
        return self.trials > 0 and not self.cluster

    def winners(self) -> list[dict[str, Any]]:
        tally, keys = self._read()
        self._check_the_budget()
        self.agenda.precision.store_scales()
        with Store.for_writing(self.path) as store:
            models = self._model_campaigns(store)
            if self._find_plans(models):
                tally, keys = self._read()
            with Runner() as runner:
                return self._tune_kernels(store, runner, tally, keys, models if self._measures else [])

    def _read(self) -> tuple[Tally, list[Key]]:
        tally, keys = self.agenda.read(self._measures, monotonic() + CHECKING_SHARE * self._seconds_left())
        if self.lengths is not None:
            calls_at(self.lengths, tally)
        return tally, keys

    def _seconds_left(self) -> float:
        return self.deadline - monotonic()

    def _check_the_budget(self) -> None:
        asked = self.agenda.precision
        if asked.tolerance is None:
            return
        for name, model in self.agenda.models:
            if not any(result.dtype.is_real for result in model.given.outputs.values()):
                raise Error(f"a tolerance bounds float results, and {name} has none; let it give its scores too")
            if asked.samples:
                device_for(model.setting.target)  # Only this machine can time a whole model.
            elif not asked.decide(model).plan:
                raise Error(f"{self.path} has no plan of {name} within that tolerance; give samples to find one on")

    def _model_campaigns(self, store: Store) -> list["ModelCampaign"]:
        if not (agenda := self.agenda).models:
            return []
        from tilewright.tuner.plans.campaign import ModelCampaign
        from tilewright.tuner.progress import Progress

        tell, is_cache_given = Progress([], self.trials, self.deadline, self.quiet).tell, "cache" in agenda.given
        return [ModelCampaign(name, x, agenda.precision, store, is_cache_given, tell) for name, x in agenda.models]

    def _find_plans(self, models: list["ModelCampaign"]) -> bool:
        """Whether any model was searched, and so may now have other kernels."""
        is_large = self.trials >= LEAST_TO_ARRANGE["trials"] and self._seconds_left() >= LEAST_TO_ARRANGE["seconds"]
        searched = [each for each in models if each.has_a_budget or (is_large and self._measures)]
        share = ROUNDING_SHARE if any(each.has_a_budget for each in searched) else ARRANGING_SHARE
        seconds = share * self._seconds_left()
        for model in searched:
            model.search(monotonic() + seconds / len(searched))
        return bool(searched)

    def _tune_kernels(
        self, store: Store, runner: Runner, tally: Tally, keys: list[Key], models: list["ModelCampaign"]
    ) -> list[dict[str, Any]]:
        from tilewright.costmodel.prior import shipped_prior
        from tilewright.tuner.campaign import Budget, Campaign
        from tilewright.tuner.cluster_campaign import ClusterCampaign
        from tilewright.tuner.enrolment import enrol, enrol_fixed_sizes, store_kernel_flops, winners_of
        from tilewright.tuner.experience import Experience
        from tilewright.tuner.library_race import entrants_of, race_libraries, seconds_for_racing
        from tilewright.tuner.predict import predict
        from tilewright.tuner.progress import Progress
        from tilewright.tuner.range_campaign import RangeCampaign

        trials, deadline, measures = self.trials, self.deadline, self._measures
        asked = enrol(store, keys, tally)
        ranges = RangeCampaign(asked, {} if self.lengths is None else calls_at(self.lengths, tally), store)
        standings = enrol_fixed_sizes(store, ranges.fixed_counts(), asked)
        entrants = entrants_of(tally.recorded, keys)
        racing_seconds = seconds_for_racing(entrants, self._seconds_left())
        refining_seconds = 0.0
        if any(model.is_timed for model in models):
            refining_seconds = min(REFINING_SECONDS, REFINING_SHARE * self._seconds_left())
        searching = deadline - refining_seconds - racing_seconds
        with Progress(standings if trials else [], trials, deadline, self.quiet) as progress:
            for note in tally.notes():
                progress.say(note)
            if monotonic() > deadline:
                progress.say("warning: reading the sources and starting up took all the time; give a longer one")
            if measures:
                ranges.begin(runner, progress, searching)
            if trials:
                campaign = partial(ClusterCampaign, cluster=self.cluster) if self.cluster else Campaign
                kept = ranges.seconds_to_keep(searching - monotonic()) if measures else 0
                experience, budget = Experience(store, shipped_prior()), Budget(trials, searching - kept, self.patience)
                check = partial(check_key, measures=measures)
                campaign(standings, store, runner, experience, progress, budget, self.strategy, self.seed, check).run()
            else:
                left = len(standings)
                for standing, pick in predict(standings, store, self.seed, deadline - racing_seconds, self.strategy):
                    progress.predicted(standing, pick)
                    left -= 1
                if left:
                    progress.say(f"warning: the time ran out before {left} of {len(standings)} workloads")
            if measures:
                ranges.finish(runner, progress, searching)
            else:
                ranges.predict(progress)
            for model in (each for each in models if each.is_timed):
                model.finish(min(deadline, monotonic() + REFINING_SECONDS))
            race_libraries(entrants, self.path, deadline, progress)
        store_kernel_flops(store, keys)
        return winners_of(store, asked)
