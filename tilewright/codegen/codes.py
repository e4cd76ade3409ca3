"""Rounding floats to *codes*, the narrow integers of a quantised tensor: `uint8(round(x) + zero)` and its kin.

Step by step that is a rounding, an addition and a conversion that saturates, which x86 does not have. Here one addition
both rounds and converts, and several vectors are saturated and narrowed together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from tilewright.ir.dtypes import F32, DType
from tilewright.ir.expr import Expr, constant
from tilewright.targets.instructions import BLOCK_BITS, PACKS, ROUNDINGS, Intrinsic, intrinsic_for
from tilewright.targets.target import CpuTarget

from .lockstep import joined
from .values import I8, I32, Value, call, element_type

PACKED_AT_ONCE = 4
"""So many vectors of 32-bit integers narrow to one of bytes."""
_MAGIC = 1.5 * 2**23
"""Beside this number an f32's last bit counts ones. Adding it rounds to even, and leaves the integer in the bits."""
_MAX_ZERO = 2**16
_TO_NEAREST = 4
"""The rounding mode that the processor is in, which all other arithmetic takes to be this one."""


@dataclass(frozen=True)
class Rounding:
    """`dtype(round(steps) + zero)`, where `zero` is known to be a small whole number."""

    steps: Expr
    zero: Expr
    dtype: DType

    @staticmethod
    def of(node: Expr) -> "Rounding | None":
        if node.op != "cast" or not _is_code(node.dtype) or (value := node.arguments[0]).dtype != F32:
            return None
        terms = value.arguments if value.op == "add" else (value, constant(0, F32))
        for rounded, zero in (terms, terms[::-1]):
            if rounded.op == "round" and _is_small_and_whole(zero):
                return Rounding(rounded.arguments[0], zero, node.dtype)
        return None

    @property
    def arguments(self) -> tuple[Expr, Expr]:
        return self.steps, self.zero

    def codes(self, arguments: Sequence[tuple[Value, ...]], target: CpuTarget) -> list[Value]:
        """The codes for each of several values of the arguments, all of one width."""
        integers, codes = [self.integers(steps, zero, target) for steps, zero in arguments], []
        for first in range(0, len(integers), PACKED_AT_ONCE):
            group = saturate_together(integers[first : first + PACKED_AT_ONCE], self.dtype, target)
            codes += [group(place, 1) for place in range(min(PACKED_AT_ONCE, len(integers) - first))]
        return codes

    def integers(self, steps: Value, zero: Value, target: CpuTarget) -> Value:
        """The codes in 32 bits, before they are saturated. NaN gives 0 in the end."""
        lanes = max(steps.lanes, zero.lanes)
        least, most = self.dtype.limits
        rounding = intrinsic_for(ROUNDINGS, steps.lanes * F32.bits, target.features)
        if rounding and not least and self.zero is constant(0, F32):  # So it is after a ReLU, and saves an addition.
            return _rounded(rounding, (steps > float(most)).select(float(most), steps))
        lowest, origin = ((number - zero).spread(lanes) for number in (float(least), _MAGIC))
        steps = steps.spread(lanes)
        raised = (steps > lowest).select(steps, lowest)
        # A larger float has larger bits, so those beyond the reach of the addition saturate as they should.
        integers = (raised + _MAGIC).each("bitcast", I32) - origin.each("bitcast", I32)
        return steps.equals(steps).select(integers, 0) if least else integers


def saturate(integers: Value, dtype: DType) -> Value:
    """Narrow what `Rounding.integers` gave. LLVM knows this form, and finds the saturating instructions for it."""
    least, most = map(int, dtype.limits)
    return integers.intrinsic("smax", least).intrinsic("smin", most).each("trunc", element_type(dtype))


def saturate_together(vectors: Sequence[Value], dtype: DType, target: CpuTarget) -> Callable[[int, int], Value]:
    """Narrow up to `PACKED_AT_ONCE` vectors. The result gives, from a place on, 1, 2 or 4 of them as one vector."""
    lanes = vectors[0].lanes
    pack = intrinsic_for(PACKS, lanes * I32.width, target.features)
    if not pack or dtype.size > 1 or len(vectors) == 1:
        return lambda place, count: saturate(joined(vectors[place : place + count]), dtype)
    codes = _packed(pack.name, dtype, *(*vectors, *vectors)[:PACKED_AT_ONCE])
    return lambda place, count: codes.shuffle(codes, range(place * lanes, (place + count) * lanes))


def _rounded(rounding: Intrinsic, x: Value) -> Value:
    result = ir.VectorType(I32, x.lanes)
    masking = [result(None), ir.IntType(x.lanes)(-1), I32(_TO_NEAREST)] if rounding.is_masked else []
    return call(x.builder, rounding.name, result, [x.raw, *masking])


def _packed(pack: str, dtype: DType, first: Value, second: Value, third: Value, fourth: Value) -> Value:
    bits = first.lanes * I32.width

    def halved(name: str, x: Value, y: Value) -> Value:
        result = ir.VectorType(ir.IntType(x.element.width // 2), 2 * x.lanes)
        return call(x.builder, pack.format(name), result, [x.raw, y.raw])

    last_step = "sswb" if dtype.kind == "int" else "uswb"
    packed = halved(last_step, halved("ssdw", first, second), halved("ssdw", third, fourth))
    # Each block now holds one word of four bytes from each of the vectors.
    words = packed.convert("bitcast", first.type)
    order = [PACKED_AT_ONCE * block + each for each in range(PACKED_AT_ONCE) for block in range(bits // BLOCK_BITS)]
    return words.shuffle(words, order).convert("bitcast", ir.VectorType(I8, bits // 8))


def _is_code(dtype: DType) -> bool:
    return dtype.kind in ("int", "uint") and dtype.size <= 2


def _is_small_and_whole(node: Expr) -> bool:
    if node.op == "constant":
        return abs(node.detail) <= _MAX_ZERO and float(node.detail).is_integer()
    return node.op == "cast" and _is_code(node.arguments[0].dtype)
