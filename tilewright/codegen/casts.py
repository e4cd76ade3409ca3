"""Converting vectors between element types."""

from dataclasses import dataclass

from llvmlite import ir

from tilewright.ir.dtypes import BF16, BOOL, F16, F32, F64, DType
from tilewright.targets.target import CpuTarget

from .values import I32, Value, arithmetic_type, call, element_type, mangle

_FLOAT = ir.FloatType()
_LEAST_BF16_LANES = 4


def convert(x: Value, old: DType, new: DType, target: CpuTarget) -> Value:
    """Convert every lane. A bool is one bit here, though it is a byte in memory."""
    if old == new:
        return x
    if old.kind == "half":
        return convert(_widen(x, old, target), F32, new, target)
    if new.kind == "half":
        single = _round_to_odd(x) if old == F64 else convert(x, old, F32, target)
        return _narrow(single, new, target)
    if new == BOOL:
        return ~x.equals(0)
    element = element_type(new)
    if old.is_real and new.is_real:
        return x.each("fpext" if new.size > old.size else "fptrunc", element)
    if old.is_real:
        result = ir.VectorType(element, x.lanes)
        cast = "fptoui" if new.kind == "uint" else "fptosi"
        return call(x.builder, f"llvm.{cast}.sat.{mangle(result)}.{mangle(x.type)}", result, [x.raw])
    if new.is_real:
        return x.each("sitofp" if old.kind == "int" else "uitofp", element)
    if new.bits <= x.element.width:
        return x.each("trunc", element)
    return x.each("sext" if old.kind == "int" else "zext", element)


def narrow_flushing(x: Value, new: DType, target: CpuTarget) -> Value:
    """Like converting an f32 to a half, but a subnormal may become zero, as it does when bf16 is multiplied."""
    if new != BF16 or x.lanes < _LEAST_BF16_LANES or not {"avx512bf16", "bf16"} & target.features:
        return convert(x, F32, new, target)
    return x.each("fptrunc", arithmetic_type(new)).each("bitcast", element_type(new))


def _round_to_odd(x: Value) -> Value:
    """An f64 as the f32 next to it whose last bit is odd, unless it is exact.

    Rounding that to a narrower type gives what one rounding of `x` would. Rounding to nearest twice would not, since
    the first rounding can make a tie.
    """
    nearest = x.each("fptrunc", _FLOAT)
    size, nearest_size = x.intrinsic("fabs"), nearest.each("fpext", x.element).intrinsic("fabs")
    bits = nearest.each("bitcast", I32)
    odd = (nearest_size > size).select((bits - 1) | 1, (nearest_size < size).select(bits | 1, bits))
    return odd.each("bitcast", _FLOAT)


@dataclass(frozen=True)
class _Bits:
    """The bit patterns of a half, and how they relate to those of an f32. All follow from the type's row."""

    dtype: DType

    @property
    def bias(self) -> int:
        return (1 << self.dtype.exponent_bits - 1) - 1

    @property
    def rebias(self) -> int:
        """How much larger an f32's exponent field is for the same number."""
        return 127 - self.bias

    @property
    def dropped(self) -> int:
        """How many more bits an f32's fraction has."""
        return F32.fraction_bits - self.dtype.fraction_bits

    @property
    def sign(self) -> int:
        """The place of the sign bit."""
        return self.dtype.bits - 1

    @property
    def infinity(self) -> int:
        return (1 << self.dtype.exponent_bits) - 1 << self.dtype.fraction_bits

    @property
    def quiet(self) -> int:
        """The bit that makes a NaN quiet."""
        return 1 << self.dtype.fraction_bits - 1


def _is_native(dtype: DType, target: CpuTarget) -> bool:
    """Whether the target converts it with an instruction. Otherwise LLVM would call a library that we do not have."""
    return dtype == F16 and bool({"f16c", "neon", "ptx78"} & target.features)


def _widen(x: Value, old: DType, target: CpuTarget) -> Value:
    half, bits = _Bits(old), x.each("zext", I32)
    if not half.rebias:  # It is the upper part of an f32.
        return (bits << half.dropped).each("bitcast", _FLOAT)
    if _is_native(old, target):
        return x.each("bitcast", ir.HalfType()).each("fpext", _FLOAT)
    # Moved into place, the bits spell the number divided by 2**rebias, even if it is subnormal.
    size = (bits & (1 << half.sign) - 1) << half.dropped
    scaled = (size.each("bitcast", _FLOAT) * 2.0**half.rebias).each("bitcast", I32)
    is_special = size >= half.infinity << half.dropped
    unsigned = is_special.select(size | 0x7F800000, scaled)
    return (unsigned | (bits >> half.sign << 31)).each("bitcast", _FLOAT)


def _narrow(x: Value, new: DType, target: CpuTarget) -> Value:
    """Round to nearest, with ties to even.

    Just under half a unit is added, and so is the last bit that is kept. That carries exactly when it should.
    """
    half, bits, stored = _Bits(new), x.each("bitcast", I32), element_type(new)
    under_half = (1 << half.dropped - 1) - 1
    if not half.rebias:
        is_number = x.equals(x)
        rounded = (bits + under_half + (bits >> half.dropped & 1)) >> half.dropped
        return is_number.select(rounded, bits >> half.dropped | half.quiet).each("trunc", stored)
    if _is_native(new, target):
        return x.each("fptrunc", ir.HalfType()).each("bitcast", stored)
    size = x.intrinsic("fabs")
    rebiased = size.each("bitcast", I32) - (half.rebias << F32.fraction_bits)
    normal = (rebiased + under_half + (bits >> half.dropped & 1)) >> half.dropped
    # Beside this number an f32's last bit is the half's least value, so adding it does the rounding.
    magic = 2.0 ** (1 - half.bias + half.dropped)
    subnormal = (size + magic).each("bitcast", I32) & (2 << new.fraction_bits) - 1
    is_subnormal, is_finite = size < 2.0 ** (1 - half.bias), size < 2.0 ** (1 + half.bias)
    rounded = is_subnormal.select(subnormal, is_finite.select(normal, half.infinity))
    unsigned = x.equals(x).select(rounded, half.infinity | half.quiet)
    return (unsigned | (bits >> 31 << half.sign)).each("trunc", stored)
