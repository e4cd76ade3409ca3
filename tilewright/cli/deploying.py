"""The commands that produce code for a target."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.ir.errors import Error

from .options import (
    Blas,
    Cache,
    Constant,
    Db,
    Fallback,
    Fast,
    Format,
    Function,
    MaxWorkspace,
    Objective,
    Output,
    Precision,
    Samples,
    Shape,
    Target,
    Threads,
    Tolerance,
)
from .pairs import load_constants, read_shapes, split_samples


class Emit(StrEnum):
    obj = "obj"
    shared = "shared"
    blas = "blas"
    model = "model"
    graph = "graph"
    llvm = "llvm"
    asm = "asm"


def compile_source(
    source: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="A spec, such as matmul:128x768x768:const, a model (.onnx, .mlir), or FILE.py:KERNEL. "
            "--emit blas takes several, and call records.",
        ),
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR/NAME", help="NAME also names the C function.")
    ] = None,
    constant: Constant = None,
    function: Function = None,
    shape: Shape = None,
    emit: Annotated[
        Emit,
        Option(
            help="NAME.o or NAME.so with NAME.h; a NAME.so that serves BLAS calls; NAME.tw for tilewright.load; "
            "or as text, NAME.graph, NAME.ll, and NAME.s or NAME.ptx."
        ),
    ] = Emit.obj,
    passes: Annotated[bool, Option("--passes", help="With --emit graph, show the graph after every pass.")] = False,
    strict: Annotated[bool, Option("--strict", help="Refuse unless the database has every exact winner.")] = False,
    record_misses: Annotated[
        Path | None, Option(metavar="FILE", help="Append missed workloads to this shape list, which tune takes.")
    ] = None,
    schedule: Annotated[
        str | None, Option(metavar="JSON|FILE", help="Knobs to use in place of the database's, as `best` lists them.")
    ] = None,
    db: Db = None,
    target: Annotated[
        list[str] | None,
        Option("--target", metavar="NAME", help="See `tilewright targets`. Repeat it to hold several. [default: host]"),
    ] = None,
    threads: Threads = None,
    cache: Cache = None,
    objective: Objective = None,
    max_workspace: MaxWorkspace = None,
    fast: Fast = False,
    blas: Blas = False,
    precision: Precision = None,
    samples: Samples = None,
    tolerance: Tolerance = None,
    form: Output = Format.table,
) -> None:
    """Compile a kernel or a model from the database into an object and a header.

    Without -o, --emit graph prints to standard output.
    """
    from tilewright._export import export_blas, export_for_c, export_saved, for_targets
    from tilewright.compiler.precision import request

    from . import emitting
    from .output import note, print_rows

    source, samples = split_samples(source, samples)
    if output is None and emit is not Emit.graph:
        raise Error("say where to write, as in -o out/layer1")
    if len(source) > 1 and emit is not Emit.blas:
        raise Error("only --emit blas takes several sources; run the command once for each")
    compilers = for_targets(
        target,
        request.Precision.of(precision, samples, db, tolerance),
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
    if len(compilers) > 1 and emit in (Emit.graph, Emit.llvm, Emit.asm):
        raise Error(f"--emit {emit} shows the code for one target; give --target once")
    shapes, constants = read_shapes(shape), load_constants(constant)
    if emit is Emit.graph or output is None:
        exported = emitting.graph(source[0], shapes, constants, compilers[0], passes, output)
    elif emit is Emit.blas:
        exported = export_blas(source, output, compilers)
    elif emit is Emit.model:
        exported = export_saved(source[0], output, compilers, shapes, None, constants)
    elif emit in (Emit.llvm, Emit.asm):
        exported = emitting.text(source[0], shapes, constants, compilers[0], emit.value, output)
    else:
        exported = export_for_c(source[0], output, compilers, emit is Emit.shared, shapes, None, constants)
    for line in exported.notes:
        note(line)
    row = exported.facts | {"files": list(map(str, exported.files))}
    if form is not Format.table and output:
        print_rows([row], form, list(row), {})
    elif output:
        print(*exported.files, sep="\n")


def profile(
    model: Annotated[str, Argument(metavar="MODEL", help="A .onnx or .mlir file.")],
    shape: Shape = None,
    constant: Constant = None,
    rounds: Annotated[int, Option(metavar="N", min=1, max=100_000, help="How often the model is run.")] = 11,
    db: Db = None,
    target: Target = None,
    threads: Threads = None,
    cache: Cache = None,
    objective: Objective = None,
    max_workspace: MaxWorkspace = None,
    fast: Fast = False,
    blas: Blas = False,
    precision: Precision = None,
    samples: Samples = None,
    tolerance: Tolerance = None,
    fallback: Fallback = False,
    function: Function = None,
    form: Output = Format.table,
) -> None:
    """Show where a model's time and memory go, kernel by kernel."""
    from tilewright.compiler.driver import Compiler
    from tilewright.compiler.offload import model_for
    from tilewright.frontends.models import is_model
    from tilewright.ir.interpreter import example_inputs
    from tilewright.ir.units import show_seconds

    from . import emitting, tables
    from .output import note, print_rows

    if not is_model(model):
        raise Error("profile takes a model; to time a workload, use `tilewright bench`")
    compiler = Compiler.of(
        db,
        target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        fast=fast,
        blas=blas,
        precision=precision,
        samples=samples,
        tolerance=tolerance,
    ).given(fallback=fallback, function=function)
    program = compiler.program(emitting.read_graph(model, read_shapes(shape), load_constants(constant), compiler))
    compiled = model_for(program, model)
    arrays = example_inputs(program.graph).values()
    for _ in range(rounds if program.foreign else 0):
        compiled(*arrays)
    elsewhere = [line for line in compiled.explain().splitlines() if any(x.label in line for x in program.foreign)]
    rows = compiled.profile(*arrays, rounds=rounds)
    print_rows(rows, form, list(rows[0]) if rows else [], tables.PROFILE)
    for line in [
        *compiled.explain().splitlines()[:4],
        f"  time:      {show_seconds(sum(row['seconds'] for row in rows))}{' in our kernels' if elsewhere else ''}",
        *(f"  in ONNX Runtime: {line.strip()}" for line in elsewhere),
    ]:
        note(line)


def targets(form: Output = Format.table) -> None:
    """Show this machine as detected, and the targets that it can compile for."""
    from tilewright.backends.registry import runs_here
    from tilewright.targets.host import host_target, processor_name
    from tilewright.targets.limits import usable_cores
    from tilewright.targets.lookup import known_targets
    from tilewright.targets.target import CpuTarget

    from . import tables
    from .output import print_rows

    host, rows = host_target(), []
    for target in known_targets():
        cpu = target if isinstance(target, CpuTarget) else None
        rows.append(
            {
                "target": target.name,
                "backend": target.backend,
                "host": target == host,
                "runs_here": runs_here(target),
                "vector_unit": cpu and cpu.unit.name,
                "vector_bits": cpu and cpu.vector_bits,
                "registers": cpu and cpu.unit.registers,
                **{f"{level}_bytes": size for level, size in vars(target.caches).items()},
                "features": sorted(cpu.features if cpu else ()),
            }
        )
    if form is Format.table:
        print(f"This machine is {host}: {processor_name()}, {usable_cores()} usable cores\n")
    print_rows(rows, form, list(rows[0]), tables.TARGETS)
