"""Transposed convolution, as ordinary convolutions that never multiply the zeros between the input's pixels.

With a stride of s, the results at the places `q * s + r` only meet the taps `r`, `r + s` and so on. So each *phase* r
is a convolution of stride 1, and the phases that have equally many taps are the filters of one convolution.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.assumptions import are_equal
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from .elementwise import full, scalar
from .layers import Window, convolve
from .movement import concatenate, dilate, pad, reshape, transpose


class _Phases(NamedTuple):
    """Neighbouring phases along one axis."""

    first: int
    number: int
    taps: int


def convolve_transposed(x: Tensor, w: Tensor, window: Window, groups: int) -> Tensor:
    """`w` is (channels, filters in a group, *kernel), and the result has the type of the sums.

    The window's `before` and `after` are cut from the whole result. Where they are negative, zeros are added.
    """
    fits = x.rank == w.rank > 2 and all(len(each) == x.rank - 2 for each in vars(window).values())
    if not fits or min(groups, *window.stride, *window.dilation) < 1 or not are_equal(x.shape[1], w.shape[0]):
        raise GraphError(f"{x} cannot be convolved with the transpose of {w} under {window}")
    if w.shape[0] % groups:
        raise GraphError(f"{w.shape[0]} channels cannot be divided into {groups} groups")
    wholes = [
        (size - 1) * step + gap * (taps - 1) + 1
        for size, taps, step, gap in zip(x.shape[2:], w.shape[2:], window.stride, window.dilation, strict=True)
    ]
    # With a dilation too, a phase's taps are not evenly spaced. That rare case does spread the input out.
    spreads = [step if gap > 1 else 1 for step, gap in zip(window.stride, window.dilation, strict=True)]
    strides = [step // spread for step, spread in zip(window.stride, spreads, strict=True)]
    y = _interleaved(dilate(x, [1, 1, *spreads], scalar(0, x.dtype)), w, strides, window.dilation, groups)
    ends = [whole - size - cut for whole, size, cut in zip(wholes, y.shape[2:], window.after, strict=True)]
    return pad(y, [0, 0, *(-cut for cut in window.before)], [0, 0, *ends], "constant", scalar(0, y.dtype))


def _interleaved(x: Tensor, w: Tensor, strides: Sequence[int], dilation: Sequence[int], groups: int) -> Tensor:
    """The whole result, followed by zeros up to a multiple of the stride."""
    rank, images, filters = x.rank - 2, x.shape[0], w.shape[1]
    kinds = [_kinds_of_phases(taps, step) for taps, step in zip(w.shape[2:], strides, strict=True)]
    reach = [gap * (own[0].taps - 1) for own, gap in zip(kinds, dilation, strict=True)]
    sides = [size + more for size, more in zip(x.shape[2:], reach, strict=True)]

    def results(chosen: Sequence[_Phases]) -> Tensor:
        """As (images, groups, *phases, filters, *sides), for these phases on the first axes and all on the others."""
        if len(chosen) < rank:
            return concatenate([results([*chosen, each]) for each in kinds[len(chosen)]], 2 + len(chosen))
        shape, kernel = (images, groups, *(each.number for each in chosen), filters, *sides), [x.taps for x in chosen]
        if not all(kernel):
            return full(shape, 0, x.dtype.wide)
        before = [gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
        window = Window(kernel, [1] * rank, dilation, before, reach)
        return reshape(convolve(x, _filters_of(w, chosen, strides, groups), window, groups, wide=True), shape)

    phase_within_side = [place for axis in range(rank) for place in (3 + rank + axis, 2 + axis)]
    y = transpose(results([]), [0, 1, 2 + rank, *phase_within_side])
    return reshape(y, (images, groups * filters, *map(math.prod, zip(sides, strides, strict=True))))


def _kinds_of_phases(taps: int, stride: int) -> list[_Phases]:
    least, longer = divmod(taps, stride)
    return [each for each in (_Phases(0, longer, least + 1), _Phases(longer, stride - longer, least)) if each.number]


def _filters_of(w: Tensor, chosen: Sequence[_Phases], strides: Sequence[int], groups: int) -> Tensor:
    rank, channels, kernel = len(chosen), w.shape[0] // groups, [each.taps for each in chosen]

    def weight(group: Expr, *indices: Expr) -> Expr:
        phases, (own, channel), taps = indices[:rank], indices[rank : rank + 2], indices[rank + 2 :]
        sides = zip(chosen, phases, taps, strides, strict=True)
        places = (each.first + phase + (each.taps - 1 - tap) * step for each, phase, tap, step in sides)
        return at(w, group * channels + channel, own, *places)

    shape = (groups, *(each.number for each in chosen), w.shape[1], channels, *kernel)
    return reshape(loops(shape, weight), (-1, channels, *kernel))
