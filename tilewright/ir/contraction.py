"""Contractions: `out = epilogue(sum over k of a * b)`, where every operand is indexed affinely."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from .dtypes import DType
from .epilogue import SUM
from .expr import Expr, loads
from .sizes import is_fixed
from .weight_format import WeightFormat

__all__ = ["SUM", "Axes", "Contraction", "Types"]

Axes: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True)
class Types:
    """A contraction's four types. Both operands are converted to the type of the sum before they are multiplied."""

    a: DType
    b: DType
    sum: DType
    result: DType
    short_sums: int = 0
    """How many products of a run may be summed in 16 bits, once the outliers are taken out of `b`."""

    @staticmethod
    def usual(operands: DType) -> "Types":
        """The types when both operands are alike and the result is as wide as the sums."""
        return Types(operands, operands, operands.wide, operands.wide)


@dataclass(frozen=True)
class Contraction:
    """Each of the four roles is played by one axis or more, outermost first: a convolution's m has two.

    The last axis of k never indexes a dimension together with an axis of m.
    """

    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    a: Expr
    b: Expr
    out: Expr
    """`a`, `b` and `out` are loads. `a` does not depend on n, `b` on m, or `out` on k."""
    epilogue: Expr
    """It reads the sum in the sum's type, and gives a value of the result's type."""
    extras: tuple[Expr, ...] = ()
    """The loads that the epilogue's other names stand for."""
    accumulates: bool = False
    """Whether the sum begins with what `out` holds, which must then have the sum's type."""
    weight_format: WeightFormat | None = None
    """How a constant `b` is packed. Without one, each schedule packs it to suit its own tile."""
    fill: Expr | None = None
    """The load of the value that `a` has outside its operand. Without one, that value is zero."""
    short_sums: int = 0

    @cached_property
    def types(self) -> Types:
        total = next(each for each in loads(self.epilogue) if each.name == SUM)
        return Types(self.a.dtype, self.b.dtype, total.dtype, self.out.dtype, self.short_sums)

    @property
    def has_half_weights(self) -> bool:
        """Whether `b` is a constant of halves under floats, and stays so in memory: two steps along k share a word.

        That needs pairs which do not straddle the axes of k.
        """
        last, wanted = self.k[-1].extent, self.weight_format
        has_types = self.a.dtype.kind == "float" and self.b.dtype.kind == "half" and self.b.operand.constant
        is_wanted = wanted is None or wanted.element == self.b.dtype
        return (
            has_types
            and is_wanted
            and is_fixed(*self.b.operand.shape)
            and (last % 2 == 0 or 1 < last == self.extent("k"))
        )

    @property
    def roles(self) -> Mapping[str, Axes]:
        return {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k}

    def extent(self, role: str) -> int:
        return math.prod(each.extent for each in self.roles[role])

    @property
    def flops(self) -> int:
        return 2 * math.prod(map(self.extent, self.roles))
