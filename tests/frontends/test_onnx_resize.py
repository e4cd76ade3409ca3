"""ONNX's Resize reads the pixels that its definition names, when that is worked out in exact fractions."""

import math
import random
from fractions import Fraction

import numpy as np
import onnxruntime
import pytest
from helpers import seeds
from interpreting import interpret
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tilewright.frontends.models import open_model

HALF, WINDOW, OUTSIDE = Fraction(1, 2), (Fraction(1, 4), Fraction(9, 8)), -7.0

PLACES = {
    "asymmetric": lambda i, old, new, scale: i / scale,
    "half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF if new > 1 else 0,
    "half_pixel_symmetric": lambda i, old, new, scale: (
        old * HALF * (1 - new / (old * scale)) + (i + HALF) / scale - HALF
    ),
    "tf_half_pixel_for_nn": lambda i, old, new, scale: (i + HALF) / scale,
    "align_corners": lambda i, old, new, scale: Fraction(i * (old - 1), max(1, new - 1)),
    "tf_crop_and_resize": lambda i, old, new, scale: (
        (old - 1) * (WINDOW[0] + (Fraction(i, new - 1) if new > 1 else HALF) * (WINDOW[1] - WINDOW[0]))
    ),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
    "linear": float,
}


def resize(old, target, transformation, rounding):
    """A model that resizes a row to a size, or by a scale if `target` is a float."""
    is_scale = isinstance(target, float)
    constants = {
        "roi": np.float32([0, WINDOW[0], 1, WINDOW[1]]),
        "scales": np.float32([1, target] if is_scale else []),
        "sizes": np.int64([1, target]),
    }
    names = list(constants)[: 2 if is_scale else 3]
    mode = {"mode": "linear"} if rounding == "linear" else {"nearest_mode": rounding}
    node = helper.make_node(
        "Resize",
        ["x", *names],
        ["y"],
        coordinate_transformation_mode=transformation,
        extrapolation_value=OUTSIDE,
        **mode,
    )
    graph = helper.make_graph(
        [node],
        "resize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, old))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(constants[name], name) for name in names],
    )
    opset = 11 if transformation == "tf_half_pixel_for_nn" else 19
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def ramp(size):
    """Each pixel holds its own index, so a result shows where it came from."""
    return np.arange(size, dtype=np.float32)[None]


def by_definition(old, target, transformation, rounding):
    new = int(np.float32(old) * np.float32(target)) if isinstance(target, float) else target
    scale = Fraction(float(np.float32(target))) if isinstance(target, float) else Fraction(new, old)
    places = [PLACES[transformation](i, old, new, scale) for i in range(new)]
    is_crop = transformation == "tf_crop_and_resize"
    return [OUTSIDE if is_crop and x > old - 1 else ROUNDINGS[rounding](min(max(x, 0), old - 1)) for x in places]


@pytest.mark.parametrize("transformation", PLACES)
@seeds(1)
def test_every_mode_reads_the_pixels_of_the_definition(transformation, seed):
    rng = random.Random(seed)
    # In floating point, some of these places fall just short of a whole or a half pixel.
    cases = [(14, 18), (7, 9), (21, 27), (6, 1), *((rng.randint(1, 40), rng.randint(41, 90)) for _ in range(2))]
    cases += [] if "corners" in transformation or "crop" in transformation else [(15, 1.1), (30, rng.uniform(0.3, 3))]
    for old, target in cases:
        for rounding in ROUNDINGS:
            graph = open_model(resize(old, target, transformation, rounding)).specialise({})
            got = interpret(graph, {"x": ramp(old)})["y"][0]
            wanted = by_definition(old, target, transformation, rounding)
            np.testing.assert_allclose(got, wanted, atol=1e-5, err_msg=f"{old} to {target} by {rounding}")


@pytest.mark.parametrize("transformation", PLACES)
def test_compiled_resizes_agree_with_onnx_runtime(transformation):
    model = resize(8, 13, transformation, "floor" if transformation == "tf_half_pixel_for_nn" else "linear")
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": ramp(8) ** 2})
    np.testing.assert_allclose(tw.compile(model, threads=1)(ramp(8) ** 2), wanted, atol=1e-4)
