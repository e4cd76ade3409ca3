"""A GPU kernel's steps, and the arrays that they pass one another."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.ir.nest import Stage
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import THREAD_REGISTERS, UNIT_REGISTERS, WARP, GpuTarget

from ..layout import round_up
from ..storage import Packing, Storage

MAX_BLOCKS = 2**31 - 1
_ALLOCATION = 256


class Step(Protocol):
    @property
    def blocks(self) -> int: ...

    @property
    def threads(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...

    @property
    def operands(self) -> tuple[Operand, ...]:
        """All that it reads or writes."""


@dataclass(frozen=True)
class GpuPlan:
    target: GpuTarget
    steps: tuple[Step, ...]
    main: Step
    """The step that the schedule is about. The others have their defaults."""
    scratch: tuple[Operand, ...] = ()
    packed: tuple[Stage, ...] = ()
    """Copies of constants, made at compile time."""

    @property
    def offsets(self) -> list[int]:
        """Of each scratch array in the workspace, and of its end."""
        return [0, *itertools.accumulate(round_up(each.nbytes, _ALLOCATION) for each in self.scratch)]

    @property
    def workspace_bytes(self) -> int:
        return self.offsets[-1]

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        direct = [each for each in operands if any(each in step.operands for step in self.steps)]
        return Storage(self.packed).packings(direct, {})


def register_limit(threads: int) -> int:
    return min(THREAD_REGISTERS, UNIT_REGISTERS // threads)


def resident_blocks(target: GpuTarget, step: Step, registers: int) -> int:
    """How many blocks one unit holds at once. The driver keeps 1 KiB of shared memory for each."""
    by_registers = UNIT_REGISTERS // (round_up(registers, 8) * round_up(step.threads, WARP))
    by_memory = (target.shared_bytes + 1024) // (step.shared_bytes + 1024)
    return max(1, min(by_registers, by_memory, target.unit_threads // step.threads, 16))
