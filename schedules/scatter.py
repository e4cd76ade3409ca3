"""The schedules of a scatter. It mostly copies, so there is little to choose."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import log2
from typing import Any, ClassVar

from tilewright.ir.errors import ScheduleError
from tilewright.ir.operand import Operand
from tilewright.ir.scatter import Scatter
from tilewright.targets.target import CpuTarget

from .knobs import Knobs
from .menu import Chosen, Features, Wish
from .storage import Packing, Storage


@dataclass(frozen=True)
class ScatterSchedule(Knobs):
    lanes: int

    def __str__(self) -> str:
        return f"lanes={self.lanes}"


@dataclass(frozen=True)
class ScatterPlan:
    scatter: Scatter
    schedule: ScatterSchedule
    target: CpuTarget

    def __post_init__(self) -> None:
        if self.schedule.lanes * self.scatter.dtype.bits not in self.target.widths:
            raise ScheduleError(f"illegal schedule for {self.target}: no vectors of that width")

    @property
    def storage(self) -> Storage:
        return Storage([])

    @property
    def workspace_bytes(self) -> int:
        return 0

    def packings(self, operands: Sequence[Operand]) -> dict[str, Packing]:
        return {}


@dataclass(frozen=True)
class ScatterMenu:
    family: ClassVar[type[Knobs]] = ScatterSchedule

    scatter: Scatter
    target: CpuTarget
    threads: int

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        return {"lanes": lambda _: [bits // self.scatter.dtype.bits for bits in self.target.widths[-2:]]}

    def schedule(self, chosen: Chosen) -> ScatterSchedule:
        return ScatterSchedule(**chosen)

    def chosen(self, schedule: ScatterSchedule) -> dict[str, Any]:
        return schedule.knobs()

    def plan(self, schedule: ScatterSchedule) -> ScatterPlan:
        return ScatterPlan(self.scatter, schedule, self.target)

    def starting_points(self) -> Iterator[Wish]:
        yield {"lanes": self.target.vector_bits // self.scatter.dtype.bits}

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return iter(())


def scatter_features(plan: ScatterPlan, cold: bool) -> Features:
    return {"vector width": log2(plan.schedule.lanes * plan.scatter.dtype.bits / plan.target.vector_bits)}
