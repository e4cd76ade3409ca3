"""ONNX's GridSample: reading an image at places that another array gives."""

import itertools
import operator
from functools import reduce

from tilewright.ir.assumptions import are_equal
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.expr import Expr, apply, cast, constant, where, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor

from ..ops.elementwise import clamp, convert, each, remainder, widen
from ..ops.movement import reshape, take_one
from .node import OnnxNode, translates

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_SLOPE = -0.75


@translates("GridSample")
def _grid_sample(node: OnnxNode) -> Tensor:
    x, grid, mode = node[0], widen(node[1]), node.get("mode", "linear").removeprefix("bi")
    padding, is_aligned = node.get("padding_mode", "zeros"), bool(node.get("align_corners", 0))
    if mode not in _OFFSETS or padding not in ("zeros", "border", "reflection"):
        raise GraphError(f"the mode {quote(mode)} with the padding {quote(padding)} is not supported")
    if not (x.rank == grid.rank == grid.shape[-1] + 2 and are_equal(x.shape[0], grid.shape[0]) and x.dtype.is_real):
        raise GraphError(f"{x} cannot be sampled at the grid {grid}")
    # The grid has its coordinates in the order x, y, z, which is the reverse of the image's axes.
    shares = [reshape(take_one(grid, x.rank - 1, axis), grid.shape[:-1]) for axis in reversed(range(x.rank - 2))]
    taps = [_taps(*side, mode, padding, is_aligned) for side in zip(shares, x.shape[2:], strict=True)]

    def element(image: Expr, channel: Expr, *place: Expr) -> Expr:
        def term(corner: tuple[tuple[Tensor, Tensor], ...]) -> Expr:
            pixel = widened(at(x, image, channel, *(at(index, image, *place) for index, _ in corner)))
            return reduce(operator.mul, (cast(at(weight, image, *place), pixel.dtype) for _, weight in corner)) * pixel

        return reduce(operator.add, map(term, itertools.product(*taps)))

    return convert(loops((*x.shape[:2], *grid.shape[1:-1]), element), x.dtype)


def _taps(shares: Tensor, size: int, mode: str, padding: str, is_aligned: bool) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the index and the weight of each pixel that a result is made of."""
    length = constant(size, shares.dtype)
    low, high = (0.0, length - 1) if is_aligned else (-0.5, length - 0.5)

    def padded(place: Expr) -> Expr:
        if padding == "reflection" and size != 1:
            span = high - low
            place = high - apply("abs", remainder(place - low, span * 2) - span)
        return clamp(place, -2, length + 1) if padding == "zeros" else clamp(place, 0, length - 1)

    def located(share: Expr) -> Expr:
        place = (share + 1) / 2 * (length - 1) if is_aligned else ((share + 1) * length - 1) / 2
        return place if mode == "cubic" else padded(place)

    def tap(offset: int) -> tuple[Tensor, Tensor]:
        def source(place: Expr) -> Expr:
            return apply("round" if mode == "nearest" else "floor", place) + offset

        indices = each(lambda place: cast(padded(source(place)), INT64), places)
        return indices, each(lambda place: _weight(apply("abs", source(place) - place), mode), places)

    places = each(located, shares)
    return list(map(tap, _OFFSETS[mode]))


def _weight(far: Expr, mode: str) -> Expr:
    if mode != "cubic":
        return 1 - far if mode == "linear" else constant(1, far.dtype)
    return where(
        far <= 1, (far * (_SLOPE + 2) - (_SLOPE + 3)) * far * far + 1, (far - 1) * (far - 2) * (far - 2) * _SLOPE
    )
