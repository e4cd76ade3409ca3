"""Converting vectors between element types."""

from llvmlite import ir

from tilewright.ir.dtypes import BF16, BOOL, F32, F64, DType
from tilewright.targets.target import CpuTarget

from .values import I32, Value, call, element_type, mangle

_I16, _FLOAT = ir.IntType(16), ir.FloatType()


def convert(x: Value, old: DType, new: DType, target: CpuTarget) -> Value:
    """A bool is one bit here, and a byte in memory."""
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
        return call(
            x.builder, f"llvm.fpto{'su'[new.kind == 'uint']}i.sat.{mangle(result)}.{mangle(x.type)}", result, [x.raw]
        )
    if new.is_real:
        return x.each("sitofp" if old.kind == "int" else "uitofp", element)
    if new.bits <= x.element.width:
        return x.each("trunc", element)
    return x.each("sext" if old.kind == "int" else "zext", element)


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


def _converts_f16(target: CpuTarget) -> bool:
    return bool({"f16c", "neon", "ptx78"} & target.features)


def _widen(x: Value, old: DType, target: CpuTarget) -> Value:
    bits = x.each("zext", I32)
    if old == BF16:
        return (bits << 16).each("bitcast", _FLOAT)
    if _converts_f16(target):
        return x.each("bitcast", ir.HalfType()).each("fpext", _FLOAT)
    # Moved into place, the bits spell the number over 2**112, subnormal ones included.
    size = (bits & 0x7FFF) << 13
    scaled = (size.each("bitcast", _FLOAT) * 2.0**112).each("bitcast", I32)
    return ((size >= 0x7C00 << 13).select(size | 0x7F800000, scaled) | (bits >> 15 << 31)).each("bitcast", _FLOAT)


def _narrow(x: Value, new: DType, target: CpuTarget) -> Value:
    """To nearest, ties to even: adding just under half a unit, and the last bit that is kept, carries into it."""
    bits = x.each("bitcast", I32)
    if new == BF16:
        return x.equals(x).select((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, bits >> 16 | 0x40).each("trunc", _I16)
    if _converts_f16(target):
        return x.each("fptrunc", ir.HalfType()).each("bitcast", _I16)
    size = x.intrinsic("fabs")
    normal = (size.each("bitcast", I32) - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).each("bitcast", I32) & 0x7FF  # Beside 0.5, an f32's last bit is an f16's least value.
    rounded = (size < 2.0**-14).select(subnormal, (size < 2.0**16).select(normal, 0x7C00))
    return (x.equals(x).select(rounded, 0x7E00) | (bits >> 31 << 15)).each("trunc", _I16)
