"""The nodes that a program carries out itself, between its kernels.

A loop lies flat in its graph, so every pass works on its body as on any other steps:

    go, x = carry(go0), carry(x0)                 the state, as each turn finds it
    ...                                           the body: all that depends on the state
    end = repeat(go, x, next_go, next_x)          while go: go, x = next_go, next_x
    y = result(end)                               the state after the last turn

What does not depend on the state is computed once, before the loop. That is safe even if there is no turn, since no
kernel can fail. Checks, inner loops and calls to Python can, so front ends make them depend on the state. A branch is a
loop of at most one turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias

from .dtypes import Array, DType
from .operand import Operand
from .sizes import Dim, Symbol
from .workload import Workload

Slot: TypeAlias = tuple[tuple[Dim, ...], DType]
"""The shape and the type of an input or a result."""


@dataclass(frozen=True)
class Loop:
    number: int
    """It is greater than that of any loop around this one."""
    trips: Dim = 1
    """How many turns it takes, if that is known ahead. It only weighs the body's kernels."""


@dataclass(frozen=True)
class Control(Workload):
    takes: tuple[Slot, ...]
    gives: Slot

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(Operand(f"x{place}", *slot) for place, slot in enumerate(self.takes))

    @property
    def output(self) -> Operand:
        return Operand("out", *self.gives)

    @property
    def flops(self) -> int:
        return 0

    def lower(self) -> Self:
        return self

    def __str__(self) -> str:
        return f"{self.operator}:{self.output.dtype}[{self.output.size}]"


@dataclass(frozen=True)
class Carry(Control):
    """One array of a loop's state. Its input is the first value. Without one, the first turn must not read it."""

    operator: ClassVar[str] = "carry"
    loop: Loop


@dataclass(frozen=True)
class Repeat(Control):
    """The end of a loop's body. It takes each `Carry`, then the next value of each, then the checks in the body.

    The first of the state is one bool, which says whether there is a turn.
    """

    operator: ClassVar[str] = "repeat"
    loop: Loop
    carried: int

    def __str__(self) -> str:
        return self.operator


@dataclass(frozen=True)
class Result(Control):
    """The last value of one array of a loop's state. It takes the loop's `Repeat`."""

    operator: ClassVar[str] = "result"
    place: int

    def __str__(self) -> str:
        return f"{super().__str__()}:{self.place}"


@dataclass(frozen=True)
class Measure(Control):
    """It gives a symbol the value of one int64. It is a check, which fails if that lies outside the symbol's range.

    A graph computes its checks first and in order, so this comes before any node whose sizes have the symbol.
    """

    operator: ClassVar[str] = "measure"
    symbol: Symbol
    bound: Dim | None = None
    """What the value never exceeds, if that is known."""

    def __str__(self) -> str:
        return f"{self.operator}:{self.symbol}={self.symbol.range}"


@dataclass(frozen=True)
class Entropy(Control):
    """One uint64 that differs in each call. It is random, or else the number of calls so far."""

    operator: ClassVar[str] = "entropy"
    is_repeatable: bool


@dataclass(frozen=True)
class Foreign(Control):
    """A call to Python, for work that another runtime does. `function` takes the inputs, and an array to fill."""

    operator: ClassVar[str] = "foreign"
    function: Callable[[Sequence[Array], Array], None]
    label: str
    """What users know the work as. Several calls may share it."""
