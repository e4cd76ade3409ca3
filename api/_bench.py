"""Benchmarking the workloads of some sources, as a database would have them compiled."""

from collections.abc import Callable, Iterable

from ._tune import usable_keys
from .compiler.lookup import look_up
from .database.files import PathLike, database_path
from .database.store import Store
from .experiments.bench import Comparison, compare
from .frontends.sources import Source, read_sources
from .schedules.key import Setting


def run_bench(
    sources: Iterable[Source], setting: Setting, db: PathLike | None, rounds: int, say: Callable[[str], None]
) -> list[Comparison]:
    tally = read_sources(sources)
    keys = usable_keys(tally, lambda _: [setting])
    for message in tally.notes():
        say(message)
    with Store.for_reading(database_path(db), missing_ok=True) as store:
        choices = [look_up(store, key) for key in keys]
    comparisons = []
    for choice, comparison in zip(choices, compare(choices, rounds), strict=True):
        comparisons.append(comparison)
        miss = f" (not tuned: {choice.reason})" if choice.is_miss else ""
        rate = comparison.gflops(comparison.seconds)
        say(f"[{len(comparisons)}/{len(keys)}] {choice.key.workload}: {rate:.1f} GFLOP/s{miss}")
    return comparisons
