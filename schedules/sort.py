"""The schedules of a sort: which rows are short enough to rank by counting, and how threads share the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import log2
from typing import Any, ClassVar

from tilewright.ir.dtypes import INT32
from tilewright.ir.errors import ScheduleError
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Dim, at_most, is_fixed, maximum, minimum
from tilewright.ir.sort import Argsort
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .knobs import Knobs
from .layout import round_up
from .menu import Chosen, Features, Wish
from .storage import Packing, Storage

_SHORT_ROWS = (16, 32, 64, 128, 256)
_KEYS_PER_THREAD = 2048
"""Fewer keys are sorted in less time than it takes to hand them to a thread."""


@dataclass(frozen=True)
class SortSchedule(Knobs):
    short: int
    """Rows of up to so many keys are ranked by comparing every pair."""
    split: int

    @property
    def threads(self) -> int:
        return self.split

    def __str__(self) -> str:
        return f"short={self.short} threads={self.split}"


@dataclass(frozen=True)
class SortPlan:
    sort: Argsort
    schedule: SortSchedule
    target: CpuTarget

    def __post_init__(self) -> None:
        if self.schedule.short < 1 or not 1 <= self.schedule.split <= MAX_THREADS:
            raise ScheduleError(f"illegal schedule: short must be positive, and split from 1 to {MAX_THREADS}")

    @property
    def lanes(self) -> int:
        return self.target.vector_bits // self.sort.dtype.bits

    @property
    def threads(self) -> Dim:
        if is_fixed(self.sort.rows, self.sort.length):
            return self.schedule.split
        return minimum(self.schedule.split, _useful_threads(self.sort))

    @property
    def thread_bytes(self) -> Dim:
        """A thread's scratch holds two copies of a row's keys, and then two of their places."""
        if at_most(self.sort.length, self.schedule.short):
            return 0
        return round_up(2 * self.sort.length * (self.sort.dtype.size + INT32.size), CACHE_LINE)

    @property
    def storage(self) -> Storage:
        return Storage([], self.schedule.split * self.thread_bytes)

    @property
    def workspace_bytes(self) -> int:
        return self.storage.workspace_bytes

    def packings(self, operands: Sequence[Operand]) -> dict[str, Packing]:
        return {}


@dataclass(frozen=True)
class SortMenu:
    family: ClassVar[type[Knobs]] = SortSchedule

    sort: Argsort
    target: CpuTarget
    threads: int

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        return {"short": lambda _: self._limits, "split": lambda _: range(1, min(self.threads, self.sort.rows) + 1)}

    def schedule(self, chosen: Chosen) -> SortSchedule:
        return SortSchedule(**chosen)

    def chosen(self, schedule: SortSchedule) -> dict[str, Any]:
        return schedule.knobs()

    def plan(self, schedule: SortSchedule) -> SortPlan:
        return SortPlan(self.sort, schedule, self.target)

    def starting_points(self) -> Iterator[Wish]:
        yield {"short": 8 * self.target.vector_bits // self.sort.dtype.bits, "split": _useful_threads(self.sort)}

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        yield {"short": _SHORT_ROWS[-1], "split": 1}

    @property
    def _limits(self) -> list[int]:
        """The limit on either side of the length. All the others would give one of these two kernels."""
        below = [each for each in _SHORT_ROWS if each < self.sort.length]
        return [*below[-1:], *_SHORT_ROWS[len(below) :][:1]]


def _useful_threads(sort: Argsort) -> Dim:
    return maximum(1, minimum(sort.rows, sort.rows * sort.length // _KEYS_PER_THREAD))


def stretched_sort(sort: Argsort, schedule: SortSchedule, target: CpuTarget, threads: int) -> SortPlan:
    return SortPlan(sort, replace(schedule, split=threads), target)


def sort_features(plan: SortPlan, cold: bool) -> Features:
    return {"counts": plan.sort.length <= plan.schedule.short, "threads": log2(plan.schedule.split)}
