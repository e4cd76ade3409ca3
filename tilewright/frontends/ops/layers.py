"""The layers of networks: convolution, pooling, softmax and normalisation. Images have their channels first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.ir.assumptions import are_equal, is_at_most
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, reduce, where, widened
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.indexing import pad
from tilewright.ir.rows import LayerNorm, Softmax
from tilewright.ir.sizes import greatest, least, maximum, minimum

from .elementwise import axis_of, convert, each, fold, full, mean
from .movement import reshape, swap_axes
from .products import can_multiply


@dataclass(frozen=True)
class Window:
    """Each field has a number for every spatial axis."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    def check(self, x: Tensor) -> None:
        fits = all(len(each) == x.rank - 2 > 0 for each in vars(self).values())
        if (
            not fits
            or min(*self.kernel, *self.stride, *self.dilation) < 1
            or min(map(least, (*self.before, *self.after))) < 0
        ):
            raise GraphError(f"{self} does not fit an input of shape {x.shape}")

    def sizes(self, x: Tensor, rounds_up: bool = False) -> list[int]:
        """The result's spatial sizes. Rounding up never adds a last window that would begin in the padding."""
        self.check(x)
        sizes = []
        for size, taps, step, gap, before, after in zip(x.shape[2:], *vars(self).values(), strict=True):
            room = size + before + after - gap * (taps - 1) - 1
            count = room // step + 1
            if rounds_up:
                count = -(-room // step) + 1
                count = maximum(count - 1, minimum(count, -(-(size + before) // step)))
            sizes.append(count)
        if not all(is_at_most(1, count) for count in sizes):
            raise GraphError(f"a window of {tuple(self.kernel)} is larger than the padded input of shape {x.shape}")
        return sizes

    def reach(self, places: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
        """The input's indices that these taps of the window read, for the result at these places."""
        sides = zip(places, taps, self.stride, self.dilation, self.before, strict=True)
        return [place * step + tap * gap - before for place, tap, step, gap, before in sides]


def can_convolve(dtype: DType) -> bool:
    return dtype.is_operator_type


def convolve(x: Tensor, w: Tensor, window: Window, groups: int, wide: bool = False) -> Tensor:
    """If `wide`, the result keeps the type of the sums."""
    if (
        not can_multiply(x.dtype, w.dtype)
        or not can_convolve(x.dtype)
        or x.rank != w.rank
        or groups < 1
        or not are_equal(x.shape[1], w.shape[1] * groups)
    ):
        raise GraphError(f"{x} cannot be convolved with {w} in {groups} groups")
    shape, dtype = (x.shape[0], w.shape[0], *window.sizes(x)), x.dtype.wide if wide else x.dtype
    if not x.node.size * w.node.size:
        return full(shape, 0, dtype)
    if x.rank > 4:
        return by_slices(partial(convolve, groups=groups, wide=wide), x, w, window)

    def pair(sizes: Sequence[int], missing: int = 1) -> tuple[int, int]:
        """A convolution along one axis is one over an image with a single row."""
        return (missing, *sizes)[-2], sizes[-1]

    pads = (*pair(window.before, 0), *pair(window.after, 0))
    sides = pair(w.shape[2:]), pair(window.stride), pads, pair(window.dilation)
    workload = Conv2d(
        x.shape[0], x.shape[1], pair(x.shape[2:]), w.shape[0], *sides, groups, dtype=x.dtype, weight_dtype=w.dtype
    )
    return convert(Tensor(Node.of(workload, x.node, w.node), shape), dtype)


def by_slices(convolution: Callable[[Tensor, Tensor, Window], Tensor], x: Tensor, w: Tensor, window: Window) -> Tensor:
    """Convolve over one axis fewer. Each slice along the first is an image, with that axis's taps as channels."""
    (images, channels, _, *sides), slices = x.shape, window.sizes(x)[0]
    first, rest = (Window(*(each[part] for each in vars(window).values())) for part in (slice(1), slice(1, None)))
    stacked = loops(
        (images, slices, channels, w.shape[2], *sides),
        lambda image, place, channel, tap, *others: at(x, image, channel, *first.reach([place], [tap]), *others),
    )
    flat = reshape(stacked, (images * slices, channels * w.shape[2], *sides))
    y = convolution(flat, reshape(w, (w.shape[0], -1, *w.shape[3:])), rest)
    return swap_axes(reshape(y, (images, slices, *y.shape[1:])), 1, 2)


def max_pool(x: Tensor, window: Window, rounds_up: bool) -> Tensor:
    def element(image: Expr, channel: Expr, *places: Expr) -> Expr:
        taps = list(map(fresh, window.kernel))
        pixel = at(x, image, channel, *window.reach(places, taps))
        pixel = pad(pixel, x.dtype.limits[0]) if pixel.op == "load" else pixel
        return cast(reduce("max", widened(pixel), *taps), x.dtype)

    return loops((*x.shape[:2], *window.sizes(x, rounds_up)), element)


def sum_pool(x: Tensor, window: Window, rounds_up: bool) -> Tensor:
    """The sums of halves are in f32."""
    shape, taps = (*x.shape[:2], *window.sizes(x, rounds_up)), list(map(fresh, window.kernel))
    return loops(shape, lambda n, c, *i: reduce("sum", widened(at(x, n, c, *window.reach(i, taps))), *taps))


def average_pool(x: Tensor, window: Window, rounds_up: bool, counts_padding: bool) -> Tensor:
    sizes, taps = window.sizes(x, rounds_up), list(map(fresh, window.kernel))
    if counts_padding and max(window.dilation) > 1 and sizes != window.sizes(x):
        raise GraphError("a dilated window that counts padding and overhangs it has no agreed divisor")

    def count(*places: Expr) -> Expr:
        counted = cast(1, x.dtype.wide)
        for index, size, before, after in zip(
            window.reach(places, taps), x.shape[2:], window.before, window.after, strict=True
        ):
            counted = where((index >= -before * counts_padding) & (index < size + after * counts_padding), counted, 0)
        return reduce("sum", counted, *taps)

    sums = sum_pool(x, window, rounds_up)
    if not rounds_up and (counts_padding or not any([*window.before, *window.after])):
        return each(lambda total: total / math.prod(window.kernel), sums, dtype=x.dtype)
    return each(lambda total, n: total / n, sums, loops(sizes, count), dtype=x.dtype)


def softmax(x: Tensor, axis: int) -> Tensor:
    """In half precision the powers and their sum are rounded, as in ONNX's definition of it.

    A long row is rounded only at the end, since a half could not hold its sum, or the least of its terms.
    """
    axis = axis_of(axis, x.rank)
    is_along_rows = math.prod(x.shape[axis + 1 :]) == 1
    if is_along_rows and x.node.size and x.dtype.kind != "half":
        workload = Softmax(x.node.size // x.shape[axis], x.shape[axis], dtype=x.dtype)
        return convert(Tensor(Node.of(workload, x.node), x.shape), x.dtype)
    is_short = greatest(x.shape[axis]) * x.dtype.epsilon <= 1
    powers = each(lambda v: apply("exp", v), _below_the_top(x, axis), dtype=x.dtype if is_short else x.dtype.wide)
    return each(lambda v, total: v / total, powers, fold("sum", powers, [axis], keepdims=True), dtype=x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _below_the_top(x, axis)
    return each(lambda v, total: v - total, shifted, log_sum_below_top(shifted, [axis]), dtype=x.dtype)


def log_sum_below_top(shifted: Tensor, axes: Sequence[int]) -> Tensor:
    """log(sum(exp(shifted))), for values whose largest is 0.

    The largest value adds 1 to the sum, which would drown small terms, so it is counted apart from the rest.
    """
    wide = shifted.dtype.wide
    is_top = each(lambda v: apply("eq", v, 0), shifted, dtype=wide)
    smaller_powers = each(lambda v: where(apply("eq", v, 0), 0, apply("exp", v)), shifted, dtype=wide)
    tops, rest = (fold("sum", terms, axes, keepdims=True) for terms in (is_top, smaller_powers))
    return each(lambda count, total: apply("log1p", count - 1 + total), tops, rest)


def _below_the_top(x: Tensor, axis: int) -> Tensor:
    return each(lambda v, top: v - top, x, fold("max", x, [axis], keepdims=True), dtype=x.dtype.wide)


def statistics(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The mean, and one over the standard deviation."""
    middle = mean(convert(x, x.dtype.wide), axes, keepdims=True)
    variance = mean(each(lambda v, m: (v - m) * (v - m), x, middle, dtype=x.dtype.wide), axes, keepdims=True)
    return middle, each(lambda v: 1 / apply("sqrt", v + eps), variance)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return reshape(values, (x.shape[1], *[1] * (x.rank - 2)))


def batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, middle: Tensor, variance: Tensor, eps: float) -> Tensor:
    gamma, beta, middle, variance = (per_channel(convert(v, x.dtype.wide), x) for v in (gamma, beta, middle, variance))
    scale = each(lambda g, v: g / apply("sqrt", v + eps), gamma, variance)
    shift = each(lambda b, m, s: b - m * s, beta, middle, scale)
    return _scale_and_shift(x, scale, shift, x.dtype)


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, dtype: DType) -> Tensor:
    return each(lambda v, s, t: v * s + t, x, scale, shift, dtype=dtype)


def group_norm(x: Tensor, groups: int, scale: Tensor, bias: Tensor, eps: float) -> Tensor:
    """The scale and the bias have a value for each channel, or for each group."""
    wide = x.dtype.wide
    rows = reshape(convert(x, wide), (x.shape[0], groups, -1))
    plain = layer_norm(rows, 2, full(rows.shape[2:], 1, wide), full(rows.shape[2:], 0, wide), eps)
    shaped = plain if scale.shape == (groups,) else reshape(plain, x.shape)
    result = _scale_and_shift(shaped, per_channel(scale, shaped), per_channel(bias, shaped), x.dtype)
    return reshape(result, x.shape)


def layer_norm(x: Tensor, axis: int, scale: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalises over the axes from `axis` on. A scale or a bias that is not one whole row is applied afterwards."""
    row, wide = x.shape[axis_of(axis, x.rank) :], x.dtype.wide
    if not x.node.size:
        return x
    is_plain = all(each.node.size == math.prod(row) and each.shape[-len(row) :] == row for each in (scale, bias))
    own = (convert(scale, wide), convert(bias, wide)) if is_plain else (full(row, 1, wide), full(row, 0, wide))
    workload = LayerNorm(x.node.size // math.prod(row), math.prod(row), eps, dtype=x.dtype)
    result = Tensor(Node.of(workload, x.node, *(each.node for each in own)), x.shape)
    return convert(result, x.dtype) if is_plain else _scale_and_shift(result, scale, bias, x.dtype)
