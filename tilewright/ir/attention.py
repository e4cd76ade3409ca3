"""Attention: `softmax(scale * q @ k.T + mask) @ v` for every head."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from .dtypes import F32, INT64, Array, DType
from .errors import SpecError
from .operand import Operand, Role
from .sizes import is_fixed, minimum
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
    group: int = 1
    """How many neighbouring heads of queries share one head of keys and values."""
    past: bool = False
    """Whether a last input counts, for each sequence, the keys that come before its first query.

    Query i then sees only the keys up to and including `past + i`. Keys that no query sees are never read, so they
    may be the unused end of a cache.
    """

    def __post_init__(self) -> None:
        if not self.dtype.is_real:
            raise SpecError(f"attention needs a floating-point type, not {self.dtype}")
        if self.mask and self.causal:
            raise SpecError("options causal and mask exclude each other")
        if self.past and self.causal:
            raise SpecError("options causal and past exclude each other, since past already hides the future")
        if not is_fixed(self.heads, self.depth):
            raise SpecError("an attention's heads and depth cannot be ranges")
        if self.heads % self.group:
            raise SpecError(f"{self.heads} heads cannot be divided into groups of {self.group}")
        full = (self.batch, self.heads, self.queries, self.keys)
        if self.mask and (self.mask[3] != self.keys or not _broadcasts(self.mask, full)):
            raise SpecError(f"the mask must have the shape {spell_sizes(*full)}, or 1 in any of the first three places")

    def __str__(self) -> str:
        options = {
            f"keys={self.keys}": self.keys != self.queries,
            f"group={self.group}": self.group != 1,
            f"scale={self.scale!r}": self.scale is not None,
            self.dtype.name: self.dtype != F32,
            "bshd": self.bshd,
            "causal": self.causal,
            "past": self.past,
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
    def key_heads(self) -> int:
        return self.heads // self.group

    @property
    def hides_the_future(self) -> bool:
        return self.causal or self.past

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
        own = [self._heads("q", self.heads, self.queries, self.dtype)]
        own += [self._heads(name, self.key_heads, self.keys, self.dtype) for name in "kv"]
        if self.mask:
            shape = self.mask[2:] if self.mask[:2] == (1, 1) else self.mask
            own.append(Operand("mask", shape, self.dtype.wide, role=Role.MASK))
        if self.past:
            own.append(Operand("past", (self.batch,), INT64))
        return tuple(own)

    @property
    def output(self) -> Operand:
        return self._heads("out", self.heads, self.queries, self.dtype.wide)

    def lower(self) -> Self:
        return self

    def timing_inputs(self) -> dict[str, Array]:
        """The queries are the last tokens of a full cache."""
        return {"past": np.full(self.batch, max(0, self.keys - self.queries), np.int64)} if self.past else {}

    def _heads(self, name: str, heads: int, tokens: int, dtype: DType) -> Operand:
        middle = (tokens, heads) if self.bshd else (heads, tokens)
        return Operand(name, (self.batch, *middle, self.depth), dtype)


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    return all(size in (1, whole) for size, whole in zip(shape, full, strict=True))
