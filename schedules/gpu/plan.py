"""A GPU kernel's steps, and the arrays that they pass one another."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.ir.expr import Expr
from tilewright.ir.nest import Stage
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import THREAD_REGISTERS, UNIT_REGISTERS, WARP, WARP_GROUP, GpuTarget

from ..layout import round_up
from ..storage import Packing, Storage

MAX_BLOCKS = 2**31 - 1
OTHER_REGISTERS = 24
"""What a thread is assumed to need for its counters and pointers."""
_SCRATCH_ALIGNMENT = 256
_DRIVER_SHARED_BYTES = 1024
"""The shared memory that the driver keeps for itself in each block."""
_MAX_RESIDENT_BLOCKS = 16


class LaunchStep(Protocol):
    """One launch on the device."""

    @property
    def blocks(self) -> int: ...

    @property
    def threads(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...

    @property
    def longest_count(self) -> int:
        """The most that a thread counts to, apart from the elements of an array."""

    @property
    def reads(self) -> Sequence[Expr]:
        """The loads whose indices it computes."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        """Every array that the step reads or writes."""


@dataclass(frozen=True)
class GpuPlan:
    target: GpuTarget
    steps: tuple[LaunchStep, ...]
    main: LaunchStep
    """The step that the schedule describes. The other steps run with default schedules."""
    scratch: tuple[Operand, ...] = ()
    packed: tuple[Stage, ...] = ()
    """Copies of constants, made at compile time."""

    @property
    def offsets(self) -> list[int]:
        """The offset of each scratch array in the workspace, followed by the workspace's size."""
        return [0, *itertools.accumulate(round_up(each.nbytes, _SCRATCH_ALIGNMENT) for each in self.scratch)]

    @property
    def workspace_bytes(self) -> int:
        return self.offsets[-1]

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        direct = [each for each in operands if any(each in step.operands for step in self.steps)]
        return Storage(self.packed).packings(direct, {})


def register_limit(threads: int) -> int:
    """A unit's registers lie in four files, and one of them serves a quarter of the block's warps, rounded up."""
    return min(THREAD_REGISTERS, UNIT_REGISTERS // round_up(threads, WARP_GROUP) // 8 * 8)


def resident_blocks(target: GpuTarget, step: LaunchStep, registers: int) -> int:
    """Return how many blocks one unit holds at once, if each thread needs this many registers."""
    by_registers = UNIT_REGISTERS // (round_up(registers, 8) * round_up(step.threads, WARP))
    by_memory = (target.shared_bytes + _DRIVER_SHARED_BYTES) // (step.shared_bytes + _DRIVER_SHARED_BYTES)
    by_threads = target.unit_threads // step.threads
    return max(1, min(by_registers, by_memory, by_threads, _MAX_RESIDENT_BLOCKS))
