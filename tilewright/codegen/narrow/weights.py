"""Unpacking stored words of narrow weights, in registers or into a block of floats."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.ir.dtypes import F32
from tilewright.ir.weight_format import Groups
from tilewright.schedules.narrow.plan import NarrowPlan

from ..builder import Span
from ..casts import convert
from ..contraction.epilogue import View
from ..contraction.panels import Panels
from ..values import I32, Index, Pointer, Value, call, element_type
from ..vectors import Vectors

FRACTION_SPAN = 16
"""Codes in so many low bits of a word can become floats where they lie, since they fit into the fraction."""
_EXPONENT_BITS = (1 << F32.exponent_bits) - 1 << F32.fraction_bits
_EXPONENT_BIAS = 127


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


class FloatCodes:
    """Turns one vector's codes into floats, less their zero points, from the first code in a stored word to the last.

    Every bit of a float's exponent is set in the word. One mask then keeps a code, and the exponent that makes its
    lowest bit worth 1. That gives a power of two plus the code. Taking the power away again also takes a whole zero
    point away. The codes in `span` bits are used where they lie, and the word is shifted for the next ones.
    """

    def __init__(self, groups: Groups, zeros: Value | None, span: int) -> None:
        self._bits, self._span = groups.bits, span
        self._fractional_zeros = zeros if groups.zeros == F32 else None
        whole = groups.middle if zeros is None else 0 if groups.zeros == F32 else zeros
        self._offsets = {lowest: whole + 2.0 ** (F32.fraction_bits - lowest) for lowest in range(0, span, groups.bits)}

    def unpack(self, word: Value, place: int) -> Value:
        shift, lowest = divmod(place * self._bits, self._span)
        if not lowest:
            self._shifted = word.each("bitcast", I32) >> shift * self._span | _EXPONENT_BITS
        exponent = _EXPONENT_BIAS + F32.fraction_bits - lowest
        mask = (1 << self._bits) - 1 << lowest | exponent << F32.fraction_bits
        code = (self._shifted & mask).each("bitcast", element_type(F32)) - self._offsets[lowest]
        return code if self._fractional_zeros is None else code - self._fractional_zeros


class TableCodes:
    """Turns one vector's codes into floats, less the middle code, by looking them up in a register."""

    def __init__(self, vectors: Vectors, groups: Groups) -> None:
        self._vectors, self._bits = vectors, groups.bits
        self._table = vectors.repeating(*range(-groups.middle, groups.middle))

    @staticmethod
    def suits(vectors: Vectors, groups: Groups) -> bool:
        is_widest = vectors.lanes * F32.bits == vectors.fn.module.target.vector_bits
        return bool(vectors.unit.look_up) and is_widest and 1 << groups.bits <= vectors.lanes

    def unpack(self, word: Value, place: int) -> Value:
        intrinsic, indices = self._vectors.unit.look_up, word.each("bitcast", I32) >> place * self._bits
        assert intrinsic
        return call(word.builder, intrinsic, self._table.type, [self._table.raw, indices.raw])


def widen_block(
    vectors: Vectors,
    plan: NarrowPlan,
    views: Mapping[str, View],
    home: Panels,
    packed: Panels,
    lines: Span,
    depth: Span,
) -> None:
    """Write a block of weights as panels of floats."""
    fn, groups = vectors.fn, plan.product.groups
    for column, count in fn.tiles(lines, packed.layout.width):
        for k, steps in fn.tiles(depth, plan.product.word_steps):
            read, write = home.at(column, k), packed.at(column, k)
            for line, _ in vectors.split(count):
                word = (read + home.layout.line_offset(line)).load(vectors.lanes)
                if groups:
                    factors = Factors.at(vectors, plan, views, column, k)
                    codes, scales = FloatCodes(groups, factors.zeros(line), FRACTION_SPAN), factors.scales(line)
                    floats = [codes.unpack(word, place) * scales for place in range(steps)]
                else:
                    floats = [unpack_half(plan, word, place) for place in range(steps)]
                for step, vector in enumerate(floats):
                    (write + packed.layout.depth_offset(step) + line).store(vector)


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)
