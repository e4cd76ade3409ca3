"""Building the two interposers as shared libraries."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.codegen.builder import Module
from tilewright.codegen.c_interface import generate_data
from tilewright.codegen.elf.linker import can_link, link_library
from tilewright.codegen.elf.objects import Object
from tilewright.codegen.kernel import ENTRY
from tilewright.codegen.machine import emit_object
from tilewright.codegen.pool import PARALLEL, generate_pool
from tilewright.codegen.support import generate_choice
from tilewright.compiler.cache import cached
from tilewright.ir.errors import TargetError
from tilewright.targets.target import CpuTarget, Target

from .binding import PREFER
from .entries import generate_entries
from .interfaces import BY_SYMBOL
from .launch import source_digest
from .process import INITIALISER
from .recorder import generate_recorder
from .server import generate_server
from .table import CHOOSE_TARGET, KERNELS, TABLE, Row, pack_table
from .threads import OWN_POOL

_EXPORTS = (*BY_SYMBOL, PREFER)


def interposable(target: Target) -> CpuTarget:
    if not isinstance(target, CpuTarget) or not can_link(target):
        raise TargetError(f"BLAS calls are caught only on Linux, on x86-64 and AArch64, and not for {target}")
    return target


def recording_library(target: CpuTarget) -> bytes:
    return link_library([_fixed(_entries, target), _fixed(generate_recorder, target)], _EXPORTS, INITIALISER)


def serving_library(targets: Sequence[CpuTarget], rows: Sequence[Row]) -> bytes:
    """It uses the rows of the first target that the processor can run. Kernels are linked as they were measured."""
    target = targets[0]
    codes = dict.fromkeys(row.kernel.code for row in rows if row.kernel)
    numbers = {code: number for number, code in enumerate(codes)}
    names = [f"tilewright_blas_kernel{number}" for number in numbers.values()]
    data = [
        generate_data(target, TABLE, np.frombuffer(pack_table(rows, numbers), np.uint8)),
        _addresses(target, names),
        *generate_choice(targets, CHOOSE_TARGET),
    ]
    objects = [
        _fixed(_entries, target),
        _fixed(generate_server, target),
        _fixed(generate_pool, target, {PARALLEL: OWN_POOL}),
        Object(emit_object(data, target)),
        *(Object(code, {ENTRY: name}) for code, name in zip(codes, names, strict=True)),
    ]
    return link_library(objects, _EXPORTS, INITIALISER)


def _entries(target: CpuTarget) -> Module:
    module = Module(target)
    generate_entries(module)
    return module


def _addresses(target: CpuTarget, functions: Sequence[str]) -> str:
    declarations = "".join(f"declare void @{name}(ptr)\n" for name in functions)
    addresses = ", ".join([*(f"ptr @{name}" for name in functions), "ptr null"])
    definition = f"@{KERNELS} = constant [{len(functions) + 1} x ptr] [{addresses}]"
    return f'target triple = "{target.triple}"\n{declarations}{definition}'


def _fixed(generate: Callable[[CpuTarget], Module], target: CpuTarget, renamed: dict[str, str] | None = None) -> Object:
    """A part that is the same for every processor of an architecture."""
    identity = f"{generate.__name__} {target.triple} {source_digest()}"
    return Object(cached(identity, lambda: emit_object([str(generate(target))], target)), renamed)
