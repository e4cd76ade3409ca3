"""Small models for the tests of precision, and ways to see what becomes of them."""

import re

import numpy as np
from graphs import onnx_model
from interpreting import interpret

import tilewright as tw
from tilewright.compiler.driver import Compiler
from tilewright.frontends.models import open_model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f")


def distance(got, exact):
    got, exact = np.asarray(got, np.float64), np.asarray(exact, np.float64)
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


def convolutions():
    """A stem with a max-pool, a block with a depthwise layer and a projected shortcut, and a classifier."""
    return onnx_model(
        """net (float[1, 3, 12, 12] x) => (float[1, 10] y) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
            active = Relu(stem)
            pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(active)
            shortcut = Conv(pooled, w1)
            spread = Conv<pads = [1, 1, 1, 1], group = 16>(pooled, w2, b0)
            mixed = Conv<pads = [1, 1, 1, 1], group = 2>(spread, w3)
            joined = Add(mixed, shortcut)
            last = Relu(joined)
            mean = ReduceMean<axes = [2, 3], keepdims = 0>(last)
            y = MatMul(mean, w4)
        }""",
        w0=(16, 3, 3, 3),
        b0=(16,),
        w1=(24, 16, 1, 1),
        w2=(16, 1, 3, 3),
        w3=(24, 8, 3, 3),
        w4=(24, 10),
    )


def images(count, seed=1):
    return [{"x": normal(1, 3, 12, 12, seed=seed + number)} for number in range(count)]


def perceptron(rows="rows", seed=0):
    return onnx_model(
        f"""net (float[{rows}, 40] x) => (float[{rows}, 24] y) {{
            h = Gemm(x, w0, b0)
            active = Relu(h)
            y = MatMul(active, w1)
        }}""",
        w0=normal(40, 64, seed=seed),
        b0=(64,),
        w1=(64, 24),
    )


def language_model(ids, table=normal(300, 64), w=normal(64, 64) / 8):  # noqa: B008
    return np.tanh(tw.take(table, ids) @ w) @ table.T


class Lowered:
    """A model's graph after lowering and the passes. It runs in the interpreter, so nothing is compiled."""

    def __init__(self, source, inputs, **options):
        opened = open_model(source, inputs)
        self.inputs = inputs
        self.given = opened.specialise({name: x.shape for name, x in inputs.items()})
        self.graph, self.notes, _ = Compiler.of(threads=1, **options).optimised(self.given)
        self.forms = forms_in("\n".join(self.notes))
        self.workloads = [str(node.workload) for node in self.graph.steps]

    @property
    def distance(self):
        (got,), (exact,) = (interpret(graph, self.inputs).values() for graph in (self.graph, self.given))
        assert (got.dtype, got.shape) == (exact.dtype, exact.shape)
        return distance(got, exact)


def forms_in(explanation):
    return re.findall(r"^ +(?:layer|table)\d+: +(.*?) +\S+$", explanation, re.MULTILINE)
