"""Unpacking stored words of narrow weights, in registers or into a block of floats."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.ir.dtypes import F32
from tilewright.schedules.narrow.plan import NarrowPlan

from ..builder import Span
from ..casts import convert
from ..contraction.epilogue import View
from ..contraction.panels import Panels
from ..values import I32, Index, Pointer, Value, element_type
from ..vectors import Vectors

_FRACTION_FIELDS = 16
"""Codes in so many low bits of a word can become floats where they lie, since they fit into the fraction."""


@dataclass(frozen=True)
class Factors:
    """The scales and any zero points of some columns, at one step along k."""

    vectors: Vectors
    plan: NarrowPlan
    starts: tuple[Pointer, ...]

    @staticmethod
    def at(vectors: Vectors, plan: NarrowPlan, views: Mapping[str, View], column: Index, step: Index) -> "Factors":
        layout = plan.factor_layout
        homes = (Panels(views[each.name].origin, layout, is_subdivided=True) for each in plan.product.factors)
        return Factors(vectors, plan, tuple(home.at(column, step) for home in homes))

    def scales(self, line: int) -> Value:
        return self._floats(0, line)

    def zeros(self, line: int) -> Value | None:
        return self._floats(1, line) if len(self.starts) > 1 else None

    def _floats(self, number: int, line: int) -> Value:
        stored = (self.starts[number] + self.plan.factor_layout.line_offset(line)).load(self.vectors.lanes)
        return convert(stored, self.plan.product.factors[number].dtype, F32, self.vectors.fn.module.target)


def unpack_half(plan: NarrowPlan, word: Value, place: int) -> Value:
    half = plan.product.types.b
    element = (word.each("bitcast", I32) >> place * half.bits).each("trunc", element_type(half))
    return convert(element, half, F32, plan.target)


def unpack_integers(plan: NarrowPlan, word: Value, place: int) -> Value:
    """One of the instruction's words. Each of its elements takes the code at `place` among those that lie there."""
    product, words = plan.product, word.each("bitcast", I32)
    assert product.groups
    bits, element_bits = product.groups.bits, F32.bits // product.step_elements
    ones = sum(1 << start for start in range(0, F32.bits, element_bits))
    if product.word_steps > 1:
        words = (words >> place * bits) & ones * ((1 << bits) - 1)
    return words ^ _signed(ones * product.code_shift) if product.code_shift else words


def unpack_floats(plan: NarrowPlan, word: Value, place: int, zeros: Value | None, shares_shifts: bool) -> Value:
    """A code less its zero point, as a float.

    The code's bits become the fraction of a power of two whose exponent makes the lowest of them worth 1. Taking that
    power away again also takes the zero point away, if it is whole. If it `shares_shifts`, several codes are used where
    they lie, which saves instructions but needs more constants.
    """
    groups = plan.product.groups
    assert groups
    position = place * groups.bits
    lowest = position % _FRACTION_FIELDS if shares_shifts else 0
    exponent = F32.fraction_bits - lowest
    field = (word.each("bitcast", I32) >> position - lowest) & (1 << groups.bits) - 1 << lowest
    biased = (field | 127 + exponent << F32.fraction_bits).each("bitcast", element_type(F32))
    if zeros is None:
        return biased - (2.0**exponent + groups.middle)
    return biased - 2.0**exponent - zeros if groups.zeros == F32 else biased - (zeros + 2.0**exponent)


def widen_block(
    vectors: Vectors,
    plan: NarrowPlan,
    views: Mapping[str, View],
    home: Panels,
    packed: Panels,
    block: tuple[Span, Span],
) -> None:
    """Write a block of weights as panels of floats. The block is given by its columns and its steps along k."""
    fn, product, (lines, depth) = vectors.fn, plan.product, block
    for column, count in fn.tiles(lines, packed.layout.width):
        for k, steps in fn.tiles(depth, product.word_steps):
            read, write = home.at(column, k), packed.at(column, k)
            factors = Factors.at(vectors, plan, views, column, k) if product.groups else None
            for line, _ in vectors.split(count):
                word = (read + home.layout.line_offset(line)).load(vectors.lanes)
                if factors:
                    scales, zeros = factors.scales(line), factors.zeros(line)
                    floats = [unpack_floats(plan, word, place, zeros, True) * scales for place in range(steps)]
                else:
                    floats = [unpack_half(plan, word, place) for place in range(steps)]
                for place, vector in enumerate(floats):
                    (write + packed.layout.depth_offset(place) + line).store(vector)


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)
