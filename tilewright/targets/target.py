"""The machines that code is generated for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import ClassVar

from tilewright.ir.contraction import Types
from tilewright.ir.dtypes import F32, DType

from .instructions import Instruction, VectorUnit
from .limits import CACHE_LINE as CACHE_LINE


@dataclass(frozen=True)
class Caches:
    """Data cache sizes in bytes: a core's own two levels, and the last level that it shares."""

    l1: int
    l2: int
    l3: int


@dataclass(frozen=True)
class Target:
    backend: ClassVar[str]
    """The name of the backend that compiles for it."""

    name: str
    """The canonical spelling, which is part of a tuning key."""
    caches: Caches

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Architecture:
    name: str
    baseline_cpu: str
    """The LLVM processor that code is built on. Only a target's listed features are added to it."""
    features: tuple[str, ...]
    """The features that tell targets apart, by LLVM's names."""
    units: tuple[VectorUnit, ...] = field(compare=False, repr=False)
    instructions: tuple[Instruction, ...] = field(compare=False, repr=False)
    spin_hint: tuple[str, tuple[int, ...]] | None = None
    """The intrinsic that a waiting thread repeats, and its arguments."""
    hwcaps: tuple[tuple[str, int, int], ...] = ()
    """Triples of an optional feature, the entry of Linux's auxiliary vector that reports it, and its bit there."""
    baseline_features: tuple[str, ...] = ()
    """Features that every program for this architecture may assume, although `baseline_cpu` lacks them."""
    abi: str = ""

    @property
    def linux_triple(self) -> str:
        return f"{self.name}-unknown-linux-gnu"


@dataclass(frozen=True)
class CpuTarget(Target):
    """A processor that LLVM knows. Its name determines `cpu` and `features`."""

    backend: ClassVar[str] = "cpu"

    architecture: Architecture
    cpu: str
    """The LLVM processor whose scheduling model is used."""
    features: frozenset[str]
    triple: str
    extensions: frozenset[str] = frozenset()
    """Features that a kernel asks the system for as it runs, and does without if it is refused.

    Code that uses them therefore runs wherever `features` are present, and the target's name leaves them out.
    """
    scalable_bits: int = 0
    """The width of its SVE vectors, if it has any. A kernel checks that too as it runs, so the same holds of it."""

    @property
    def all_features(self) -> frozenset[str]:
        return self.features | self.extensions

    @cached_property
    def unit(self) -> VectorUnit:
        return next(unit for unit in self.architecture.units if unit.features <= self.features)

    @cached_property
    def widths(self) -> list[int]:
        """The widths of its vectors in bits, narrowest first."""
        return sorted(self.instructions(F32)["fma"])

    @property
    def vector_bits(self) -> int:
        return self.widths[-1]

    @property
    def without_scalable(self) -> "CpuTarget":
        return replace(self, scalable_bits=0)

    def instructions(self, types: Types | DType, scalable: bool = False) -> Mapping[str, Mapping[int, Instruction]]:
        """Return the instructions that can multiply these types, keyed by name and then by width in bits.

        A single type stands for two operands of that type. SVE's are only among them if `scalable` is set.
        """
        return _instructions(self.architecture, self.all_features, self.scalable_bits if scalable else 0, types)

    def can_run(self, other: Target) -> bool:
        return isinstance(other, CpuTarget) and self.triple == other.triple and other.features <= self.features


@cache
def _instructions(
    architecture: Architecture, features: frozenset[str], scalable_bits: int, given: Types | DType
) -> dict[str, dict[int, Instruction]]:
    types = given if isinstance(given, Types) else Types.usual(given)
    found: dict[str, dict[int, Instruction]] = {}
    for instruction in architecture.instructions:
        if instruction.is_scalable and instruction.bits != scalable_bits:
            continue
        if instruction.features <= features and not instruction.unless & features and instruction.multiplies(types):
            widths = found.setdefault(instruction.name, {})
            if widths.setdefault(instruction.bits, instruction).shift(types.a) and not instruction.shift(types.a):
                widths[instruction.bits] = instruction
    return found
