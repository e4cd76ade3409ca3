import random

import numpy as np
import pytest
import same_mlp
from helpers import cli_json, optional

import tilewright as tw

optional("iree.compiler")
jax, torch = optional("jax"), optional("torch")
jnp, lax, nn = jax.numpy, jax.lax, torch.nn
RNG = np.random.default_rng(0)
X, IDS, IMAGE, FILTERS = (
    RNG.standard_normal((4, 6), "f"),
    RNG.integers(-4, 4, (4, 6), "i"),
    *(RNG.standard_normal(x, "f") for x in [(2, 7, 8, 4), (3, 2, 2, 6)]),
)


def agree(ours, theirs):
    for own, other in zip(ours if isinstance(ours, tuple) else [ours], jax.tree.leaves(theirs), strict=True):
        assert own.dtype == np.asarray(other).dtype
        np.testing.assert_allclose(
            own.astype(float), np.asarray(other).astype(float), rtol=1e-4, atol=2e-5, strict=True
        )


def workloads(model):
    return [row["workload"] for row in model.kernels()]


def convolve(image, **options):
    return lax.conv_general_dilated(
        image, FILTERS, dimension_numbers=("NHWC", "HWIO", "NCHW"), feature_group_count=2, **options
    )


JAX = {
    "arithmetic": lambda x, i: (
        x**3 / 2 - i,
        x % 0.7,
        i // 3,
        i % 3,
        i >> 1,
        jnp.clip(x, 0, 1),
        jnp.round(x),
        (x > 0) ^ (i < 1),
    ),
    "functions": lambda x, i: (
        *(f(x) for f in (jax.nn.gelu, jax.nn.silu, jax.nn.softplus, lax.erf, jnp.sinh)),
        jnp.arctan2(x, 2.0),
    ),
    "updates": lambda x, i: (x.at[1].set(1.0), x.at[:, 2:4].add(x[:, :2]), x.at[i[0, 0], 1].max(0.5), jnp.cbrt(x)),
    "tails": lambda x, i: jnp.log(lax.erfc(jnp.abs(x) + 5)),
    "reductions": lambda x, i: (
        x.sum(),
        x.var(1),
        x.max(0),
        x.argmax(1),
        i.argmin(0),
        (i > 0).all(1),
        x.cumsum(1),
        lax.cummax(x, 0),
    ),
    "shapes": lambda x, i: (
        x.T[::-2],
        jnp.pad(x, 2, "edge"),
        jnp.tril(x),
        jnp.stack([x, -x], 1),
        lax.pad(x, 3.0, [(1, -1, 2), (0, 0, 1)]),
    ),
    "indexing": lambda x, i: (
        x[i],
        x[i[0], i[1]],
        x[:, i[0, 0]],
        jnp.take_along_axis(x, i, 1),
        lax.dynamic_update_slice(x, x[:2, :2], i[0, :2]),
    ),
    "products": lambda x, i: (
        x @ x.T,
        x[0] @ x[1],
        jnp.einsum("ab,ac->acb", x, x),
        jnp.einsum("nhwc,nhxc->xnhw", IMAGE * x[0, 0], IMAGE),
    ),
    "narrow": lambda x, i: (
        lax.dot(x.astype(jnp.bfloat16), X.T.astype(jnp.bfloat16), preferred_element_type=jnp.float32),
        lax.dot((i * 30).astype(jnp.int8), (i.T * 30).astype(jnp.int8), preferred_element_type=jnp.int32),
    ),
    "windows": lambda x, i: (
        convolve(IMAGE * x[0, 0], window_strides=(2, 1), padding="SAME", rhs_dilation=(1, 2)),
        convolve(IMAGE * x[0, 0], window_strides=(1, 1), padding=[(2, -1), (0, 1)], lhs_dilation=(2, 1)),
        lax.reduce_window(x, -jnp.inf, lax.max, (2, 3), (2, 1), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 2), "VALID"),
    ),
}


@pytest.mark.parametrize("name", JAX)
def test_what_jax_prints_agrees_with_jax(name):
    function = jax.jit(JAX[name], keep_unused=True)
    agree(tw.compile(function.lower(X, IDS).as_text(), threads=1)(X, IDS), function(X, IDS))


def test_the_layers_that_jax_writes_out_are_recognised():
    @jax.jit
    def block(x):
        heads = (jax.nn.gelu(x @ X.T, approximate=False) @ X).reshape(4, 2, 3).swapaxes(0, 1)
        return jax.nn.softmax(heads @ heads.mT) @ heads

    model = tw.compile(block, inputs=(X,), threads=1)
    agree(model(X), block(X))
    assert "matmul:4x4x6:const:gelu" in workloads(model) and any(
        each.startswith("attention") for each in workloads(model)
    )


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 16), nn.TransformerEncoderLayer(16, 2, 24, 0.0, activation="gelu")

    def forward(self, ids):
        x = self.layer(self.table(ids))
        return torch.cat([x[1:, :, ::2].mean(2), x.argmax(2).float(), x.log_softmax(0).amin(2)])


@pytest.mark.thorough
def test_what_torch_mlir_prints_agrees_with_pytorch(library):
    library("torch_mlir")
    vision = nn.Sequential(
        *(nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8)),
        *(nn.Conv2d(8, 4, 1, groups=2), nn.MaxPool2d(2, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )
    for module, x in ((Mixed(), torch.randint(9, (5, 2))), (vision, torch.randn(1, 4, 10, 9))):
        model = tw.compile(same_mlp.in_linalg(module.eval(), x), threads=1)
        agree(model(x.numpy()), module(x).detach().numpy())
    assert [each.split(":")[-1] for each in workloads(model) if "pad=1" in each] == ["relu", "bias"]


@pytest.mark.thorough
def test_one_tuning_serves_a_perceptron_from_every_front_end(library, tmp_path):
    library("torch_mlir"), library("onnx")
    layers, x, options = (
        same_mlp.weights(48),
        RNG.standard_normal((16, 48), "f"),
        {"db": tmp_path / "t.db", "threads": 1},
    )
    module, plain = same_mlp.in_torch(layers), same_mlp.in_arrays(layers)
    (tmp_path / "jax.mlir").write_text(jax.jit(same_mlp.in_arrays(layers, jnp)).lower(x).as_text())
    assert [(row["workload"], row["count"]) for row in cli_json("tasks", tmp_path / "jax.mlir")] == [
        ("matmul:16x48x48:const:bias:relu", 3)
    ]
    assert cli_json("bench", tmp_path / "jax.mlir", "--rounds", 1, "--threads", 1)[0]["peers"] == {}
    tw.tune("matmul:16x48x48:const:bias:relu", trials=1, quiet=True, **options)
    for source in (
        plain,
        module,
        tmp_path / "jax.mlir",
        same_mlp.in_linalg(module, torch.from_numpy(x)),
        same_mlp.in_onnx(layers, x),
    ):
        agree(tw.compile(source, inputs=(x,), strict=True, **options)(x), plain(x))


# Blocked operands as tpp-mlir has them, in the spellings of older releases of MLIR, which no package prints now.
BLOCKED = """
memref.global "private" constant @unused : memref<2xf32> = dense<1.0>
func.func @entry(%x: tensor<?x6xf32>, %w: tensor<2x2x3x4xf32>) -> (tensor<5x8xf32>, tensor<5x1x5xf32>) {
  %zero = arith.constant 0.0 : f32
  %fixed = tensor.cast %x : tensor<?x6xf32> to tensor<5x6xf32>
  %e0 = tensor.empty() : tensor<3x2x2x3xf32>
  %a = tensor.pack %fixed padding_value(%zero : f32) inner_dims_pos = [0, 1] inner_tiles = [2, 3] into %e0
    : tensor<5x6xf32> -> tensor<3x2x2x3xf32>
  %bias = arith.constant dense<[[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0]]> : tensor<2x4xf32>
  %e1 = tensor.empty() : tensor<2x3x2x4xf32>
  %start = linalg.broadcast ins(%bias : tensor<2x4xf32>) outs(%e1 : tensor<2x3x2x4xf32>) dimensions = [1, 2]
  %c = linalg.generic {indexing_maps = [affine_map<(m, n, k, i, j, l) -> (m, k, i, l)>,
      affine_map<(m, n, k, i, j, l) -> (n, k, l, j)>, affine_map<(m, n, k, i, j, l) -> (n, m, i, j)>],
      iterator_types = ["parallel", "parallel", "reduction", "parallel", "parallel", "reduction"]}
      ins(%a, %w : tensor<3x2x2x3xf32>, tensor<2x2x3x4xf32>) outs(%start : tensor<2x3x2x4xf32>) {
    ^bb0(%p: f32, %q: f32, %sum: f32):
      %product = arith.mulf %p, %q : f32
      %next = arith.addf %sum, %product : f32
      linalg.yield %next : f32
  } -> tensor<2x3x2x4xf32>
  %e2 = tensor.empty() : tensor<5x8xf32>
  %y = tensor.unpack %c outer_dims_perm = [1, 0] inner_dims_pos = [0, 1] inner_tiles = [2, 4] into %e2
    : tensor<2x3x2x4xf32> -> tensor<5x8xf32>
  %ones = arith.constant dense<1.0> : tensor<5x5xf32>
  %gram = linalg.matmul_transpose_b ins(%y, %y : tensor<5x8xf32>, tensor<5x8xf32>) outs(%ones : tensor<5x5xf32>)
    -> tensor<5x5xf32>
  %z = tensor.expand_shape %gram [[0], [1, 2]] : tensor<5x5xf32> into tensor<5x1x5xf32>
  return %y, %z : tensor<5x8xf32>, tensor<5x1x5xf32>
}"""


def test_blocked_contractions_get_the_fast_path():
    x, w = RNG.standard_normal((5, 6), "f"), RNG.standard_normal((6, 8), "f")
    model = tw.compile(BLOCKED, constants={"arg1": w.reshape(2, 3, 2, 4).transpose(2, 0, 1, 3)}, threads=1)
    y = x @ w + np.arange(1, 9, dtype="f")
    agree(model(x), (y, (y @ y.T + 1)[:, None]))
    assert any(each.startswith("matmul:6x8x6:const") for each in workloads(model.for_shapes({"arg0": x.shape})))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            lambda: jax.jit(lambda x: jnp.fft.fft(lax.population_count(x.astype(int)))).lower(X).as_text(),
            r"stablehlo.popcnt \(line \d+\).*stablehlo.fft",
        ),
        (lambda: BLOCKED.replace("arith.addf", "arith.subf"), "line 12: linalg.generic: its reduction"),
        (lambda: BLOCKED.replace("linalg.broadcast", "tpp.identity"), "line 11: .*tpp"),
        (lambda: BLOCKED[:900], r"line \d+"),
        (lambda: "func.func @f() attributes {a = " + "[" * 100_000, "nested more than"),
        (lambda: "func.func @f() -> f32 {\n %0 = call @f() : () -> f32\n return %0 : f32 }", "nest more than"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(text, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(text(), shapes={"arg0": (5, 6)} if "?x6" in text() else None)


def test_a_changed_number_gets_an_error_or_still_compiles():
    rng, refused = random.Random(0), 0
    places = [at for at, each in enumerate(BLOCKED) if each.isdigit()]
    for at in rng.sample(places, 60):
        try:
            tw.compile(f"{BLOCKED[:at]}{rng.choice('0179')}{BLOCKED[at + 1 :]}", shapes={"arg0": (5, 6)}, threads=1)
        except tw.Error:
            refused += 1
    assert 30 < refused < 60


def test_a_jitted_function_is_called_as_it_was_written():
    function = jax.jit(lambda unused, x, scale: x * scale)
    agree(tw.compile(function, inputs=(IDS, X, 2.0))(IDS, X, 3.0), X * 3)
    with pytest.raises(tw.Error, match="JAX cannot trace"):
        tw.compile(jax.jit(lambda x: x @ x), inputs={"x": X})


def test_a_convolution_in_three_dimensions():
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, "f") for shape in [(2, 4, 5, 6, 7), (3, 4, 2, 3, 3)])
    function = jax.jit(lambda x: jax.lax.conv(x, w, (2, 1, 1), "SAME"))
    np.testing.assert_allclose(tw.compile(function, inputs=(x,), threads=1)(x), function(x), atol=1e-4)
