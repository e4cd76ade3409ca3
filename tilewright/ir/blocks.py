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
    """Store `value` to `target` at every point of `axes` where the mask holds.

    `value` may be a reduction, but none of its parts may.
    """

    target: Expr
    """The element that is stored to, written as a load."""
    axes: tuple[Expr, ...]
    value: Expr
    mask: Expr | None = None

    @property
    def reads(self) -> list[Expr]:
        return [each for part in (self.value, self.mask, *self.target.arguments) if part for each in loads(part)]


@dataclass(frozen=True)
class Dot:
    """Store the sum over k of `a[m, k] * b[k, n]` to `target[m, n]`, or add it there if `accumulates`.

    All three have constant strides along their axes, and lie wholly inside their operands.
    """

    target: Expr
    axes: tuple[Expr, Expr, Expr]
    a: Expr
    b: Expr
    accumulates: bool = False

    @property
    def reads(self) -> list[Expr]:
        operands = [*loads(self.a), *loads(self.b)]
        return [*operands, self.target] if self.accumulates else operands


@dataclass(frozen=True)
class Loop:
    """Run `body` with `variable` in `range(count)`. The count never exceeds the variable's extent."""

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
    """Maps the name of each of a program's local arrays to the buffer that holds it. Two may share a buffer."""

    @property
    def programs(self) -> int:
        return math.prod(each.extent for each in self.grid)

    @property
    def flops(self) -> int:
        return self.programs * sum(times * _operations(each) for each, times in leaves(self.body))


def leaves(body: Sequence[Statement], times: int = 1) -> Iterator[tuple[Write | Dot, int]]:
    """Yield each statement that is not a loop, with an estimate of how often it runs."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from leaves(statement.body, times * min(statement.variable.extent, 1 << 16))
        else:
            yield statement, times


def _operations(statement: Write | Dot) -> int:
    if isinstance(statement, Dot):
        return 2 * math.prod(each.extent for each in statement.axes)
    reduced = statement.value.detail if statement.value.op in REDUCTIONS else ()
    points = math.prod(each.extent for each in (*statement.axes, *reduced))
    return points * max(1, min(operations(statement.value), 30))
