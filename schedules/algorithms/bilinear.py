"""Algorithms that trade multiplications for additions, as three tables of coefficients.

Product `p` multiplies `sum(left[p][i] * x[i])` by `sum(right[p][j] * y[j])`, and result `r` is
`sum(results[r][p] * product[p])`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tilewright.ir.dtypes import Array

Table: TypeAlias = Sequence[Sequence[float]]

_POINTS = (0, 1, -1, 2, -2)


@dataclass(frozen=True)
class Bilinear:
    left: Table
    right: Table
    results: Table


@cache
def winograd(tile: int) -> Bilinear:
    """Return F(tile, 3), which computes `tile` results of a filter of three taps from `tile + 2` pixels.

    This is the Toom-Cook construction. Each product belongs to one of the points, and the last to infinity.
    """
    points = _POINTS[: tile + 1]

    def vanishing_at(roots: Sequence[int]) -> list[float]:
        """Return the coefficients of the polynomial with these roots, lowest power first and padded with zero."""
        return [*map(float, np.poly(roots)[::-1]), 0.0][: tile + 2]

    others = [[each for each in points if each != point] for point in points]
    scales = [math.prod(point - each for each in rest) for point, rest in zip(points, others, strict=True)]
    taps = [[float(Fraction(x**power, scale)) for power in range(3)] for x, scale in zip(points, scales, strict=True)]
    results = [[*(x**power for x in points), power == tile - 1] for power in range(tile)]
    pixels = [*map(vanishing_at, others), vanishing_at(points)]
    return Bilinear(left=pixels, right=[*taps, [0, 0, 1]], results=results)


# Strassen's seven products, over the quarters of each matrix in row-major order.
_LEFT = [[1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 1], [1, 1, 0, 0], [-1, 0, 1, 0], [0, 1, 0, -1]]
_RIGHT = [[1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, -1], [-1, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1]]
_RESULTS = [[1, 0, 0, 1, -1, 0, 1], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [1, -1, 1, 0, 0, 1, 0]]


@cache
def strassen(levels: int) -> Bilinear:
    """Return Strassen's algorithm applied `levels` times. A matrix has `2**levels` blocks a side, row by row."""

    def nested(table: ArrayLike) -> Array:
        once = whole = np.reshape(table, (7, 2, 2))
        for _ in range(levels - 1):
            whole = np.kron(whole, once)
        return whole.reshape(len(whole), -1)

    return Bilinear(nested(_LEFT).tolist(), nested(_RIGHT).tolist(), nested(np.transpose(_RESULTS)).T.tolist())
