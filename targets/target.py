"""A machine that code is generated for."""

from dataclasses import dataclass
from functools import cached_property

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
    def instructions(self) -> dict[int, Instruction]:
        """The best instruction for each vector width in bits, widest first."""
        best: dict[int, Instruction] = {}
        for instruction in INSTRUCTIONS:
            if instruction.features <= self.features:
                best.setdefault(instruction.bits, instruction)
        return best

    @property
    def vector_bits(self) -> int:
        return max(self.instructions)

    def can_run(self, other: "Target") -> bool:
        return self.triple == other.triple and other.features <= self.features
