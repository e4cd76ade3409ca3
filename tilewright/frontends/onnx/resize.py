"""ONNX's Resize, by nearest neighbour, linearly or by cubics. Each axis is resized in turn."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.expr import Expr, reduce, where
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import exact_quotient, is_fixed

from ..ops.elementwise import axes_of, checked_shape, convert, each, scalar
from ..ops.resampling import along, blend, check_side, pick, repeated
from .node import OnnxNode, translates
from .varying_resize import resized_at_run_time, scaled_size

_CROP = "tf_crop_and_resize"

_ROUNDINGS: Mapping[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Side:
    """How one axis changes."""

    old: int
    new: int
    scale: tuple[int, int]
    """The scale as a numerator and a denominator, since rounding it would move places across pixel boundaries."""
    window: tuple[float, float]
    """Where a crop starts and ends, as shares of the old size."""

    def places(self, transformation: str) -> Array:
        """Where in the input each result lies. Only the last division rounds, so a whole or half place is exact."""
        index, (up, down) = np.arange(self.new, dtype=np.float64), self.scale
        match transformation:
            case "pytorch_half_pixel" | "align_corners" if self.new == 1:
                return np.zeros(1)
            case "half_pixel" | "pytorch_half_pixel":
                return ((2 * index + 1) * down - up) / (2 * up)
            case "half_pixel_symmetric":
                return ((2 * index + 1 - self.new) * down + (self.old - 1) * up) / (2 * up)
            case "tf_half_pixel_for_nn":
                return (2 * index + 1) * down / (2 * up)
            case "asymmetric":
                return index * down / up
            case "align_corners":
                if abs(self.old * up / down - self.new) > 1e-3:
                    raise GraphError(
                        "aligning corners with a scale that gives no whole size is read in two ways; give sizes"
                    )
                return index * (self.old - 1) / (self.new - 1)
            case "tf_crop_and_resize":
                start, end = (share * (self.old - 1) for share in self.window)
                if self.new == 1:
                    return np.array([(start + end) / 2])
                return (index * (end - start) + start * (self.new - 1)) / (self.new - 1)
        raise GraphError(f"the coordinate transformation {quote(transformation)} is not supported")

    @property
    def is_unchanged(self) -> bool:
        return self.scale[0] == self.scale[1] and self.window == (0, 1)


@translates("Resize")
def _resize(call: OnnxNode) -> Tensor:
    x, mode = call[0], call.get("mode", "nearest")
    transformation = call.get("coordinate_transformation_mode", "half_pixel")
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and not x.dtype.is_real):
        raise GraphError("its mode must be nearest, linear or cubic, and integers only take the mode nearest")
    if (rounding := call.get("nearest_mode", "round_prefer_floor")) not in _ROUNDINGS:
        raise GraphError(f"the nearest mode {quote(rounding)} is not supported")

    sides = {axis: side for axis, side in _sides(call, transformation == _CROP).items() if not side.is_unchanged}
    for axis in [axis for axis, side in sides.items() if not is_fixed(side.old, side.new)]:
        side = sides.pop(axis)
        if mode == "nearest" and (times := _repeats(side, transformation, rounding)):
            x = repeated(x, axis, times)
        else:
            x = resized_at_run_time(call, x, axis, side.new, side.scale)
    places = {axis: side.places(transformation) for axis, side in sides.items()}
    y = convert(x, x.dtype.wide) if mode != "nearest" else x
    for axis, side in sides.items():
        inside = np.clip(places[axis], 0, side.old - 1)
        spread = max(1, side.scale[1] / side.scale[0]) if call.get("antialias", 0) and mode != "nearest" else 1
        if mode == "cubic" or spread > 1:
            y = _filtered(call, y, axis, places[axis], spread)
        else:
            y = pick(y, axis, _ROUNDINGS[rounding](inside)) if mode == "nearest" else _interpolate(y, axis, inside)
    y = convert(y, x.dtype)

    for axis, side in sides.items():
        is_outside = (places[axis] < 0) | (places[axis] > side.old - 1)
        if transformation == _CROP and is_outside.any():
            fill = scalar(call.get("extrapolation_value", 0.0), x.dtype)
            y = each(where, along(y, axis, is_outside), fill, y, dtype=x.dtype)
    return y


def _sides(call: OnnxNode, crops: bool) -> dict[int, _Side]:
    x, scales = call[0], call.optional(2)
    axes = axes_of(call.get("axes", None) or range(x.rank), x.rank)
    has_scales = scales is not None and scales.node.size > 0
    targets = call.value(2).tolist() if has_scales else call.lengths(3)
    starts, ends = call.value(1).reshape(2, -1).tolist() if crops else ([0] * len(axes), [1] * len(axes))
    sides, policy = {}, call.get("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch" and not has_scales:
        ratios = (Fraction(int(new), int(x.shape[axis])) for axis, new in zip(axes, targets, strict=True))
        ratio = (min if policy == "not_larger" else max)(ratios)
        return {
            axis: _Side(x.shape[axis], int(ratio * x.shape[axis] + Fraction(1, 2)), ratio.as_integer_ratio(), window)
            for axis, window in zip(axes, zip(starts, ends, strict=True), strict=True)
        }
    for axis, target, start, end in zip(axes, targets, starts, ends, strict=True):
        old = x.shape[axis]
        if not is_fixed(old) or not (has_scales or is_fixed(target)):
            new = scaled_size(call, old, target) if has_scales else target
            whole = exact_quotient(new, old)
            scale = target.as_integer_ratio() if has_scales else (whole, 1) if whole and is_fixed(whole) else (new, old)
            sides[axis] = _Side(old, new, scale, (start, end))
            continue
        # ONNX's shape inference and ONNX Runtime both multiply in f32.
        (new,) = checked_shape([int(np.float32(old) * np.float32(target)) if has_scales else target])
        check_side(int(new))
        scale = target.as_integer_ratio() if has_scales else (new, old)
        sides[axis] = _Side(old, new, scale, (start, end))
    return sides


def _repeats(side: _Side, transformation: str, rounding: str) -> int | None:
    """How often each element is repeated along an axis whose size varies, if that is all that happens."""
    factor, divisor = side.scale
    if divisor != 1 or not is_fixed(factor) or transformation in ("align_corners", _CROP):
        return None
    check_side(factor)
    sample = replace(side, old=3, new=3 * factor)
    sources = _ROUNDINGS[rounding](np.clip(sample.places(transformation), 0, 2))
    return factor if np.array_equal(sources, np.arange(3).repeat(factor)) else None


def _interpolate(x: Tensor, axis: int, places: Array) -> Tensor:
    lower, upper = pick(x, axis, np.floor(places)), pick(x, axis, np.ceil(places))
    upper_share = along(x, axis, (places % 1).astype(x.dtype.numpy))
    return each(lambda a, b, share: a * (1 - share) + b * share, lower, upper, upper_share)


def _filtered(call: OnnxNode, x: Tensor, axis: int, places: Array, spread: float) -> Tensor:
    """A triangle or Keys's cubic over the nearest elements, which antialiasing widens by `spread`.

    An element beyond an edge repeats the edge, unless it is excluded.
    """
    is_cubic, slope = call.get("mode") == "cubic", call.get("cubic_coeff_a", -0.75)
    reach = int(np.ceil((1 + is_cubic) * spread))
    sources = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    far = np.minimum(np.abs(sources - places) / spread, 1 + is_cubic)
    weights = 1 - far
    if is_cubic:
        weights = np.where(far <= 1, ((slope + 2) * far - slope - 3) * far**2 + 1, slope * (far - 1) * (far - 2) ** 2)
    if call.get("exclude_outside", 0):
        weights *= (sources >= 0) & (sources < x.shape[axis])
    weights /= np.where((totals := weights.sum(axis=0)) == 0, 1, totals)
    if spread == 1:
        return blend(x, axis, list(sources), list(weights))
    table, factors = (
        Tensor.constant(np.clip(sources, 0, x.shape[axis] - 1).astype(np.int64)),
        Tensor.constant(weights.astype(x.dtype.numpy)),
    )

    def element(*i: Expr) -> Expr:
        tap = fresh(len(sources))
        return reduce("sum", at(x, *i[:axis], at(table, tap, i[axis]), *i[axis + 1 :]) * at(factors, tap, i[axis]), tap)

    return loops((*x.shape[:axis], len(places), *x.shape[axis + 1 :]), element)
