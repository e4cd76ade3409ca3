"""ONNX's quantised operators against its reference, and ONNX Runtime's own against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from numpy import float32 as f32
from numpy import int8, int16, int32, uint8, uint16
from onnx.reference import ReferenceEvaluator
from quantised import as_written, assert_within_a_step, codes, compiled, model_of, normal, scales

import tilewright as tw


def assert_as_defined(body, inputs, constants, outputs="y", opset=21):
    model = model_of(body, inputs, constants, outputs, opset)
    results, specs = compiled(model, inputs)
    for got, wanted in zip(results, ReferenceEvaluator(model).run(None, inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    return specs


@pytest.mark.parametrize(
    ("dtype", "attributes", "shape"),
    [
        (uint8, "", ()),
        (int8, "<axis = -1>", (10,)),
        (int16, "<axis = 1, block_size = 3>", (3, 2, 10)),
        (uint16, "<axis = 2, block_size = 4>", (3, 6, 3)),
    ],
)
def test_scales_are_by_tensor_channel_or_block_and_ties_go_to_even(dtype, attributes, shape):
    x = codes(int16, 3, 6, 10, bits=10).astype(f32) / 8
    parameters = {"s": 2.0 ** codes(int8, *shape, bits=2).astype(f32), "z": codes(dtype, *shape) | 1}
    body = f"q = QuantizeLinear{attributes}(x, s, z) y = DequantizeLinear{attributes}(q, s, z)"
    assert_as_defined(body, {"x": x}, parameters, "q, y")


@pytest.mark.parametrize("name", ["int4", "uint2", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn"])
def test_codes_of_fewer_bits_and_small_floats_are_read_and_written(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    every_tie = np.arange(-40, 40, dtype=f32) * 2.0 ** np.arange(-22, 13, dtype=f32)[:, None]
    constants = {"s": f32(2), "z": np.array(int("int" in name), dtype)}
    model = model_of(
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", {"x": every_tie}, constants, "q, y", 25
    )
    results = compiled(model, {"x": every_tie})[0]
    for got, wanted in zip(results, ReferenceEvaluator(model).run(None, {"x": every_tie}), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got.astype(f32), wanted.astype(f32))


def test_an_input_is_divided_by_its_scale_and_saturates():
    x = np.concatenate([(np.arange(-130, 130, dtype=f32) + 0.5) * f32(0.07), f32([1e30, -1e30, np.inf, -np.inf])])
    model = model_of("y = QuantizeLinear(x, s, z)", {"x": x}, {"s": f32(0.07), "z": int8(3)})
    wanted = np.clip(np.rint(x / f32(0.07)) + 3, -128, 127)
    np.testing.assert_array_equal(compiled(model, {"x": x})[0][0], wanted)


def test_dynamic_quantising_spans_the_values_and_zero():
    body, x = "y, s, z = DynamicQuantizeLinear(x)", normal(5, 37)
    for values in (x, np.abs(x) + 1, -np.abs(x) - 1, x * 0):
        assert_as_defined(body, {"x": values}, {}, "y, s, z")


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero", "fixed"),
    [
        (codes(uint8, 2, 5, 19), codes(int8, 19, 7), (), (7,), "b za zb"),
        (codes(int8, 2, 5, 19), codes(uint8, 2, 19, 7), (2, 5, 1), (2, 1, 7), ""),
        (codes(uint8, 19), codes(uint8, 3, 19, 7), (), (), "b"),
        (codes(int8, 5, 19), codes(uint8, 19, 1), (5, 1), (), "a za"),
    ],
)
def test_integer_products_are_exact_for_any_zero_points(a, b, a_zero, b_zero, fixed):
    given = {"a": a, "b": b, "za": codes(a.dtype, *a_zero), "zb": codes(b.dtype, *b_zero, seed=1)}
    constants = {name: given.pop(name) for name in fixed.split()}
    specs = assert_as_defined("y = MatMulInteger(a, b, za, zb)", given, constants)
    assert sum(spec.startswith("matmul") for spec in specs) == 1


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        (codes(uint8, 2, 5, 7, 6), codes(uint8, 4, 5, 3, 3), "pads = [1, 2, 1, 0], strides = [2, 1]"),
        (codes(int8, 1, 6, 7, 6), codes(int8, 4, 3, 3, 2), 'auto_pad = "SAME_UPPER", group = 2'),
        (codes(uint8, 1, 6, 5, 5), codes(uint8, 6, 1, 3, 3), "pads = [1, 1, 1, 1], group = 6"),
    ],
)
def test_integer_convolutions_are_padded_with_the_zero_point(x, w, attributes):
    inputs = {"x": x, "zx": codes(x.dtype, seed=3)}
    assert_as_defined(f"y = ConvInteger<{attributes}>(x, w, zx, zw)", inputs, {"w": w, "zw": codes(w.dtype, len(w))})


def test_a_requantised_product_rounds_ties_before_it_adds_the_zero_point():
    constants = {"b": codes(int8, 6, 20, bits=3), "half": f32(0.5), "one": f32(1), "za": uint8(3), "zb": int8(0)}
    body = "y = QLinearMatMul(a, half, za, b, one, zb, one, zy)"
    specs = assert_as_defined(body, {"a": codes(uint8, 9, 6, bits=3)}, constants | {"zy": uint8(101)})
    assert len(specs) == 1


def parameters(dtype, **steps):
    """A scale `sa` and a zero point `za` for each name `a`."""
    middle = (np.iinfo(dtype).min + np.iinfo(dtype).max) // 2
    zeros = {f"z{name}": dtype(middle + 7 * place - 9) for place, name in enumerate(steps)}
    return zeros | {f"s{name}": f32(step) for name, step in steps.items()}


CONTRIB = [
    "y = ms.QLinearAdd(a, sa, za, b, sb, zb, sy, zy)",
    "y = ms.QLinearMul(a, sa, za, b, sb, zb, sy, zy)",
    "y = ms.QLinearSigmoid(a, sa, za, sp, zp)",
    "y = ms.QLinearLeakyRelu<alpha = 0.3>(a, sa, za, sy, zy)",
    "y = ms.QLinearSoftmax<axis = 3, opset = 13>(a, sa, za, sp, zp)",
    "y = ms.QLinearConcat<axis = 1>(sy, zy, a, sa, za, a, sy, zy)",
    "c = Less(mask, sa) y = ms.QLinearWhere(c, a, sa, za, b, sb, zb, sy, zy)",
    "y = ms.QLinearAveragePool<kernel_shape = [2, 3], pads = [1, 1, 0, 1]>(a, sa, za, sy, zy)",
    "y = ms.QLinearGlobalAveragePool<channels_last = 1>(a, sa, za, sb, zy)",
    "y = QLinearConv<pads = [1, 1, 1, 1]>(a, sa, za, w, sw, zw, sy, zy, bias)",
    "m = Flatten<axis = 3>(a) y = ms.QGemm<transB = 1, alpha = 2.0>(m, sa, za, g, sw, zw, bias, sy, zy)",
]


@pytest.mark.parametrize("dtype", [uint8, pytest.param(int8, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("body", CONTRIB, ids=lambda body: body.split("y = ")[1].split("(")[0].split("<")[0])
def test_operators_on_codes_agree_with_onnx_runtime(body, dtype):
    # Weights have 7 bits, since ONNX Runtime's sums saturate with more on processors that lack VNNI.
    weights = {"w": codes(int8, 4, 3, 3, 3, bits=7), "g": codes(int8, 4, 9, bits=7), "zw": np.zeros(4, int8)}
    constants = parameters(dtype, a=0.031, b=0.013, y=0.047) | weights | {"sp": f32(1 / 256)}
    constants |= {"zp": dtype(np.iinfo(dtype).min), "sw": scales(0.003, 4), "bias": codes(int32, 4, bits=12)}
    inputs = {"a": codes(dtype, 2, 3, 5, 9), "b": codes(dtype, 3, 1, 9), "mask": normal(5, 9)}
    model = model_of(body, inputs, constants)
    assert_within_a_step(compiled(model, inputs)[0][0], as_written(model, inputs)[0])


@pytest.mark.parametrize(
    "body",
    [
        "y = ms.DynamicQuantizeMatMul(x, w, sw, zw, bias)",
        "q, s, z = DynamicQuantizeLinear(x) y = ms.MatMulIntegerToFloat(q, w, s, sw, z, zw, bias)",
    ],
)
def test_fused_dynamic_products_agree_with_onnx_runtime(body):
    constants = {"w": codes(uint8, 21, 6), "sw": scales(0.01, 6), "zw": codes(uint8, 6), "bias": normal(6)}
    model = model_of(body, inputs := {"x": normal(2, 5, 21)}, constants)
    np.testing.assert_allclose(compiled(model, inputs)[0][0], as_written(model, inputs)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = QuantizeLinear(x, three, z)", "QuantizeLinear node 'y': its scale f32.3. must have one value, or one"),
        ("y = QuantizeLinear<block_size = 4>(x, three, z)", "node 'y': its scale f32.3. does not fit blocks of 4"),
        ("y = QuantizeLinear(x, z, z)", "node 'y': its scale must be of a floating-point type"),
        ("y = DequantizeLinear(x, s)", "DequantizeLinear node 'y': it cannot dequantise f32"),
        ("y = MatMulInteger(x, x)", "MatMulInteger node 'y': .* must both be of type int8"),
        ("y = MatMulInteger(q, q, zeros)", "node 'y': .* one for each row of uint8.2,2."),
        ("y = ms.QLinearAdd(q, three, z, q, s, z, s, z)", "QLinearAdd node 'y': .* must have one value"),
        ("y = ms.DynamicQuantizeLSTM(x)", r"DynamicQuantizeLSTM \(node 'y'\)"),
    ],
)
def test_a_form_that_cannot_run_is_refused_by_the_name_of_its_node(body, cause):
    constants = {"s": f32(1), "three": scales(1, 3), "z": uint8(0), "zeros": codes(uint8, 3)}
    with pytest.raises(tw.Error, match=cause):
        tw.compile(model_of(body, {"x": normal(2, 2), "q": codes(uint8, 2, 2)}, constants))
