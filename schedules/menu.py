"""What a space is made from: the choices that a family of schedules offers for one workload on one target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

from tilewright.ir.operand import Operand
from tilewright.ir.weight_format import WeightFormat
from tilewright.targets.target import CpuTarget

from .knobs import Knobs
from .storage import Packing, Storage

Chosen: TypeAlias = Mapping[str, Any]
"""The values of the knobs that have been chosen so far."""

Wish: TypeAlias = Mapping[str, Any]
"""A wanted value for each knob, which need not be on offer: a space grants the closest one that is.

In place of a value it may hold a function, which is given the earlier knobs and this knob's choices.
"""

WHOLE = 2**40
"""A wish for the largest size on offer."""

Features: TypeAlias = dict[str, float]
KNOWN_GAIN = "algorithm gain"
"""A feature that the cost model adds to its score as it is: the logarithm of a gain in speed that is known ahead."""


class AnyPlan(Protocol):
    @property
    def workspace_bytes(self) -> int: ...

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        """Say how to prepare each constant operand that the kernel expects to get already staged or packed."""


class CpuPlan(AnyPlan, Protocol):
    """What the code that all CPU kernels share needs to know of a plan."""

    @property
    def schedule(self) -> Knobs: ...

    @property
    def target(self) -> CpuTarget: ...

    @property
    def storage(self) -> Storage: ...


@dataclass(frozen=True)
class Hints:
    """What a menu may tell the search about its knobs. The search itself knows none of them by name."""

    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """Maps a word to the next best one, which is taken when the first is wished for but not on offer."""
    least_stays: frozenset[str] = frozenset()
    """Knobs that stay at their smallest choice when an earlier knob changes what that is."""
    most_stays: frozenset[str] = frozenset()
    """Knobs that likewise stay at their largest choice."""
    worth_measuring: Callable[[Sequence[Any]], Sequence[Knobs]] = lambda _: ()
    """Picks the starting points that should be measured early, whatever the cost model says of them."""


class Menu(Protocol):
    """The knobs of a schedule in order, each with choices that depend on those before it.

    Every path through the menu is a legal schedule.

    A knob that would make no difference has one choice, so no two paths are the same kernel. The menu is
    narrower than legality: it leaves out what cannot be fast.

    It may also have `hints`, and a `name` and a number of `kinds`, which `Space.family` and `Space.kinds` describe.
    If its schedules are not flat, it has `read`, which makes one from stored knobs.
    """

    family: ClassVar[type[Knobs]]

    @property
    def knobs(self) -> Mapping[str, Callable[[Chosen], Sequence[Any]]]:
        """Each knob's choices, given the knobs before it."""

    def schedule(self, chosen: Chosen) -> Knobs: ...

    def chosen(self, schedule: Any) -> dict[str, Any]:
        """Return the choices that give this schedule. It is the inverse of `schedule`."""

    def plan(self, schedule: Any) -> AnyPlan:
        """Raises `ScheduleError` if the schedule is illegal. A legal one need not be on the menu."""

    def starting_points(self) -> Iterator[Wish]:
        """Yield schedules that follow from the machine's description alone, the most promising first."""

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        """Yield variants of a schedule that need less and less workspace, the mildest change first."""


def format_of(plan: object) -> WeightFormat | None:
    """The format in which a plan reads its constant weights. Only the plans that pack weights into panels state one."""
    found: WeightFormat | None = getattr(plan, "weight_format", None)
    return found
