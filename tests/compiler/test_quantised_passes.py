"""QDQ patterns run as integers, within one step of their float meaning, and keep their tensors narrow."""

import re

import numpy as np
import pytest
from numpy import float32 as f32
from numpy import int8, int32, uint8, uint16
from quantised import as_written, assert_within_a_step, codes, compiled, model_of, normal, scales


def round_trip(name, parameters):
    """Quantise `name`, and dequantise it again as `name_`."""
    both = f"s{parameters}, z{parameters}"
    return f" q{name} = QuantizeLinear({name}, {both}) {name}_ = DequantizeLinear(q{name}, {both}) "


def steps_of(dtype, **steps):
    least = np.iinfo(dtype).min
    zeros = {f"z{name}": dtype(least + zero) for name, (_, zero) in steps.items()}
    return zeros | {f"s{name}": f32(scale) for name, (scale, _) in steps.items()}


def agreeing(body, inputs, constants):
    model = model_of(body, inputs, constants)
    (got,), specs = compiled(model, inputs)
    (wanted,) = as_written(model, inputs)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
    else:
        assert_within_a_step(got, wanted)
    return specs


@pytest.mark.parametrize("dtype", [uint8, int8])
def test_a_residual_block_is_one_integer_kernel_for_each_convolution(dtype):
    body = (
        "x_ = DequantizeLinear(x, sx, zx) p = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(x_)"
        + round_trip("p", "x")
        + "w_ = DequantizeLinear<axis = 0>(w, sw) b_ = DequantizeLinear<axis = 0>(b, sb)"
        "c = Conv<pads = [1, 1, 1, 1]>(p_, w_, b_) r = Relu(c)"
        + round_trip("r", "r")
        + "d_ = DequantizeLinear<axis = 0>(d, sw) e = Conv<pads = [1, 1, 1, 1], group = 8>(r_, d_)"
        + round_trip("e", "e")
        + "s = Add(e_, r_) t = Clip(s, low, high) y = QuantizeLinear(t, sy, zy)"
    )
    constants = steps_of(dtype, x=(0.02, 131), r=(0.031, 0), e=(0.0173, 117), y=(0.0413, 9))
    constants |= {"w": codes(int8, 8, 8, 3, 3), "d": codes(int8, 8, 1, 3, 3), "b": codes(int32, 8, bits=14)}
    constants |= {"sw": scales(0.002, 8), "sb": scales(0.002, 8) * f32(0.02), "low": f32(0), "high": f32(3)}
    specs = agreeing(body, {"x": codes(dtype, 1, 8, 9, 7)}, constants)
    convolutions = [spec for spec in specs if spec.startswith("conv2d")]
    assert len(convolutions) == 2
    for spec in convolutions:
        assert re.search(r"epilogue=u?int8\([^/]*$", spec)
        assert "relu" not in spec
    assert not [spec for spec in specs if spec not in convolutions and "f32" in spec]


def test_products_take_codes_through_transposes_and_reshapes():
    body = (
        round_trip("x", "x")
        + "w_ = DequantizeLinear<axis = 0>(w, sw, zw) h = Gemm<transB = 1>(x_, w_, bias)"
        + round_trip("h", "h")
        + "split = Reshape(h_, heads) q = Transpose<perm = [1, 0, 2]>(split) k = Transpose<perm = [1, 2, 0]>(split)"
        "s = MatMul(q, k) y = QuantizeLinear(s, sy, zy)"
    )
    constants = steps_of(uint8, x=(0.03, 120), h=(0.05, 133), y=(0.6, 90)) | {"heads": np.array([10, 2, 6])}
    constants |= {"w": codes(uint8, 12, 20), "sw": scales(0.004, 12), "zw": codes(uint8, 12), "bias": normal(12)}
    products = [spec for spec in agreeing(body, {"x": normal(10, 20)}, constants) if spec.startswith("matmul")]
    assert len(products) == 2
    assert all("int8" in spec for spec in products)


def test_scales_and_zero_points_may_be_inputs_and_differ_by_row():
    body = "a_ = DequantizeLinear<axis = 0>(a, sa, za) b_ = DequantizeLinear(b, sb, zb) y = MatMul(a_, b_)"
    inputs = {"a": codes(uint8, 5, 9), "sa": scales(0.01, 5), "za": codes(uint8, 5)}
    inputs |= {"b": codes(int8, 9, 7), "sb": scales(0.01, 7), "zb": codes(int8, 7)}
    assert any(spec.startswith("matmul:5x7x9:uint8") for spec in agreeing(body, inputs, {}))


@pytest.mark.parametrize(("dtype", "shape"), [(uint8, (9,)), (uint16, ())])
def test_scales_that_differ_within_a_sum_and_wide_codes_keep_their_float_meaning(dtype, shape):
    body = "a_ = DequantizeLinear(a, sa) b_ = DequantizeLinear(b, sb) y = MatMul(a_, b_)"
    constants = {"sa": scales(1 / np.iinfo(dtype).max, *shape), "b": codes(int8, 9, 7), "sb": f32(0.01)}
    agreeing(body, {"a": codes(dtype, 5, 9)}, constants)


def test_a_quantised_table_stays_narrow():
    body = "table = DequantizeLinear<axis = 0>(t, s, z) y = Gather(table, ids)"
    constants = {"t": codes(int8, 50, 12), "s": scales(0.1, 50), "z": codes(int8, 50)}
    specs = agreeing(body, {"ids": np.array([[3, -1, 49, 0]])}, constants)
    assert any("int8[50,12]" in spec for spec in specs)


def test_the_parts_of_a_concatenation_are_requantised_by_their_producers():
    body = (
        "x_ = DequantizeLinear(x, sx, zx) w_ = DequantizeLinear(w, sw) c = Conv(x_, w_)"
        + round_trip("c", "c")
        + "j = Concat<axis = 1>(c_, x_) p = Pad(j, widths) y = QuantizeLinear(p, sx, zx)"
    )
    constants = steps_of(uint8, x=(0.02, 131), c=(0.013, 100)) | {"w": codes(int8, 5, 4, 1, 1), "sw": f32(0.004)}
    specs = agreeing(body, {"x": codes(uint8, 1, 4, 6, 6)}, constants | {"widths": np.array([0, 0, 1, 0, 0, 0, 0, 2])})
    assert not [spec for spec in specs if spec.startswith("loops") and "f32" in spec]


def test_a_huge_scale_is_not_folded_into_terms_that_would_cancel():
    body = "a_ = DequantizeLinear(a, sa, za) m_ = DequantizeLinear(m, sm, zm) s = Add(a_, m_)"
    body += "y = QuantizeLinear(s, sa, za)"
    inputs = {"a": codes(uint8, 64), "m": np.where(np.arange(64) < 60, 255, 0).astype(uint8)}
    agreeing(body, inputs, steps_of(uint8, a=(0.07, 100), m=(1e7 / 255, 255)))
