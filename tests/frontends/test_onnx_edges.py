"""ONNX models give what ONNX Runtime gives at the edges of their types, and its errors too."""

import numpy as np
import pytest
from beside_runtime import code_of, model_of, ours, same_as_runtime, session
from graphs import onnx_model
from special import INTEGERS, assert_same, edges, out_of_range, pairs

import tilewright as tw

thorough = pytest.mark.thorough


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=thorough), pytest.param("f2", marks=thorough)])
def test_floats_out_of_range_convert_as_in_onnx_runtime(dtype):
    x = out_of_range(dtype)
    model = model_of([f"y{each} = Cast<to = {code_of(each)}>(x)" for each in INTEGERS], {"x": x})
    # Its vector loop for uint32 disagrees with its scalar one, so each element is converted alone.
    runtime = session(model)
    columns = zip(*(runtime.run(None, {"x": one}) for one in x[:, None]), strict=True)
    assert_same(ours(model, {"x": x}), map(np.concatenate, columns))


def test_arithmetic_keeps_infinities_and_nans():
    inputs = dict(zip("xz", pairs("f4"), strict=True))
    binary = [f"{name}(x, z)" for name in ("Div", "Mod<fmod = 1>", "Pow", "Max", "Min", "PRelu", "Mean")]
    unary = [f"{name}(x)" for name in ("Relu", "Sign", "Round", "Reciprocal", "LeakyRelu", "Softsign", "Softplus")]
    same_as_runtime(binary + unary, inputs, ulps=4, zero_signs=False)
    same_as_runtime(["Sign(x)", "Div(x, z)", "Mod<fmod = 1>(x, z)"], inputs)


def test_an_exponent_of_another_type_is_not_rounded():
    inputs = {"x": np.float32([-1, -1, -2, -2]), "n": np.int64([2**24 + 1, 2**24, 3, -1])}
    inputs |= {"d": np.float64([1 + 1e-12, 3, 2**24 + 1, 0.5]), "i": np.int32([2, -1, 3, 1])}
    same_as_runtime(["Pow(x, n)", "Pow(x, d)", "Pow(i, x)", "Pow(x, odd)"], inputs, {"odd": 2**24 + 1})


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod = 1>"])
def test_integer_division_by_zero_is_an_error(operator):
    inputs = {"x": np.int32([7, -7, 5, 0]), "z": np.int32([2, 2, -3, 1])}
    same_as_runtime([f"{operator}(x, z)"], inputs)
    with pytest.raises(tw.Error, match="node 'y' divides an integer by zero"):
        ours(model_of([f"y = {operator}(x, z)"], inputs), inputs | {"z": inputs["x"]})
    with pytest.raises(tw.Error, match="divides an integer by zero"):
        ours(model_of([f"y = {operator}(x, zero)"], inputs, zero=np.int32(0)), inputs)


def test_an_integer_mean_or_norm_fits_where_its_sum_does_not():
    inputs = {"x": np.int32([[2**30, 2**30, 2**30, 5], [-7, 2, 0, 0], [50000, 50000, 1, 1]])}
    same_as_runtime(["ReduceMean(x, axes)", "ReduceL2(x, axes)"], inputs, {"axes": [1]})


def test_the_least_integer_over_minus_one_wraps():
    inputs = {"x": edges("int32")[-1:], "z": np.int32([-1])}
    assert_same(ours(model_of(["y = Div(x, z) y2 = Mod(x, z)"], inputs), inputs), [inputs["x"], np.int32([0])])


@thorough
def test_sums_of_halves_round_only_at_the_end():
    """Each result fits in f16, though its partial sums do not. The same model in f32 gives the right values."""
    lines = [
        *(f"y{name} = {name}(x)" for name in ("Softmax", "LogSoftmax", "GlobalAveragePool", "ReduceMean")),
        *(f"y{name} = {name}(x)" for name in ("ReduceLogSum", "ReduceLogSumExp")),
        "y1 = Mean(x, x, x) minus = Neg(x) y2 = Sum(x, x, minus) y3 = AveragePool<kernel_shape = [1, 9]>(x)",
        "y4 = Conv(few, filter, bias) y5 = ReduceL2(few) y6 = LayerNormalization(few, row, row)",
        'y7 = Einsum<equation = "abcd,e->e">(few, small) y8 = InstanceNormalization(few, small, small)',
    ]
    arrays = {"x": np.full((1, 1, 1, 70000), 40000), "few": np.reshape([40000, 40000, 20000], (1, 1, 1, 3))}
    arrays |= {"filter": np.ones((1, 1, 1, 3)), "bias": [-60000], "small": [2**-10], "row": [1, 2, 3]}
    halves, singles = ({name: np.array(x, dtype) for name, x in arrays.items()} for dtype in "ef")
    wanted = session(model_of(lines, singles)).run(None, singles)
    assert_same(ours(model_of(lines, halves), halves), [each.astype("e") for each in wanted], ulps=1)


def test_operands_of_two_types_are_refused():
    inputs = {"x": np.ones(2, "e"), "z": np.ones(2, "f"), "c": np.ones(2, bool)}
    for line in ("Add(x, z)", "Sum(z, x)", "Div(x, z)", "Where(c, x, z)", "Less(x, z)", 'Einsum<equation="i,j">(x, z)'):
        with pytest.raises(tw.Error, match="type"):
            ours(model_of([f"y = {line}"], inputs), inputs)


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_the_statistics_of_layer_normalization_have_the_stash_type(dtype):
    inputs = {"x": np.array([[1, 2, 6], [0, 5, 7]], dtype), "s": np.ones(3, dtype)}
    model = model_of(["y, ymean, yinverse = LayerNormalization(x, s)"], inputs)
    assert_same(ours(model, inputs)[1:], session(model).run(None, inputs)[1:], ulps=4)


@pytest.mark.parametrize("rows", ["2", "rows"])
def test_an_input_with_an_initializer_has_a_default_that_can_be_overridden(rows):
    x, w, b = np.ones((2, 3), "f"), np.full((3, 3), 2, "f"), np.full(3, 5, "f")
    signature = f"g (float[{rows}, 3] x, float[3, 3] w, float[3] b) => (float[?, 3] y)"
    source = onnx_model(f"{signature} {{ p = MatMul(x, w) y = Add(p, b) }}", w=(3, 3), b=(3,))
    model, runtime = tw.compile(source, threads=1), session(source)
    for given in ({}, {"w": w}, {"b": b}, {"b": -b, "w": w}, {}):
        (wanted,) = runtime.run(None, {"x": x, **given})
        np.testing.assert_allclose(model(x, **given), wanted, rtol=1e-6)
        np.testing.assert_allclose(tw.compile(source, constants=given, threads=1)(x), wanted, rtol=1e-6)
    assert ":const" in model.explain()
    with pytest.raises(tw.Error, match="b"):
        model(x, b=b[:2])
    with pytest.raises(tw.Error, match="masked"):
        tw.compile(source, constants={"b": np.ma.array(b)})
