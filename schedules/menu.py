"""What a space is made from: the choices that a family of schedules offers for one workload on one target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

from tilewright.ir.operand import Operand

from .knobs import Knobs
from .storage import Packing

Chosen: TypeAlias = Mapping[str, Any]

Wish: TypeAlias = Mapping[str, Any]
"""For each knob, a value, or a function from the knobs before it and its choices to a value."""

WHOLE = 2**40
"""A wish for the largest size on offer."""


class AnyPlan(Protocol):
    @property
    def workspace_bytes(self) -> int: ...

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        """Of the kernel's operands, the constants that it expects to be given already staged or packed."""


class Menu(Protocol):
    """Every path through the menu is a legal schedule.

    A knob that would make no difference has one choice, so no two paths are the same kernel. The menu is
    narrower than legality: it leaves out what cannot be fast.

    It may also have a `name` and a number of `kinds`, which `Space.family` and `Space.kinds` describe.
    """

    family: ClassVar[type[Knobs]]

    @property
    def knobs(self) -> Mapping[str, Callable[[Chosen], Sequence[Any]]]:
        """Each knob's choices, given the knobs before it."""

    def schedule(self, chosen: Chosen) -> Knobs: ...

    def chosen(self, schedule: Any) -> dict[str, Any]:
        """The inverse of `schedule`."""

    def plan(self, schedule: Any) -> AnyPlan:
        """Raises `ScheduleError` if the schedule is illegal. A legal one need not be on the menu."""

    def starting_points(self) -> Iterator[Wish]:
        """What follows from the machine's description alone, the most promising first."""

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        """Changes that need less and less workspace, the mildest first."""
