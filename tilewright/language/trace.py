"""The statements that a kernel has made so far, and what is left of them in the end."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from tilewright.ir.blocks import BlockProgram, Dot, Loop, Statement, Write
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import KernelError
from tilewright.ir.expr import Expr, axis, nodes
from tilewright.ir.indexing import load
from tilewright.ir.operand import Operand

MAX_ELEMENTS = 1 << 24
"""In one block."""
MAX_RANK = 6
MAX_STATEMENTS = 5000

CURRENT: ContextVar["Trace"] = ContextVar("kernel")


def current() -> "Trace":
    if not (trace := CURRENT.get(None)):
        raise KernelError("this only works inside a kernel that is being compiled")
    return trace


def axes_of(shape: Sequence[int]) -> tuple[Expr, ...]:
    """They are named from the last one back, so blocks that broadcast together share them. Names sort as they lie."""
    if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS:
        raise KernelError(f"a block has at most {MAX_RANK} axes and {MAX_ELEMENTS:,} elements, not the shape {shape}")
    return tuple(axis(f"d{MAX_RANK - len(shape) + place}", size) for place, size in enumerate(shape))


class Trace:
    def __init__(self, grid: Sequence[int]) -> None:
        self.grid = tuple(axis(f"program{place}", size) for place, size in enumerate(grid))
        self.body: list[Statement] = []
        self._homes: dict[str, Operand] = {}
        self._numbers = itertools.count()
        self._open: list[Expr | None] = [None]
        self._owners: dict[str, Expr | None] = {}
        """For each array and each variable, the loop outside which it means nothing."""

    def add(self, statement: Statement) -> None:
        if next(self._numbers) > 3 * MAX_STATEMENTS:
            raise KernelError(f"it has over {MAX_STATEMENTS:,} statements when written out; use range for long loops")
        if not isinstance(statement, Loop):
            parts = (statement.a, statement.b) if isinstance(statement, Dot) else (statement.value, statement.mask)
            used = (x for x in nodes(statement.target, *filter(None, parts)) if x.op in ("axis", "load"))
            if any(self._owners.get(each.name) not in self._open for each in used):
                raise KernelError(
                    "a value has left its loop or branch in a Python object; use tl.static_range for that"
                )
        self.body.append(statement)

    def variable(self, extent: int) -> Expr:
        return axis(f"loop{next(self._numbers)}", extent)

    def array(self, shape: Sequence[int], dtype: DType) -> Expr:
        """The element of a new array."""
        array = Operand(f"block {next(self._numbers)}", tuple(shape) or (1,), dtype)
        self._homes[array.name], self._owners[array.name] = array, self._open[-1]
        return load(array, *axes_of(shape) or (0,))

    def keep(self, shape: Sequence[int], value: Expr, target: Expr | None = None) -> Expr:
        """Compute a value here, and give the load that reads it later."""
        target = target or self.array(shape, value.dtype)
        self.add(Write(target, tuple(each for each in axes_of(shape) if each.extent > 1), value))
        return target

    def is_own(self, element: Expr) -> bool:
        return element.op == "load" and element.name in self._homes

    def share_home(self, array: Expr, other: Expr) -> None:
        old, new = self._homes[array.name], self._homes[other.name]
        self._homes = {name: new if home == old else home for name, home in self._homes.items()}

    def is_same(self, x: Expr, y: Expr) -> bool:
        is_shared = self.is_own(x) and self.is_own(y) and self._homes[x.name] == self._homes[y.name]
        return is_shared and x.arguments == y.arguments

    @contextmanager
    def nested(self, variable: Expr) -> Iterator[list[Statement]]:
        outer, self.body, self._owners[variable.name] = self.body, [], variable
        self._open.append(variable)
        try:
            yield self.body
        finally:
            self.body = outer
            self._open.pop()

    def finish(self) -> BlockProgram:
        body = tuple(self.body)
        while (fewer := self._needed(body, read := {self._homes.get(x.name) for s in body for x in s.reads})) != body:
            body = fewer
        return BlockProgram(self.grid, body, {name: home for name, home in self._homes.items() if home in read})

    def _needed(self, body: Sequence[Statement], read: set[Operand | None]) -> tuple[Statement, ...]:
        """Without copies of an array onto itself, and without what nothing reads."""
        kept: list[Statement] = []
        for each in body:
            if isinstance(each, Loop):
                kept += [replace(each, body=inner)] if (inner := self._needed(each.body, read)) else []
            elif not self.is_own(each.target) or self._homes[each.target.name] in read:
                kept += [] if isinstance(each, Write) and self.is_same(each.target, each.value) else [each]
        return tuple(kept)
