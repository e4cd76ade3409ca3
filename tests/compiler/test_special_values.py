"""Rewrites keep what the code as written gives for huge, tiny and non-finite values."""

import math

import numpy as np
import pytest
from graphs import onnx_model
from helpers import seeds
from interpreting import interpret
from scipy.special import erf
from special import assert_same

import tilewright as tw
from tilewright.compiler.pipeline import optimise
from tilewright.frontends.models import open_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RNG = np.random.default_rng(0)


def rewritten(source, *inputs):
    """The result after all the passes, once it is sure that they kept it, and the specs that are left."""
    graph = open_model(source, inputs).specialise({})
    optimised, given = optimise(graph), dict(zip(graph.inputs, inputs, strict=True))
    results = list(interpret(optimised, given).values())
    assert_same(results, interpret(graph, given).values(), ulps=64, zero_signs=False)
    return results[0], " ".join(str(node.workload) for node in optimised.steps)


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def layernorm(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)


@seeds(20)
def test_scales_are_folded_only_where_the_weights_stay_in_range(seed):
    rng = np.random.default_rng(seed)
    dtype, reach = [(np.float32, 36), (np.float64, 300)][seed % 2]

    def sized(exponent, *shape):
        return (rng.uniform(1, 2, shape) * 10.0**exponent).astype(dtype)

    # The weights lie near one end of the range, the scale may push them past it, and the input brings the sums back.
    end = rng.choice([-1, 1])
    w, x = sized(end * reach, 4, 6), sized(-end * reach, 3, 4)
    scale = sized(end * rng.choice([1, 5, 9, 20, 30]), 6)
    np.testing.assert_allclose(rewritten(lambda x: x @ w * scale, x)[0], x @ w * scale, rtol=1e-5)
    np.testing.assert_allclose(rewritten(lambda x: x @ w / (1 / scale), x)[0], x @ w * scale, rtol=1e-5)


def test_a_shift_is_not_folded_past_the_range_of_its_type():
    w, shift, scale = np.full((1, 2), -1e30, "f"), np.full(2, 1e30, "f"), np.full(2, 1e9, "f")
    assert not rewritten(lambda x: (x @ (w / 1e30) + shift) * scale, np.full((2, 1), 1e30, "f"))[0].any()


def test_a_convolution_keeps_a_scale_that_its_weights_cannot_take_and_folds_a_pruned_channel():
    def model(size, scale):
        text = "g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { c = Conv(x, w) y = Mul(c, s) }"
        return onnx_model(text, w=np.full((2, 2, 1, 1), size, "f"), s=np.float32(scale).reshape(2, 1, 1))

    assert "sum*bias" in rewritten(model(1e-37, [1e-6, 1]), np.full((1, 2, 3, 3), 1e30, "f"))[1]
    assert "bias" not in rewritten(model(1, [0, 3]), np.ones((1, 2, 3, 3), "f"))[1]


def test_factors_around_a_recognised_function_keep_their_grouping_and_their_digits():
    x, huge = RNG.uniform(1e9, 1e10, (2, 8)).astype("f"), np.full(8, 1e30, "f")
    assert np.isfinite(rewritten(lambda x, a, b: x * 0.5 * (a / b) * (1 + erf(x / 2**0.5)), x, huge, huge)[0]).all()
    assert np.isfinite(rewritten(lambda x: x * 1e-30 * 1e-20 * (1 + erf(x / 2**0.5)) * 1e30 * 5e19, x)[0]).all()

    def nearly_softmax(x):
        powers = np.exp(x - x.max(axis=-1, keepdims=True))
        return powers * (1 + 1e-7) / powers.sum(axis=-1, keepdims=True)

    assert "softmax" in rewritten(nearly_softmax, RNG.standard_normal((2, 8)))[1]


def test_attention_keeps_scales_that_hold_its_scores_in_range():
    q, k, v = RNG.uniform(1, 2, (3, 4, 4))
    huge = [(each * 1e20).astype("f") for each in (q, k)]
    result, _ = rewritten(lambda q, k, v: softmax((q * 1e-20) @ (k * 1e-20).T) @ v, *huge, v.astype("f"))
    np.testing.assert_allclose(result, softmax(q @ k.T) @ v, rtol=1e-5)
    assert "scale=" in rewritten(lambda q, k, v: softmax(q @ k.T * (0.5 + 1e-8)) @ v, q, k, v)[1]


def test_recognised_operators_give_nan_and_infinity_where_numpy_does():
    def function(x, plain):
        attended = softmax(plain @ plain.T + x) @ plain, softmax(x @ plain.T) @ plain
        return softmax(x), layernorm(x), *attended, x * 0.5 * (1 + erf(x / 2**0.5))

    x, plain = RNG.uniform(0, 2, (2, 8, 8)).astype("f")
    x[0, 3], x[1, 2], x[2, 5], x[3], x[4, 1], x[5] = math.nan, math.inf, -math.inf, -math.inf, 1e30, 0
    jitted = tw.jit(function, threads=1)
    for result, wanted in zip(jitted(x, plain), function(x, plain), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-6)
    assert all(name in jitted.explain() for name in ("softmax:", "layernorm:", "attention:"))
