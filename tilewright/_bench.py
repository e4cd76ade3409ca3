"""Benchmarking some sources, as a database would have them compiled. A model is timed as a whole."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from tilewright.backends.registry import device_for
from tilewright.compiler.driver import Compiler
from tilewright.compiler.lookup import look_up
from tilewright.compiler.precision.request import Lowered
from tilewright.compiler.precision.samples import read_samples
from tilewright.compiler.tasks import read_sources
from tilewright.database.files import PathLike, database_path
from tilewright.database.store import Store
from tilewright.database.tables import MODEL_TIMES
from tilewright.experiments.bench import Comparison, compare, compare_model
from tilewright.experiments.model_contest import ModelEntry
from tilewright.experiments.plan_report import TunedModel
from tilewright.experiments.sections import ROUNDS
from tilewright.frontends.models import Shapes, is_model, open_model, shapes_for
from tilewright.ir.errors import Error
from tilewright.ir.graph import Graph
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload
from tilewright.tuner.agenda import usable_keys


def run_bench(
    sources: Sequence[str], shapes: Shapes, compiler: Compiler, rounds: int, say: Callable[[str], None]
) -> list[Comparison]:
    """Everything is read and looked up before the first timing, so that a mistake is reported at once."""
    setting = compiler.setting
    models = [open_model(each, reading=compiler.reading) for each in sources if is_model(each)]
    others = [each for each in sources if not is_model(each)]
    tally = read_sources(others, None if models else shapes, allowance=compiler.allowance)
    if ranged := [workload for workload in tally.counts if workload.symbols]:
        raise Error(f"{ranged[0]} is compared at one size; give each of its sizes one value")
    asked = compiler.precision
    if not models:
        asked.refuse_without_model()
    example = asked.samples[0].example if asked.samples and not shapes else None
    given = shapes_for(models, shapes if models else None, example)
    device_for(setting.target)  # It refuses a target that this machine cannot run.
    entries = [_entry(model.name, compiler.optimised(model.specialise(given)), compiler) for model in models]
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
        for entry, graph in entries:
            misses = sum(choice.is_miss for choice in entry.choices.values())
            remark = f" ({misses} of its {len(entry.choices)} kernels are not tuned)" if misses else ""
            yield compare_model(entry, graph, rounds), remark

    comparisons = []
    for comparison, remark in timed():
        comparisons.append(comparison)
        rate = comparison.gflops(comparison.seconds)
        say(f"[{len(comparisons)}/{len(keys) + len(models)}] {comparison.key.workload}: {rate:.1f} GFLOP/s{remark}")
        for warning in comparison.warnings:
            say(warning)
    return comparisons


def _entry(path: str, lowered: Lowered, compiler: Compiler) -> tuple[ModelEntry, Graph]:
    shapes = {name: tensor.shape for name, tensor in lowered.graph.inputs.items()}
    asked, choices = compiler.precision, compiler.scheduled(lowered).choices
    entry = ModelEntry(
        path, shapes, compiler.setting, compiler.allowance, asked, lowered.decision, choices, compiler.reading
    )
    return entry, lowered.graph


class ModelsAtHand:
    """The models among a report's sources. A database holds no model, so only these can be timed against peers."""

    def __init__(
        self,
        sources: Sequence[str],
        shapes: Shapes,
        samples: Sequence[str] | None,
        db: PathLike | None,
        say: Callable[[str], None],
    ) -> None:
        self._paths = {Path(each).name: each for each in sources if is_model(each)}
        self._samples, self._db, self._say = samples, db, say
        self.shapes, self.example = shapes, read_samples(samples)[0].example if samples and not shapes else None

    def planned_workloads(self, store: Store) -> list[Workload]:
        """A model under a precision or a plan has other kernels than its file gives."""
        results = (row for row in store.findings(MODEL_TIMES) if row["name"] in self._paths)
        return [parse_spec(spec) for row in results for spec in row["workloads"]]

    def compare(self, model: TunedModel) -> Comparison | None:
        """It is compiled with the flags and the shapes that it was tuned with."""
        result = model.result
        if not (path := self._paths.get(result["name"])) or ".." in result["shapes"]:
            return None
        words = result["flags"].split()
        values = dict(pairwise(words))
        precision, tolerance = values.get("--precision"), result["tolerance"]
        samples = self._samples if precision or tolerance is not None else None
        try:
            compiler = Compiler.of(
                self._db,
                result["target"],
                threads=result["threads"],
                objective=values.get("--objective"),
                max_workspace=values.get("--max-workspace"),
                fast="--fast" in words,
                blas="--blas" in words,
                precision=precision,
                samples=samples,
                tolerance=tolerance,
            )
            shapes = dict(zip(open_model(path).inputs, result["shapes"].split(" "), strict=False))
            return run_bench([path], {name: x for name, x in shapes.items() if x}, compiler, ROUNDS, self._say)[0]
        except Error as error:
            self._say(f"warning: {path} is not timed against its peers: {error}")
            return None
