"""Resampling an array along one axis. Each front end works out the source pixels by its own framework's rule."""

from collections.abc import Sequence

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor

from .elementwise import each
from .movement import broadcast_to, gather, insert_axes, reshape

MAX_SIDE = 1 << 24


def check_side(size: int) -> None:
    """The tables of source pixels are computed at compile time, so their length is limited."""
    if size > MAX_SIDE:
        raise GraphError(f"a side of over {MAX_SIDE:,} is not supported")


def pick(x: Tensor, axis: int, sources: Array) -> Tensor:
    """The elements at these indices along an axis. An index beyond an edge stands for that edge."""
    size = int(x.shape[axis])
    sources = np.clip(sources, 0, size - 1).astype(np.int64)
    repeats = len(sources) // size
    if not np.array_equal(sources, np.arange(size).repeat(repeats)):
        return gather(x, Tensor.constant(sources), axis)
    return repeated(x, axis, repeats)


def repeated(x: Tensor, axis: int, times: int) -> Tensor:
    """Repeating each element is a broadcast, which fuses better than a gather."""
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    copies = broadcast_to(insert_axes(x, [axis + 1]), (*before, size, times, *after))
    return reshape(copies, (*before, size * times, *after))


def along(x: Tensor, axis: int, values: Array) -> Tensor:
    """A constant with one value for each place along an axis, shaped so that it broadcasts against `x`."""
    return Tensor.constant(values.reshape(-1, *[1] * (x.rank - axis - 1)))


def blend(x: Tensor, axis: int, sources: Sequence[Array], weights: Sequence[Array]) -> Tensor:
    """A weighted sum of several elements along an axis. Each tap has an array of sources and one of weights."""
    taps = len(sources)

    def weighted_sum(*elements: Expr) -> Expr:
        products = [pixel * factor for pixel, factor in zip(elements[:taps], elements[taps:], strict=True)]
        return sum(products[1:], start=products[0])

    pixels = [pick(x, axis, indices) for indices in sources]
    factors = [along(x, axis, values.astype(x.dtype.numpy)) for values in weights]
    return each(weighted_sum, *pixels, *factors)
