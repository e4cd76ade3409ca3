"""ONNX's products, convolutions, pooling and normalisations."""

import math
from collections.abc import Sequence

from onnx import TensorProto

from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, reduce, where, widened
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import at_most, maximum

from ..ops import layers as ops
from ..ops.elementwise import axis_of, convert, each, fold, full, mean
from ..ops.movement import broadcast_to, reshape, swap_axes
from ..ops.products import einsum, matmul
from ..ops.transposed import convolve_transposed
from .activations import activation, own_activation
from .node import OnnxNode, element_type, translates


@translates("MatMul")
def _matmul(node: OnnxNode) -> Tensor:
    return matmul(node[0], node[1])


@translates("Gemm", "com.microsoft.FusedGemm")
def _gemm(node: OnnxNode) -> Tensor:
    y = _scaled_product(node)
    return each(own_activation(node, name, "activation_"), y) if (name := node.get("activation", "")) else y


def _scaled_product(node: OnnxNode) -> Tensor:
    a, b = (
        swap_axes(x, -1, -2) if node.get(flag, 0) and x.rank > 1 else x
        for x, flag in ((node[0], "transA"), (node[1], "transB"))
    )
    y, alpha, beta = matmul(a, b, wide=True), node.get("alpha", 1.0), node.get("beta", 1.0)
    y = y if alpha == 1 else each(lambda v: v * alpha, y)
    if (c := node.optional(2)) and beta:
        y = each(
            lambda v, w: v + (w if beta == 1 else w * beta),
            y,
            broadcast_to(c, y.shape) if not at_most(c.node.size, y.node.size) or c.rank > y.rank else c,
        )
    return convert(y, a.dtype)


@translates("Einsum")
def _einsum(node: OnnxNode) -> Tensor:
    return einsum(node.get("equation"), node.all)


@translates("Conv", "com.microsoft.FusedConv")
def _conv(node: OnnxNode) -> Tensor:
    window = window_of(node, node[1].shape[2:])
    y = _with_bias(node, ops.convolve(node[0], node[1], window, node.get("group", 1), wide=True))
    y = each(Expr.__add__, y, node[3]) if node.optional(3) else y
    parameters = iter(node.get("activation_params", []))
    return each(activation(name, parameters, parameters), y) if (name := node.get("activation", "")) else y


@translates("ConvTranspose")
def _conv_transpose(node: OnnxNode) -> Tensor:
    x, kernel, mode = node[0], node[1].shape[2:], node.get("auto_pad", "NOTSET")
    count = len(kernel)
    stride, dilation = (node.get(name, None) or [1] * count for name in ("strides", "dilations"))
    pads, extra = node.get("pads", None) or [0] * 2 * count, node.get("output_padding", None) or [0] * count
    before, after = pads[:count], pads[count:]
    wanted = node.get("output_shape", [])[-count:]
    if not wanted and mode in ("SAME_UPPER", "SAME_LOWER"):
        wanted = [size * step for size, step in zip(x.shape[2:], stride, strict=True)]
    if wanted:
        sides = zip(x.shape[2:], kernel, stride, dilation, extra, wanted, strict=True)
        totals = [(size - 1) * step + gap * (taps - 1) + 1 + more - new for size, taps, step, gap, more, new in sides]
        before = [maximum(0, total) // 2 if mode == "SAME_UPPER" else (maximum(0, total) + 1) // 2 for total in totals]
        after = [total - cut for total, cut in zip(totals, before, strict=True)]
    window = ops.Window(kernel, stride, dilation, before, [cut - more for cut, more in zip(after, extra, strict=True)])
    return _with_bias(node, convolve_transposed(x, node[1], window, node.get("group", 1)))


def _with_bias(node: OnnxNode, y: Tensor) -> Tensor:
    """Halves are rounded once, after the bias is added."""
    x, bias = node[0], node.optional(2)
    return each(lambda v, b: v + b, y, ops.per_channel(bias, y), dtype=x.dtype) if bias else convert(y, x.dtype)


@translates("MaxPool")
def _max_pool(node: OnnxNode) -> Tensor:
    return ops.max_pool(node[0], window_of(node, node.get("kernel_shape")), _rounds_up(node))


@translates("AveragePool")
def _average_pool(node: OnnxNode) -> Tensor:
    window = window_of(node, node.get("kernel_shape"))
    return ops.average_pool(node[0], window, _rounds_up(node), bool(node.get("count_include_pad", 0)))


@translates("LpPool", "GlobalLpPool", "LpNormalization")
def _lp_norm(node: OnnxNode) -> Tensor:
    x, p = node[0], node.get("p", 2)
    powers = each(lambda v: _raised(apply("abs", v), p), x, dtype=x.dtype.wide)
    if node.proto.op_type == "LpPool":
        sums = ops.sum_pool(powers, window_of(node, node.get("kernel_shape")), _rounds_up(node))
    else:
        axes = range(2, x.rank) if node.proto.op_type == "GlobalLpPool" else [node.get("axis", -1)]
        sums = fold("sum", powers, axes, keepdims=True)
    norms = each(lambda v: _raised(v, 1 / p), sums)
    if node.proto.op_type == "LpNormalization":
        return each(lambda v, norm: where(apply("eq", norm, 0), 0, v / norm), x, norms, dtype=x.dtype)
    return convert(norms, x.dtype)


def _raised(x: Expr, power: float) -> Expr:
    return x if power == 1 else x * x if power == 2 else apply("sqrt", x) if power == 0.5 else apply("pow", x, power)


@translates("LRN")
def _local_response(node: OnnxNode) -> Tensor:
    x, size = node[0], node.get("size")

    def element(image: Expr, channel: Expr, *place: Expr) -> Expr:
        tap = fresh(size)
        neighbour = widened(at(x, image, channel + tap - (size - 1) // 2, *place))
        squares = reduce("sum", neighbour * neighbour, tap) * (node.get("alpha", 1e-4) / size)
        divisor = _raised(squares + node.get("bias", 1.0), node.get("beta", 0.75))
        return cast(widened(at(x, image, channel, *place)) / divisor, x.dtype)

    return loops(x.shape, element)


@translates("GlobalAveragePool")
def _global_average(node: OnnxNode) -> Tensor:
    return mean(node[0], range(2, node[0].rank), keepdims=True)


@translates("GlobalMaxPool")
def _global_max(node: OnnxNode) -> Tensor:
    return fold("max", node[0], range(2, node[0].rank), keepdims=True)


@translates("Softmax", "LogSoftmax")
def _softmax(node: OnnxNode) -> Tensor:
    x, function = node[0], ops.softmax if node.proto.op_type == "Softmax" else ops.log_softmax
    if node.opset >= 13:
        return function(x, node.get("axis", -1))
    # Older opsets take all the axes from the given one on as a single row.
    axis = axis_of(node.get("axis", 1), x.rank)
    rows = reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    return reshape(function(rows, 1), x.shape)


@translates("BatchNormalization")
def _batch_norm(node: OnnxNode) -> Tensor:
    if node.get("training_mode", 0):
        raise GraphError("training is not supported")
    return ops.batch_norm(node[0], node[1], node[2], node[3], node[4], node.get("epsilon", 1e-5))


@translates("InstanceNormalization", "GroupNormalization")
def _group_norm(node: OnnxNode) -> Tensor:
    groups = node[0].shape[1] if node.proto.op_type == "InstanceNormalization" else node.get("num_groups")
    return ops.group_norm(node[0], groups, node[1], node[2], node.get("epsilon", 1e-5))


@translates("LayerNormalization")
def _layer_norm(node: OnnxNode) -> Sequence[Tensor]:
    x, eps, axis = node[0], node.get("epsilon", 1e-5), axis_of(node.get("axis", -1), node[0].rank)
    y = ops.layer_norm(x, axis, node[1], node.optional(2) or full(node[1].shape, 0, node[1].dtype), eps)
    if not (node.wants(1) or node.wants(2)):
        return [y]
    stash_type = element_type(node.get("stash_type", TensorProto.FLOAT))
    return [y, *(convert(part, stash_type) for part in ops.statistics(x, range(axis, x.rank), eps))]


def _rounds_up(node: OnnxNode) -> bool:
    return bool(node.get("ceil_mode", 0)) and node.get("auto_pad", "NOTSET") == "NOTSET"


def window_of(node: OnnxNode, kernel: Sequence[int]) -> ops.Window:
    count, mode = len(kernel), node.get("auto_pad", "NOTSET")
    stride, dilation = (node.get(name, None) or [1] * count for name in ("strides", "dilations"))
    pads = node.get("pads", None) or [0] * 2 * count
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        sides = zip(node[0].shape[2:], kernel, stride, dilation, strict=True)
        totals = [
            maximum(0, (size - 1) // step * step + gap * (taps - 1) + 1 - size) for size, taps, step, gap in sides
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    elif mode not in ("NOTSET", "VALID"):
        raise GraphError(f"auto_pad cannot be {mode[:40]!r}")
    return ops.Window(kernel, stride, dilation, pads[:count], pads[count:])
