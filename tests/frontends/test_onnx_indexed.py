"""Scatters and TopK give what ONNX Runtime gives."""

import numpy as np
import pytest
from beside_runtime import model_of, ours, same_as_runtime, session
from special import edges

import tilewright as tw

rng = np.random.default_rng(0)


def test_scatters_combine_repeated_and_negative_indices():
    inputs = {
        "x": rng.integers(1, 5, (4, 5, 3)).astype("f"),
        "elements": rng.integers(-5, 5, (3, 7, 3)),
        "each": rng.integers(-3, 9, (3, 7, 3)).astype("f"),
        "pairs": rng.integers(-4, 4, (2, 6, 2)),
        "rows": rng.integers(-3, 9, (2, 6, 3)).astype("f"),
    }
    by_element = [f'ScatterElements<axis = -2, reduction = "{x}">(x, elements, each)' for x in ("none", "mul", "min")]
    by_row = [f'ScatterND<reduction = "{x}">(x, pairs, rows)' for x in ("add", "max")]
    same_as_runtime([*by_element, *by_row], inputs)


def test_an_index_outside_a_scatter_is_an_error():
    inputs = {"x": np.zeros((4, 5), "f"), "at": np.array([[0, 5]]), "new": np.ones(1, "f")}
    with pytest.raises(tw.Error, match=r"ScatterND.* outside the range from -5 to 4"):
        ours(model_of(["y = ScatterND(x, at, new)"], inputs), inputs)


@pytest.mark.parametrize(("dtype", "largest"), [("f4", 1), ("i8", 0)])
def test_top_k_takes_the_first_of_equal_elements_at_every_length(dtype, largest):
    values = edges(dtype)[edges(dtype) == edges(dtype)]
    model = model_of([f"y, y1 = TopK<axis = 0, largest = {largest}>(x, k)"], {"x": values}, k=[3])
    compiled = tw.compile(model, shapes={"x": (range(3, 999), 2)}, threads=1)
    for length in (3, 40, 998):
        x = rng.choice(values, (length, 2))
        for result, wanted in zip(compiled(x), session(model).run(None, {"x": x}), strict=True):
            np.testing.assert_array_equal(result, wanted)
