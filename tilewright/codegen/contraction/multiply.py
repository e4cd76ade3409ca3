"""Multiply-accumulate instructions: each as the target spells it, or by its portable meaning."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from llvmlite import ir

from tilewright.ir.dtypes import UINT8, DType
from tilewright.schedules.contraction.plan import holds_rows
from tilewright.targets.instructions import Instruction

from ..casts import convert
from ..values import I32, Value, arithmetic_type, call, element_type
from ..vectors import Vectors


@dataclass(frozen=True)
class Multiplier:
    vectors: Vectors
    instruction: Instruction
    sum_type: DType
    swapped: bool = False
    """Whether a tile's rows come from `b`."""

    def outer_product(
        self, sums: list[Value], width: int, row: Callable[[int], Value], column: Callable[[int], Value]
    ) -> None:
        """Add the product of each row's words and each column's to `sums`, which go by row, then by vector."""
        instruction = self.instruction
        if instruction.intrinsic and instruction.features <= self.vectors.fn.module.target.features:
            self._round(sums, width, row, column, self._native)
            return
        # There is one round for each element of a word. A matrix instruction has that many for each of a line's
        # two words, which are first copied to the lanes whose sums they belong to.
        picks: list[tuple[list[int] | None, list[int] | None]] = [(None, None)]
        if instruction.rows > 1:
            picks = [([w, w, 2 + w, 2 + w], [w, 2 + w, w, 2 + w]) for w in (0, 1)]
        for row_lanes, column_lanes in picks:
            for place in range(instruction.group(self.sum_type)):
                rows = self._elements(row, place, row_lanes, instruction.unsigned_a and not self.swapped)
                columns = self._elements(column, place, column_lanes, instruction.unsigned_a and self.swapped)
                self._round(sums, width, rows, columns, lambda total, x, y: y.multiply_add(x, total))

    def _round(
        self,
        sums: list[Value],
        width: int,
        row: Callable[[int], Value],
        column: Callable[[int], Value],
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

    def _native(self, total: Value, row: Value, column: Value) -> Value:
        instruction = self.instruction
        assert instruction.element and instruction.intrinsic
        words = ir.VectorType(arithmetic_type(instruction.element), instruction.bits // instruction.element.bits)
        # Only the second operand can be a lane, and only the first unsigned.
        a, b = (
            x.convert("bitcast", words).raw
            for x in ((column, row) if self.swapped or instruction.by_lane else (row, column))
        )
        if instruction.accumulates:
            return call(total.builder, instruction.intrinsic, total.type, [total.raw, a, b])
        return total + call(total.builder, instruction.intrinsic, total.type, [a, b])

    def _elements(
        self, words: Callable[[int], Value], place: int, lanes: list[int] | None, is_unsigned: bool
    ) -> Callable[[int], Value]:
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
