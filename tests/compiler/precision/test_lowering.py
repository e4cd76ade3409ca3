import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from graphs import onnx_model, random_graph
from helpers import seeds
from interpreting import interpret
from lowered import Lowered, convolutions, distance, images, language_model, normal, perceptron

from tilewright.compiler.pipeline import FUSING, optimise
from tilewright.compiler.precision.calibration import calibrate
from tilewright.compiler.precision.layers import Network
from tilewright.compiler.precision.lowering import lower
from tilewright.compiler.precision.plan import LayerChoice, forms_of
from tilewright.compiler.precision.samples import read_samples
from tilewright.ir.interpreter import example_inputs

PLAIN, FAST = "x86_64-znver3", "x86_64-znver4"
ROWS = {"x": normal(16, 40)}


@pytest.mark.parametrize(
    ("precision", "target", "form", "most"),
    [
        ("bf16", PLAIN, "bf16 weights", 0.004),
        ("bf16", FAST, "bf16", 0.006),
        ("int8", PLAIN, "int8 dynamic", 0.02),
        ("int4", PLAIN, "int4 groups", 0.15),
    ],
)
def test_products_take_the_form_that_suits_the_target(precision, target, form, most):
    lowered = Lowered(perceptron(), ROWS, precision=precision, target=target)
    assert lowered.forms == [form, form]
    assert most / 5 < lowered.distance < most


def test_f32_changes_only_wider_products():
    assert Lowered(perceptron(), ROWS, precision="f32").workloads == Lowered(perceptron(), ROWS).workloads
    w = normal(40, 8).astype("d") / 3
    lowered = Lowered(lambda x: x @ w + 1, {"x": ROWS["x"].astype("d")}, precision="f32")
    assert 1e-9 < lowered.distance < 1e-6


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_inputs_and_results_keep_their_types(dtype):
    w = normal(40, 8).astype(dtype)
    lowered = Lowered(lambda x: np.maximum(x @ w, 0).astype(dtype), {"x": ROWS["x"].astype(dtype)}, precision="int8")
    assert lowered.forms == ["int8 dynamic"]
    assert 0.002 < lowered.distance < 0.02


@pytest.mark.parametrize(("precision", "narrow", "most"), [("bf16", "bf16", 0.005), ("int8", "uint8", 0.02)])
def test_tensors_stay_narrow_between_convolutions(precision, narrow, most):
    lowered = Lowered(convolutions(), images(1, seed=0)[0], precision=precision, target=FAST, samples=images(4))
    *_, last = (place for place, each in enumerate(lowered.workloads) if each.startswith("conv2d"))
    assert [node.dtype.name for node in lowered.graph.steps[:last]] == [narrow] * 5
    assert 0 < lowered.distance < most


def test_only_convolutions_that_repay_it_are_quantised_as_they_run():
    lowered = Lowered(convolutions(), images(1)[0], precision="int8")
    assert sorted(lowered.forms) == ["f32", "f32", "int8 dynamic", "int8 dynamic", "int8 groups"]
    assert 0.001 < lowered.distance < 0.02


def test_a_row_is_not_coarsened_by_larger_ones_and_nan_stays_in_its_row():
    x = ROWS["x"] * np.float32(10) ** np.arange(-8, 8, dtype="f")[:, None]
    x[3, 5], x[4], w = np.nan, 0, normal(40, 24)
    lowered = Lowered(lambda x: x @ w, {"x": x}, precision="int8")
    (got,) = interpret(lowered.graph, {"x": x}).values()
    assert np.isnan(got[3]).all()
    assert not got[4].any()
    assert max(distance(got[row], x[row] @ w) for row in range(16) if row not in (3, 4)) < 0.02


@pytest.mark.parametrize(("precision", "bits"), [("int8", 8), ("int4", 4)])
def test_a_table_and_its_tied_head_share_one_narrow_copy(precision, bits):
    lowered = Lowered(language_model, {"ids": np.arange(-6, 6)}, precision=precision)
    assert lowered.forms == [f"{precision} groups"] * 3
    held = sum(node.nbytes for node in lowered.graph.nodes if node.value is not None)
    assert held < 1.2 * (300 + 64) * 64 * bits / 8
    assert lowered.distance < {8: 0.02, 4: 0.2}[bits]


def test_bf16_narrows_a_table():
    lowered = Lowered(language_model, {"ids": np.arange(12)}, precision="bf16", target=PLAIN)
    assert {node.dtype.name for node in lowered.graph.nodes if node.value is not None} == {"bf16"}
    assert 0 < lowered.distance < 0.005


@pytest.mark.parametrize(("precision", "form"), [("bf16", "bf16"), ("int8", "int8 dynamic")])
def test_operands_that_are_both_inputs_are_lowered_where_that_is_faster(precision, form):
    inputs = {"a": normal(2, 32, 48), "b": normal(2, 48, 40)}
    fast, plain = (Lowered(lambda a, b: a @ b, inputs, precision=precision, target=x) for x in (FAST, PLAIN))
    assert (fast.forms, plain.forms) == ([form], ["f32"])
    assert 0.001 < fast.distance < 0.02


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_weights_that_are_not_finite_stay_as_they_are(precision):
    w = normal(40, 8)
    w[2, 3] = -np.inf
    assert Lowered(lambda x: x @ w, ROWS, precision=precision).forms == ["f32"]


def test_static_scales_follow_channels_of_different_sizes():
    sizes = np.float32(2) ** np.linspace(-3, 3, 64, dtype="f")
    model = onnx_model("g (float[64, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 32) / sizes[:, None])
    x, *samples = (normal(64, 64, seed=seed) * sizes for seed in range(9))
    static, dynamic = (Lowered(model, {"x": x}, precision="int8", samples=each) for each in (samples, None))
    assert static.distance < 0.5 * dynamic.distance


def test_rounded_weights_do_not_shift_the_mean():
    w, (x, *samples) = normal(256, 32), (normal(64, 256, seed=seed) / 8 + 4 for seed in range(5))
    lowered = Lowered(lambda x: x @ w, {"x": x}, precision="int8", samples=samples)
    (got,) = interpret(lowered.graph, {"x": x}).values()
    assert np.abs((got - x @ w).mean(axis=0)).max() < 0.1  # Uncorrected, it would be about 1.


def test_a_channel_that_the_samples_left_silent_is_not_lost():
    w, x = normal(40, 24), np.abs(ROWS["x"])
    samples = [x[::-1] * (np.arange(40) > 0).astype("f")]
    assert Lowered(lambda x: x @ w, {"x": x}, precision="int8", samples=samples).distance < 0.05


@pytest.mark.thorough
@seeds(4)
def test_any_mixture_of_forms_is_near_the_model(seed):
    graphs = (random_graph(each) for each in itertools.count(100 * seed))
    network = next(each for graph in graphs if len((each := Network(optimise(graph, FUSING))).layers) > 1)
    inputs, rng = example_inputs(network.graph), random.Random(seed)
    codings = calibrate(network, read_samples([inputs])).codings(network)
    plan = {
        part.name: LayerChoice(rng.choice([x for x in forms_of(part) if "int4" not in x])) for part in network.parts
    }
    lowered = interpret(optimise(lower(network, plan, codings)), inputs)
    for name, exact in interpret(network.graph, inputs).items():
        assert np.linalg.norm(lowered[name] - exact) <= 0.1 * np.linalg.norm(exact), plan
