"""ONNX's Resize along an axis whose size varies. The source of each result is computed in f32, as in ONNX Runtime."""

from collections.abc import Callable, Mapping

from tilewright.ir.dtypes import F32, INT64
from tilewright.ir.expr import Expr, apply, cast, constant, where, widened
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import Dim, UndecidedError, is_fixed

from ..ops.elementwise import clamp
from .node import OnnxNode

_ROUNDINGS: Mapping[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda place: apply("ceil", place - 0.5),
    "round_prefer_ceil": lambda place: apply("floor", place + 0.5),
    "floor": lambda place: apply("floor", place),
    "ceil": lambda place: apply("ceil", place),
}

# From the result's index, the scale, and the old and the new size, to a place in the input.
_PLACES: Mapping[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "asymmetric": lambda i, scale, *_: i / scale,
    "half_pixel": lambda i, scale, *_: (i + 0.5) / scale - 0.5,
    "tf_half_pixel_for_nn": lambda i, scale, *_: (i + 0.5) / scale,
    "pytorch_half_pixel": lambda i, scale, _, new: where(new > 1, (i + 0.5) / scale - 0.5, 0),
    "align_corners": lambda i, _, old, new: where(new > 1, i * (old - 1) / (new - 1), 0),
}


def scaled_size(call: OnnxNode, old: Dim, scale: float) -> Dim:
    """A scale of few binary digits multiplies exactly. Any other size is computed in f32 as the model runs."""
    up, down = scale.as_integer_ratio()
    if down <= 16:
        return old * up // down
    return call.measure(loops((), lambda: cast(constant(old, F32) * scale, INT64)), "a size")


def resized_at_run_time(call: OnnxNode, x: Tensor, axis: int, new: Dim, scale: tuple[Dim, Dim]) -> Tensor:
    mode, transformation = call.get("mode", "nearest"), call.get("coordinate_transformation_mode", "half_pixel")
    old = x.shape[axis]
    if mode == "cubic" or call.get("antialias", 0) or transformation not in _PLACES:
        raise UndecidedError(f"it resizes {old} to {new}, and in this mode both must be known at compile time")
    ratio = constant(scale[0] / scale[1], F32) if is_fixed(*scale) else constant(scale[0], F32) / scale[1]

    def located(i: Expr) -> Expr:
        return clamp(_PLACES[transformation](cast(i, F32), ratio, constant(old, F32), constant(new, F32)), 0, old - 1)

    places = loops([new], located)

    def element(*i: Expr) -> Expr:
        def source(place: Expr) -> Expr:
            return at(x, *i[:axis], cast(place, INT64), *i[axis + 1 :])

        place = at(places, i[axis])
        if mode == "nearest":
            return source(_ROUNDINGS[call.get("nearest_mode", "round_prefer_floor")](place))
        lower, upper = (widened(source(apply(way, place))) for way in ("floor", "ceil"))
        share = cast(place - apply("floor", place), lower.dtype)
        return cast(lower * (1 - share) + upper * share, x.dtype)

    return loops((*x.shape[:axis], new, *x.shape[axis + 1 :]), element)
