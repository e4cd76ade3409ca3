"""`tilewright.tune`."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from time import monotonic
from typing import Any

from tilewright.backends.registry import device_for, space_for
from tilewright.compiler.precision.request import Precision
from tilewright.compiler.program import keys_of
from tilewright.compiler.tasks import read_sources
from tilewright.database.files import PathLike, database_path
from tilewright.database.store import Store
from tilewright.frontends.models import Shapes, is_model
from tilewright.frontends.sources import WorkloadSource, as_list
from tilewright.frontends.tally import Missed, Tally
from tilewright.ir.allowance import Allowance
from tilewright.ir.arguments import whole_number
from tilewright.ir.errors import Error
from tilewright.ir.matmul import Matmul
from tilewright.ir.units import parse_duration
from tilewright.ir.workload import Workload
from tilewright.measure.cluster import Cluster
from tilewright.measure.runner import Runner, check_memory
from tilewright.runtime.blas import for_library_calls
from tilewright.schedules.key import Key, Setting
from tilewright.tuner.lengths import Calls, Lengths, calls_at
from tilewright.tuner.strategy import Strategy

DEFAULT_TRIALS = 128
REFINING_SECONDS = 45
CHECKING_SHARE = 0.05
"""Of a time limit, the share that may go on checking workloads at the start. The rest are checked when reached."""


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
    sampler: object = None,
    cost_model: object = None,
) -> list[dict[str, Any]]:
    """Run a campaign, or resume one, and return the winners as `tilewright best` lists them.

    Every trial is stored at once, so an interrupted campaign loses nothing.

    Args:
        sources: Specs, suites (`suite:paper`), shape lists, logs, or whatever `compile` takes: one, or a list of them.
        shapes, inputs, constants: For a model or a function, as `compile` takes them. A kernel of your own is
            verified and timed on the values in `inputs`.
        lengths: For a range of sizes, those that calls really have, as in `[9, 31, 9, 120]`. With several ranges,
            such a list for each by its name. Without them, every size in a range counts alike.
        db: By default `TILEWRIGHT_DB`, or a file in the user's data folder.
        trials: The total for each workload, stored ones included. 128 if there is no `time` either.
            With 0, the cost model's pick is stored as a prediction, for any target.
        time: This run's wall time, in seconds or as in `"8h"`.
        strategy: `guided` by the cost model, or optuna's `tpe` or `random`.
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
    Setting.resolve(**given)  # Mistakes are reported before any slow step.
    asked, allowance = Precision.of(precision, samples, db), Allowance(bool(fast), bool(blas))
    sources = as_list(sources)
    if not any(map(is_model, sources)):
        asked.refuse_without_model()
    if inputs is None and asked.samples and (not shapes or any(map(callable, sources))):
        inputs = asked.samples[0].example

    def read() -> tuple[Tally, Mapping[Workload, Calls]]:
        machine = Setting.resolve(**given).target
        tally = read_sources(sources, shapes, inputs, constants, allowance, lambda x: asked.optimise(x, machine).graph)
        return tally, {} if lengths is None else calls_at(lengths, tally)

    tally, calls = read()
    with Cluster(cluster) if cluster is not None and limit else nullcontext() as remote:
        if remote:
            given["target"], given["threads"] = remote.settle(target, threads)
            if precision:  # The form of each layer depends on the target.
                tally, calls = read()
        asked.store_scales()
        return _run(tally, calls, given, database_path(db), remote, limit, deadline, searching, seed, quiet)


def _run(
    tally: Tally,
    calls: Mapping[Workload, Calls],
    given: Mapping[str, Any],
    path: Path,
    cluster: Cluster | None,
    limit: float,
    deadline: float,
    strategy: Strategy,
    seed: int,
    quiet: bool,
) -> list[dict[str, Any]]:
    setting = Setting.resolve(**given)
    models = [(source.name, graph, keys_of(graph, setting, "cache" in given)) for source, graph in tally.models]
    for key in (key for _, _, keys in models for key in keys.values()):
        space_for(key)  # A model cannot do without a kernel, so one that cannot meet the goal is an error.
    # A part of the time is kept for timing whole models, which only this machine can do.
    refined = [] if cluster else [each for each in models if not each[1].symbols]
    refining_seconds = min(REFINING_SECONDS, 0.15 * (deadline - monotonic())) if refined else 0

    @lru_cache
    def as_missed(missed: Missed) -> Setting:
        return Setting.resolve(**{**missed._asdict(), **given})

    def settings_of(workload: Workload) -> list[Setting]:
        """A recorded miss is tuned as it was missed, except where the caller says otherwise."""
        missed = sorted(tally.missed_with.get(workload, ()), key=str)
        in_models = [keys[workload].setting for _, _, keys in models if workload in keys]
        # A recorded call is tuned for the threads that its library had. A program may hold its library to fewer
        # threads than the caller asks for, so those counts are tuned as well.
        recorded = tally.recorded_threads(workload)
        if recorded and "threads" in given:
            recorded = [*(count for count in recorded if count < setting.threads), setting.threads]
        as_recorded = [replace(setting, threads=count) for count in recorded]
        return [*map(as_missed, missed), *in_models, *as_recorded] or [setting]

    measures = limit > 0 and not cluster
    checked_until = monotonic() + CHECKING_SHARE * (deadline - monotonic())
    keys = usable_keys(tally, settings_of, measures, checked_until)

    with Store.for_writing(path) as store, Runner() as runner:
        # optuna takes a second to import, so mistakes are reported first.
        from tilewright.costmodel.prior import shipped_prior
        from tilewright.tuner.campaign import Budget, Campaign
        from tilewright.tuner.cluster_campaign import ClusterCampaign
        from tilewright.tuner.enrolment import enrol, enrol_fixed_sizes, store_kernel_flops, winners_of
        from tilewright.tuner.experience import Experience
        from tilewright.tuner.library_race import entrants_of, race_libraries, seconds_for_racing
        from tilewright.tuner.predict import predict
        from tilewright.tuner.progress import Progress
        from tilewright.tuner.range_campaign import RangeCampaign
        from tilewright.tuner.refine import refine

        asked = enrol(store, keys, tally)
        ranges = RangeCampaign(asked, calls, store)
        standings = enrol_fixed_sizes(store, ranges.fixed_counts(), asked)
        entrants = entrants_of(tally.recorded, keys)
        racing_seconds = seconds_for_racing(entrants, deadline - monotonic())
        searching = deadline - refining_seconds - racing_seconds
        with Progress(standings if limit else [], limit, deadline, quiet) as progress:
            for note in tally.notes():
                progress.say(note)
            if monotonic() > deadline:
                progress.say("warning: reading the sources and starting up took all the time; give a longer one")
            if measures:
                ranges.begin(runner, progress, searching)
            if limit:
                campaign = partial(ClusterCampaign, cluster=cluster) if cluster else Campaign
                kept = ranges.seconds_to_keep(searching - monotonic()) if measures else 0
                experience, budget = Experience(store, shipped_prior()), Budget(limit, searching - kept)
                check = partial(check_key, measures=measures)
                campaign(standings, store, runner, experience, progress, budget, strategy, seed, check).run()
                for name, graph, keys_of_model in refined:
                    until = min(deadline, monotonic() + REFINING_SECONDS)
                    progress.tell(f"{name}: {refine(graph, keys_of_model, setting, store, until)}")
            else:
                left = len(standings)
                for standing, pick in predict(standings, store, seed, deadline - racing_seconds, strategy):
                    progress.predicted(standing, pick)
                    left -= 1
                if left:
                    progress.say(f"warning: the time ran out before {left} of {len(standings)} workloads")
            if measures:
                ranges.finish(runner, progress, searching)
            else:
                ranges.predict(progress)
            race_libraries(entrants, path, deadline, progress)
        store_kernel_flops(store, keys)
        return winners_of(store, asked)


def usable_keys(
    tally: Tally, settings_of: Callable[[Workload], list[Setting]], measures: bool = True, until: float = math.inf
) -> list[Key]:
    """The keys that pass `check_key`. The others join the tally's skipped calls.

    Once one key has passed and the clock has reached `until`, the rest are given unchecked.
    """
    keys: list[Key] = []
    errors = []
    for workload in tally.counts:
        for setting in dict.fromkeys(settings_of(workload)):
            key = Key(workload, setting)
            try:
                if not keys or monotonic() < until:
                    check_key(key, measures)
                keys.append(key)
            except Error as error:
                errors.append(error)
                tally.skip_workload(workload, str(error))
    if not keys:
        raise errors[0] if errors else Error("; ".join(["the sources name no workloads", *tally.notes()]))
    return keys


def check_key(key: Key, measures: bool) -> None:
    """Raise an `Error` unless the key can be compiled and, if this machine `measures`, also run here."""
    space_for(key)
    if measures:
        device_for(key.setting.target)
        if not key.workload.symbols:  # A range is measured at fixed sizes, which are checked in their turn.
            check_memory(key)
        if isinstance(key.workload, Matmul) and key.workload.blas:
            for_library_calls()
