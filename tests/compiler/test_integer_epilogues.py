"""The steps after an integer contraction join its epilogue, whatever their types."""

import numpy as np
import pytest
from interpreting import interpret

import tilewright as tw
from tilewright.backends.registry import space_for
from tilewright.compiler.lookup import Choice
from tilewright.compiler.offload import model_for
from tilewright.compiler.pipeline import optimise
from tilewright.compiler.program import Program, keys_of
from tilewright.frontends.ops.elementwise import each
from tilewright.ir.dtypes import F32, INT32, UINT8
from tilewright.ir.expr import apply, cast
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Setting

RNG = np.random.default_rng(0)


def sums(spec, x, *others):
    workload = parse_spec(spec)
    weights = Tensor.constant(RNG.integers(-128, 128, workload.inputs[1].shape, np.int8))
    return Tensor(Node.of(workload, x.node, weights.node, *(y.node for y in others)), workload.output.shape)


def requantised(total, residual, step, zero):
    scales = Tensor.constant(RNG.uniform(1e-3, 2e-3, (total.shape[1], 1, 1)).astype("f"))
    steps = each(lambda t, s, r: cast(t, F32) * s + cast(r, F32) * step, total, scales, residual, dtype=F32)
    return each(lambda v: cast(apply("round", v) + zero, UINT8), steps, dtype=UINT8)


def compiled_steps(inputs, result, given):
    """The specs that are left, once it is sure that the compiled graph gives what the original means."""
    graph, setting = Graph(inputs, {"y": result}), Setting.resolve("host", 1, "hot")
    optimised = optimise(graph)
    keys = keys_of(optimised, setting, True)
    choices = {w: Choice(key, space_for(key).default, "default", None) for w, key in keys.items()}
    found = model_for(Program(optimised, choices, setting), "graph")(**given)
    np.testing.assert_allclose(np.asarray(found).reshape(result.shape), interpret(graph, given)["y"], rtol=1e-6)
    return [str(node.workload) for node in optimised.steps]


def test_corrections_by_row_and_scales_known_only_at_run_time_are_fused():
    shapes = {"x": ((5, 24), UINT8), "row": ((5, 1), INT32), "scale": ((1, 1), F32)}
    inputs = {name: Tensor.input(*each_) for name, each_ in shapes.items()}
    given = {name: RNG.integers(1, 256, shape).astype(dtype.numpy) for name, (shape, dtype) in shapes.items()}
    total, zeros = sums("matmul:5x9x24:uint8:weights=int8", inputs["x"]), Tensor.constant(np.arange(9, dtype="i"))
    y = each(lambda t, r, z, s: cast(t - r * z, F32) * s, total, inputs["row"], zeros, inputs["scale"], dtype=F32)
    (spec,) = compiled_steps(inputs, y, given)
    assert [x.name for x in parse_spec(spec).inputs] == ["a", "b", "bias", "row", "scalar"]


def test_layers_that_differ_only_in_scales_and_zero_points_share_a_kernel_and_stay_narrow():
    x = Tensor.input((1, 8, 6, 6), UINT8)
    y, fill = x, Tensor.constant(np.array([7], np.uint8))
    for step, zero in ((0.1, 5), (0.3, 11), (0.7, 100)):
        total = sums("conv2d:1x8x6x6:filters=8:kernel=3:pad=1:fill:uint8:weights=int8", y, fill)
        y = requantised(total, y, step, zero)
    *_, first, second, _ = compiled_steps({"x": x}, y, {"x": RNG.integers(0, 256, x.shape, np.uint8)})
    assert first == second
    assert parse_spec(first).layout == "nhwc"
    assert parse_spec(first).output.dtype == UINT8


def test_the_reference_allows_a_requantised_result_no_error_away_from_ties():
    workload = parse_spec("matmul:40x40x64:uint8:weights=int8:bias=f32:epilogue=uint8(round(f32(sum)*bias)+128)")
    expected = expectation(workload, sample_inputs(workload))
    assert np.mean((expected.value > 0) & (expected.value < 255)) > 0.8
    assert np.mean(agrees((expected.value ^ 1).astype(np.uint8), expected)) < 0.01


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("matmul:4x4x4:uint8:weights=f32", "takes weights of type"),
        ("matmul:4x4x4:int8:weights=wide", "takes a type"),
        ("matmul:4x4x4:int8:row=f32:epilogue=sum+bias", "does not use"),
        ("matmul:4x4x4:int8:epilogue=sum>0", "not bool"),
        ("conv2d:1x4x4x4:filters=4:kernel=1:int8:fill", "needs pad"),
    ],
)
def test_types_that_do_not_fit_are_refused(spec, message):
    with pytest.raises(tw.Error, match=message):
        parse_spec(spec)
