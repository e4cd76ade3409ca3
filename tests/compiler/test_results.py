"""A model's `out=`."""

import pickle

import numpy as np
import pytest
from graphs import onnx_model

import tilewright as tw

X = np.arange(6, dtype="f").reshape(2, 3)
TWO_RESULTS = "net (float[2,3] x) => (float[2,3] minus, float[2,3] twice) { minus = Neg(x)  twice = Add(x, x) }"


@pytest.fixture(scope="module", params=["compiled", "loaded", "open"])
def model(request):
    if request.param == "open":
        return tw.compile(onnx_model(TWO_RESULTS.replace("[2,", "[n,")))
    compiled = tw.compile(onnx_model(TWO_RESULTS))
    return compiled if request.param == "compiled" else pickle.loads(pickle.dumps(compiled))


def test_results_go_to_the_arrays_that_are_given_in_any_layout(model):
    halves, columns = np.zeros((2, 2, 3), "f"), np.zeros((2, 6), "f")
    for out in (tuple(halves), [columns[:, ::2], columns[:, 1::2]], (np.zeros((2, 3), ">f4"), np.zeros((3, 2), "f").T)):
        minus, twice = model(X, out=out)
        assert minus is out[0] and twice is out[1]
        assert (minus == -X).all() and (twice == 2 * X).all()


def test_a_result_that_is_left_out_gets_a_new_array(model):
    kept = np.zeros_like(X)
    for out in ((None, kept), {"twice": kept}):
        minus, twice = model(x=X, out=out)
        assert twice is kept and (minus == -X).all() and (twice == 2 * X).all()
    assert (model(X, out=None)[0] == -X).all()


def test_an_unfit_array_is_named_and_nothing_is_written(model):
    x, good, frozen = X.copy(), np.zeros_like(X), np.zeros_like(X)
    frozen.flags.writeable = False
    for out, cause in (
        (good, "results minus, twice, but out has 1"),
        ({"thrice": good}, "out has 'thrice'"),
        ((good, good), "out for minus .* overlaps out for twice"),
        ((x[::-1], good), "out for minus .* overlaps the input x"),
        ((frozen, good), "out for minus .* read-only"),
        ((good, np.zeros((3, 2), "f")), r"out for twice .* shape \(2, 3\)"),
        ((good, np.zeros((2, 3))), "out for twice .* dtype float32"),
        ((good, X.tolist()), "must be a NumPy array"),
    ):
        with pytest.raises(tw.Error, match=cause):
            model(x, out=out)
    assert not good.any() and (x == X).all()


@pytest.mark.parametrize("rows", ["2", "n"])
def test_an_input_called_out_keeps_the_keyword(rows):
    model = tw.compile(onnx_model(f"net (float[{rows},3] out) => (float[{rows},3] y) {{ y = Neg(out) }}"))
    assert (model(out=X) == -X).all()
