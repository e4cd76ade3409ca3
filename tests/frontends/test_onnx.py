import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import onnx_model, small_network
from helpers import cli

import tilewright as tw

X = np.random.default_rng(0).standard_normal((2, 3, 4), "f")


def test_every_unsupported_operator_is_listed_with_its_nodes():
    model = onnx_model(
        "g (float[2, 2] x) => (float[2] y) { a = Det(x)\n b = Det(x)\n c = mine.Magic(x)\n y = Unique(x) }"
    )
    with pytest.raises(tw.Error, match=r"Det \(nodes 'a', 'b'\); mine.Magic \(node 'c'\); Unique \(node 'y'\)"):
        tw.compile(model)


@pytest.mark.parametrize(
    ("text", "opset", "cause"),
    [
        ("y = MatMul(x, x)", 17, "MatMul node 'y': matmul cannot multiply f32.2,3,4. by"),
        ("y = Add(x, s)", 17, "Add node 'y'"),
        ("y = Squeeze(x, s)", 17, "'s' must be known at compile time"),
        ("y = Relu(z)", 17, "nothing before it gives 'z'"),
        ("y = Relu(y)", 17, "nothing before it gives 'y'"),
        ("y = Transpose<perm = [0, 0, 1]>(x)", 17, "repeated"),
        ("y = Conv(x)", 17, "input 1 is missing"),
        ("y = Cast<to = 8>(x)", 17, "STRING is not supported"),
        ("i = Constant<value_int = 2>()\n y = Gather(x, i)", 17, "outside the range"),
        ("h = Constant<value_ints = [2000000000, 2000000000]>()\n y = ConstantOfShape(h)", 17, "too l"),
        ("y = Relu(x)", 9, "opset 9"),
    ],
)
def test_a_model_that_makes_no_sense_names_its_node(text, opset, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.compile(onnx_model(f"g (float[2, 3, 4] x, int64[2] s) => (float[?] y) {{ {text} }}", opset))


@pytest.mark.parametrize("opset", [11, 12, 13, 18])
def test_operators_follow_their_opset(opset):
    old, new = (
        "s = Unsqueeze<axes = [-1]>(q) y = ReduceSum<axes = [2]>(s)",
        "s = Unsqueeze(q, last) y = ReduceSum(s, third)",
    )
    text = (
        f"g (float[2, 3, 4] x) => (float[2, 3, 1, 1] y) {{ p = Softmax(x) q = Mul(p, x) {old if opset < 13 else new} }}"
    )
    model = onnx_model(text, opset, last=[-1], third=[2])
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]
    np.testing.assert_allclose(tw.compile(model)(X), expected, atol=1e-6)


def test_functions_and_fixed_branches_are_expanded_and_endless_ones_refused():
    text = """g (float[2, 3, 4] x, bool c) => (float[2, 3, 4] y) {
        y = If(c) <then_branch = a () => (float[2, 3, 4] t) { t = mine.Leaky<slope = 0.5>(x) },
                   else_branch = b () => (float[2, 3, 4] e) { e = mine.Endless(x) }>
    }
    <domain: "mine", opset_import: ["" : 17]> Leaky <slope> (v) => (r) { r = LeakyRelu<alpha: float = @slope>(v) }
    <domain: "mine", opset_import: ["mine" : 1]> Endless (v) => (r) { r = mine.Endless(v) }"""
    np.testing.assert_array_equal(tw.compile(onnx_model(text), constants={"c": True})(X), np.maximum(X, X / 2))
    with pytest.raises(tw.Error, match="nest more than"):
        tw.compile(onnx_model(text), constants={"c": False})


def test_external_weights_are_read_but_only_from_the_models_folder(tmp_path):
    path, shapes = tmp_path / "inner/net.onnx", {"tokens": 2}
    path.parent.mkdir()
    onnx.save(small_network(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    inputs = np.array([[1, 2]]), np.ones((1, 4, 9, 9), "f")
    external, whole = (tw.compile(each, shapes=shapes)(*inputs)[0] for each in (path, small_network()))
    np.testing.assert_array_equal(external, whole)
    weights = (path.parent / "weights.bin").read_bytes()
    (path.parent / "weights.bin").write_bytes(weights[:100])
    with pytest.raises(tw.Error, match=r"weights|damaged"):
        tw.compile(path, shapes=shapes)
    (tmp_path / "ights.bin").write_bytes(weights)
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../ights.bi"))
    (tmp_path / "ights.bi").write_bytes(weights)
    with pytest.raises(tw.Error, match="external weights"):
        tw.compile(path, shapes=shapes)


@pytest.mark.thorough
def test_a_damaged_file_gets_an_error_or_still_runs(tmp_path):
    model, rng, path = small_network(), random.Random(0), tmp_path / "bad.onnx"
    whole, refused = model.SerializeToString(), 0
    places = [*range(420), *range(len(whole) - 150, len(whole))]
    for attempt in range(150):
        damaged = bytearray(whole[: rng.randrange(len(whole))] if attempt % 10 == 0 else whole)
        damaged[rng.choice(places) % len(damaged)] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            tw.compile(path, threads=1)(np.array([[1, 2]]), np.ones((1, 4, 9, 9), "f"))
        except tw.Error:
            refused += 1
    assert refused > 75
    path.write_text("version https://git-lfs.github.com/spec/v1")
    assert "not an ONNX model" in cli("tasks", path, status=2).stderr
    assert "No such file" in cli("tasks", tmp_path / "none.onnx", status=2).stderr


@pytest.mark.parametrize("opset", [14, 20])
def test_what_pytorch_exports_is_fused_and_agrees(library, tmp_path, opset):
    torch = library("torch")
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(
        torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    ).eval()
    x = torch.randn(1, 12, 32)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(encoder, (x,), tmp_path / "m.onnx", opset_version=opset, dynamo=False)
    model = tw.compile(tmp_path / "m.onnx")
    np.testing.assert_allclose(model(x.numpy()), encoder(x).detach(), atol=1e-5)
    for fused in ("attention:", "layernorm:", ":bias:gelu", ":bias:residual"):
        assert fused in model.explain()
