"""Linking a program's code for a saved model."""

from collections.abc import Sequence

from tilewright.codegen.contraction.library import PREFIX
from tilewright.codegen.elf.linker import can_link, link_library
from tilewright.codegen.elf.objects import Object
from tilewright.codegen.kernel import ENTRY
from tilewright.codegen.machine import emit_object
from tilewright.codegen.pool import PARALLEL, generate_pool
from tilewright.codegen.program import CLOCKS, PROGRAM, constant_symbol, kernel_symbol
from tilewright.codegen.support import generate_missing_features, required_features
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import UnsupportedError
from tilewright.targets.target import CpuTarget, Target

from .model_file import Contents, Requirements, Symbols
from .outline import Outline

_SYMBOLS = Symbols(PROGRAM, "tilewright_timed_program", "tilewright_missing_features", PARALLEL, CLOCKS, PREFIX)

_LINUX_MONOTONIC_CLOCK = 1


def contents_of(outline: Outline, constants: Sequence[Array], name: str) -> Contents:
    outline.require_whole("saved or pickled")
    target = outline.target
    if not isinstance(target, CpuTarget) or not can_link(target):
        raise unsaveable(target)
    objects = [
        Object(outline.entry_object()),
        Object(outline.entry_object(_LINUX_MONOTONIC_CLOCK), {PROGRAM: _SYMBOLS.timed_entry}),
        Object(emit_object(generate_missing_features(target, _SYMBOLS.missing_features), target)),
        *(Object(code, {ENTRY: kernel_symbol(number)}) for number, code in enumerate(outline.kernel_objects)),
    ]
    return Contents(
        name,
        outline.description,
        Requirements(target.name, target.architecture.name, required_features(target)),
        _SYMBOLS,
        code=link_library(objects, [_SYMBOLS.entry, _SYMBOLS.timed_entry, _SYMBOLS.missing_features]),
        pool=_pool_library(target) if outline.is_threaded else b"",
        constants={constant_symbol(number): array for number, array in enumerate(constants)},
    )


def unsaveable(target: Target) -> UnsupportedError:
    return UnsupportedError(
        f"only a model for Linux on x86-64 or AArch64 can be saved or pickled, not one for {target}; "
        "compile it in each process that calls it"
    )


def _pool_library(target: CpuTarget) -> bytes:
    return link_library([Object(emit_object([str(generate_pool(target))], target))], [PARALLEL])
