"""Quantising and dequantising. A quantised tensor holds integer *codes*, which stand for `(code - zero) * scale`.

These are ordinary loop nests. `compiler/passes/quantised.py` knows them by their form, so a product of two dequantised
tensors becomes an integer contraction, whichever front end or pass wrote it. Scales and zero points broadcast against
the tensor, and may be computed at run time.
"""

from collections.abc import Sequence

from tilewright.ir.dtypes import F32, UINT8, DType
from tilewright.ir.expr import Expr, apply, cast, where
from tilewright.ir.graph import Tensor

from .elementwise import clamp, each, fold, widen


def quantise(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`round(x / scale) + zero`, with ties to even, saturated to the type of `zero`."""
    return each(lambda v, s, z: code_of(v / s, z), x, scale, zero)


def code_of(steps: Expr, zero: Expr) -> Expr:
    """The code that lies nearest to a number of steps from the zero point."""
    return cast(apply("round", steps) + cast(zero, steps.dtype), zero.dtype)


def dequantise(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`(codes - zero) * scale`, in the type of `scale`."""
    return each(value_of, codes, scale, zero)


def value_of(code: Expr, scale: Expr, zero: Expr) -> Expr:
    return (cast(code, scale.dtype) - cast(zero, scale.dtype)) * scale


def dynamic_parameters(x: Tensor, axes: Sequence[int], dtype: DType = UINT8) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that spread the values along these axes, and zero, over all the codes of a type.

    Both keep the axes, with a size of 1. Over all axes, this is ONNX's `DynamicQuantizeLinear`. NaNs are ignored.
    """
    least, most = dtype.limits
    x = widen(x)
    above, below = (fold("nanmax", side, axes, keepdims=True) for side in (x, each(lambda v: -v, x)))

    def step(high: Expr, low: Expr) -> Expr:
        span = apply("relu", high) + apply("relu", low)
        return where(span > 0, span / (most - least), 1)

    scale = each(step, above, below, dtype=F32)
    zero = each(lambda low, s: apply("round", clamp(low / s + least, least, most)), below, scale, dtype=dtype)
    return scale, zero
