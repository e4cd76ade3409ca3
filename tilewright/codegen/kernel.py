"""What the kernels of every generator share: one entry point, its arguments, and phases that run on all threads.

    void kernel(void **arguments)

`arguments` holds the workload's operands in order, then the workspace.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tilewright.ir.dtypes import DType
from tilewright.ir.operand import Operand
from tilewright.schedules.storage import Packing, Storage
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Function, Module
from .pool import call_on_threads
from .values import I8, I64, PTR, Index, Pointer, element_type

ENTRY = "tilewright_kernel"

VERSION = 1
"""Raise this whenever a stored schedule would compile to other code. Older records then count as stale."""


class Frame:
    """A kernel's arguments, as one function sees them."""

    def __init__(
        self, fn: Function, operands: Sequence[Operand], storage: Storage, packings: Mapping[str, Packing]
    ) -> None:
        self.fn = fn
        arguments = Pointer(fn.arguments[0], PTR)
        self._homes = {operand.name: (arguments + index).follow(I8) for index, operand in enumerate(operands)}
        for name, packing in packings.items():
            start = self._homes.pop(name)
            self._homes |= {part.copy.name: start + at for part, at in zip(packing.parts, packing.offsets, strict=True)}
        workspace = (arguments + len(operands)).follow(I8)
        workspace += (0 - workspace.address.convert("ptrtoint", I64)) & (CACHE_LINE - 1)
        self._homes |= {
            stage.copy.name: workspace + at for stage, at in zip(storage.stages, storage.offsets, strict=True)
        }
        self.scratch = workspace + storage.scratch_offset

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
Phases: TypeAlias = list[tuple[Phase, int]]
"""The steps of a kernel in order, each with its number of threads."""


def kernel_module(
    target: CpuTarget,
    operands: Sequence[Operand],
    storage: Storage,
    packings: Mapping[str, Packing],
    phases: Phases,
) -> Module:
    module = Module(target)
    entry = module.function(ENTRY, [PTR], exported=True)
    for number, (phase, threads) in enumerate(phases):
        if threads == 1:
            phase(Frame(entry, operands, storage, packings), 0)
            continue
        task = module.function(f"tilewright_phase{number}", [PTR, I64])
        phase(Frame(task, operands, storage, packings), task.arguments[1])
        task.ret()
        call_on_threads(entry, task, threads)
    entry.ret()
    return module
