"""The commands that produce code for a target."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..ir.errors import OperandError, quote
from .options import Cache, Db, Format, MaxWorkspace, Objective, Output, Target, Threads


class Emit(StrEnum):
    obj = "obj"
    llvm = "llvm"
    asm = "asm"


def compile_kernel(
    source: Annotated[str, Argument(metavar="SOURCE", help="A spec, such as matmul:128x768x768:const:bias.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR/NAME", help="NAME also names the C function.")],
    constant: Annotated[
        list[str] | None, Option(metavar="b=FILE.npy", help="A constant of a const workload. Give one for each.")
    ] = None,
    emit: Annotated[Emit, Option(help="NAME.o with NAME.h, or the kernel as NAME.ll or NAME.s.")] = Emit.obj,
    strict: Annotated[bool, Option("--strict", help="Refuse unless the database has the exact winner.")] = False,
    record_misses: Annotated[
        Path | None, Option(metavar="FILE", help="Append a missed workload to this shape list, which tune takes.")
    ] = None,
    db: Db = None,
    target: Target = None,
    threads: Threads = None,
    cache: Cache = None,
    objective: Objective = None,
    max_workspace: MaxWorkspace = None,
    form: Output = Format.table,
) -> None:
    """Compile one kernel from the database into an object and a header."""
    from .._compile import build, choose
    from ..compiler.export import export_text, function_name
    from ..schedules.key import Setting
    from .output import note, print_rows

    if emit is Emit.obj:
        function_name(output)
    choice = choose(
        source, Setting.resolve(target, threads, cache, objective, max_workspace), db, strict, record_misses
    )
    if emit is Emit.obj:
        kernel = build(choice, _load_constants(constant or []))
        written = kernel.export(output)
        for line in kernel.explain().splitlines():
            note(line)
    else:
        written = export_text(choice, emit.value, output)
        note(f"{choice.key.workload} ({choice.origin}): {choice.schedule}")
    if form is Format.table:
        print(*written, sep="\n")
    else:
        row = {"workload": str(choice.key.workload), "origin": choice.origin, "schedule": choice.schedule.knobs()}
        print_rows([row | {"files": list(map(str, written))}], form, [*row, "files"], {})


def targets(form: Output = Format.table) -> None:
    """Show this machine as detected, and the targets that it can compile for."""
    from ..targets.catalog import TARGET_NAMES
    from ..targets.host import host_target, processor_name, resolve_target
    from ..targets.limits import usable_cores
    from . import tables
    from .output import print_rows

    host = host_target()
    rows = [
        {
            "target": target.name,
            "host": target == host,
            "runs_here": host.can_run(target),
            "vector_unit": target.unit.name,
            "vector_bits": target.vector_bits,
            "registers": target.unit.registers,
            **{f"{level}_bytes": size for level, size in vars(target.caches).items()},
            "features": sorted(target.features),
        }
        for target in map(resolve_target, dict.fromkeys([host.name, *TARGET_NAMES]))
    ]
    if form is Format.table:
        print(f"This machine is {host}: {processor_name()}, {usable_cores()} usable cores\n")
    print_rows(rows, form, list(rows[0]), tables.TARGETS)


def _load_constants(arguments: list[str]) -> dict[str, Any]:
    import numpy as np

    constants = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path or name in constants:
            raise OperandError(f"bad --constant {quote(argument)}; give each constant once, as in b=weights.npy")
        try:
            # Mapped, so that a header that claims a huge shape is refused before anything is read.
            constants[name] = np.lib.format.open_memmap(Path(path).expanduser(), mode="r")
        except Exception as error:  # NumPy's header parser lets many kinds through.
            cause = error.strerror if isinstance(error, OSError) else f"it is not a .npy file of numbers ({error})"
            raise OperandError(f"cannot read the constant {quote(name)} from {path}: {cause}") from None
    return constants
