"""ONNX's quantised operators. ONNX Runtime's own are in `quantised_contrib.py`."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.ir.dtypes import F32, INT32, UINT8, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, where, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from ..ops.coded import decoded, encoded
from ..ops.elementwise import axis_of, convert, each, scalar
from ..ops.integer_products import integer_convolve, integer_matmul
from ..ops.movement import reshape, squeeze
from ..ops.quantisation import code_of, dynamic_parameters, quantise, value_of
from .layers import window_of
from .node import OnnxNode, element_type, translates


@translates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(node: OnnxNode) -> Tensor:
    x, scale, given = node[0], _scale(node[1]), node.optional(2)
    dtype = _named_type(node, "output_dtype") or (given.dtype if given else UINT8)
    zero = _decoded_zero(given, dtype)
    if dtype.kind not in ("int", "uint", "coded") or dtype.size >= INT32.size:
        raise GraphError(f"it cannot quantise to {dtype}")
    precision = _named_type(node, "precision") or scale.dtype

    def code(value: Expr, scale: Expr, zero: Expr) -> Expr:
        steps = widened(cast(value / scale, precision))
        if not zero.dtype.is_real:
            return code_of(steps, zero)
        return where(apply("eq", zero, 0), steps, steps + zero)  # Adding zero would lose the sign of -0.

    codes = _by_parameters(
        node, partial(each, code, dtype=zero.dtype), convert(x, precision), convert(scale, precision), zero
    )
    return encoded(codes, dtype, saturates=bool(node.get("saturate", 1)))


@translates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(node: OnnxNode) -> Tensor:
    codes, scale = node[0], _scale(node[1])
    if codes.dtype.kind not in ("int", "uint", "coded"):
        raise GraphError(f"it cannot dequantise {codes}")
    zero, dtype = _decoded_zero(node.optional(2), codes.dtype), _named_type(node, "output_dtype") or scale.dtype
    step = partial(each, value_of, dtype=dtype)
    return _by_parameters(node, step, decoded(codes), scale, zero)


def _named_type(node: OnnxNode, attribute: str) -> DType | None:
    return element_type(node.get(attribute)) if node.get(attribute, 0) else None


def _decoded_zero(zero: Tensor | None, dtype: DType) -> Tensor:
    if zero and zero.dtype != dtype:
        raise GraphError(f"its codes have the type {dtype}, but its zero point is {zero}")
    return decoded(zero) if zero else scalar(0, dtype.decoded)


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
def _dynamic_quantize(node: OnnxNode) -> Sequence[Tensor]:
    return quantised_by_range(node[0])


def quantised_by_range(x: Tensor) -> Sequence[Tensor]:
    """Bytes that span the values of `x`, with their scale and zero point."""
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
    if not scale.dtype.decoded.is_real:
        raise GraphError(f"its scale must be of a floating-point type, not {scale.dtype}")
    return decoded(scale)
