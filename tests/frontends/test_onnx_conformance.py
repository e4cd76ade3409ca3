"""ONNX's own node tests, which its package generates. Each must pass, or be refused; none may be wrong."""

import os
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

import tilewright as tw

IS_DEEP = "SEEDS" in os.environ


@pytest.fixture(scope="module")
def cases():
    """Every other case, and few of the slow ones that are written out in simpler operators. A deeper run has all."""
    with warnings.catch_warnings(action="ignore"):
        every = node.collect_testcases(None)
    return [case for at, case in enumerate(every) if IS_DEEP or at % (20 if "_expanded" in case.name else 2) == 0]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run(case):
    """Inputs stay inputs, unless the model says that it must know them. Then the small ones are fixed."""
    given, expected = (list(map(as_array, each)) for each in case.data_sets[0])
    feeds = {each.name: value for each, value in zip(case.model.graph.input, given, strict=False)}
    try:
        results = tw.compile(case.model, threads=1)(**feeds)
    except tw.Error as error:
        if "known at compile time" not in str(error):
            raise
        first = next(iter(feeds))
        fixed = {name: x for name, x in feeds.items() if np.ndim(x) <= 1 and (name != first or np.size(x) <= 4)}
        results = tw.compile(case.model, constants=fixed, threads=1)(
            **{n: x for n, x in feeds.items() if n not in fixed}
        )
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted)
        else:  # ONNX's own runner allows bf16 this much.
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, case.atol)


@pytest.mark.thorough
def test_node_tests_pass_or_are_refused(cases):
    outcomes, wrong = Counter(), {}
    for case in cases:
        if case.name.startswith("test_bernoulli"):  # These expect the very numbers that NumPy once drew.
            continue
        try:
            run(case)
            outcomes["passed"] += 1
        except tw.Error:
            outcomes["refused"] += 1
        except Exception as error:
            wrong[case.name] = repr(error)[:300]
    print(dict(outcomes))
    assert not wrong
    assert outcomes["passed"] >= 0.75 * len(cases)
