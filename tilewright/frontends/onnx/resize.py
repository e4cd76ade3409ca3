"""ONNX's Resize, by nearest neighbour or linearly. Each axis is resized in turn."""

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Tensor

from ..ops.elementwise import axes_of, checked_shape, each
from ..ops.movement import broadcast_to, gather, insert_axes, reshape
from .node import Call, translates

_MAX_SIDE = 1 << 24


@translates("Resize")
def _resize(call: Call) -> Tensor:
    x, mode = call[0], call.get("mode", "nearest")
    is_plain = not call.get("antialias", 0) and call.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if mode not in ("nearest", "linear") or not is_plain or (mode == "linear" and not x.dtype.is_real):
        raise GraphError("only the modes nearest and linear are supported, with no antialiasing and no aspect policy")
    axes = axes_of(call.get("axes", None) or range(x.rank), x.rank)
    by_scale = (scales := call.optional(2)) and scales.node.size
    for axis, given in zip(axes, call.value(2 if by_scale else 3).tolist(), strict=True):
        old = x.shape[axis]
        (new,), scale = (
            checked_shape([int(np.float32(old) * np.float32(given)) if by_scale else given]),
            given if by_scale else given / old,
        )
        if new > _MAX_SIDE:
            raise GraphError(f"a side of over {_MAX_SIDE:,} is not supported")
        places = np.clip(_places(call.get("coordinate_transformation_mode", "half_pixel"), old, new, scale), 0, old - 1)
        if mode == "nearest":
            x = _pick(x, axis, _rounded(call.get("nearest_mode", "round_prefer_floor"), places))
        elif not np.array_equal(places, np.arange(old)):
            share = Tensor.constant((places % 1).astype(x.dtype.wide.numpy).reshape(-1, *[1] * (x.rank - axis - 1)))
            x = each(
                lambda a, b, t: a * (1 - t) + b * t,
                _pick(x, axis, np.floor(places)),
                _pick(x, axis, np.ceil(places)),
                share,
            )
    return x


def _places(mode: str, old: int, new: int, scale: float) -> Array:
    """Where in the input each result lies."""
    index = np.arange(new, dtype=np.float64)
    centred = (index + 0.5) / scale - 0.5
    ways = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centred * (new > 1),
        "asymmetric": index / scale,
        "align_corners": index * (old - 1) / max(1, new - 1),
    }
    if mode == "align_corners" and abs(old * scale - new) > 1e-3:
        raise GraphError("aligning corners with a scale that gives no whole size is read in two ways; give sizes")
    if mode not in ways:
        raise GraphError(f"the coordinate transformation {mode[:40]!r} is not supported")
    return ways[mode]


def _rounded(mode: str, places: Array) -> Array:
    ways = {"floor": np.floor(places), "ceil": np.ceil(places), "round_prefer_ceil": np.floor(places + 0.5)}
    return np.asarray(ways.get(mode, np.ceil(places - 0.5)))


def _pick(x: Tensor, axis: int, places: Array) -> Tensor:
    """Repeating each element is a broadcast, which fuses better than a gather."""
    times = len(places) // x.shape[axis]
    if not np.array_equal(places, np.arange(x.shape[axis]).repeat(times)):
        return gather(x, Tensor.constant(places.astype(np.int64)), axis)
    repeated = broadcast_to(insert_axes(x, [axis + 1]), (*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
    return reshape(repeated, (*x.shape[:axis], len(places), *x.shape[axis + 1 :]))
