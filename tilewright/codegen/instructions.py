"""What a model's entry point does, as plain data. `program.py` turns it into code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilewright.ir.sizes import Dim, Symbol


@dataclass(frozen=True)
class Location:
    space: Literal["argument", "constant", "arena"]
    at: int
    """The number of the argument or constant, or the offset in the arena."""


@dataclass(frozen=True)
class KernelCall:
    kernel: int
    arguments: Sequence[Location]
    """The kernel's operands, followed by its workspace."""
    check: int = 0
    """If this is not 0, the kernel is a check: when its result is true, the run stops with this status."""
    sizes: Sequence[Dim] = ()
    """The values of the kernel's symbols."""
    results: Dim | None = None
    """The number of its results, if that may be zero. The kernel is then only called when it is not."""


@dataclass(frozen=True)
class HostCall:
    """A call to a function in Python, which is given the arrays and then the sizes of their dimensions."""

    function: int
    arguments: Sequence[Location]
    sizes: Sequence[Dim]


@dataclass(frozen=True)
class Copy:
    source: Location
    destination: Location
    nbytes: Dim


@dataclass(frozen=True)
class While:
    flag: Location
    body: Sequence["Instruction"]


@dataclass(frozen=True)
class Measurement:
    """Give a symbol the value of an int64. Outside the symbol's range, the run stops with the status `check`."""

    value: Location
    symbol: Symbol
    room: Dim
    check: int


@dataclass(frozen=True)
class Draw:
    """Store 64 random bits, or else the number of calls so far."""

    destination: Location
    is_repeatable: bool


Instruction: TypeAlias = KernelCall | HostCall | Copy | While | Measurement | Draw
