"""Transposed and 3-D convolutions, cubic resizing and Fourier transforms agree with ONNX Runtime."""

import random

import numpy as np
import pytest
from beside_runtime import model_of, ours, session
from lowered import normal

import tilewright as tw


def agree(expressions, inputs, opset=19, **weights):
    model = model_of([f"y{n} = {each}" for n, each in enumerate(expressions)], inputs, opset, **weights)
    for expression, got, wanted in zip(expressions, ours(model, inputs), session(model).run(None, inputs), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), expression
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, err_msg=expression)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6))])
def test_transposed_convolutions(seed):
    rng, rank = random.Random(seed), 1 + seed % 3
    groups, kernel = rng.choice([1, 2]), [rng.randint(1, 5 - rank // 3 * 2) for _ in range(rank)]
    expressions = []
    for _ in range(4 - rank):
        strides = [rng.randint(1, 3) for _ in kernel]
        options = {
            "strides": strides,
            "dilations": [rng.choice([1, 1, 2]) for _ in kernel],
            "pads": [rng.randint(0, 1) for _ in 2 * kernel],
            "output_padding": [rng.randrange(each) for each in strides],
        }
        expressions.append(
            f"ConvTranspose<group = {groups}, {', '.join(f'{x} = {y}' for x, y in options.items())}>(x, w, b)"
        )
    agree(expressions, {"x": normal(2, 4, *[4, 5, 3][:rank])}, w=normal(4, 3, *kernel), b=normal(3 * groups))


def test_a_transposed_convolution_takes_its_size_and_spreads_an_infinity_no_further():
    x = normal(1, 2, 5)
    x[0, 0, 2] = np.inf
    options = ['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"', "output_shape = [10]", "output_shape = [12]"]
    agree([f"ConvTranspose<strides = [2], {each}>(x, w)" for each in options], {"x": x}, w=normal(2, 3, 3))


def test_a_transposed_convolution_is_one_contraction_for_every_length_with_no_idle_products():
    model = model_of(["y = ConvTranspose<strides = [8], pads = [4, 4]>(x, w)"], {"x": normal(1)}, w=normal(6, 5, 16))
    compiled = tw.compile(model, shapes={"x": (1, 6, range(1, 50))}, threads=1)
    (convolution,) = (row["workload"] for row in compiled.kernels() if row["workload"].startswith("conv2d"))
    assert "filters=40:kernel=1x2" in convolution
    for x in (normal(1, 6, 1), normal(1, 6, 49)):
        np.testing.assert_allclose(compiled(x), session(model).run(None, {"x": x})[0], atol=1e-5)


def test_convolutions_in_three_dimensions():
    options = ["pads = [1, 1, 0, 2, 1, 1]", "strides = [2, 1, 2], dilations = [2, 1, 1], pads = [1, 0, 0, 1, 0, 0]"]
    expressions = [f"Conv<group = 2, {each}>(x, w)" for each in options]
    agree(expressions, {"x": normal(2, 4, 5, 4, 6)}, w=normal(6, 2, 3, 2, 3))


def test_three_dimensions_of_codes_are_padded_with_their_zero_point():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(0, 256, shape, np.uint8) for shape in [(1, 2, 3, 4, 4), (3, 2, 3, 3, 3)])
    zeros = {"zx": np.array(7, np.uint8), "zw": np.array(130, np.uint8)}
    agree(["ConvInteger<pads = [1, 1, 1, 1, 1, 1]>(x, w, zx, zw)"], {"x": x}, w=w, **zeros)


def test_a_qdq_model_in_three_dimensions_or_transposed():
    rng = np.random.default_rng(0)
    inputs = {"x": rng.integers(0, 256, (1, 2, 3, 4, 4), np.uint8)}
    weights = {"w": rng.integers(-127, 128, (2, 2, 3, 3, 3), np.int8), "scales": np.array([0.01, 0.02], "f")}
    lines = ["a = DequantizeLinear(x, scale, zero)", "b = DequantizeLinear<axis = 0>(w, scales)"]
    lines += ["y0 = Conv<pads = [1, 1, 1, 1, 1, 1]>(a, b)", "y1 = ConvTranspose<strides = [1, 2, 2]>(a, b)"]
    model = model_of(lines, inputs, **weights, scale=np.array(0.01, "f"), zero=np.array(99, np.uint8))
    for got, wanted in zip(ours(model, inputs), session(model).run(None, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_cubic_resizing():
    options = ["exclude_outside = 1, cubic_coeff_a = -0.5", 'coordinate_transformation_mode = "align_corners"']
    expressions = [f'Resize<mode = "cubic", {each}>(x, , , {size})' for each in options for size in ("up", "down")]
    agree(expressions, {"x": normal(1, 2, 6, 7)}, up=np.array([1, 2, 11, 9]), down=np.array([1, 2, 4, 3]))


def test_fourier_transforms():
    inputs = {"real": normal(2, 10, 3, 1), "both": normal(2, 10, 3, 2), "signal": normal(2, 50, 1)}
    expressions = [
        "DFT<onesided = 1>(real)",
        "DFT<axis = 2>(both)",
        "DFT(both, longer)",
        "DFT(real, step)",
    ]
    expressions += ["STFT(signal, step, window)", "STFT<onesided = 0>(signal, step, , longer)"]
    agree(expressions, inputs, 17, longer=np.array(13), step=np.array(7), window=normal(16))


def test_a_transform_that_is_too_long_or_inverse_is_refused():
    for node, message in (("DFT(x, n)", "lengths from 1 to 2,048"), ("DFT<inverse = 1>(x)", "inverse transform")):
        with pytest.raises(tw.Error, match=message):
            ours(model_of([f"y = {node}"], inputs := {"x": normal(2, 8, 2)}, 20, n=np.array(10**6)), inputs)


def test_pooling_that_rounds_up_takes_ranges_between_convolutions():
    pooling = "p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a)"
    lines = ["a = Conv<strides = [2, 2]>(x, w)", pooling, "y = Conv<pads = [1, 1, 1, 1]>(p, w)"]
    model = model_of(lines, {"x": normal(1)}, w=normal(4, 4, 3, 3))
    compiled = tw.compile(model, shapes={"x": (1, 4, range(16, 65), range(16, 65))}, threads=1)
    for x in (normal(1, 4, 33, 20), normal(1, 4, 18, 63)):
        np.testing.assert_allclose(compiled(x), session(model).run(None, {"x": x})[0], atol=1e-4)
