"""The fastest mixture of choices within an error budget, as a small integer program.

Savings add up. So do the squares of errors, since each layer's rounding is taken to be independent of the others'.
"""

import ctypes
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

from tilewright.compiler.precision.plan import LayerChoice

Pick: TypeAlias = tuple[str, LayerChoice]
"""A layer's name, and another choice than it has."""

_GAP = 0.002
_SECONDS = 5.0


@dataclass(frozen=True)
class Effect:
    saving: float
    """As a share of the model's time. It is negative if the layer gets slower."""
    error: float = 0.0


@dataclass(frozen=True)
class Conversion:
    """A pass over one tensor. It is paid once, if for any of its `causes` a pick of the first set is made and none of
    the second. The picks of one set all belong to one layer."""

    cost: float
    causes: Sequence[tuple[Collection[Pick], Collection[Pick]]]

    def is_needed(self, picks: set[Pick]) -> bool:
        return any(not picks.isdisjoint(needing) and picks.isdisjoint(sparing) for needing, sparing in self.causes)


@dataclass(frozen=True)
class Problem:
    effects: Mapping[Pick, Effect]
    conversions: Sequence[Conversion] = ()

    def saving(self, picks: Collection[Pick]) -> float:
        known = set(picks) & self.effects.keys()
        converting = sum(each.cost for each in self.conversions if each.is_needed(known))
        return sum(self.effects[pick].saving for pick in known) - converting

    def error(self, picks: Collection[Pick]) -> float:
        return math.hypot(*(self.effects[pick].error for pick in picks if pick in self.effects))

    def solve(self, budget: float = math.inf) -> list[Pick]:
        """The picks that save the most, with at most one for each layer."""
        columns = {
            pick: at for at, pick in enumerate(x for x, effect in self.effects.items() if effect.error <= budget)
        }
        if not columns:
            return []
        rows: list[tuple[dict[int, float], float]] = []
        """Each is some coefficients by column, and the most that they may add up to."""
        by_layer = defaultdict(list)
        for (layer, _), column in columns.items():
            by_layer[layer].append(column)
        rows += [(dict.fromkeys(own, 1.0), 1.0) for own in by_layer.values()]
        if 0 < budget < math.inf:
            rows.append(({column: (self.effects[pick].error / budget) ** 2 for pick, column in columns.items()}, 1.0))
        for paid, conversion in enumerate(self.conversions, len(columns)):
            for needing, sparing in conversion.causes:
                signs = {**dict.fromkeys(needing, 1.0), **dict.fromkeys(sparing, -1.0)}
                rows.append(({columns[x]: sign for x, sign in signs.items() if x in columns} | {paid: -1.0}, 0.0))

        costs = np.array([*(-self.effects[pick].saving for pick in columns), *(x.cost for x in self.conversions)])
        matrix = dok_array((len(rows), len(costs)))
        for row, (coefficients, _) in enumerate(rows):
            for column, coefficient in coefficients.items():
                matrix[row, column] = coefficient
        with _standard_output_dropped():
            result = milp(
                costs,
                integrality=np.arange(len(costs)) < len(columns),
                bounds=Bounds(0, 1),
                constraints=LinearConstraint(matrix, ub=[most for _, most in rows]),
                options={"mip_rel_gap": _GAP, "time_limit": _SECONDS},
            )
        return [] if result.x is None else [pick for pick, column in columns.items() if result.x[column] > 0.5]


@contextmanager
def _standard_output_dropped() -> Iterator[None]:
    """On some programs HiGHS prints debugging lines from C, which would spoil the rows that a command prints."""
    flush_c_streams, kept = ctypes.CDLL(None).fflush, os.dup(1)
    flush_c_streams(None)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush_c_streams(None)
        os.dup2(kept, 1)
        os.close(kept)
