"""A family of kernels, as one record. A backend is a table of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import log2
from typing import Any, Generic, TypeVar

from tilewright.ir.sizes import typical
from tilewright.ir.workload import Workload
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.menu import Features, Menu
from tilewright.schedules.ranges.menu import Stretch, Switch, widest_range
from tilewright.schedules.space import Space

Code = TypeVar("Code", covariant=True)


def operand_sizes(workload: Workload) -> Features:
    """The traits of a workload about which nothing else is known."""
    return {
        f"{x.name} {axis}": log2(max(1, typical(size))) for x in workload.operands for axis, size in enumerate(x.shape)
    }


@dataclass(frozen=True, kw_only=True)
class Family(Generic[Code]):
    """Kernels that share their knobs and their generator. Nothing outside a family names those knobs."""

    form: type
    """It takes the workloads whose `lower()` gives this class, if `suits` is also true of them."""
    suits: Callable[[Workload], bool] = lambda _: True
    """A workload goes to the first family in the table that takes it."""
    schedule: type[Knobs]
    menu: Callable[[Any, Any, int], Menu]
    """From a workload, a target and a number of threads to the knobs' choices.

    The menu's first starting point is the default schedule, and its `plan` derives all that follows from a schedule.
    """
    features: Callable[[Any, bool], Features]
    """From a plan, and whether the weights are cold, to the named numbers that the cost model learns from."""
    traits: Callable[[Any], Features] = operand_sizes
    """From a workload to what makes two of them want the same schedule. A difference of 1 is like doubling a size."""
    generate: Callable[[Any], Code]
    """From a plan to the code, in the form that the backend assembles into a kernel."""
    stretch: Stretch | None = None
    """Plans a schedule for sizes that are only known at run time. Without it, the family takes fixed sizes only."""
    switch: Callable[[Any], Switch] = widest_range
    """From a workload with ranges to the size by which it changes schedules."""

    def space(self, workload: Workload, target: Any, threads: int) -> Space:
        return Space(self.menu(workload, target, threads), features=self.features)


def family_of(workload: Workload, families: Sequence[Family[Code]]) -> Family[Code] | None:
    lowered = workload.lower() if families else None
    return next((each for each in families if isinstance(lowered, each.form) and each.suits(workload)), None)
