"""Weights are held once, and only in their packed form."""

import weakref

import numpy as np
import pytest
from graphs import onnx_model

import tilewright as tw
from tilewright.compiler import memory, weights
from tilewright.compiler.program import Constant
from tilewright.frontends.models import open_model
from tilewright.ir.graph import Node

RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.standard_normal(shape, "f")


@pytest.fixture
def held():
    """Gives the bytes of the large constants that were placed during the test, and are still alive."""
    before = dict(weights._placed)
    return lambda: sum(array.nbytes for key, array in weights._placed.items() if key not in before)


@pytest.mark.parametrize("front_end", ["numpy", "onnx"])
def test_all_shapes_read_one_packed_copy_which_goes_with_the_model(front_end, held):
    w = random(96, 768)
    if front_end == "numpy":
        model = tw.jit(lambda x: x @ w, threads=1)
    else:
        model = tw.compile(onnx_model("net (float[n,96] x) => (float[n,768] y) { y = MatMul(x, w) }", w=w), threads=1)
    for rows in (1, 3, 40):
        x = random(rows, 96)
        np.testing.assert_allclose(model(x), x @ w, atol=1e-4)
        if front_end == "onnx":
            np.testing.assert_allclose(model.for_shapes({"n": rows})(x), x @ w, atol=1e-4)
    assert held() == w.nbytes
    del model
    assert held() == 0


def test_weights_that_differ_in_one_element_are_not_shared():
    w, x = random(128, 128), np.eye(128, dtype="f")
    first = tw.compile(lambda x: x @ w, inputs=(x,), threads=1)
    w[-1, -1] += 1
    second = tw.compile(lambda x: x @ w, inputs=(x,), threads=1)
    assert (second(x) == w).all() and (first(x) != w).sum() == 1


def test_memory_that_another_library_may_change_is_not_shared():
    theirs = bytearray(random(1 << 18).tobytes())
    borrowed = np.frombuffer(theirs, "f")
    arrays = [weights.place([Constant(Node.constant(each), None)])[0] for each in (borrowed, borrowed.copy())]
    assert np.shares_memory(arrays[0], borrowed) and not np.shares_memory(arrays[1], borrowed)


def test_a_model_lets_go_of_the_weights_as_given(monkeypatch):
    monkeypatch.setattr(memory, "LEAST_BYTES", 1)
    made, constant = [], Node.constant
    monkeypatch.setattr(Node, "constant", lambda array: made.append(weakref.ref(node := constant(array))) or node)
    text = "net (float[2,96] x) => (float[2,768] y) { t = Transpose(w)  h = MatMul(x, t)  y = Add(h, b) }"
    model = tw.compile(onnx_model(text, w=(768, 96), b=(768,)), threads=1)
    assert len(made) >= 2 and not any(each() for each in made)
    assert model(random(2, 96)).any()


def test_a_source_that_is_kept_moves_its_weights_out_of_memory(monkeypatch):
    monkeypatch.setattr(memory, "LEAST_BYTES", 1)
    w, x = random(5, 3), random(2, 5)
    source = open_model(onnx_model("net (float[2,5] x) => (float[2,3] y) { y = MatMul(x, w) }", w=w, none=(0,)))
    as_read = [weakref.ref(each.value) for each in source.held_weights]
    memory.set_aside(source.held_weights)
    assert not any(each() is not None for each in as_read)
    assert (source.held_weights[0].value == w.reshape(-1)).all()
    optional = onnx_model("net (float[2,5] x, float[5,3] w) => (float[2,3] y) { y = MatMul(x, w) }", w=w)
    model = tw.compile(optional, threads=1)
    np.testing.assert_allclose([model(x), model(x, w=-w)], [x @ w, -x @ w], atol=1e-5)
