"""Contractions: `out = epilogue(sum over k of a * b)`, where every operand is indexed affinely."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .expr import Expr

SUM = "sum"
"""In an epilogue, the name of the finished sum of products."""

Axes = tuple[Expr, ...]


@dataclass(frozen=True)
class Contraction:
    """Each of the four roles is played by one axis or more, outermost first: a convolution's m is two.

    The last axis of k indexes no dimension together with an axis of m.
    """

    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    a: Expr
    b: Expr
    out: Expr
    """These three are loads. `a` does not depend on n, `b` on m, or `out` on k."""
    epilogue: Expr
    extras: tuple[Expr, ...] = ()
    """The loads that the epilogue's other names stand for."""
    accumulates: bool = False
    """Whether the sum begins with what `out` holds."""

    @property
    def roles(self) -> Mapping[str, Axes]:
        return {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k}

    def extent(self, role: str) -> int:
        return math.prod(each.extent for each in self.roles[role])
