"""Benchmarking some sources, as a database would have them compiled. A model is timed as a whole."""

from collections.abc import Callable, Iterator, Sequence

from tilewright.backends.registry import device_for
from tilewright.compiler.lookup import look_up
from tilewright.compiler.tasks import read_sources
from tilewright.database.files import database_path
from tilewright.database.store import Store
from tilewright.experiments.bench import Comparison, compare, compare_model
from tilewright.frontends.models import Shapes, is_model, open_model, shapes_for
from tilewright.tuner.agenda import usable_keys

from ._compile import Compiler


def run_bench(
    sources: Sequence[str], shapes: Shapes, compiler: Compiler, rounds: int, say: Callable[[str], None]
) -> list[Comparison]:
    """Everything is read and looked up before the first timing, so that a mistake is reported at once."""
    setting = compiler.setting
    models = [open_model(each) for each in sources if is_model(each)]
    others = [each for each in sources if not is_model(each)]
    tally = read_sources(others, None if models else shapes, allowance=compiler.allowance)
    given = shapes_for(models, shapes if models else None)
    device_for(setting.target)  # It refuses a target that this machine cannot run.
    programs = [compiler.program(model.specialise(given)) for model in models]
    keys = []
    if tally.counts or not models:
        keys = usable_keys(tally, lambda workload: compiler.settings_for(tally.recorded_threads(workload)))
    for message in tally.notes():
        say(message)
    with Store.for_reading(database_path(compiler.db), missing_ok=True) as store:
        choices = [look_up(store, key) for key in keys]

    def timed() -> Iterator[tuple[Comparison, str]]:
        """Each comparison, with a remark on what was not tuned."""
        for choice, comparison in zip(choices, compare(choices, rounds), strict=True):
            yield comparison, f" (not tuned: {choice.reason})" if choice.is_miss else ""
        for model, program in zip(models, programs, strict=True):
            misses = sum(choice.is_miss for choice in program.choices.values())
            comparison = compare_model(model.name, program.graph, program.choices, setting, rounds)
            yield comparison, f" ({misses} of its {len(program.choices)} kernels are not tuned)" if misses else ""

    comparisons = []
    for comparison, remark in timed():
        comparisons.append(comparison)
        rate = comparison.gflops(comparison.seconds)
        say(f"[{len(comparisons)}/{len(keys) + len(models)}] {comparison.key.workload}: {rate:.1f} GFLOP/s{remark}")
        for warning in comparison.warnings:
            say(warning)
    return comparisons
