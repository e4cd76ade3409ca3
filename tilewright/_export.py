"""`tilewright.export`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilewright.backends.registry import space_for
from tilewright.blas.deployment import deploy
from tilewright.compiler.c_names import function_name
from tilewright.compiler.driver import Compiler
from tilewright.compiler.export import export_variants, kernel_variant, program_variant
from tilewright.compiler.kernel import explain
from tilewright.compiler.lookup import Choice
from tilewright.compiler.offload import model_for
from tilewright.compiler.operands import checked_constants
from tilewright.compiler.outline import processor
from tilewright.compiler.precision.request import Precision
from tilewright.compiler.program import Constant, Program
from tilewright.compiler.tasks import read_sources
from tilewright.database.files import PathLike, database_path, output_path
from tilewright.database.store import Store
from tilewright.frontends.models import Shapes, is_model, open_model, shapes_for
from tilewright.frontends.sources import WorkloadSource
from tilewright.ir.allowance import EXACT
from tilewright.ir.arguments import one_of
from tilewright.ir.errors import Error, quote
from tilewright.ir.routines import Routine
from tilewright.ir.sizes import known_ends, value_of
from tilewright.ir.units import show_bytes
from tilewright.schedules.key import Key
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import Target

FORMS = ("obj", "shared", "blas", "model")


def export(
    source: WorkloadSource | Iterable[WorkloadSource],
    output: PathLike,
    *,
    emit: str = "obj",
    target: str | Sequence[str] | None = None,
    shapes: Shapes | None = None,
    inputs: object = None,
    constants: Mapping[str, object] | None = None,
    db: PathLike | None = None,
    threads: int | None = None,
    cache: str | None = None,
    objective: str | None = None,
    max_workspace: int | str | None = None,
    strict: bool = False,
    record_misses: PathLike | None = None,
    fast: bool = False,
    blas: bool = False,
    precision: str | None = None,
    samples: Iterable[object] | None = None,
    tolerance: float | None = None,
    schedule: Mapping[str, Any] | PathLike | None = None,
    function: str | None = None,
) -> list[Path]:
    """Write code for programs that have no Python, as `tilewright compile` does, and give its path and its header's.

    A CMake package file and a pkg-config file go beside them. The keywords that are not below are `compile`'s.

    Args:
        source: What `compile` takes. For `blas`, call records and specs of BLAS's routines: one, or a list of them.
        output: `DIR/NAME`, with no extension. `NAME` also names the C function.
        emit: `obj` for `NAME.o`, `shared` for `NAME.so`, or `blas` for a `NAME.so` that serves BLAS calls.
            With `model` it writes only `NAME.tw`, which `tilewright.load` opens.
        target: One processor, or a list of them with one architecture. The code chooses among them where it runs.
    """
    compilers = for_targets(
        target,
        Precision.of(precision, samples, db, tolerance),
        db,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        strict=strict,
        record_misses=record_misses,
        fast=fast,
        blas=blas,
    )
    compilers = [compiler.given(schedule, function=function) for compiler in compilers]
    inputs = compilers[0].precision.examples_for(source, inputs)
    stem = Path(output).expanduser()
    if one_of("emit", emit, FORMS) == "blas":
        return export_blas(source, stem, compilers).files
    if emit == "model":
        return export_saved(source, stem, compilers, shapes, inputs, constants or {}).files
    return export_for_c(source, stem, compilers, emit == "shared", shapes, inputs, constants or {}).files


def for_targets(
    target: str | Sequence[str] | None, precision: Precision, db: PathLike | None, **options: Any
) -> list[Compiler]:
    """A compiler for each target, with the other `options` of `Compiler.of`. They share one calibration."""
    return [replace(Compiler.of(db, each, **options), precision=precision) for each in listed_targets(target)]


def listed_targets(target: str | Sequence[str] | None) -> Sequence[str | None]:
    return (list(dict.fromkeys(target)) or [None]) if isinstance(target, list | tuple) else [target]  # type: ignore[list-item]


@dataclass(frozen=True)
class Exported:
    files: list[Path]
    notes: list[str]
    facts: dict[str, Any]
    """What `--format json` adds to the files."""


def export_for_c(
    source: WorkloadSource,
    stem: Path,
    compilers: Sequence[Compiler],
    shared: bool,
    shapes: Shapes | None,
    inputs: object,
    constants: Mapping[str, object],
) -> Exported:
    """A kernel or a model, with code for each compiler's target."""
    function_name(stem)
    for compiler in compilers:
        processor(compiler.setting.target)
    if is_model(source):
        return _export_model(source, stem, compilers, shared, shapes, inputs, constants)
    choices = [compiler.choose(source, shapes, inputs) for compiler in compilers]
    given, variants, notes = checked_constants(choices[0].key.workload, constants), [], []
    for choice in choices:
        workload, plan = choice.key.workload, space_for(choice.key).plan(choice.schedule)
        packings = plan.packings(workload.operands)
        packed = {name: packings[name].apply(x) if name in packings else x for name, x in given.items()}
        variants.append(kernel_variant(choice, packed, plan.workspace_bytes))
        notes += explain(choice, plan.workspace_bytes, code_hash=None).splitlines()
    return Exported(export_variants(variants, stem, shared), notes, kernel_facts(choices[0]))


def kernel_facts(choice: Choice) -> dict[str, Any]:
    return {"workload": str(choice.key.workload), "origin": choice.origin, "schedule": choice.schedule.knobs()}


def _export_model(
    source: WorkloadSource,
    stem: Path,
    compilers: Sequence[Compiler],
    shared: bool,
    shapes: Shapes | None,
    inputs: object,
    constants: Mapping[str, object],
) -> Exported:
    model = open_model(source, inputs, constants, compilers[0].reading)
    graph = model.specialise(shapes_for([model], shapes, inputs))
    programs = [compiler.program(graph) for compiler in compilers]
    variants = [program_variant(each.outline, map(Constant.make, each.constants)) for each in programs]
    files = export_variants(variants, stem, shared)
    return Exported(files, *describe_programs(str(source), programs))


def export_saved(
    source: WorkloadSource,
    stem: Path,
    compilers: Sequence[Compiler],
    shapes: Shapes | None,
    inputs: object,
    constants: Mapping[str, object],
) -> Exported:
    """`NAME.tw`, as `Model.save` writes it. The name may have that ending already."""
    if not is_model(source):
        raise Error(f"only a model can be saved, and {quote(source)} is not one; emit obj or shared for a kernel")
    if len(compilers) > 1:
        raise Error("a saved model holds the code for one target; save a file for each")
    path = output_path(stem if stem.suffix == ".tw" else f"{stem}.tw")
    model = open_model(source, inputs, constants, compilers[0].reading)
    given = shapes_for([model], shapes, inputs)
    is_open = None in model.settle(given).values()
    program = compilers[0].program(model.symbolic(given) if is_open else model.specialise(given))
    return Exported([model_for(program, model.name).save(path)], *describe_programs(str(source), [program]))


def describe_programs(name: str, programs: Sequence[Program]) -> tuple[list[str], dict[str, Any]]:
    choices = [choice for program in programs for choice in program.choices.values()]
    misses = [each for each in choices if each.is_miss]
    workspace = max(
        value_of(each.workspace_bytes, known_ends(each.outline.description.parameters)) for each in programs
    )
    notes = [f"{choice.key.workload}: {choice.explanation}" for choice in misses]
    notes.append(f"{name}: {len(choices)} kernels, {len(misses)} missed; {show_bytes(workspace)} of workspace")
    return notes, {"model": name, "kernels": len(choices), "misses": len(misses), "workspace_bytes": workspace}


def export_blas(
    sources: WorkloadSource | Iterable[WorkloadSource], stem: Path, compilers: Sequence[Compiler]
) -> Exported:
    first, by_target = compilers[0], {compiler.setting.target: compiler for compiler in compilers}
    if first.allowance != EXACT:
        raise Error("a BLAS library rounds as BLAS does and calls no other; leave out fast and blas")
    first.precision.refuse_without_model()
    tally = read_sources(sources)

    def choose(workload: Routine, target: Target) -> Choice:
        compiler = by_target[target]
        *_, most_threaded = compiler.settings_for(tally.recorded_threads(workload))
        return compiler.look_up([Key(workload, most_threaded)])[0]

    most_threads = first.setting.threads if first.are_threads_given else MAX_THREADS
    with Store.for_reading(database_path(first.db), missing_ok=True) as store:
        deployment = deploy(tally, stem, list(by_target), store, most_threads, choose)
    return Exported([deployment.library], deployment.notes, {"targets": [str(each) for each in by_target]})
