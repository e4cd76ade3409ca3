"""A machine that code is generated for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from ..ir.dtypes import F32, DType
from .instructions import INSTRUCTIONS, VECTOR_UNITS, Instruction, VectorUnit

CACHE_LINE = 64


@dataclass(frozen=True)
class Caches:
    """Data cache sizes in bytes: a core's own two levels, and the last level that it shares."""

    l1: int
    l2: int
    l3: int


@dataclass(frozen=True)
class Architecture:
    name: str
    baseline_cpu: str
    """The LLVM processor that code is built on. Only a target's listed features are added to it."""
    features: tuple[str, ...]
    """The features that tell targets apart, by LLVM's names. The first is always present."""
    spin_hint: tuple[str, tuple[int, ...]]
    """The intrinsic that a waiting thread repeats, and its arguments."""

    @property
    def linux_triple(self) -> str:
        return f"{self.name}-unknown-linux-gnu"


@dataclass(frozen=True)
class Target:
    name: str
    """The canonical spelling, which is part of a tuning key. It determines `cpu` and `features`."""
    architecture: Architecture
    cpu: str
    """The LLVM processor whose scheduling model is used."""
    features: frozenset[str]
    caches: Caches
    triple: str

    def __str__(self) -> str:
        return self.name

    @cached_property
    def unit(self) -> VectorUnit:
        return next(unit for unit in VECTOR_UNITS if unit.features <= self.features)

    @cached_property
    def widths(self) -> list[int]:
        """Of its vectors, in bits, narrowest first."""
        return sorted(self.instructions(F32)["fma"])

    @property
    def vector_bits(self) -> int:
        return self.widths[-1]

    def instructions(self, dtype: DType) -> Mapping[str, Mapping[int, Instruction]]:
        """Those that multiply operands of this type, by name and then by width in bits."""
        return _instructions(self.features, dtype)

    def can_run(self, other: "Target") -> bool:
        return self.triple == other.triple and other.features <= self.features


@cache
def _instructions(features: frozenset[str], dtype: DType) -> dict[str, dict[int, Instruction]]:
    found: dict[str, dict[int, Instruction]] = {}
    for instruction in INSTRUCTIONS:
        if instruction.features <= features and dtype in instruction.sources:
            found.setdefault(instruction.name, {}).setdefault(instruction.bits, instruction)
    return found
