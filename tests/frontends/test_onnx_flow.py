"""Loops, branches, recurrent layers and sizes that follow from values, beside ONNX Runtime."""

import pickle

import numpy as np
import onnx
import pytest
from beside_runtime import model_of, ours, session
from from_c import run_c

import tilewright as tw

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, "f")


def agree(model, *calls, **options):
    """One compiled model serves all the calls."""
    compiled, theirs = tw.compile(model, inputs=calls[0], threads=1, **options), session(model)
    for inputs in calls:
        results = compiled(**inputs)
        for own, other in zip(results if type(results) is tuple else [results], theirs.run(None, inputs), strict=True):
            np.testing.assert_allclose(own, other, rtol=1e-4, atol=1e-5, strict=True)
    return compiled


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("LSTM", 'direction = "bidirectional"'),
        ("LSTM", 'direction = "reverse", clip = 0.7, input_forget = 1'),
        (
            "LSTM",
            'activations = ["HardSigmoid", "LeakyRelu", "Softsign"], activation_alpha = [0.3, 0.1], '
            "activation_beta = [0.4]",
        ),
        ("GRU", 'direction = "bidirectional", linear_before_reset = 1'),
        ("GRU", "clip = 0.5"),
        ("RNN", 'direction = "reverse", activations = ["Relu"]'),
    ],
)
def test_recurrent_layers_of_any_length(operator, attributes):
    ways, gates, is_lstm = 1 + ("bidi" in attributes), {"LSTM": 4, "GRU": 3, "RNN": 1}[operator], operator == "LSTM"
    weights = {"w": (ways, gates * 6, 5), "r": (ways, gates * 6, 6), "b": (ways, gates * 12), "p": (ways, 18)}
    node = f"y, y1{', y2' * is_lstm} = {operator}<hidden_size = 6, {attributes}>(x, w, r, b, n, h{', h, p' * is_lstm})"
    calls = [{"x": floats(t, 3, 5), "n": np.array([t, 0, t // 2], "i"), "h": floats(ways, 3, 6)} for t in (7, 1)]
    model = agree(model_of([node], calls[0], **weights), *calls, shapes={"x": (range(1, 9), 3, 5)})
    assert sum(":const" in row["workload"] for row in model.kernels()) >= 2
    with pytest.raises(tw.Error, match="outside its sequence"):
        model(**calls[1] | {"n": calls[0]["n"]})


LOOP = """y, y1, y2 = Loop<body = body (int64 i, bool c, float[3] a, float[3] b)
    => (bool go, float[3] a2, float[3] b2, float[3] row) {
    b2 = Add(a, b) a2 = Identity(b) picked = Gather(x, i) row = Mul(b2, picked)
    top = ReduceMax<keepdims = 0>(b2) go = %s
}>(n, start, v, v)"""


@pytest.mark.parametrize("test", ["Identity(c)", "Less(top, limit)"])
def test_a_loop_runs_as_long_as_its_values_say(test):
    def inputs(n, start=True):
        return {"n": np.array(n), "start": np.array(start), "v": np.array([1, 2, 3], "f"), "x": floats(9, 3)}

    model = model_of([LOOP % test], inputs(0), limit=np.float32(50))
    compiled = agree(model, inputs(2), inputs(9), inputs(0), inputs(4, False))
    if "Less" not in test:
        with pytest.raises(tw.Error, match="an index of the Gather node"):
            compiled(**inputs(10))


def test_a_short_loop_may_grow_its_state():
    body = (
        "b (int64 i, bool c, float[?] a) => (bool go, float[?] more) { go = Identity(c) more = Concat<axis = 0>(a, x) }"
    )
    inputs = {"x": floats(2)}
    agree(model_of([f"y = Loop<body = {body}>(n, yes, x)"], inputs, n=np.array(3), yes=np.array(True)), inputs)


def test_scans_nest_and_run_along_any_axis():
    inner = "inner (float s, float e) => (float s2, float o) { s2 = Add(s, e) o = Mul(s2, s) }"
    outer = f"""outer (float[4] h, float[4] r) => (float[4] h2, float t) {{
        t, sums = Scan<num_scan_inputs = 1, body = {inner}>(one, r) m = MatMul(h, w) n = Add(m, sums) h2 = Tanh(n) }}"""
    options = "scan_input_axes = [1], scan_input_directions = [1], scan_output_directions = [1]"
    inputs = {"x": floats(4, 5), "h0": floats(4)}
    node = f"y, y1 = Scan<num_scan_inputs = 1, {options}, body = {outer}>(h0, x)"
    model = agree(model_of([node], inputs, w=(4, 4), one=np.float32(1)), inputs)
    assert model.flops >= 5 * 2 * 4 * 4
    assert all(row["seconds"] > 0 for row in model.profile(**inputs, rounds=1))


def test_only_the_branch_that_is_taken_runs():
    first = """a () => (float[?, ?] p, float[?] q) {
        p = Gather(x, i) hot = NonZero(i) f = Cast<to = 1>(hot) q = Squeeze(f, zero) }"""
    second = "b () => (float[?, ?] r, float[?] s) { r = MatMul(x, w) s = ReduceSum<keepdims = 0>(x, zero) }"

    def inputs(flag, *indices):
        return {"flag": np.array(flag), "x": floats(3, 4), "i": np.array(indices)}

    model = model_of(
        [f"y, y1 = If<then_branch = {first}, else_branch = {second}>(flag)"], inputs(True, 0), w=(4, 2), zero=[0]
    )
    compiled = agree(model, inputs(True, 0, 2), inputs(False, 7, 7), inputs(True, 0, 0))
    with pytest.raises(tw.Error, match="an index of the Gather node"):
        compiled(**inputs(True, 7, 7))


SELECTING = [
    "mask = Greater(x, zero) y = NonZero(mask) places = Transpose(y) y1 = GatherND(x, places) twice = Add(y1, y1)",
    "again = NonZero(mask) others = Transpose(again) y2 = ScatterND(x, others, twice) y3 = Range(start, n, step)",
]


def selecting(n, x=None):
    return {"x": floats(5, 7) if x is None else x, "n": np.array(n)}


@pytest.fixture(scope="module")
def selector():
    model = model_of(SELECTING, selecting(0), zero=np.float32(0), start=np.array(1), step=np.array(2))
    return agree(model, selecting(9), selecting(5000), selecting(-4, -np.ones((5, 7), "f")))


def test_sizes_follow_from_values_also_in_a_saved_model(selector):
    inputs, copy = selecting(2001), pickle.loads(pickle.dumps(selector))
    for own, other in zip(selector(**inputs), copy(**inputs), strict=True):
        np.testing.assert_array_equal(own, other, strict=True)
    assert selector.outputs["y"][0] == (2, range(36))
    assert "count0 in 0..35 by value" in copy.explain()
    out = np.empty(1000, int)
    assert copy(**inputs, out={"y3": out})[3] is out
    assert out[-1] == 1999


def test_c_is_told_how_much_room_a_size_needs(selector, tmp_path, tool):
    selector.export(tmp_path / "pick")
    body = """float x[35] = {0, 1, 0, 2}, picked[35], doubled[35];
        int64_t n = 21, places[70], odd[10], sizes[2];
        void *workspace = malloc(pick_workspace_bytes(10));
        int first = pick(4, x, &n, places, picked, doubled, odd, sizes, workspace);
        int second = pick(sizes[1], x, &n, places, picked, doubled, odd, sizes, workspace);
        printf("%d %d %d %d %g %d", first, second, (int)sizes[0], (int)places[3], doubled[3], (int)odd[9]);"""
    assert run_c(tool, tmp_path, body, ["pick"]) == b"-5 0 2 3 4 19"


def test_shapes_slices_and_scales_may_follow_from_values():
    lines = [
        "y = Reshape(x, shape) y1 = Slice(x, first, last, axis, back) y2 = Expand(row, sides) y3, y4 = TopK(x, k)",
        'y5 = Resize<mode = "linear">(y2, , scales) '
        'y6 = Resize<coordinate_transformation_mode = "asymmetric">(y2, , scales)',
    ]
    names = ("shape", "first", "last", "sides", "k")
    calls = [
        {"x": floats(4, 6), **dict(zip(names, map(np.array, given), strict=True))}
        for given in (([0, -1, 2], [-2], [-99], [10, 1], [2]), ([2, 6, 2], [1], [3], [7, 3], [6]))
    ]
    model = agree(model_of(lines, calls[0], axis=[1], back=[-1], row=(1, 3), scales=np.array([1.3, 1], "f")), *calls)
    with pytest.raises(tw.Error, match="does not fit its array"):
        model(**calls[0] | {"shape": np.array([5, 1, 1])})


def test_random_numbers_have_their_distributions_and_differ_everywhere():
    body = "b (int64 i, bool c) => (bool go, float[2] r) { go = Identity(c) r = RandomUniform<shape = [2]>() }"
    lines = [
        "y = RandomNormalLike<mean = 3.0, scale = 2.0>(x) y1 = RandomUniformLike<low = -1.0, dtype = 11>(x) "
        "y2 = Bernoulli(x)",
        f"y3 = Multinomial<sample_size = 40000>(logits) y4 = Loop<body = {body}>(n, ) "
        "y5 = RandomNormalLike<mean = 3.0, scale = 2.0>(x)",
        "y6 = RandomUniform<shape = [5], seed = 4.0>()",
    ]
    inputs = {"x": np.full(40000, 0.3, "f")}
    source = model_of(lines, inputs, logits=np.log([[1, 2, 5]], dtype="f"), n=np.array(4))
    model = tw.compile(source, inputs=inputs, threads=1)
    (normal, uniform, coins, classes, turns, other, seeded), later = model(**inputs), model(**inputs)
    # Each bound is over six standard errors wide.
    assert [normal.mean(), normal.std(), np.mean(normal > 7)] == pytest.approx([3, 2, 0.0228], rel=0.03, abs=0.005)
    assert [uniform.min(), uniform.max(), uniform.mean(), coins.mean()] == pytest.approx([-1, 1, 0, 0.3], abs=0.02)
    assert np.bincount(classes[0]) / 40000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.02)
    assert abs(np.corrcoef([normal, other, later[0], np.roll(normal, 1)]) - np.eye(4)).max() < 0.04
    assert len({*map(tuple, turns), *map(tuple, later[4])}) == 8
    assert seeded.tolist() == ours(source, inputs)[6].tolist() != later[6].tolist()


LACKING = [
    "h = MatMul(x, w) d = Det(h) y = Relu(d) u, y1 = Unique(x) y2 = Exp(u) pooled, y3 = MaxPool<kernel_shape = [2]>(h)",
    "parts = SplitToSequence(h) y4 = SequenceAt(parts, one)",
]


def lacking(n=2):
    inputs = {"x": RNG.integers(0, n * 3, (n, 3, 3)).astype("f")}
    return model_of(LACKING, inputs, w=(3, 3), one=np.array(1)), inputs


def test_one_error_lists_all_that_is_lacking():
    model, inputs = lacking()
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, 3]))
    with pytest.raises(
        tw.Error,
        match=r"Det .*Unique .*SplitToSequence .*SequenceAt .*MaxPool \(node 'pooled': only its first.*fallback",
    ):
        tw.compile(model, inputs=inputs)


def test_onnx_runtime_runs_what_is_lacking_on_request(tmp_path):
    model = agree(*lacking(), lacking(5)[1], fallback=True, shapes={"x": (range(1, 9), 3, 3)})
    listed = [line.split(maxsplit=1) for line in model.explain().splitlines() if "% " in line and "node" in line]
    assert len(listed) == 5
    assert 0 < sum(float(share[:-1]) for share, _ in listed) <= 100
    assert any(row["workload"].startswith("matmul") for row in model.kernels())
    with pytest.raises(tw.Error, match="ONNX Runtime cannot compute the SequenceAt node"):
        model(**lacking(1)[1])
    for keep in (model.save, model.export):
        with pytest.raises(tw.Error, match="to another runtime"):
            keep(tmp_path / "net")


def test_a_model_with_loops_and_measured_sizes_is_tuned(tmp_path):
    inputs = {"x": floats(3, 1, 8)}
    model = model_of(["h = RNN<hidden_size = 8>(x, w, w) y = NonZero(h)"], inputs, w=(1, 8, 8))
    assert tw.tune(model, inputs=inputs, db=tmp_path / "t.db", trials=0, threads=1, quiet=True)
    agree(model, inputs, db=tmp_path / "t.db")


def test_the_fused_products_of_optimised_files():
    lines = [
        'y = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1, '
        "alpha = 0.5>(m, w, b)",
        'y1 = com.microsoft.FusedConv<activation = "Clip", activation_params = [-0.2, 0.4]>(x, f, b, x)',
        "y2 = com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    ]
    inputs = {"m": floats(3, 5), "x": floats(2, 4, 3, 3)}
    model = model_of(lines, inputs, w=(4, 5), b=(4,), f=(4, 4, 1, 1))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert sum(row["workload"].startswith(("matmul", "conv2d")) for row in agree(model, inputs).kernels()) == 3


def outer_loop(work):
    return f"""y = Loop<body = outer (int64 i, bool c, float s) => (bool c2, float s2) {{
        c2 = Identity(c) {work} s2 = Add(s, u)
    }}>(n, yes, zero)"""


INNER = "u = Loop<body = inner (int64 j, bool d, float q) => (bool d2, float q2) { %s }>(%s, yes, zero)"


@pytest.mark.parametrize(
    ("work", "harmless", "harmful"),
    [
        (INNER % ("step = Cast<to = 1>(k) q2 = Add(q, step) d2 = Less(q2, five)", '""'), 2, 0),
        (INNER % ("d2 = Identity(d) e = Gather(x, j) q2 = Add(q, e)", "k"), 4, 9),
        ("m = Unsqueeze(k, axes) w = Expand(five, m) u = ReduceSum<keepdims = 0>(w)", 3, -1),
        ("both = SequenceConstruct(x, x) e = SequenceAt(both, k) u = ReduceSum<keepdims = 0>(e)", 1, 5),
    ],
)
def test_what_would_fail_or_never_end_is_not_done_before_a_loop_with_no_turn(work, harmless, harmful):
    calls = [{"x": floats(4), "n": np.array(n), "k": np.array(k)} for n, k in ((2, harmless), (0, harmful))]
    fixed = {"yes": np.array(True), "zero": np.float32(0), "five": np.float32(5), "axes": np.array([0])}
    agree(model_of([outer_loop(work)], calls[0], **fixed), *calls, fallback=True)


def test_onnx_runtime_draws_new_random_numbers_in_each_turn():
    loop = """y = Loop<body = b (int64 i, bool c) => (bool c2, float[9] d) {
        c2 = Identity(c) d = Dropout(x, p, yes)
    }>(n, yes)"""
    inputs = {"x": floats(9), "n": np.array(30)}
    model = model_of([loop], inputs, yes=np.array(True), p=np.float32(0.5))
    assert len(np.unique(tw.compile(model, inputs=inputs, fallback=True)(**inputs), axis=0)) > 1


@pytest.mark.parametrize(
    ("test", "work"),
    [
        ("Greater(count, none)", "at = ArgMax<keepdims = 0>(a) p = Gather(a, at)"),
        ("Greater(count, two)", "top, at = TopK(a, three) p = ReduceSum<keepdims = 0>(top)"),
        ("Equal(count, other)", "e = Mul(a, b) p = ReduceSum<keepdims = 0>(e)"),
    ],
)
def test_a_branch_may_need_a_size_that_other_calls_do_not_have(test, work):
    nodes = [
        "m = Greater(x, zero) a = Compress(x, m) count = Size(a)",
        "k = Greater(w, zero) b = Compress(w, k) other = Size(b)",
        f"c = {test} y = If<then_branch = t () => (float p) {{ {work} }}, "
        "else_branch = f () => (float q) { q = Identity(zero) }>(c)",
    ]
    calls = [
        {"x": np.array(x, "f"), "w": np.array([2, -2, 3, 4], "f")} for x in ([1, 3, 2, -1], [-1] * 4, [1, 0, 0, 0])
    ]
    fixed = {"zero": np.float32(0), "none": np.array(0), "two": np.array(2), "three": np.array([3])}
    agree(model_of(nodes, calls[0], **fixed), *calls)
