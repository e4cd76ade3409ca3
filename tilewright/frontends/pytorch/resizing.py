"""ATen's resizes, which `interpolate` calls.

They follow PyTorch's CPU kernels. PyTorch's own decompositions of these operators read other source pixels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright.ir.dtypes import F32, F64, INT32, UINT8, Array
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.expr import apply
from tilewright.ir.graph import Tensor

from ..ops.elementwise import clamp, each
from ..ops.resampling import blend, check_side, pick
from .operation import Operation, convert, translates

_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_BLENDING = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]

_CUBIC_SLOPE = -0.75
_MAX_FRACTION_BITS = 22
_SMALL_IMAGE = 128
"""A result whose height and width add up to no more than this is small to PyTorch."""


@translates(*_NEAREST)
def _nearest(op: Operation, x: Tensor, sizes: Sequence[int], *scales: float | None) -> Tensor:
    op.require_fixed(*x.shape[1:], *op.shape[1:])
    for axis in range(2, x.rank):
        check_side(max(x.shape[axis], op.shape[axis]))
    for axis in range(2, x.rank):
        x = pick(x, axis, _nearest_sources(op, axis, sizes, scales))
    return x


def _nearest_sources(op: Operation, axis: int, sizes: Sequence[int], scales: Sequence[float | None]) -> Array:
    """Asks PyTorch, by resizing an image whose pixels hold their own index along an axis.

    PyTorch has several kernels, which round differently. It chooses among them by the sizes, by the memory format
    and by whether there are at least four channels, so the image keeps all of those.
    """
    example = op.node.args[0].meta["val"]
    shape = (1, min(example.shape[1], 4), *example.shape[2:])
    dtype = torch.float64 if example.dtype == torch.float64 else torch.float32
    image = torch.empty(shape, dtype=dtype, device="cpu", memory_format=_memory_format(example))
    image.movedim(axis, -1)[...] = torch.arange(shape[axis], device="cpu")
    resized = op.node.target(image, sizes, *scales).movedim(axis, -1)
    return np.array(resized[(0,) * (len(shape) - 1)].tolist())


def _memory_format(example: Any) -> Any:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(example.dim())
    is_channels_last = channels_last is not None and example.is_contiguous(memory_format=channels_last)
    return channels_last if is_channels_last else torch.contiguous_format


@translates(*_BLENDING)
def _blended(op: Operation, x: Tensor, sizes: Sequence[int], aligns_corners: bool, *scales: float | None) -> Tensor:
    if not x.dtype.is_real and x.dtype != UINT8:
        raise UnsupportedError(f"it does not take {x.dtype}")
    is_cubic, is_bytes = "cubic" in op.name, x.dtype == UINT8
    precision = F64 if x.dtype in (F64, UINT8) else F32
    weight_type = x.dtype if x.dtype.kind == "half" and not _keeps_wide_weights(op) else precision
    y = x if is_bytes else convert(x, precision)
    for axis in reversed(range(2, x.rank)):
        old, new = x.shape[axis], sizes[axis - 2]
        check_side(new)
        # Whatever the scale says, an axis that keeps its size is copied, except by the cubic kernel for floats.
        if old == new and (is_bytes or not is_cubic):
            continue
        places = _places(old, new, scales[axis - 2], aligns_corners, precision.numpy)
        sources, weights = (_cubic_taps if is_cubic else _linear_taps)(places, old, weight_type.numpy)
        y = _blend_bytes(y, axis, sources, weights) if is_bytes else blend(y, axis, list(sources), list(weights))
    return y


def _keeps_wide_weights(op: Operation) -> bool:
    """Whether PyTorch would choose its kernel for channels last. The other kernels round their weights to halves."""
    image = op.node.args[0].meta["val"]
    has_channel_vectors = image.shape[1] >= 4 and _memory_format(image) != torch.contiguous_format
    if op.name == "upsample_bilinear2d":
        is_rgb_on_one_thread = image.shape[1] == 3 and torch.get_num_threads() == 1
        return has_channel_vectors or is_rgb_on_one_thread or sum(op.shape[2:]) <= _SMALL_IMAGE
    return has_channel_vectors and op.name == "upsample_trilinear3d"


def _places(old: int, new: int, scale: float | None, aligns_corners: bool, dtype: np.dtype[Any]) -> Array:
    """Where in the input each result lies. PyTorch rounds both the step and the places to `dtype`."""
    index = np.arange(new, dtype=np.float64)
    if aligns_corners:
        step = dtype.type((old - 1) / (new - 1) if new > 1 else 0)
        return np.asarray(index * step, dtype)
    step = dtype.type(1 / scale if scale else old / new)
    return np.asarray((index + 0.5) * step - 0.5, dtype)


def _lower_neighbours(places: Array, size: int) -> tuple[Array, Array]:
    """The pixel at or before each place, and the distance from it. PyTorch takes the floor in f32."""
    lower = np.minimum(np.floor(places.astype(np.float32)), size - 1)
    return lower.astype(np.int64), np.clip(places - lower, 0, 1)


def _linear_taps(places: Array, size: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The source pixels and their weights, with one row for each tap."""
    lower, distance = _lower_neighbours(np.maximum(places, 0), size)
    upper_weight = distance.astype(dtype)
    return np.stack([lower, lower + 1]), np.stack([1 - upper_weight, upper_weight]).astype(dtype)


def _cubic_taps(places: Array, size: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The same for cubic convolution, which reads two pixels on each side of a place."""
    lower, distance = _lower_neighbours(places, size)
    a = _CUBIC_SLOPE

    def near(d: Array) -> Array:
        return ((a + 2) * d - (a + 3)) * d * d + 1

    def far(d: Array) -> Array:
        return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a

    weights = [far(distance + 1), near(distance), near(1 - distance), far(2 - distance)]
    return lower + np.arange(-1, 3)[:, None], np.stack(weights).astype(dtype)


def _blend_bytes(x: Tensor, axis: int, sources: Array, weights: Array) -> Tensor:
    """PyTorch resizes bytes in fixed point, with weights of 16 bits, and rounds to bytes after each axis."""
    sources, weights = np.clip(sources, 0, x.shape[axis] - 1), weights.copy()
    for tap in range(1, len(sources)):  # At an edge, taps that read one pixel are merged before they are rounded.
        repeats = sources[tap] == sources[tap - 1]
        weights[tap, repeats] += weights[tap - 1, repeats]
        weights[tap - 1, repeats] = 0
    fraction_bits = max(bits for bits in range(_MAX_FRACTION_BITS + 1) if weights.max() * 2**bits + 0.5 < 2**15)
    fixed = np.trunc(weights * 2**fraction_bits + np.copysign(0.5, weights))
    sums = blend(convert(x, INT32), axis, list(sources), list(fixed))
    half = 1 << fraction_bits - 1
    return each(lambda total: clamp(apply("shr", total + half, fraction_bits), 0, 255), sums, dtype=UINT8)
