"""ONNX's quantised operators. ONNX Runtime's own are in `quantised_contrib.py`."""

from collections.abc import Callable, Sequence

from tilewright.ir.dtypes import F32, INT32, UINT8, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, cast, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from ..ops.elementwise import axis_of, convert, each, scalar, widen
from ..ops.integer_products import integer_convolve, integer_matmul
from ..ops.movement import reshape, squeeze
from ..ops.quantisation import code_of, dequantise, dynamic_parameters, quantise
from .layers import window_of
from .node import OnnxNode, element_type, translates


@translates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(node: OnnxNode) -> Tensor:
    x, scale = node[0], _scale(node[1])
    wanted = element_type(node.get("output_dtype")) if node.get("output_dtype", 0) else None
    zero = zero_point(node, 2, wanted or UINT8)
    if wanted and zero.dtype != wanted:
        raise GraphError(f"its zero point has the type {zero.dtype}, but its output_dtype is {wanted}")
    if zero.dtype.kind not in ("int", "uint") or zero.dtype.size >= INT32.size:
        raise GraphError(f"it cannot quantise to {zero.dtype}")
    precision = element_type(node.get("precision")) if node.get("precision", 0) else scale.dtype

    def codes(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        x, scale = convert(x, precision), convert(scale, precision)
        if precision.kind != "half":
            return quantise(x, scale, zero)
        return each(lambda v, s, z: code_of(widened(cast(v / s, precision)), z), x, scale, zero)

    return _by_parameters(node, codes, x, scale, zero)


@translates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(node: OnnxNode) -> Tensor:
    codes, scale = node[0], _scale(node[1])
    zero = zero_point(node, 2, codes.dtype)
    if codes.dtype.kind not in ("int", "uint") or zero.dtype != codes.dtype:
        raise GraphError(f"{codes} and its zero point {zero} must be integers of one type")
    dtype = element_type(node.get("output_dtype")) if node.get("output_dtype", 0) else scale.dtype
    scale = scale if dtype == scale.dtype else widen(scale)
    return convert(_by_parameters(node, dequantise, codes, scale, zero), dtype)


def _by_parameters(
    node: OnnxNode, step: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    """Apply a step whose scales and zero points are for the whole tensor, for each index of an axis, or for blocks."""
    if zero.node.size != 1 and zero.shape != scale.shape:
        raise GraphError(f"its scale {scale} and its zero point {zero} differ in shape")

    def laid_out(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return [reshape(each, ()) if each.node.size == 1 else change(each) for each in (scale, zero)]

    if scale.node.size == 1:
        return step(x, reshape(scale, ()), reshape(zero, ()))
    axis, block = axis_of(node.get("axis", 1), x.rank), node.get("block_size", 0)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not block:
        if scale.shape != (size,):
            raise GraphError(f"its scale {scale} must have one value, or one for each index of axis {axis} of {x}")
        return step(x, *laid_out(lambda each: reshape(each, (size, *[1] * len(after)))))
    blocks = -(-size // block)
    if block < 0 or scale.shape != (*before, blocks, *after):
        raise GraphError(f"its scale {scale} does not fit blocks of {block} along axis {axis} of {x}")
    if size % block == 0:
        parameters = laid_out(lambda each: reshape(each, (*before, blocks, 1, *after)))
        return reshape(step(reshape(x, (*before, blocks, block, *after)), *parameters), x.shape)

    def repeated(each: Tensor) -> Tensor:
        return loops(x.shape, lambda *i: at(each, *i[:axis], i[axis] // block, *i[axis + 1 :]))

    return step(x, *laid_out(repeated))


@translates("DynamicQuantizeLinear")
def dynamic_quantize(node: OnnxNode) -> Sequence[Tensor]:
    x = node[0]
    if x.dtype != F32:
        raise GraphError(f"its input must be of type f32, not {x.dtype}")
    scale, zero = (reshape(each, ()) for each in dynamic_parameters(x, range(x.rank)))
    return quantise(x, scale, zero), scale, zero


@translates("MatMulInteger")
def _matmul_integer(node: OnnxNode) -> Tensor:
    a, b = node[0], node[1]
    return integer_matmul(
        a, b, by_row(zero_point(node, 2, a.dtype), a, b), by_column(zero_point(node, 3, b.dtype), a, b)
    )


@translates("QLinearMatMul")
def _qlinear_matmul(node: OnnxNode) -> Tensor:
    a, b = node[0], node[3]
    sums = integer_matmul(
        a, b, by_row(zero_point(node, 2, a.dtype), a, b), by_column(zero_point(node, 5, b.dtype), a, b)
    )
    scales = product_of_scales(by_row(node[1], a, b), by_column(node[4], a, b))
    return requantise(sums, scales, single(node[6]), single(zero_point(node, 7, a.dtype)))


@translates("ConvInteger")
def _conv_integer(node: OnnxNode) -> Tensor:
    x, w = node[0], node[1]
    zeros = single(zero_point(node, 2, x.dtype)), _by_filter(zero_point(node, 3, w.dtype), w)
    return integer_convolve(x, w, *zeros, window_of(node, w.shape[2:]), node.get("group", 1))


@translates("QLinearConv")
def _qlinear_conv(node: OnnxNode) -> Tensor:
    x, w, bias = node[0], node[3], node.optional(8)
    zeros = single(zero_point(node, 2, x.dtype)), _by_filter(zero_point(node, 5, w.dtype), w)
    window = window_of(node, w.shape[2:])
    sums = integer_convolve(x, w, *zeros, window, node.get("group", 1), bias and _by_filter(bias, w))
    scales = product_of_scales(single(node[1]), _by_filter(node[4], w))
    return requantise(sums, scales, single(node[6]), single(zero_point(node, 7, x.dtype)))


def product_of_scales(data: Tensor, weights: Tensor) -> Tensor:
    """What one unit of an integer product's sums stands for."""
    return each(lambda a, b: a * b, convert(_scale(data), F32), convert(_scale(weights), F32))


def requantise(sums: Tensor, scales: Tensor, result_scale: Tensor, zero: Tensor) -> Tensor:
    """The three scales make one multiplier, as in ONNX's reference and in ONNX Runtime."""
    multiplier = each(lambda s, r: s / r, scales, convert(_scale(result_scale), F32))

    def code(total: Expr, multiplier: Expr, zero: Expr) -> Expr:
        return code_of(cast(total, F32) * multiplier, zero)

    return each(code, sums, multiplier, zero)


def zero_point(node: OnnxNode, place: int, dtype: DType) -> Tensor:
    """An optional input, which is 0 of this type if it is absent."""
    return node.optional(place) or scalar(0, dtype)


def single(parameter: Tensor) -> Tensor:
    if parameter.node.size != 1:
        raise GraphError(f"its scale or zero point {parameter} must have one value")
    return reshape(parameter, ())


def by_row(parameter: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A scale or a zero point of `a`, in a shape that broadcasts against `a @ b`."""
    if parameter.node.size == 1:
        return single(parameter)
    column = reshape(parameter, (*parameter.shape, 1)) if parameter.rank == 1 else parameter
    if column.shape[-1] != 1 or not 2 <= column.rank <= a.rank or not _fits(column, a):
        raise GraphError(f"its scale or zero point {parameter} must have one value, or one for each row of {a}")
    return squeeze(column, [-1]) if b.rank == 1 else column


def by_column(parameter: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A scale or a zero point of `b`, in a shape that broadcasts against `a @ b`."""
    if parameter.node.size == 1:
        return single(parameter)
    row = reshape(parameter, (1, *parameter.shape)) if parameter.rank == 1 else parameter
    if row.shape[-2] != 1 or not 2 <= row.rank <= b.rank or not _fits(row, b):
        raise GraphError(f"its scale or zero point {parameter} must have one value, or one for each column of {b}")
    return squeeze(row, [-2]) if a.rank == 1 else row


def _fits(parameter: Tensor, x: Tensor) -> bool:
    return all(size in (1, wanted) for size, wanted in zip(parameter.shape[::-1], x.shape[::-1], strict=False))


def _by_filter(parameter: Tensor, w: Tensor) -> Tensor:
    if parameter.node.size == 1:
        return single(parameter)
    if parameter.shape != w.shape[:1]:
        raise GraphError(f"its input {parameter} must have one value, or one for each filter of {w}")
    return reshape(parameter, (w.shape[0], *[1] * (w.rank - 2)))


def _scale(scale: Tensor) -> Tensor:
    if not scale.dtype.is_real:
        raise GraphError(f"its scale must be of a floating-point type, not {scale.dtype}")
    return scale
