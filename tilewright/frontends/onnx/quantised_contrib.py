"""The quantised operators that ONNX Runtime's quantisers and optimiser write, in the domain `com.microsoft`."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.dtypes import F32, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import cast
from tilewright.ir.graph import Tensor

from ..ops.elementwise import convert, each
from ..ops.integer_products import BYTES, integer_matmul
from ..ops.movement import concatenate, swap_axes, transpose
from ..ops.quantisation import dequantise, quantise
from .node import TRANSLATORS, OnnxNode, translates
from .quantised import by_column, by_row, product_of_scales, quantised_by_range, requantise, single, zero_point

_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean", "AveragePool", "GlobalAveragePool")


@translates(*(f"com.microsoft.QLinear{name}" for name in _UNARY))
def _unary(node: OnnxNode) -> Tensor:
    x = _values(node, 0)
    if node.get("channels_last", 0):
        y = _in_floats(node, [transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])])
        y = transpose(y, [0, *range(2, x.rank), 1])
    else:
        y = _in_floats(node, [x])
    return _codes(node, y, 3, node[0].dtype)


@translates("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(node: OnnxNode) -> Tensor:
    return _codes(node, _in_floats(node, [_values(node, 0), _values(node, 3)]), 6, node[0].dtype)


@translates("com.microsoft.QLinearWhere")
def _where(node: OnnxNode) -> Tensor:
    return _codes(node, _in_floats(node, [node[0], _values(node, 1), _values(node, 4)]), 7, node[1].dtype)


@translates("com.microsoft.QLinearConcat")
def _concat(node: OnnxNode) -> Tensor:
    places = range(2, max(3, len(node.inputs)), 3)
    return concatenate([_codes(node, _values(node, at), 0, node[at].dtype) for at in places], node.get("axis"))


def _in_floats(node: OnnxNode, inputs: Sequence[Tensor]) -> Tensor:
    """Apply the operator that this one is named after, with the same attributes."""
    proto = type(node.proto)()
    proto.CopyFrom(node.proto)
    proto.op_type, proto.domain = node.proto.op_type.removeprefix("QLinear"), ""
    result = TRANSLATORS[proto.op_type](replace(node, proto=proto, inputs=inputs, opset=node.get("opset", node.opset)))
    assert isinstance(result, Tensor)
    return result


def _values(node: OnnxNode, place: int) -> Tensor:
    """Dequantise an input that is followed by its scale and its zero point."""
    codes = node[place]
    zero = zero_point(node, place + 2, codes.dtype)
    if codes.dtype not in BYTES or zero.dtype != codes.dtype:
        raise GraphError(f"{codes} and its zero point {zero} must both be of type int8 or both of type uint8")
    return dequantise(codes, convert(single(node[place + 1]), F32), single(zero))


def _codes(node: OnnxNode, values: Tensor, place: int, dtype: DType) -> Tensor:
    """Quantise the result by the scale at `place` and the zero point after it."""
    zero = zero_point(node, place + 1, dtype)
    if zero.dtype != dtype:
        raise GraphError(f"the zero point of its result must be of type {dtype}, not {zero.dtype}")
    return quantise(values, convert(single(node[place]), F32), single(zero))


@translates("com.microsoft.QGemm")
def _gemm(node: OnnxNode) -> Tensor:
    if node[0].rank != 2 or node[3].rank != 2:
        raise GraphError(f"{node[0]} and {node[3]} must be matrices")
    a, b = (swap_axes(x, 0, 1) if node.get(flag, 0) else x for x, flag in ((node[0], "transA"), (node[3], "transB")))
    zeros = single(zero_point(node, 2, a.dtype)), by_column(zero_point(node, 5, b.dtype), a, b)
    sums, alpha = integer_matmul(a, b, *zeros, node.optional(6)), node.get("alpha", 1.0)
    scales = product_of_scales(each(lambda s: s * alpha, single(node[1])), by_column(node[4], a, b))
    if not node.optional(7):
        return _scaled(sums, scales, None)
    return requantise(sums, scales, single(node[7]), single(zero_point(node, 8, a.dtype)))


@translates("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_float(node: OnnxNode) -> Tensor:
    a, b = node[0], node[1]
    zeros = zero_point(node, 4, a.dtype), zero_point(node, 5, b.dtype)
    return convert(product_in_floats(a, b, (node[2], node[3]), zeros, node.optional(6)), node[2].dtype)


@translates("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(node: OnnxNode) -> Tensor:
    (a, a_scale, a_zero), b = quantised_by_range(node[0]), node[1]
    return product_in_floats(a, b, (a_scale, node[2]), (a_zero, zero_point(node, 3, b.dtype)), node.optional(4))


def product_in_floats(
    a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor], zeros: tuple[Tensor, Tensor], bias: Tensor | None
) -> Tensor:
    """The product of two quantised operands, in f32."""
    sums = integer_matmul(a, b, by_row(zeros[0], a, b), by_column(zeros[1], a, b))
    return _scaled(sums, product_of_scales(by_row(scales[0], a, b), by_column(scales[1], a, b)), bias)


def _scaled(sums: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    values = each(lambda total, scale: cast(total, F32) * scale, sums, scales)
    return each(lambda v, shift: v + shift, values, convert(bias, F32)) if bias else values
