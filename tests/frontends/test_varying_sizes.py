"""Models from each front end, compiled once and called at several sizes."""

import pickle

import numpy as np
import pytest
from graphs import onnx_model, small_network

import tilewright as tw
from tilewright.compiler import linking

RNG = np.random.default_rng(0)
W = RNG.standard_normal((8, 12), "f")


def numbers(*shape):
    return RNG.standard_normal(shape, "f")


@pytest.fixture
def no_more_compiling(monkeypatch):
    return lambda: monkeypatch.delattr(linking, "Linked")


def test_batch_and_length_vary_together_by_their_names_in_the_file(library, no_more_compiling):
    source = onnx_model(
        """net (float[batch, tokens, 8] x, float[batch, tokens] mask) => (float[batch, 12] pooled) {
            shape = Shape(x)
            tokens = Gather(shape, one)
            places = Range(zero, tokens, one)
            positions = Gather(table, places)
            placed = Add(x, positions)
            h = MatMul(placed, w)
            row = Unsqueeze(mask, middle)
            total = MatMul(row, h)
            pooled = Squeeze(total, middle)
        }""",
        zero=0,
        one=1,
        middle=[1],
        table=(20, 8),
        w=W,
    )
    session = library("onnxruntime").InferenceSession(source.SerializeToString())
    model = tw.compile(source, threads=2)
    assert "batch in 1.., tokens in 1.." in model.explain() and "waits" not in model.explain()
    copy = pickle.loads(pickle.dumps(model))
    no_more_compiling()
    for batch, tokens in [(1, 1), (3, 20), (40, 7)]:
        given = {"x": numbers(batch, tokens, 8), "mask": numbers(batch, tokens)}
        np.testing.assert_allclose(model(**given), session.run(None, given)[0], atol=1e-4)
        assert np.array_equal(copy(**given), model(**given))
    with pytest.raises(tw.Error, match=r"mask of .* since x has \(2, 3, 8\)"):
        copy(numbers(2, 3, 8), numbers(2, 4))
    with pytest.raises(tw.Error, match="index"):
        model(numbers(1, 21, 8), numbers(1, 21))


@pytest.mark.thorough
def test_a_size_outside_its_range_is_refused_by_name():
    model = tw.compile(small_network(), shapes={"ids": (1, range(4, 33, 4))}, threads=1)
    assert model.inputs["ids"][0] == (1, range(4, 33, 4))
    for length in (3, 5, 36):
        with pytest.raises(tw.Error, match=rf"ids of .* from 4 to 32 in steps of 4 .* \(1, {length}\)"):
            model(np.zeros((1, length), np.int64), numbers(1, 4, 9, 9))


def test_a_numpy_function_is_traced_once_for_a_range():
    traces = []

    def centred(x):
        traces.append(x)
        steps = x[1:] - x[:-1]
        return (x - x.mean(axis=0)) @ W, steps.reshape(-1).sum() / x.shape[0]

    jitted = tw.jit(centred, shapes={"x": (range(2, 100), 8)}, threads=1)
    results = [(x, jitted(x)) for x in (numbers(rows, 8) for rows in (5, 2, 99))]
    assert len(traces) == 1
    for x, got in results:
        for each, wanted in zip(got, centred(x), strict=True):
            np.testing.assert_allclose(each, wanted, atol=1e-4)
    with pytest.raises(tw.Error, match=r"x of centred .* from 2 to 99"):
        jitted(numbers(100, 8))


def test_a_branch_on_a_size_that_varies_is_refused():
    with pytest.raises(tw.Error, match=r"(?s)test_varying_sizes.py, line .* varies"):
        tw.compile(lambda x: x if x.shape[0] > 4 else -x, inputs=(numbers(6),), shapes={"x": (range(1, 9),)})


@pytest.mark.thorough
def test_open_sizes_in_mlir_compile_once(library, tmp_path, no_more_compiling):
    library("torch_mlir")
    (tmp_path / "f.mlir").write_text("""
        func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x12xf32>, %c: tensor<?x12xf32>) -> tensor<?x12xf32> {
          %0 = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x12xf32>) outs(%c : tensor<?x12xf32>)
            -> tensor<?x12xf32>
          return %0 : tensor<?x12xf32>
        }""")
    model = tw.compile(tmp_path / "f.mlir", threads=1)
    no_more_compiling()
    for rows in (1, 37):
        a, c = numbers(rows, 8), numbers(rows, 12)
        np.testing.assert_allclose(model(a, W, c), a @ W + c, atol=1e-4)
