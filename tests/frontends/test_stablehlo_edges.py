"""JAX functions give what XLA gives at the edges of their types and of their arrays."""

import itertools

import numpy as np
import pytest
from helpers import optional
from special import INTEGERS, assert_same, out_of_range, pairs

import tilewright as tw

optional("iree.compiler")
jax = optional("jax")
jnp, lax = jax.numpy, jax.lax
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def wide_types():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def same_as_jax(function, *calls, **options):
    """Each call is a tuple of arguments, and all calls have the same shapes."""
    jitted = jax.jit(function)
    model = tw.compile(jitted, inputs=calls[0], threads=1)
    for arguments in calls:
        assert_same(model(*arguments), jitted(*arguments), **options)


@pytest.mark.parametrize("dtype", [x if x == "int32" else pytest.param(x, marks=thorough) for x in INTEGERS])
def test_integers_divide_by_zero_and_overflow_as_in_xla(dtype):
    def function(x, y):
        return lax.div(x, y), lax.rem(x, y), x // y, x % y, lax.div(x, 0 * x), x << y, x >> y, lax.integer_pow(x, 129)

    same_as_jax(function, pairs(dtype))


@thorough
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_floats_out_of_range_saturate(dtype):
    same_as_jax(lambda x: [x.astype(each) for each in INTEGERS], (out_of_range(dtype),))


def test_arithmetic_keeps_infinities_nans_and_the_signs_of_zeros():
    def function(x, y):
        extremes = [f(*each) for f in (lax.max, lax.min) for each in ((x, y), (x, 0.0 * jnp.ones_like(x)))]
        with_zero = jnp.maximum(0, x), jnp.minimum(x, 0), jax.nn.relu(x)
        return *extremes, *with_zero, lax.rem(x, y), lax.sign(x), lax.round(x), jnp.abs(x), jnp.floor(x)

    same_as_jax(function, pairs("f4"))


@pytest.mark.parametrize("dtype", ["int32", pytest.param("uint64", marks=thorough)])
def test_a_window_out_of_bounds_is_dropped_by_scatter_and_moved_by_the_others(dtype):
    def function(x, window, start):
        scatter = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
        gather = lax.GatherDimensionNumbers((0, 1), (), (0, 1))
        return (
            *(f(x, start, window, scatter) for f in (lax.scatter, lax.scatter_add)),
            lax.scatter(x, start, window, scatter, mode="clip"),
            *(lax.gather(x, start, gather, (2, 3), mode=mode) for mode in ("promise_in_bounds", "fill")),
            lax.dynamic_slice(x, start, (2, 3)),
            lax.dynamic_update_slice(x, window, start),
        )

    x, window = np.arange(20.0).reshape(4, 5), -np.arange(1.0, 7).reshape(2, 3)
    starts = np.array(list(itertools.product([-(2**31), -2, -1, 0, 2, 3, 5, 2**31 - 1], repeat=2))).astype(dtype)
    same_as_jax(function, *((x, window, start) for start in starts))


@thorough
def test_mixed_floats_and_sums_of_halves_keep_their_precision():
    def function(half, single):
        scaled = lax.dot(half, half / 1e4, preferred_element_type=jnp.float32)
        return half + single, half.mean(), half.sum(dtype=jnp.float32), scaled, half @ single, jax.nn.softmax(half)

    same_as_jax(function, (np.full(8, 40000, "e"), np.full(8, 0.25, "f")), ulps=2)


def test_a_narrow_result_does_not_round_the_operands_of_a_product():
    x = np.float32([[1e6, 3e6], [2e6, 1e6]])
    same_as_jax(lambda x, y: (lax.dot(x, y, preferred_element_type=jnp.float16), y), (x, 1 / x), ulps=1)


@thorough
def test_the_initial_value_enters_each_window_once():
    def function(x):
        steps = [(2.0, lax.add), (3.0, lax.mul), (4.0, lax.max)]
        return [lax.reduce_window(x, *each, (2, 3), (1, 1), "SAME", base_dilation=(1, 2)) for each in steps]

    same_as_jax(function, (np.arange(1.0, 7).reshape(2, 3),))
