"""Loop nests on a GPU.

The results are cut into *rows*, and a *team* of threads takes one row at a time. Its threads first share the
reductions that the whole row needs, and then share the row's results.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import Expr, loads, nodes
from tilewright.ir.functions import REDUCTIONS
from tilewright.ir.indexing import load, offset
from tilewright.ir.nest import Nest
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import BLOCK_THREADS, WARP, GpuTarget

from ..knobs import Knobs
from ..layout import ceil_div
from ..menu import Chosen, Wish
from .plan import MAX_BLOCKS, GpuPlan

_POWERS = [1 << power for power in range(BLOCK_THREADS.bit_length())]
_ITEMS = (1, 2, 4, 8)


@dataclass(frozen=True)
class GpuLoopSchedule(Knobs):
    team: int
    """How many threads a team has."""
    block: int
    """How many threads a block has."""
    items: int
    """How many rows a team takes, one after another."""

    def __str__(self) -> str:
        return f"blocks of {self.block} threads, in teams of {self.team}, with {self.items} rows each"


@dataclass(frozen=True)
class Rows:
    """A loop nest, seen as rows. Unlike a `Nest`, it may store its result in any affine order."""

    axes: tuple[Expr, ...]
    value: Expr
    result: Expr
    """The element that `value` is stored to, written as a load."""

    @staticmethod
    def of(nest: Nest, result: Operand) -> "Rows":
        return Rows(nest.axes, nest.value, load(result, *nest.axes))

    @cached_property
    def outer(self) -> tuple[Expr, ...]:
        """The axes that pick a row. Unless some reduction serves several results, each result is a row."""
        live = [each for each in self.axes if each.extent > 1]
        leading = set(self.axes) - set(live[-1:])
        common = [node for node in nodes(self.value) if node.op in REDUCTIONS and node.axes <= leading]
        if not common:
            return self.axes
        deepest = max((self.axes.index(each) for node in common for each in node.axes if each in live), default=-1)
        return self.axes[: deepest + 1]

    @property
    def inner(self) -> tuple[Expr, ...]:
        return self.axes[len(self.outer) :]

    @cached_property
    def reductions(self) -> list[Expr]:
        """The reductions that a team computes together. Each comes after the ones that it needs."""
        known = {*self.outer, *(each for each in self.axes if each.extent == 1)}
        return [node for node in nodes(self.value) if node.op in REDUCTIONS and node.axes <= known]

    @property
    def count(self) -> int:
        return extent_of(self.outer)

    @property
    def length(self) -> int:
        """The length of the longest loop that a team shares."""
        return max(extent_of(each) for each in (self.inner, *(node.detail for node in self.reductions)))

    @cached_property
    def is_dense_within(self) -> bool:
        """Whether a team's neighbouring threads would read neighbouring elements."""
        lasts = [node.detail[-1] for node in self.reductions]
        return bool(self.inner) or any(offset(x).coefficient(last) == 1 for x in loads(self.value) for last in lasts)


@dataclass(frozen=True)
class LoopStep:
    rows: Rows
    schedule: GpuLoopSchedule

    @property
    def threads(self) -> int:
        return self.schedule.block

    @property
    def teams(self) -> int:
        return self.threads // self.schedule.team

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows.count, self.teams * self.schedule.items)

    @property
    def shared_bytes(self) -> int:
        """A team of several warps combines their sums in shared memory, where each warp needs 8 bytes."""
        return 8 * self.threads // WARP if self.schedule.team > WARP else 0

    @property
    def longest_count(self) -> int:
        return max(self.rows.count, self.rows.length)

    @property
    def reads(self) -> Sequence[Expr]:
        return loads(self.rows.value)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(each.operand for each in (*self.reads, self.rows.result)))


class GpuLoopMenu:
    family: ClassVar[type[Knobs]] = GpuLoopSchedule

    def __init__(self, nest: Nest, target: GpuTarget) -> None:
        self._nest, self._target = nest, target
        self._rows = Rows.of(nest, Operand("out", nest.shape, nest.value.dtype))

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        rows = self._rows

        def teams(_: Chosen) -> list[int]:
            return [x for x in _POWERS if x < 2 * rows.length and (x == 1 or x * rows.count <= MAX_BLOCKS)]

        def blocks(chosen: Chosen) -> list[int]:
            least = max(chosen["team"], 2 * WARP)
            most = min(512, 2 * rows.count * chosen["team"])
            return [x for x in _POWERS if least <= x <= max(least, most)]

        def items(chosen: Chosen) -> list[int]:
            return [x for x in _ITEMS if x == 1 or (chosen["team"] == 1 and x * chosen["block"] <= rows.count)]

        return {"team": teams, "block": blocks, "items": items}

    def schedule(self, chosen: Chosen) -> GpuLoopSchedule:
        return GpuLoopSchedule(**chosen)

    def chosen(self, schedule: GpuLoopSchedule) -> dict[str, Any]:
        return schedule.knobs()

    def plan(self, schedule: GpuLoopSchedule) -> GpuPlan:
        team, block, items = schedule.team, schedule.block, schedule.items
        if team not in _POWERS or block not in _POWERS or block < max(team, WARP) or items not in _ITEMS:
            raise ScheduleError("a block is whole warps and whole teams, and all sizes are powers of two")
        main = LoopStep(self._rows, schedule)
        if main.blocks > MAX_BLOCKS:
            raise ScheduleError("it needs more blocks than a launch can have")
        made = [stage for stage in self._nest.stages if not stage.copy.constant]
        steps = [default_step(Rows.of(stage.nest, stage.copy), self._target) for stage in made]
        packed = tuple(stage for stage in self._nest.stages if stage.copy.constant)
        return GpuPlan(self._target, (*steps, main), main, tuple(stage.copy for stage in made), packed)

    def starting_points(self) -> Iterator[Wish]:
        yield default_step(self._rows, self._target).schedule.knobs()

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return iter(())


def default_step(rows: Rows, target: GpuTarget) -> LoopStep:
    """Choose teams large enough to read whole cache lines, and larger if the GPU would otherwise stand partly idle."""
    resident_threads = target.units * target.unit_threads
    to_coalesce = WARP if rows.is_dense_within else 1
    to_fill = resident_threads // 2 // rows.count
    wanted = min(max(to_coalesce, to_fill), rows.length // 4, BLOCK_THREADS // 2)
    team = max(x for x in _POWERS if x <= max(1, wanted))
    is_large = rows.count >= 4 * resident_threads and not rows.reductions
    return LoopStep(rows, GpuLoopSchedule(team, max(team, 128), 4 if is_large else 1))


def extent_of(axes: Sequence[Expr]) -> int:
    return math.prod(each.extent for each in axes)
