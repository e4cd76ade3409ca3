"""A user's own kernel on a GPU. One block of threads runs one program at a time, a statement after another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.blocks import BlockProgram, Loop, Statement, Write, leaves
from tilewright.ir.custom import Custom
from tilewright.ir.expr import Expr
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import ALIGNMENT, WARP, GpuTarget

from ..choices import ChoiceMenu, Choices
from ..layout import round_up
from ..menu import Features, Wish
from ..storage import Packing
from .plan import MAX_BLOCKS, GpuPlan

WARPS = "warps"
"""The knob that is ours, beside those of the kernel's author."""
_WARP_COUNTS = (4, 1, 2, 8)
_TRIED_FOR_A_DEFAULT = 64


@dataclass(frozen=True)
class BlockStep:
    """A program's arrays lie in shared memory, the smallest first. Those that do not fit lie in the workspace."""

    kernel: Custom
    program: BlockProgram
    warps: int
    target: GpuTarget

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def blocks(self) -> int:
        """Each block has its own part of any workspace, so with one, a few blocks take turns at the programs."""
        return min(self.program.programs, 2 * self.target.units if self.spilled else MAX_BLOCKS)

    @property
    def joining_bytes(self) -> int:
        """Shared memory begins with a word for each warp, in which they combine their parts of a reduction."""
        return round_up(8 * self.warps, ALIGNMENT)

    @cached_property
    def shared(self) -> dict[Operand, int]:
        """The offset of each array that lies in shared memory."""
        offsets, end = {}, self.joining_bytes
        for home in sorted(dict.fromkeys(self.program.homes.values()), key=lambda each: each.nbytes):
            if end + home.nbytes <= self.target.shared_bytes:
                offsets[home] = end
                end += round_up(home.nbytes, ALIGNMENT)
        return offsets

    @property
    def shared_bytes(self) -> int:
        return max((at + home.nbytes for home, at in self.shared.items()), default=self.joining_bytes)

    @property
    def spilled(self) -> list[Operand]:
        return [home for home in dict.fromkeys(self.program.homes.values()) if home not in self.shared]

    @property
    def scratch(self) -> tuple[Operand, ...]:
        return tuple(Operand(each.name, (self.blocks, *each.shape), each.dtype) for each in self.spilled)

    @property
    def longest_count(self) -> int:
        return max(
            self.program.programs, self.blocks * sum(x.nbytes for x in self.spilled), _longest(self.program.body)
        )

    @property
    def reads(self) -> list[Expr]:
        return [each for statement, _ in leaves(self.program.body) for each in (statement.target, *statement.reads)]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.kernel.operands, *self.scratch)

    def holds_halves(self, element: Expr) -> bool:
        """Whether an array of f32 is only ever given widened halves, which tf32 holds exactly."""
        homes = self.program.homes
        if element.name not in homes:
            return False
        writes = [x for x, _ in leaves(self.program.body) if homes.get(x.target.name) == homes[element.name]]
        return all(isinstance(each, Write) and _is_half(each.value) for each in writes)


def _longest(body: Sequence[Statement]) -> int:
    return max((max(x.variable.extent, _longest(x.body)) for x in body if isinstance(x, Loop)), default=0)


def _is_half(value: Expr) -> bool:
    if value.op == "where":
        return all(map(_is_half, value.arguments[1:]))
    return (
        value.arguments[0].dtype.kind == "half" if value.op == "cast" else value.op == "constant" and not value.detail
    )


class GpuBlockMenu(ChoiceMenu):
    """The choices that the kernel's author declared, and one more: how many warps run a program."""

    def __init__(self, kernel: Custom, target: GpuTarget) -> None:
        self._kernel, self._target = kernel, target
        definition = kernel.definition
        super().__init__(
            f"{kernel.name}@{kernel.digest}", {WARPS: _WARP_COUNTS, **definition.choices}, definition.admits
        )

    def starting_points(self) -> Iterator[Wish]:
        """The author's first choices may be meant for a CPU's caches. The first that fit in shared memory lead."""
        candidates = self._legal[:_TRIED_FOR_A_DEFAULT]
        yield next((x for x in candidates if not self.plan(self.schedule(x)).workspace_bytes), candidates[0])

    def plan(self, schedule: Choices) -> "GpuBlockPlan":
        return GpuBlockPlan(self._kernel, schedule, self._target, super().plan(schedule).features())


@dataclass(frozen=True)
class GpuBlockPlan:
    """A plan that lowers the kernel lazily, because ranking a schedule needs only its features."""

    kernel: Custom
    schedule: Choices
    target: GpuTarget
    described: Features

    def features(self) -> Features:
        return self.described

    @cached_property
    def launches(self) -> GpuPlan:
        knobs = self.schedule.knobs()
        warps = knobs[WARPS] if WARPS not in self.kernel.definition.choices else _WARP_COUNTS[0]
        step = BlockStep(self.kernel, self.kernel.definition.program(knobs), warps, self.target)
        return GpuPlan(self.target, (step,), step, step.scratch)

    @property
    def workspace_bytes(self) -> int:
        return self.launches.workspace_bytes

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        return {}
