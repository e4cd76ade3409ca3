"""Every function of expressions, over the whole range of its type."""

import math

import numpy as np
import pytest
from helpers import RUNNABLE

import tilewright as tw
from tilewright.ir.dtypes import BF16, DTYPES, F16
from tilewright.ir.evaluate import convert
from tilewright.ir.functions import FUNCTIONS

ULPS = {"exp": 1.5, "log": 1.5, "tanh": 3, "erf": 3, "sin": 3, "cos": 3}
"""The bounds that docs/workloads.md states."""
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-40, 3e38]


def apply(text, target="host", **arrays):
    names = {array.dtype.name: name for name, dtype in DTYPES.items() for array in [np.zeros(0, dtype.numpy)]}
    declared = [f"{name}={names[array.dtype.name]}[{len(array)}]" for name, array in arrays.items()]
    spec = ":".join(["loops", str(len(arrays["x"])), *declared, f"out={text}"])
    return tw.compile(spec, target=str(target), threads=1)(**arrays)


def whole_range(dtype):
    """Bit patterns spread evenly over every exponent, subnormals included, then the busy middle more densely."""
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    patterns = rng.integers(0, 2 ** (8 * size), 150_000, f"u{size}").view(dtype)
    small = rng.integers(0, 2**23, 5000, f"u{size}").view(dtype)
    middles = [rng.uniform(-limit, limit, 40_000) for limit in (1, 2, 10, 110, 760)]
    return np.concatenate([patterns, small, *middles, SPECIAL], dtype=dtype, casting="unsafe")


@pytest.mark.parametrize("target", [RUNNABLE[0], *RUNNABLE[1::2]], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ULPS)
def test_a_transcendental_function_keeps_its_stated_bound(name, dtype, target):
    x = whole_range(dtype)
    with np.errstate(all="ignore"):
        exact = (
            np.array(list(map(math.erf, x.tolist())), np.longdouble)
            if name == "erf"
            else getattr(np, name)(x.astype(np.longdouble))
        )
        result, rounded = apply(f"{name}(x[i])", target, x=x), exact.astype(dtype)
        usual = np.isfinite(rounded)
        # Python's erf is itself only within one unit of an f64.
        allowed = ULPS[name] + (name == "erf" and dtype is np.float64)
        assert (np.abs(result - exact) / np.spacing(np.abs(rounded)))[usual].max() <= allowed
    np.testing.assert_array_equal(result[~usual], rounded[~usual])
    assert (np.signbit(result) == np.signbit(rounded))[~np.isnan(rounded)].all()


@pytest.mark.parametrize("type_name", ["f32", "int8", "uint8", "int64", "bool"])
def test_every_function_means_what_numpy_means_on_awkward_values(type_name):
    dtype = DTYPES[type_name]
    low, high = dtype.limits
    values = SPECIAL if dtype.is_real else [each for each in (low, high, 0, 1, -1, 2, -7, 9, 64) if low <= each <= high]
    x, y = (each.ravel() for each in np.meshgrid(*[np.array(values, dtype.numpy)] * 2))
    signs = {"and": "x[i]&y[i]", "or": "x[i]|y[i]", "not": "~x[i]"}
    for name, function in FUNCTIONS.items():
        if dtype.kind in function.kinds:
            arrays = dict(zip("xy", (x, y)[: function.arity], strict=False))
            result = apply(signs.get(name, f"{name}({','.join(f'{each}[i]' for each in arrays)})"), **arrays)
            with np.errstate(all="ignore"):
                expected = function.meaning(*arrays.values())
            assert result.dtype == expected.dtype, name
            if dtype.is_real and not function.compares:
                np.testing.assert_allclose(
                    result, expected, rtol=1e-6, atol=1e-6 if name == "gelu" else 1e-44, err_msg=name
                )
            else:
                np.testing.assert_array_equal(result, expected, err_msg=name)


@pytest.mark.parametrize("target", RUNNABLE[:2], ids=str)
@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_halves_widen_exactly_and_round_to_nearest_even(half, target):
    every = np.arange(65536, dtype=np.uint16).view(half.numpy)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(apply("f32(x[i])", target, x=every), wide)
        x = np.concatenate([wide[:-1] / 2 + wide[1:] / 2, whole_range(np.float32)])
        np.testing.assert_array_equal(apply(f"{half}(x[i])", target, x=x).astype("f"), x.astype(half.numpy).astype("f"))


def test_every_cast_agrees_with_the_evaluator_and_floats_saturate():
    assert list(apply("int8(x[i])", x=np.array([np.nan, 300, -1e30, -1.9], "f"))) == [0, 127, -128, -1]
    for old in ("f64", "int8", "uint32", "bool"):
        with np.errstate(all="ignore"):
            x = convert(np.array([*SPECIAL, -200, 70000, 2.0**63]), DTYPES[old])
            for new in DTYPES.values():
                np.testing.assert_array_equal(
                    apply(f"{new}(x[i])", x=x).astype("d"), convert(x, new).astype("d"), f"{old} {new}"
                )


@pytest.mark.parametrize("target", [RUNNABLE[0], *RUNNABLE[1::2]], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_softmax_is_accurate_down_to_the_least_subnormal_weight(dtype, target):
    gaps = np.concatenate([np.linspace(50, 1.1 * -np.log(np.finfo(dtype).smallest_subnormal), 5000), [1e30, np.inf]])
    x = np.concatenate([[0], -gaps], dtype=dtype)[None]
    spec = f"softmax:1x{x.size}:f{8 * x.itemsize}"
    exact = np.exp(x.astype(np.longdouble))  # The sum rounds to 1.
    error = np.abs(tw.compile(spec, target=str(target), threads=1)(x) - exact) / np.spacing(exact.astype(dtype))
    assert error.max() <= ULPS["exp"]


def test_an_exponential_below_another_rows_maximum_may_still_be_large():
    x = np.arange(0, 160, 5, dtype=np.float32).reshape(2, 16)
    spec = "loops:16:x=f32[2,16]:out=exp(x[1,i]-max(x[0,r],r=16))"
    np.testing.assert_allclose(tw.compile(spec)(x), np.exp(x[1] - x[0].max()), rtol=1e-6)


def test_an_inner_sum_over_an_axis_of_the_same_name_is_no_sign_of_a_softmax():
    term = "exp(y[s]+sum(x[s,s],s=8)-max(y[r]+sum(x[r,s],s=8),r=8))"
    kernel = tw.compile(f"loops:1:x=f32[8,8]:y=f32[8]:out=sum({term},s=8)")
    result = kernel(x=11 * np.eye(8, dtype=np.float32), y=np.zeros(8, np.float32))
    np.testing.assert_allclose(result, 8 * np.exp(77), rtol=1e-6)


def test_gelu_keeps_the_sign_of_a_zero():
    x = np.array([-0.0, 0.0, -10, -1e30], np.float32)
    assert np.signbit(apply("gelu(x[i])", x=x)).tolist() == [True, False, True, True]
