"""ATen's products, convolutions, pooling, normalisations and attention."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.ir.dtypes import BOOL
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import Expr, apply, cast, reduce, where, widened
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.interpreter import constant_value

from ..ops import layers as ops
from ..ops.elementwise import each, fold, full, quotient
from ..ops.movement import broadcast_to, insert_axes, reshape, swap_axes
from ..ops.products import matmul
from ..ops.transposed import convolve_transposed
from .operation import TAKE_RUN_TIME_FLOATS, Operation, as_operand, convert, translates


@translates("mm", "bmm", "mv", "dot", "_int_mm")
def _product(_: Operation, a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b, wide=True)


@translates("addmm", "baddbmm", "addmv")
def _product_plus(_: Operation, c: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    """Where `beta` is zero, `c` is not read, so a NaN in it does not reach the result."""
    y = matmul(a, b, wide=True)
    if alpha != 1:
        y = each(operator.mul, y, as_operand(alpha, y.dtype))
    if beta == 0:
        return y
    addend = convert(c, y.dtype)
    if isinstance(beta, Tensor):
        addend = each(lambda v, factor: where(apply("eq", factor, 0), 0, v * factor), addend, convert(beta, y.dtype))
    elif beta != 1:
        addend = each(lambda v: v * beta, addend)
    return each(operator.add, y, addend)


TAKE_RUN_TIME_FLOATS.update(("addmm", "baddbmm", "addmv"))


def _spread(count: int, *lists: Sequence[int]) -> list[list[int]]:
    """One number stands for every spatial axis."""
    return [list(each) * (count // len(each)) for each in ([x] if isinstance(x, int) else x for x in lists)]


@translates("convolution", "_convolution")
def _convolution(op: Operation, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    op.require_fixed(x.shape[1], *w.shape)
    count, is_transposed, groups = x.rank - 2, options[3], options[5]
    stride, before, dilation, extra = _spread(count, *options[:3], options[4])
    if is_transposed:
        after = [cut - more for cut, more in zip(before, extra, strict=True)]
        y = convolve_transposed(x, w, ops.Window(w.shape[2:], stride, dilation, before, after), groups)
    else:
        y = ops.convolve(x, w, ops.Window(w.shape[2:], stride, dilation, before, before), groups, wide=True)
    return each(lambda v, b: v + b, y, ops.per_channel(convert(bias, y.dtype), y)) if bias else y


def _window(op: Operation, x: Tensor, *lists: Any) -> tuple[Tensor, ops.Window]:
    """The input with a batch axis, and the window from its kernel, stride, padding and dilation."""
    count = 3 if "3d" in op.name else 2
    kernel, stride, padding, dilation = _spread(count, lists[0], lists[1] or lists[0], *lists[2:])
    return insert_axes(x, range(count + 2 - x.rank)), ops.Window(kernel, stride, dilation, padding, padding)


@translates("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(op: Operation, x: Tensor, *options: Any) -> Sequence[Tensor]:
    if op.wants(1):
        raise UnsupportedError("its indices are used")
    return [reshape(ops.max_pool(*_window(op, x, *options[:4]), options[4]), op.shape)]


@translates("avg_pool2d", "avg_pool3d")
def _average_pool(op: Operation, x: Tensor, *options: Any) -> Tensor:
    (x, window), (rounds_up, counts_padding, divisor) = _window(op, x, *options[:3], 1), options[3:]
    if divisor is None:
        return reshape(ops.average_pool(x, window, rounds_up, counts_padding), op.shape)
    sums = ops.sum_pool(x, window, rounds_up)
    return reshape(each(lambda total: quotient(total, cast(divisor, total.dtype)), sums), op.shape)


@translates("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_pool(op: Operation, x: Tensor, sizes: Sequence[int]) -> Tensor:
    for axis, size in enumerate(sizes, x.rank - len(sizes)):
        x = _average_into(x, axis, size)
    return x


def _average_into(x: Tensor, axis: int, count: int) -> Tensor:
    """Result `i` is the mean of the elements from floor(i * size / count) up to ceil((i + 1) * size / count)."""
    size = x.shape[axis]
    tap = fresh(max(-(-(i + 1) * size // count) - i * size // count for i in range(count)))

    def element(*indices: Expr) -> Expr:
        start, stop = indices[axis] * size // count, (indices[axis] * size + size + count - 1) // count
        term = widened(at(x, *indices[:axis], start + tap, *indices[axis + 1 :]))
        if size % count == 0:
            return reduce("sum", term, tap) / tap.extent
        return reduce("sum", where(start + tap < stop, term, 0), tap) / cast(stop - start, term.dtype)

    return loops((*x.shape[:axis], count, *x.shape[axis + 1 :]), element)


@translates("_softmax")
def _softmax(op: Operation, x: Tensor, axis: int, _: bool) -> Tensor:
    return ops.softmax(convert(x, x.dtype.wide), axis)


@translates("_log_softmax")
def _log_softmax(op: Operation, x: Tensor, axis: int, _: bool) -> Tensor:
    return ops.log_softmax(convert(x, x.dtype.wide), axis)


def _affine(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return weight or full(shape, 1, x.dtype), bias or full(shape, 0, x.dtype)


@translates("native_layer_norm")
def _layer_norm(_: Operation, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Sequence[Tensor]:
    y = ops.layer_norm(x, -len(shape), *_affine(x, shape, weight, bias), eps)
    return y, *ops.statistics(x, range(-len(shape), 0), eps)


@translates("native_group_norm")
def _group_norm(op: Operation, x: Tensor, weight: Any, bias: Any, *options: Any) -> Sequence[Tensor]:
    if op.wants(1) or op.wants(2):
        raise UnsupportedError("its statistics are used")
    return [ops.group_norm(x, options[3], *_affine(x, x.shape[1:2], weight, bias), options[4])]


@translates("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
def _batch_norm(op: Operation, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Sequence[Tensor]:
    """The overloads differ in the rest: running statistics and a training flag may come before momentum and eps."""
    running, eps = [each for each in rest if isinstance(each, Tensor)], rest[-1]
    if op.wants(1) or op.wants(2) or (running and rest[-3] is True):
        raise UnsupportedError("it is training; call .eval() first")
    scale, shift = _affine(x, x.shape[1:2], weight, bias)
    if running:
        return [ops.batch_norm(x, scale, shift, running[0], running[1], eps)]
    affine, statistics = (ops.per_channel(v, x) for v in (scale, shift)), ops.statistics(x, [0, *range(2, x.rank)], eps)
    return [each(lambda v, m, r, s, b: (v - m) * r * s + b, x, *statistics, *affine, dtype=x.dtype)]


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    op: Operation, q: Tensor, k: Tensor, v: Tensor, dropout: float, is_causal: bool, mask: Tensor | None, scale: Any
) -> Sequence[Tensor]:
    """Attention is written out here, and a pass fuses it again once it can see how the heads lie.

    As in PyTorch, a mask is added to the scores, but causality replaces them. So a NaN in a future key is not seen.
    """
    if dropout or op.wants(1):
        raise UnsupportedError("it is training; call .eval() first")
    op.require_fixed(q.shape[1], k.shape[1], q.shape[-1])
    wide, factor = q.dtype.wide, 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    q, k, v = (_with_heads(convert(x, wide), q.shape[1]) for x in (q, k, v))
    scores = each(lambda s: s * factor, matmul(q, swap_axes(k, -1, -2)))
    if mask:
        mask = each(lambda m: where(m, cast(0, wide), -math.inf) if m.dtype == BOOL else m, mask, dtype=wide)
        scores = each(lambda s, m: s + m, scores, mask)
    if is_causal:
        scores = _without_the_future(scores)
        mask = mask and _without_the_future(broadcast_to(mask, (*mask.shape[:-2], *scores.shape[-2:])))
    y = matmul(ops.softmax(scores, -1), v)
    return [_zeros_for_blind_queries(y, mask) if mask else y]


def _without_the_future(scores: Tensor) -> Tensor:
    return loops(scores.shape, lambda *i: where(i[-1] <= i[-2], at(scores, *i), -math.inf))


def _zeros_for_blind_queries(y: Tensor, mask: Tensor) -> Tensor:
    """PyTorch gives zeros to a query from which the mask hides every key."""
    is_blind = each(lambda top: apply("eq", top, -math.inf), fold("max", mask, [-1], keepdims=True))
    known = constant_value(is_blind.node)
    if known is not None and not known.any():
        return y
    return each(lambda blind, value: where(blind, 0, value), is_blind, y)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats each head of keys or values for all the heads of queries that share it."""
    repeated = broadcast_to(insert_axes(x, [2]), (*x.shape[:2], heads // x.shape[1], *x.shape[2:]))
    return reshape(repeated, (x.shape[0], heads, *x.shape[2:]))
