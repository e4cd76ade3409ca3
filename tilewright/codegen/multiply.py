"""Multiply-accumulate instructions: each as the target spells it, or by its portable meaning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from llvmlite import ir

from tilewright.ir.dtypes import INT16, UINT8, DType
from tilewright.schedules.contraction.plan import holds_rows
from tilewright.targets.instructions import Instruction

from . import scalable
from .casts import convert
from .values import I32, Type, Value, arithmetic_type, call, element_type
from .vectors import Vectors

Words: TypeAlias = Callable[[int], Value]
"""From the number of a tile's row, or of a vector of its columns, to their words at one step along k."""


@dataclass(frozen=True)
class Multiplier:
    vectors: Vectors
    instruction: Instruction
    sum_type: DType
    swapped: bool = False
    """Whether a tile's rows come from `b`."""

    @property
    def is_native(self) -> bool:
        return bool(self.instruction.intrinsic) and self.instruction.features <= self.vectors.fn.module.target.features

    def outer_products(self, sums: list[Value], width: int, steps: Sequence[tuple[Words, Words]]) -> None:
        """Add the outer products of the rows and the columns of several steps."""
        if self.instruction.steps > 1 and self.is_native:
            for first in range(0, len(steps), self.instruction.steps):
                self._run(sums, width, steps[first : first + self.instruction.steps])
        else:
            for row, column in steps:
                self.outer_product(sums, width, row, column)

    def outer_product(self, sums: list[Value], width: int, row: Words, column: Words) -> None:
        """Add the product of each row's words and each column's to `sums`, which go by row, then by vector."""
        instruction = self.instruction
        unsigned_rows, unsigned_columns = (instruction.unsigned_a and x for x in (not self.swapped, self.swapped))
        if self.is_native and instruction.by_halves:
            for place in (0, 1):
                rows, columns = self._halves(row, place, unsigned_rows), self._halves(column, place, unsigned_columns)
                self._round(sums, width, rows, columns, lambda total, x, y: total + self._call(total.type, x, y))
            return
        if self.is_native:
            self._round(sums, width, row, column, self._native)
            return
        # There is one round for each element of a word. A matrix instruction has that many for each of a line's
        # two words, which are first copied to the lanes whose sums they belong to.
        picks: list[tuple[list[int] | None, list[int] | None]] = [(None, None)]
        if instruction.rows > 1:
            in_fours = self.vectors.in_every_four
            picks = [(in_fours(w, w, 2 + w, 2 + w), in_fours(w, 2 + w, w, 2 + w)) for w in (0, 1)]
        for row_lanes, column_lanes in picks:
            for place in range(instruction.group(self.sum_type)):
                rows = self._elements(row, place, row_lanes, unsigned_rows)
                columns = self._elements(column, place, column_lanes, unsigned_columns)
                self._round(sums, width, rows, columns, lambda total, x, y: y.multiply_add(x, total))

    def _round(
        self,
        sums: list[Value],
        width: int,
        row: Words,
        column: Words,
        accumulate: Callable[[Value, Value, Value], Value],
    ) -> None:
        """Each operand is loaded at its first use. One side stays in registers as the other streams by."""
        row, column, rows = cache(row), cache(column), len(sums) // width
        lines = [[(i, j) for j in range(width)] for i in range(rows)]
        by_column = holds_rows(rows, width, self.instruction)
        for line in zip(*lines, strict=True) if by_column else lines:
            for i, j in line:
                y, x = column(j), row(i)
                sums[i * width + j] = accumulate(sums[i * width + j], x, y)
            if 3 * len(sums) > self.vectors.unit.registers:
                self.vectors.settle([sums[i * width + j] for i, j in line])

    def _run(self, sums: list[Value], width: int, steps: Sequence[tuple[Words, Words]]) -> None:
        """Row by row, add the products of all these steps in 16 bits, and only then widen them."""
        columns = [[column(j) for j in range(width)] for _, column in steps]
        for i in range(len(sums) // width):
            shorts: list[Value] = []
            for (row, _), held in zip(steps, columns, strict=True):
                word = row(i)
                products = [self._short_products(word, each) for each in held]
                shorts = [x + y for x, y in zip(shorts, products, strict=True)] if shorts else products
                self.vectors.settle(shorts)
            own = slice(i * width, (i + 1) * width)
            sums[own] = [total + self.widened(short) for total, short in zip(sums[own], shorts, strict=True)]
            self.vectors.settle(sums[own])

    def _short_products(self, a: Value, b: Value) -> Value:
        return self._call(self._vector_of(INT16), *(x.convert("bitcast", self._vector_of(UINT8)) for x in (a, b)))

    def widened(self, shorts: Value) -> Value:
        assert self.instruction.widened_by
        ones = shorts.like(1)
        return call(shorts.builder, self.instruction.widened_by, self._vector_of(self.sum_type), [shorts.raw, ones.raw])

    def _halves(self, words: Words, place: int, is_unsigned: bool) -> Words:
        """The first or the second byte of each half of a word, widened to fill that half."""

        def widened(number: int) -> Value:
            halves = words(number).convert("bitcast", self._vector_of(INT16))
            return (halves if place else halves << 8).binary(8, "lshr" if is_unsigned else "ashr")

        return widened

    def _vector_of(self, dtype: DType) -> Type:
        return ir.VectorType(arithmetic_type(dtype), self.instruction.bits // dtype.bits)

    def _call(self, result: Type, *arguments: Value) -> Value:
        assert self.instruction.intrinsic
        return call(arguments[0].builder, self.instruction.intrinsic, result, [each.raw for each in arguments])

    def _native(self, total: Value, row: Value, column: Value) -> Value:
        instruction = self.instruction
        # Only the first operand can be unsigned. Where neither is, only the second can be a lane.
        column_first = self.swapped or (instruction.by_lane and not instruction.unsigned_a)
        a, b = (column, row) if column_first else (row, column)
        if instruction.is_scalable and self.vectors.fn.module.is_scalable:
            return scalable.multiply_add(instruction, total, a, b)
        if instruction.for_one_block:
            return self._by_blocks(instruction.for_one_block, total, row, column)
        assert instruction.element
        a, b = (x.convert("bitcast", self._vector_of(instruction.element)) for x in (a, b))
        if instruction.widened_by:
            shorts = self._short_products(a, b)  # A caller that keeps its sums in 16 bits widens them itself.
            return total + (shorts if total.type == shorts.type else self.widened(shorts))
        return self._call(total.type, total, a, b) if instruction.accumulates else total + self._call(total.type, a, b)

    def _by_blocks(self, neon: Instruction, total: Value, row: Value, column: Value) -> Value:
        """An instruction of SVE where there is none, as NEON's on one block after another."""
        if not neon.intrinsic:
            return row.multiply_add(column, total)
        narrow, lanes = replace(self, instruction=neon), neon.bits // self.sum_type.bits
        blocks = [
            narrow._native(*(x.shuffle(x, range(start, start + lanes)) for x in (total, row, column)))
            for start in range(0, total.lanes, lanes)
        ]
        while len(blocks) > 1:
            blocks = [x.shuffle(y, range(2 * x.lanes)) for x, y in zip(blocks[::2], blocks[1::2], strict=True)]
        return blocks[0]

    def _elements(self, words: Words, place: int, lanes: list[int] | None, is_unsigned: bool) -> Words:
        """One element of every word, widened to the sums' type."""
        element, target = self.instruction.element, self.vectors.fn.module.target

        def widened(number: int) -> Value:
            word = words(number)
            if element is None:
                return word
            word = (word.shuffle(word, lanes) if lanes else word).each("bitcast", I32)
            narrow = (word >> place * element.bits).each("trunc", element_type(element))
            return convert(narrow, UINT8 if is_unsigned else element, self.sum_type, target)

        return widened
