import math
import random

import numpy as np
import pytest
from helpers import random_matmul
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ir.reference import reference
from tilewright.ir.spec import parse_spec
from tilewright.ir.units import parse_duration, show_seconds


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("matmul:128x3072x768:gelu:bias:const", "matmul:128x3072x768:const:bias:gelu"),
        (" MatMul:08X4x2:F32:batch=1 ", "matmul:8x4x2"),
        ("matmul:5x6x7:tb:ta:f64:batch=3", "matmul:5x6x7:batch=3:f64:ta:tb"),
        (
            "conv2d:1x8x9x9:bias:pad=1x1:kernel=3:filters=4:stride=1x2",
            "conv2d:1x8x9x9:filters=4:kernel=3x3:stride=1x2:pad=1:bias",
        ),
    ],
)
def test_a_workload_has_one_spelling(written, canonical):
    assert str(parse_spec(written)) == canonical


def test_every_canonical_spelling_reads_back():
    for seed in range(200):
        workload = random_matmul(random.Random(seed))
        assert parse_spec(str(workload)) == workload


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("matmul", "no sizes"),
        ("matmull:1x2x3", "unknown operator"),
        ("matmul:1x2", "expected 3 sizes"),
        ("matmul:0x2x3", "size M"),
        ("matmul:1x-2x3", "size N"),
        ("matmul:1x2x\u0663", "size K"),
        ("matmul:1x2x3:rleu", "unknown option 'rleu'"),
        ("matmul:1x2x3:relu:gelu", "exclude each other"),
        ("matmul:1x2x3:f32:f64", "exclude each other"),
        ("matmul:1x2x3:bias:bias", "twice"),
        ("matmul:1x2x3:batch", "needs a value"),
        ("matmul:1x2x3:ta=1", "takes no value"),
        ("matmul:2000000000x2000000000x1", "too large"),
        ("matmul:" + "9" * 5000, "longer than"),
        ("conv2d:1x3x4x4:filters=8:kernel=5", "larger than"),
        ("conv2d:1x3x4x4:filters=8:kernel=1:groups=2", "must divide"),
    ],
)
def test_a_bad_spec_names_its_cause(spec, cause):
    with pytest.raises(tw.Error, match=cause):
        parse_spec(spec)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(["matmul", ":", "x", "3", "0", "=", "batch", "ta", " ", "\0"]) | st.text(max_size=2)))
def test_any_text_is_a_workload_or_a_user_error(pieces):
    try:
        workload = parse_spec("matmul:2x3x4" + "".join(pieces))
    except tw.Error as error:
        assert str(error).startswith("bad spec")
    else:
        assert parse_spec(str(workload)) == workload


def test_the_reference_matches_a_sum_worked_by_hand():
    inputs = {"a": np.array([[1.0], [2.0]]), "b": np.array([[3.0, -1.0], [-4.0, 1.0]]), "bias": np.array([0.5, 1.0])}
    result = reference(parse_spec("matmul:1x2x2:ta:tb:bias:gelu"), inputs)
    np.testing.assert_allclose(result, [[x / 2 * (1 + math.erf(x / math.sqrt(2))) for x in (1.5, -1.0)]])


@pytest.mark.parametrize(("text", "seconds"), [("8h", 28800), ("1h30m", 5400), ("1.5 min", 90), ("45", 45), (2.5, 2.5)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5s", "0s", "5x", "nan", "1.2.3", float("inf")])
def test_bad_durations(text):
    with pytest.raises(tw.Error, match="cannot read the time"):
        parse_duration(text)


def test_times_show_three_digits():
    assert [show_seconds(x) for x in (1.68e-8, 9.04e-4, 1.5, None)] == ["16.8 ns", "904 us", "1.50 s", "-"]
