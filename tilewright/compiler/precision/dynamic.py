"""Steps that quantise a tensor as the model runs, by the largest magnitude in it.

The zero point is a constant, so its share of each sum is folded at compile time, and only the scale is left to apply.
"""

from tilewright.frontends.ops.elementwise import convert, each, fold, scalar
from tilewright.frontends.ops.quantisation import code_of, dequantise
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import F32, INT8, INT32, UINT8, DType
from tilewright.ir.expr import Expr, apply, bits
from tilewright.ir.graph import Tensor
from tilewright.ir.grouped import LEAST_PEAK
from tilewright.ir.loops import Loops
from tilewright.ir.workload import Fused

from .layers import Layer, Network

_MAGNITUDE = 2**31 - 1
"""The bits of an f32 without its sign."""
_LEAST_CHANNELS = 64
"""A scale for each pixel costs more than it gains if a pixel is only a few vectors."""


def quantised_data(network: Network, layer: Layer, data: Tensor) -> Tensor:
    """A layer's data, quantised and dequantised. Each row has its own scale, unless one sum takes in several rows."""
    workload = layer.workload
    is_by_row = not isinstance(workload, Conv2d) or (
        (*workload.kernel, *workload.stride, *workload.pad) == (1, 1, 1, 1, 0, 0, 0, 0)
        and workload.channels >= _LEAST_CHANNELS
    )
    source = network.before_pooling(layer.data).node.workload
    last_step = (
        source.epilogue if isinstance(source, Fused) else source.nest.value if isinstance(source, Loops) else None
    )
    zero = 0 if last_step and _is_rectified(last_step) else 128
    return _quantised(data, [1] if is_by_row else [0, 1], UINT8, zero)


def quantised_columns(weights: Tensor) -> Tensor:
    """The same for the right operand of a product, with a scale for each column."""
    return _quantised(weights, range(weights.rank - 1), INT8, 0)


def codes_by_row(data: Tensor) -> Tensor:
    return _codes(data, [1], UINT8, 128)[0]


def _quantised(x: Tensor, axes: list[int] | range, dtype: DType, zero: int) -> Tensor:
    return dequantise(*_codes(x, axes, dtype, zero))


def _codes(x: Tensor, axes: list[int] | range, dtype: DType, zero: int) -> tuple[Tensor, Tensor, Tensor]:
    """With their scales and their zero point."""
    x, zero_point = convert(x, F32), scalar(zero, dtype)
    # As integers, magnitudes keep their order, and NaN is the largest. So NaN reaches the results through the scale.
    peaks = fold("max", each(lambda v: bits(v, INT32) & _MAGNITUDE, x), axes, keepdims=True)
    scales = each(lambda peak: apply("maximum", bits(peak, F32), LEAST_PEAK) / (dtype.limits[1] - zero), peaks)
    factors = each(lambda scale: 1 / scale, scales)
    return each(lambda v, factor, z: code_of(v * factor, z), x, factors, zero_point), scales, zero_point


def _is_rectified(value: Expr) -> bool:
    """Whether it is plain to see that a value is never negative."""
    if value.op == "constant":
        return bool(value.detail >= 0)
    if value.op in ("minimum", "maximum"):
        return (all if value.op == "minimum" else any)(map(_is_rectified, value.arguments))
    return value.op == "relu"
