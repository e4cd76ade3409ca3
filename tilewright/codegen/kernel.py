"""What the kernels of every generator share: one entry point, its arguments, and phases that run on all threads.

    void kernel(void **arguments)

`arguments` holds the workload's operands in order, then the workspace, and then the value of each of its symbols as a
64-bit integer.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir.dtypes import DType
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Dim, Symbol, is_fixed
from tilewright.schedules.storage import Packing, Storage
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Function, Module
from .pool import call_on_threads
from .scalable import has_vectors_of_the_targets_width
from .sizes import Sizes
from .values import I8, I64, PTR, VOID, Index, Pointer, element_type

ENTRY = "tilewright_kernel"
_WITH_SVE, _WITHOUT_SVE = "tilewright_with_sve", "tilewright_without_sve"

VERSION = 3
"""Raise this whenever a stored schedule would compile to other code. Older records then count as stale."""


@dataclass(frozen=True)
class Signature:
    """What a kernel's table of arguments holds, and what lies in its workspace."""

    operands: Sequence[Operand]
    storage: Storage
    packings: Mapping[str, Packing]
    symbols: Sequence[Symbol] = ()


class Frame:
    """A kernel's arguments, as one function sees them."""

    def __init__(self, fn: Function, signature: Signature) -> None:
        operands, storage = signature.operands, signature.storage
        self.fn = fn
        self.size = Sizes(fn, signature.symbols, len(operands) + 1)
        """Gives a size's value in this call, or the number itself if it is fixed."""
        arguments = Pointer(fn.arguments[0], PTR)
        self._homes = {operand.name: (arguments + index).follow(I8) for index, operand in enumerate(operands)}
        for name, packing in signature.packings.items():
            start = self._homes.pop(name)
            self._homes |= {part.copy.name: start + at for part, at in zip(packing.parts, packing.offsets, strict=True)}
        workspace = (arguments + len(operands)).follow(I8)
        workspace += (0 - workspace.address.convert("ptrtoint", I64)) & (CACHE_LINE - 1)
        self._homes |= {
            stage.copy.name: workspace + self.size(at)
            for stage, at in zip(storage.stages, storage.offsets, strict=True)
        }
        self.scratch = workspace + self.size(storage.scratch_offset)

    def pointer(self, name: str, dtype: DType) -> Pointer:
        """A pointer to an operand, or to a staged copy."""
        return self._homes[name].to(element_type(dtype))

    def within(self, homes: Mapping[str, Pointer], scratch: Pointer) -> "Frame":
        """The frame of a part of the kernel that has arrays and scratch of its own."""
        inner = copy.copy(self)
        inner._homes, inner.scratch = {**self._homes, **homes}, scratch
        return inner


Phase: TypeAlias = Callable[[Frame, Index], None]
"""Emits one thread's part of a step that must end everywhere before the next begins."""
Phases: TypeAlias = list[tuple[Phase, Dim]]
"""The steps of a kernel in order, each with its number of threads, which may follow from the call's sizes."""


def kernel_module(target: CpuTarget, signature: Signature, phases: Phases) -> Module:
    module = Module(target)
    emit_phases(module.function(ENTRY, [PTR], exported=True), signature, phases, "tilewright_phase")
    return module


def scalable_kernel_module(target: CpuTarget, signature: Signature, phases: Phases) -> Module:
    """The kernel twice: with SVE, and with NEON for a thread whose vectors have another width or none."""
    module = Module(target)
    for name in (_WITH_SVE, _WITHOUT_SVE):
        module.is_scalable = name == _WITH_SVE
        emit_phases(module.function(name, [PTR]), signature, phases, f"{name}_phase")
    entry = module.function(ENTRY, [PTR], exported=True)
    with entry.when(has_vectors_of_the_targets_width(entry)):
        entry.call(_WITH_SVE, VOID, entry.arguments[0])
        entry.ret()
    entry.call(_WITHOUT_SVE, VOID, entry.arguments[0])
    entry.ret()
    return module


def emit_phases(entry: Function, signature: Signature, phases: Phases, prefix: str) -> None:
    """Write the body of `entry`. A phase that threads may share gets a function, whose name begins with `prefix`."""
    for number, (phase, threads) in enumerate(phases):
        if threads == 1:
            phase(Frame(entry, signature), 0)
            continue
        task = entry.module.function(f"{prefix}{number}", [PTR, I64])
        phase(Frame(task, signature), task.arguments[1])
        task.ret()
        call_on_threads(entry, task, threads if is_fixed(threads) else Frame(entry, signature).size(threads))
    entry.ret()
