import random

import numpy as np
import pytest
from graphs import onnx_model, random_graph
from helpers import key_of, seeds
from interpreting import interpret

from tilewright.backends.registry import space_for
from tilewright.compiler.arena import Lifetime, lay_out, peak_bytes
from tilewright.compiler.lookup import Choice
from tilewright.compiler.offload import model_for
from tilewright.compiler.pipeline import PASSES, optimise
from tilewright.compiler.program import Program, keys_of
from tilewright.frontends.models import open_model
from tilewright.ir.dtypes import F32
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.interpreter import example_inputs
from tilewright.ir.sizes import Symbol
from tilewright.ir.spec import parse_spec

*OPTIONAL, LAST = PASSES


def compiled(graph, threads=1):
    setting = key_of("matmul:1x1x1", threads).setting
    choices = {
        w: Choice(key, space_for(key).default, "default", None) for w, key in keys_of(graph, setting, True).items()
    }
    return model_for(Program(graph, choices, setting), "graph")


def assert_near(results, expected, context=""):
    for result, wanted in zip(results, expected.values(), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max() + 1e-6, err_msg=context)


@seeds(10)
def test_a_random_graph_keeps_its_meaning_with_each_pass_on_and_off(seed):
    graph = random_graph(seed)
    expected = interpret(graph, inputs := example_inputs(graph))
    for each in dict.fromkeys(OPTIONAL):
        for passes in ([each], [other for other in OPTIONAL if other is not each]):
            assert_near(interpret(optimise(graph, passes), inputs).values(), expected, f"{passes}\n{graph}")
    left_out = list(dict.fromkeys(OPTIONAL))[seed % len(set(OPTIONAL))]
    for passes in (PASSES, [each for each in PASSES if each is not left_out] if seed % 4 else [LAST]):
        optimised = optimise(graph, passes)
        assert_near(compiled(optimised, 1 + seed % 2)(**inputs), expected, str(optimised))
        assert all(parse_spec(str(node.workload)) == node.workload for node in optimised.steps)


@pytest.mark.thorough
@seeds(3)
def test_a_random_graph_with_sizes_that_vary_is_right_at_each(seed):
    rng = random.Random(seed)
    symbols = {axis: Symbol(f"n{axis}", 1, rng.choice([5, 12])) for axis in rng.sample(range(4), rng.randint(1, 2))}
    graph = random_graph(seed, {axis: each.size for axis, each in symbols.items()})
    model = compiled(optimised := optimise(graph), 1 + seed % 2)
    for pick in (min, max, rng.randint):
        fixed = graph.at({each.name: pick(each.low, each.high) for each in symbols.values()})
        inputs = example_inputs(fixed)
        assert_near(model(**inputs), interpret(fixed, inputs), str(optimised))


def steps(source, *inputs):
    """The specs that are left, once it is sure that the passes kept the meaning."""
    graph = open_model(source, inputs).specialise({})
    optimised, given = optimise(graph), example_inputs(graph)
    assert_near(interpret(optimised, given).values(), interpret(graph, given))
    return [str(node.workload) for node in optimised.steps]


RNG = np.random.default_rng(0)
X, W, B = (RNG.standard_normal(shape, "f") / 4 for shape in ((2, 10, 32), (32, 32), (32,)))


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def test_constants_fold_repeats_are_shared_and_dead_code_goes():
    def f(x):
        np.exp(x @ W)
        return (x @ (W.T * 2)) * (x @ (W.T * 2))

    model = onnx_model(
        "g (float[4, 32] x) => (float[4, 32] y) { t = Transpose(w) a = MatMul(x, t) b = MatMul(x, t) y = Mul(a, b) }",
        w=W,
    )
    assert steps(model) == ["matmul:4x32x32:const:epilogue=sum*sum"]
    assert not any("exp" in spec for spec in steps(f, X))


def test_decomposed_operators_are_recognised():
    from scipy.special import erf

    def layernorm(x):
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-6) * B + B

    assert steps(softmax, X) == ["softmax:20x32"]
    assert steps(lambda x: layernorm(x @ W + B + x), X) == [
        "matmul:20x32x32:const:bias:residual",
        "layernorm:20x32:eps=1e-06:const",
    ]
    assert steps(lambda x: 0.5 * (h := B + x @ W) * (1 + erf(h / 2**0.5)), X) == ["matmul:20x32x32:const:bias:gelu"]
    assert "softmax" not in str(
        steps(lambda x: (p := np.exp(x - x.max(1, keepdims=True))) / p.sum(2, keepdims=True), X)
    )


@pytest.mark.parametrize(
    ("masked", "options"),
    [
        (lambda s: s, ""),
        (lambda s: s + B[:10], ":mask=1x1x1x10"),
        (lambda s: np.where(np.tri(10, dtype=bool), s, -np.inf), ":causal"),
    ],
)
def test_attention_reads_heads_where_the_projections_leave_them(masked, options):
    def attention(x):
        q, k, v = ((x @ (W * n) + B).reshape(2, 10, 4, 8).transpose(0, 2, 1, 3) for n in (1, 2, 3))
        return (softmax(masked(q @ k.mT / 8**0.5)) @ v).transpose(0, 2, 1, 3).reshape(2, 10, 32)

    assert steps(attention, X) == [*["matmul:20x32x32:const:bias"] * 3, f"attention:2x4x10x8:bshd{options}"]


def test_transposes_and_reshapes_become_operand_accesses():
    assert steps(lambda a, b: a.mT @ b.mT, X, X.mT) == ["matmul:32x32x10:batch=2:ta:tb"]
    assert steps(lambda x: (np.tanh(x.mT).reshape(2, 4, 8, 10) + 1)[:, 1], X) == [
        "loops:2x8x10:x0=f32[2,10,32]:out=tanh(x0[i,k,j+8])+1"
    ]


def test_batch_norm_folds_into_convolutions_which_stay_channels_last():
    model = onnx_model(
        """g (float[1, 8, 12, 12] x) => (float[1, 16] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w, b)
            n = BatchNormalization(a, b, b, b, variance)
            r = Relu(n)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
            c = Conv<pads = [1, 1, 1, 1]>(p, w)
            s = Add(p, c)
            t = Relu(s)
            j = Concat<axis = 1>(t, p)
            d = Conv<group = 16>(j, taps)
            m = GlobalAveragePool(d)
            y = Flatten(m)
        }""",
        w=(8, 8, 3, 3),
        b=(8,),
        taps=(16, 1, 3, 3),
        variance=np.full(8, 2, "f"),
    )
    specs = steps(model)
    assert [spec.partition(":")[0] for spec in specs] == ["loops", "conv2d"] * 3 + ["loops"]
    assert specs[1].endswith("nhwc:const:bias:relu") and specs[3].endswith("nhwc:const:residual:relu")


def test_a_long_chain_is_fused_into_kernels_whose_specs_still_read_back():
    def chain(x):
        for step in range(300):
            x = np.tanh(x) * (1 + step / 1000)
        return x

    specs = steps(chain, B)
    assert 1 < len(specs) < 40 and all(map(parse_spec, specs))


def test_shapes_and_types_are_checked_as_a_graph_is_built():
    a = Tensor.input((2, 3), F32)
    with pytest.raises(GraphError, match="cannot take 6 of f32, 6 of f32"):
        Node.of(parse_spec("matmul:2x4x3"), a.node, a.node)
    with pytest.raises(GraphError, match="cannot have the shape"):
        Tensor(a.node, (4, 2))


def test_buffers_that_live_together_never_overlap_and_a_chain_reuses_memory():
    rng = random.Random(0)
    buffers = {n: Lifetime(n, n + rng.choice([0, 1, 1, 2, 9]), rng.randint(0, 5000)) for n in range(200)}
    arena = lay_out(buffers, {})
    for a, x in buffers.items():
        assert arena.offsets[a] % 64 == 0 and arena.offsets[a] + x.nbytes <= arena.nbytes
        for b, y in list(buffers.items())[a + 1 : x.last + 1]:
            assert not x.nbytes * y.nbytes or not -y.nbytes < arena.offsets[b] - arena.offsets[a] < x.nbytes
    chain = {n: Lifetime(n, n + 1, 640) for n in range(50)}
    assert lay_out(chain, {}).nbytes == peak_bytes(chain) == 1280


def test_layers_share_a_pass_s_work_only_if_they_are_joined_alike():
    def function(a, b):
        return (a + b) * a, (a + b.T) * a, (b + a) * a, (a + a) * b, (b + a) * b

    arrays = np.random.default_rng(0).standard_normal((2, 3, 3), "f")
    graph = optimise(open_model(function, tuple(arrays)).specialise({}))
    for result, wanted in zip(
        interpret(graph, dict(zip("ab", arrays, strict=True))).values(), function(*arrays), strict=True
    ):
        np.testing.assert_array_equal(result, wanted)


def test_a_large_constant_is_transposed_whole():
    weights = np.arange(2 * 300 * 130, dtype="f").reshape(2, 300, 130)
    text = "net (float[2,130,300] x) => (float[2,130,300] y) { t = Transpose<perm = [0, 2, 1]>(w)  y = Add(x, t) }"
    graph = optimise(open_model(onnx_model(text, w=weights)).specialise({}))
    (folded,) = (node.value for node in graph.nodes if node.value is not None)
    assert (folded == weights.transpose(0, 2, 1).reshape(-1)).all()
