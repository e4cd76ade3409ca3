"""A model past the limit of operations is refused, and a file before any of it is translated."""

import numpy as np
import pytest
from graphs import onnx_model
from helpers import optional

import tilewright as tw
from tilewright.frontends.limits import expanded_size
from tilewright.frontends.tracing import trace

LEVELS = 25
"""Each function calls the next one twice, so a few lines expand to many millions of operations."""


@pytest.mark.parametrize("in_branch", [False, True])
def test_onnx_functions_that_expand_too_far_are_refused(in_branch):
    header = '<domain: "mine", opset_import: ["" : 17, "mine" : 1]>'
    functions = [f"{header} F{n} (v) => (r) {{ t = mine.F{n + 1}(v) r = mine.F{n + 1}(t) }}" for n in range(LEVELS)]
    # The innermost node is not valid, so translating even one call would give another error.
    functions.append(f"{header} F{LEVELS} (v) => (r) {{ r = Relu(missing) }}")
    branch = "a () => (float[2] t) { t = mine.F0(x) }"
    body = f"y = If(c) <then_branch = {branch}, else_branch = {branch}>" if in_branch else "y = mine.F0(x)"
    with pytest.raises(tw.Error, match="more than 1,000,000 operations"):
        tw.compile(onnx_model(f"g (float[2] x) => (float[2] y) {{ {body} }} {' '.join(functions)}", c=True))


def test_mlir_calls_that_expand_too_far_are_refused():
    optional("iree.compiler")
    functions = [
        f"""func.func {"private" if n else ""} @f{n}(%x: f32) -> f32 {{
          %t = call @f{n + 1}(%x) : (f32) -> f32
          %r = call @f{n + 1}(%t) : (f32) -> f32
          return %r : f32 }}"""
        for n in range(LEVELS)
    ]
    with pytest.raises(tw.Error, match="more than 1,000,000 operations"):
        tw.compile("\n".join([*functions, f"func.func private @f{LEVELS}(%x: f32) -> f32 {{ return %x : f32 }}"]))


def test_a_traced_loop_that_never_ends_is_stopped(monkeypatch):
    def endless(x):
        while True:
            x = x + x

    monkeypatch.setattr(trace, "MAX_TRACED_OPERATIONS", 50)
    with pytest.raises(tw.Error, match=r"test_limits.py, line \d+: it has more than 50 operations"):
        tw.jit(endless)(np.ones(2))


def test_each_call_counts_its_callee_and_recursion_is_not_followed():
    bodies = {"main": [None, "f", "f"], "f": ["g", None], "g": [None] * 3, "loop": ["loop", None]}
    assert [expanded_size(name, bodies.get, 8) for name in bodies] == [13, 5, 3, 2]
