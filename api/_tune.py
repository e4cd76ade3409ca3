"""`tilewright.tune`."""

import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from time import monotonic
from typing import Any

from .backends.registry import backend_for, device_for
from .database import queries
from .database.files import PathLike, database_path
from .database.records import key_columns
from .database.schema import KEY_COLUMNS
from .database.store import Store
from .frontends.sources import Source, read_sources
from .frontends.tally import Tally
from .ir.arguments import one_of, whole_number
from .ir.errors import Error
from .ir.units import parse_duration
from .ir.workload import AnyWorkload
from .measure.runner import Runner, check_memory
from .schedules.key import Key, Setting

STRATEGIES = ("guided", "tpe", "random")
DEFAULT_TRIALS = 128


def tune(
    sources: Source | Iterable[Source],
    *,
    db: PathLike | None = None,
    trials: int | None = None,
    time: str | float | timedelta | None = None,
    strategy: str = "guided",
    seed: int = 0,
    target: str | None = None,
    threads: int | None = None,
    cache: str | None = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Run a campaign, or resume one, and return the winners as `tilewright best` lists them.

    Every trial is stored at once, so an interrupted campaign loses nothing.

    Args:
        sources: Specs, suites (`suite:paper`), shape lists or logs: one, or a list of them.
        db: By default `TILEWRIGHT_DB`, or a file in the user's data folder.
        trials: The total for each workload, stored ones included. 128 if there is no `time` either.
        time: This run's wall time, in seconds or as in `"8h"`.
        strategy: `guided` by the cost model, or optuna's `tpe` or `random`.
        seed: For the search. Measurements vary, so two runs still differ.
        target: `host` (the default), or another processor whose code this machine can run.
        threads: By default, the cores that this process may use.
        cache: `hot` (the default), or `cold` if the weights will come from memory on every call.
        quiet: Show warnings only, and no progress.
    """
    deadline = math.inf if time is None else monotonic() + parse_duration(time)
    limit = DEFAULT_TRIALS if time is None else math.inf
    limit = limit if trials is None else whole_number("trials", trials, 1, 10**9)
    strategy, seed = one_of("strategy", strategy, STRATEGIES), whole_number("seed", seed, 0, 2**63 - 1)
    setting = Setting.resolve(target, threads, cache)
    tally = read_sources(sources)

    def settings_of(workload: AnyWorkload) -> list[Setting]:
        """A recorded miss is tuned as it was missed, except where the caller says otherwise."""
        missed = sorted(tally.missed_with.get(workload, ()))
        return [Setting.resolve(target or t, threads or n, cache or c) for t, n, c in missed] or [setting]

    keys = measurable(tally, settings_of)

    with Store.for_writing(database_path(db)) as store, Runner() as runner:
        # optuna and scikit-learn take seconds to import, so mistakes are reported first.
        from .tuner.campaign import Budget, Campaign
        from .tuner.progress import Progress
        from .tuner.standing import Standing

        standings = [Standing(key, min(tally.counts[key.workload], 2**62), tally.name(key.workload)) for key in keys]
        with Progress(standings, limit, deadline, quiet) as progress:
            for note in tally.notes():
                progress.say(note)
            Campaign(standings, store, runner, progress, Budget(limit, deadline), strategy, seed).run()
        winners = queries.best(store, queries.Filter(workloads=[str(key.workload) for key in keys]))
    wanted = {tuple(key_columns(key).values()) for key in keys}
    return [winner for winner in winners if tuple(winner[column] for column in KEY_COLUMNS) in wanted]


def measurable(tally: Tally, settings_of: Callable[[AnyWorkload], list[Setting]]) -> list[Key]:
    """The keys that this machine can measure. The other workloads join the tally's skipped calls."""
    keys, errors = [], []
    for workload, count in tally.counts.items():
        for setting in dict.fromkeys(settings_of(workload)):
            try:
                device_for(setting.target)
                key = Key(backend_for(setting.target).accept(workload), setting)
                check_memory(key)
                keys.append(key)
            except Error as error:
                errors.append(error)
                tally.skip(str(error), count)
    if not keys:
        raise errors[0] if errors else Error("; ".join(["the sources name no workloads", *tally.notes()]))
    return keys
