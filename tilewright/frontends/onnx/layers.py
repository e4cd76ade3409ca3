"""ONNX's products, convolutions, pooling and normalisations."""

import math
from collections.abc import Sequence

from tilewright.ir.dtypes import INT8, INT32
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import cast
from tilewright.ir.graph import Tensor

from ..ops import layers as ops
from ..ops.elementwise import axis_of, convert, each, fold, full, mean
from ..ops.movement import broadcast_to, reshape, swap_axes
from ..ops.products import einsum, matmul
from .node import Call, translates


@translates("MatMul")
def _matmul(call: Call) -> Tensor:
    return matmul(call[0], call[1])


@translates("MatMulInteger")
def _matmul_integer(call: Call) -> Tensor:
    if len(call.inputs) == 2 and call[0].dtype == call[1].dtype == INT8:
        return matmul(call[0], call[1], wide=True)
    a, b = convert(call[0], INT32), convert(call[1], INT32)
    if zero := call.optional(2):
        a = each(lambda x, z: x - cast(z, INT32), a, reshape(zero, (-1, 1)) if zero.rank == 1 else zero)
    if zero := call.optional(3):
        b = each(lambda x, z: x - cast(z, INT32), b, zero)
    return matmul(a, b)


@translates("Gemm")
def _gemm(call: Call) -> Tensor:
    a, b = (
        swap_axes(x, -1, -2) if call.get(flag, 0) and x.rank > 1 else x
        for x, flag in ((call[0], "transA"), (call[1], "transB"))
    )
    y, alpha, beta = matmul(a, b, wide=True), call.get("alpha", 1.0), call.get("beta", 1.0)
    y = y if alpha == 1 else each(lambda v: v * alpha, y)
    if (c := call.optional(2)) and beta:
        y = each(
            lambda v, w: v + (w if beta == 1 else w * beta),
            y,
            broadcast_to(c, y.shape) if c.node.size > y.node.size or c.rank > y.rank else c,
        )
    return convert(y, a.dtype)


@translates("Einsum")
def _einsum(call: Call) -> Tensor:
    return einsum(call.get("equation"), call.all)


@translates("Conv")
def _conv(call: Call) -> Tensor:
    y = ops.convolve(call[0], call[1], _window(call, call[1].shape[2:]), call.get("group", 1))
    return each(lambda v, b: v + b, y, ops.per_channel(bias, y)) if (bias := call.optional(2)) else y


@translates("MaxPool")
def _max_pool(call: Call) -> Tensor:
    return ops.max_pool(call[0], _window(call, call.get("kernel_shape")), _rounds_up(call))


@translates("AveragePool")
def _average_pool(call: Call) -> Tensor:
    window = _window(call, call.get("kernel_shape"))
    return ops.average_pool(call[0], window, _rounds_up(call), bool(call.get("count_include_pad", 0)))


@translates("GlobalAveragePool")
def _global_average(call: Call) -> Tensor:
    return mean(call[0], range(2, call[0].rank), keepdims=True)


@translates("GlobalMaxPool")
def _global_max(call: Call) -> Tensor:
    return fold("max", call[0], range(2, call[0].rank), keepdims=True)


@translates("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Tensor:
    x, function = call[0], ops.softmax if call.proto.op_type == "Softmax" else ops.log_softmax
    if call.opset >= 13:
        return function(x, call.get("axis", -1))
    axis = axis_of(call.get("axis", 1), x.rank)
    return reshape(function(reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))), 1), x.shape)


@translates("BatchNormalization")
def _batch_norm(call: Call) -> Tensor:
    if call.get("training_mode", 0):
        raise GraphError("training is not supported")
    return ops.batch_norm(call[0], call[1], call[2], call[3], call[4], call.get("epsilon", 1e-5))


@translates("InstanceNormalization", "GroupNormalization")
def _group_norm(call: Call) -> Tensor:
    groups = call[0].shape[1] if call.proto.op_type == "InstanceNormalization" else call.get("num_groups")
    return ops.group_norm(call[0], groups, call[1], call[2], call.get("epsilon", 1e-5))


@translates("LayerNormalization")
def _layer_norm(call: Call) -> Sequence[Tensor]:
    x, eps, axis = call[0], call.get("epsilon", 1e-5), axis_of(call.get("axis", -1), call[0].rank)
    y = ops.layer_norm(x, axis, call[1], call.optional(2) or full(call[1].shape, 0, call[1].dtype), eps)
    return (y, *ops.statistics(x, range(axis, x.rank), eps)) if call.wants(1) or call.wants(2) else (y,)


def _rounds_up(call: Call) -> bool:
    return bool(call.get("ceil_mode", 0)) and call.get("auto_pad", "NOTSET") == "NOTSET"


def _window(call: Call, kernel: Sequence[int]) -> ops.Window:
    count, mode = len(kernel), call.get("auto_pad", "NOTSET")
    stride, dilation = (call.get(name, None) or [1] * count for name in ("strides", "dilations"))
    pads = call.get("pads", None) or [0] * 2 * count
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        sides = zip(call[0].shape[2:], kernel, stride, dilation, strict=True)
        totals = [max(0, (size - 1) // step * step + gap * (taps - 1) + 1 - size) for size, taps, step, gap in sides]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    elif mode not in ("NOTSET", "VALID"):
        raise GraphError(f"auto_pad cannot be {mode[:40]!r}")
    return ops.Window(kernel, stride, dilation, pads[:count], pads[count:])
