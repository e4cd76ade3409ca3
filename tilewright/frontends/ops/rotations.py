"""Rotary position embeddings."""

from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, cast, where, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from .elementwise import broadcast_at, broadcast_shape
from .movement import concatenate, reshape, take_ranges


def rotate(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """Turn pairs of elements along the last axis, each by the angle whose `cos` and `sin` broadcast to it.

    A pair is two neighbours if `is_interleaved`, and otherwise one element from each half. Elements beyond the pairs
    stay as they are.
    """
    *rows, depth = x.shape
    count = cos.shape[-1]
    if cos.shape != sin.shape or not 0 < 2 * count <= depth or broadcast_shape(rows, cos.shape[:-1]) != tuple(rows):
        raise GraphError(f"the cosines {cos} and the sines {sin} do not fit the heads {x}")
    turning, rest = (take_ranges(x, {len(rows): each}) for each in (range(2 * count), range(2 * count, depth)))
    pairs = reshape(turning, (*rows, count, 2) if is_interleaved else (*rows, 2, count))

    def element(*indices: Expr) -> Expr:
        row, (pair, side) = indices[:-2], indices[-2:] if is_interleaved else reversed(indices[-2:])
        first, second = (widened(at(pairs, *row, *((pair, x) if is_interleaved else (x, pair)))) for x in (0, 1))
        c, s = (cast(broadcast_at(each, (*row, pair)), first.dtype) for each in (cos, sin))
        return cast(where(apply("eq", side, 0), first * c - second * s, second * c + first * s), x.dtype)

    turned = reshape(loops(pairs.shape, element), turning.shape)
    return concatenate([turned, rest], -1) if rest.shape[-1] else turned
