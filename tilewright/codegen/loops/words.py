"""Putting words together from vectors of bytes, for an instruction that multiplies words."""

from collections.abc import Sequence

from llvmlite import ir

from tilewright.ir.dtypes import INT32, UINT8, DType
from tilewright.targets.instructions import BLOCK_BITS, BYTE_SHUFFLES, Instruction, intrinsic_for

from ..builder import Function
from ..casts import convert
from ..values import I8, I32, Value, call, constant_vector

_ZERO = -1
"""The pick with which a byte shuffle gives zero."""


class Interleaver:
    """It must be made where its values reach all of the function's loops."""

    def __init__(self, fn: Function, instruction: Instruction) -> None:
        assert instruction.element
        self._fn, self._element, self._group = fn, instruction.element, instruction.group(INT32)
        self._type = ir.VectorType(I32, instruction.bits // I32.width)
        self._shuffle = intrinsic_for(BYTE_SHUFFLES, instruction.bits, fn.module.target.features)
        self._picks = [self._opaque_picks(place) for place in range(self._group)] if self._shuffle else []

    def words(self, elements: Sequence[Value], dtype: DType) -> Value:
        """Each lane's word holds that lane of each vector in turn. What follows them is arbitrary."""
        target, lanes = self._fn.module.target, self._type.count
        if len(elements) == 1:
            return convert(elements[0], dtype, INT32, target)
        if self._shuffle and (dtype == UINT8 or self._element.size == 1):
            # A load can put all the bytes into each block for free, and from there one shuffle takes them anywhere.
            repeated = (each.shuffle(each, [*range(lanes)] * INT32.size) for each in elements)
            first, *others = (
                call(each.builder, self._shuffle.name, each.type, [each.raw, picks.raw])
                for each, picks in zip(repeated, self._picks, strict=False)
            )
            for other in others:
                first |= other
            return first.convert("bitcast", self._type)
        order = [place * lanes + lane for lane in range(lanes) for place in range(self._group)]
        if self._element.size > 1:
            low, high = (convert(each, dtype, self._element, target) for each in elements)
            return low.shuffle(high, order).convert("bitcast", self._type)
        # So few bytes are no vector of the target's, so each load is moved as one integer.
        loads = self._fn.zeros(ir.IntType(lanes * I8.width), self._group)
        for place, each in enumerate(elements):
            loads = loads.with_lane(place, each.convert("bitcast", loads.element))
        square = loads.convert("bitcast", ir.VectorType(I8, len(order)))
        return square.shuffle(square, order).convert("bitcast", self._type)

    def _opaque_picks(self, place: int) -> Value:
        """The picks that move each lane's byte to this place in its word.

        They pass through an empty `asm`. If LLVM could see them, it would choose a longer sequence of shuffles.
        """
        own_byte, block_bytes = place * self._element.size, BLOCK_BITS // 8
        lanes = range(self._type.count)
        picks = (lane % block_bytes if byte == own_byte else _ZERO for lane in lanes for byte in range(INT32.size))
        vector = constant_vector(I8, tuple(picks))
        signature, constraint = ir.FunctionType(vector.type, [vector.type]), self._fn.module.target.unit.constraint
        return self._fn.value(self._fn.builder.asm(signature, "", f"={constraint},0", [vector], side_effect=False))
