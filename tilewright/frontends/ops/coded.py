"""Reading and writing the types that quantised models store and nothing computes with, such as int4 and float8."""

import numpy as np

from tilewright.ir.dtypes import F32, INT32, UINT8, DType
from tilewright.ir.expr import Expr, apply, bits, cast, where
from tilewright.ir.formula import at
from tilewright.ir.graph import Tensor

from .elementwise import clamp, each, is_nan


def decoded(x: Tensor) -> Tensor:
    """The same values in an ordinary type."""
    dtype = x.dtype.decoded
    if dtype == x.dtype:
        return x
    if x.node.value is not None:
        return Tensor.constant(x.node.value.astype(dtype.numpy).reshape(x.shape))
    table = Tensor.constant(np.arange(256, dtype=np.uint8).view(x.dtype.numpy).astype(dtype.numpy))
    return each(lambda code: at(table, bits(code, UINT8)), x)


def encoded(x: Tensor, dtype: DType, saturates: bool = True) -> Tensor:
    """The nearest values of a coded type, with ties to even. `x` has the type that it decodes to.

    Integers always saturate. A float that is too large and does not saturate becomes what an infinity does.
    """
    if x.dtype == dtype:
        return x

    def code(value: Expr) -> Expr:
        byte = _float_bits(value, dtype, saturates) if x.dtype.is_real else _integer_bits(value, dtype)
        return bits(cast(byte, UINT8), dtype)

    return each(code, x)


def _integer_bits(value: Expr, dtype: DType) -> Expr:
    import ml_dtypes

    limits = ml_dtypes.iinfo(dtype.numpy)
    return clamp(value, limits.min, limits.max) & (1 << int(limits.bits)) - 1


def _float_bits(value: Expr, dtype: DType, saturates: bool) -> Expr:
    import ml_dtypes

    def bits_of(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number, np.float32).astype(dtype.numpy).view(np.uint8))

    info, size = ml_dtypes.finfo(dtype.numpy), apply("abs", value)
    # Just under half a unit is added, and so is the last bit that is kept. That carries exactly when it should.
    dropped = F32.fraction_bits - info.nmant
    rebiased = bits(size, INT32) - (126 + info.minexp << F32.fraction_bits)
    normal = apply("shr", rebiased + ((1 << dropped - 1) - 1) + (apply("shr", rebiased, dropped) & 1), dropped)
    subnormal = cast(apply("round", size * (1 / float(info.smallest_subnormal))), INT32)
    rounded, largest = where(size < float(info.smallest_normal), subnormal, normal), bits_of(float(info.max))
    unsigned = where(rounded <= largest, rounded, largest if saturates else bits_of(np.inf))
    is_negative = bits(value, INT32) < 0
    if not bits_of(-0.0):  # The pattern of -0 is this type's NaN.
        is_negative &= unsigned > 0
    return where(is_nan(value), bits_of(np.nan), where(is_negative, unsigned | 1 << info.bits - 1, unsigned))
