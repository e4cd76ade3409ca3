"""Block programs: what a user's own kernel lowers to. They know nothing of any target.

One program runs for each point of a grid, in no fixed order. Its statements act on whole blocks. An element outside
its operand reads as zero and is never written, whatever the masks say.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from .expr import Expr, loads, operations
from .functions import REDUCTIONS
from .operand import Operand


@dataclass(frozen=True)
class Write:
    """`target = value` for all points of `axes` at which the mask holds. Only `value` itself may be a reduction."""

    target: Expr
    """A load."""
    axes: tuple[Expr, ...]
    value: Expr
    mask: Expr | None = None

    @property
    def reads(self) -> list[Expr]:
        return [each for part in (self.value, self.mask, *self.target.arguments) if part for each in loads(part)]


@dataclass(frozen=True)
class Dot:
    """`target[m, n]` gains, or becomes, the sum over k of `a[m, k] * b[k, n]`. All three lie evenly and in bounds."""

    target: Expr
    axes: tuple[Expr, Expr, Expr]
    a: Expr
    b: Expr
    accumulates: bool = False

    @property
    def reads(self) -> list[Expr]:
        return [*loads(self.a), *loads(self.b), *[self.target] * self.accumulates]


@dataclass(frozen=True)
class Loop:
    """`variable` counts from 0 to below `count`, which never exceeds its extent."""

    variable: Expr
    count: Expr
    body: tuple["Statement", ...]

    @property
    def reads(self) -> list[Expr]:
        return [*loads(self.count), *(each for statement in self.body for each in statement.reads)]


Statement: TypeAlias = Write | Dot | Loop


@dataclass(frozen=True)
class BlockProgram:
    grid: tuple[Expr, ...]
    """The axes that number the programs. The first runs fastest."""
    body: tuple[Statement, ...]
    homes: Mapping[str, Operand]
    """For each of a program's own arrays, where it is kept. Two may share a home."""

    @property
    def programs(self) -> int:
        return math.prod(each.extent for each in self.grid)

    @property
    def flops(self) -> int:
        return self.programs * sum(times * _operations(each) for each, times in leaves(self.body))


def leaves(body: Sequence[Statement], times: int = 1) -> Iterator[tuple[Write | Dot, int]]:
    """Each with about how often it runs."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from leaves(statement.body, times * min(statement.variable.extent, 1 << 16))
        else:
            yield statement, times


def _operations(statement: Write | Dot) -> int:
    if isinstance(statement, Dot):
        return 2 * math.prod(each.extent for each in statement.axes)
    over = statement.value.detail if statement.value.op in REDUCTIONS else ()
    return math.prod(each.extent for each in (*statement.axes, *over)) * max(1, min(operations(statement.value), 30))
