"""Attention: `softmax(scale * q @ k.T + mask) @ v` for every head."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from .dtypes import F32, DType
from .errors import SpecError
from .operand import Operand, Role
from .sizes import minimum
from .workload import Workload, spell_sizes, with_ranges


@dataclass(frozen=True)
class Attention(Workload):
    operator: ClassVar[str] = "attention"

    batch: int
    heads: int
    queries: int
    depth: int
    keys: int
    dtype: DType = F32
    causal: bool = False
    """Whether query i sees only the keys up to and including i."""
    mask: tuple[int, ...] | None = None
    """The shape of an additive mask, which broadcasts to (batch, heads, queries, keys)."""
    scale: float | None = None
    """The factor on the scores. None means one over the square root of the depth."""
    bshd: bool = False
    """Whether the heads of one token lie side by side, as a projection leaves them."""
    fast: bool = False

    def __post_init__(self) -> None:
        if not self.dtype.is_real:
            raise SpecError(f"attention needs a floating-point type, not {self.dtype}")
        if self.mask and self.causal:
            raise SpecError("options causal and mask exclude each other")
        full = (self.batch, self.heads, self.queries, self.keys)
        if self.mask and (self.mask[3] != self.keys or not _broadcasts(self.mask, full)):
            raise SpecError(f"the mask must have the shape {spell_sizes(*full)}, or 1 in any of the first three places")

    def __str__(self) -> str:
        options = {
            f"keys={self.keys}": self.keys != self.queries,
            f"scale={self.scale!r}": self.scale is not None,
            self.dtype.name: self.dtype != F32,
            "bshd": self.bshd,
            "causal": self.causal,
            "mask": self.mask == (1, 1, self.queries, self.keys),
            f"mask={spell_sizes(*self.mask or ())}": self.mask not in (None, (1, 1, self.queries, self.keys)),
            "fast": self.fast,
        }
        sizes = spell_sizes(self.batch, self.heads, self.queries, self.depth)
        spelled = [sizes, *(option for option, is_set in options.items() if is_set)]
        return ":".join([self.operator, *with_ranges(spelled, self.symbols)])

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(self.depth) if self.scale is None else self.scale

    @property
    def flops(self) -> int:
        pairs = self.queries * self.keys
        if self.causal:
            # The first queries see a triangle of keys, and any that outnumber the keys see them all.
            side = minimum(self.queries, self.keys)
            pairs = side * (side + 1) // 2 + (self.queries - side) * self.keys
        return 4 * self.batch * self.heads * pairs * self.depth

    @property
    def inputs(self) -> tuple[Operand, ...]:
        own = [self._heads(name, self.queries if name == "q" else self.keys, self.dtype) for name in "qkv"]
        if not self.mask:
            return tuple(own)
        return (
            *own,
            Operand("mask", self.mask[2:] if self.mask[:2] == (1, 1) else self.mask, self.dtype.wide, role=Role.MASK),
        )

    @property
    def output(self) -> Operand:
        return self._heads("out", self.queries, self.dtype.wide)

    def lower(self) -> Self:
        return self

    def _heads(self, name: str, tokens: int, dtype: DType) -> Operand:
        middle = (tokens, self.heads) if self.bshd else (self.heads, tokens)
        return Operand(name, (self.batch, *middle, self.depth), dtype)


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    return all(size in (1, whole) for size, whole in zip(shape, full, strict=True))
