"""Loops, branches and sorts from JAX, and programs on memrefs and slices as tpp-mlir writes them."""

import numpy as np
import pytest
from from_c import run_c
from helpers import cli_json, optional

import tilewright as tw

optional("iree.compiler")
jax = optional("jax")
jnp, lax = jax.numpy, jax.lax
RNG = np.random.default_rng(0)
W = RNG.standard_normal((6, 6), "f") / 3
SPECIAL = np.array([[0.0, np.nan, -0.0, np.inf, -1, -1], [2, -np.nan, 2, -np.inf, 0, 1]], "f")

JAX = {
    "scan": lambda x, n: lax.scan(lambda h, row: (jnp.tanh(h @ W + row), h * row), x[0], x, reverse=True),
    "fori_loop": lambda x, n: lax.fori_loop(0, n, lambda i, s: (s[1], s[0].at[i % 5].add(s[1][i % 5] / 2)), (x, x * 2)),
    "while_loop": lambda x, n: lax.while_loop(
        lambda s: s[1].sum() < n * 50, lambda s: (s[0] + 1, s[1] * 2), (0, x * x)
    ),
    "nested": lambda x, n: lax.scan(
        lambda t, row: (lax.cond(row[0] > 0, lambda: lax.fori_loop(0, n, lambda i, u: u + row, t), lambda: -t), t[0]),
        x[1],
        x,
    ),
    "switch": lambda x, n: lax.switch(n - 1, [jnp.sin, lambda y: y @ W, lambda y: y[::-1]], x),
    "sort": lambda x, n: (
        jnp.sort(x, 0),
        jnp.argsort(SPECIAL * n, descending=True),
        lax.sort((jnp.round(x), -x, x * n), num_keys=2),
        lax.top_k(x, 3),
        lax.top_k(jnp.round(x).astype(int), 4),
    ),
    "scatter": lambda x, n: (
        x.at[jnp.array([1, 1, 3]) * n].add(x[:3]),
        x.at[jnp.array([0, 4]), jnp.array([2, 1]) * n].max(7.0),
        x.at[:, jnp.array([0, 2]) + n].set(1.0),
        x.at[n].divide(3.0),
        jax.vmap(lambda row, i: row.at[i].multiply(2.0))(x, jnp.arange(5) + n),
        lax.dynamic_update_slice(x, x[:2, :3], (n, n)),
    ),
}


@pytest.mark.parametrize("name", JAX)
def test_jax(name):
    x, function = RNG.standard_normal((5, 6), "f"), jax.jit(JAX[name])
    model = tw.compile(function, inputs=(x, np.int32(0)), threads=1)
    for n in map(np.int32, (0, 2, 7)):
        results = model(x, n)
        for own, other in zip(
            results if type(results) is tuple else [results], jax.tree.leaves(function(x, n)), strict=True
        ):
            np.testing.assert_allclose(own, np.asarray(other), rtol=1e-4, atol=1e-5, strict=True)
    if name == "scan":
        assert "matmul:1x6x6:const" in model.explain()
        assert model.flops >= 5 * 2 * 36


def test_a_long_scan_writes_each_row_in_place():
    x = np.ones((4000, 64), "f")
    model = tw.compile(jax.jit(lambda x: lax.scan(lambda s, row: (s + row, s), x[0], x)[1] * 2), inputs=(x,), threads=1)
    assert model(x)[-1, 0] == 8000
    assert model.workspace_bytes < 1.1 * x.nbytes


BUFFERS = """
memref.global "private" constant @offsets : memref<2xf32> = dense<[1.0, 2.0]>
func.func private @product(%a: memref<4x8xf32>, %b: memref<8x6xf32>, %c: memref<4x6xf32>) {
  linalg.matmul ins(%a, %b : memref<4x8xf32>, memref<8x6xf32>) outs(%c : memref<4x6xf32>)
  return
}
func.func @accumulate(%a: memref<4x8xf32>, %b: memref<8x6xf32>, %c: memref<4x6xf32>) {
  call @product(%a, %b, %c) : (memref<4x8xf32>, memref<8x6xf32>, memref<4x6xf32>) -> ()
  return
}
func.func @patch(%a: memref<4x8xf32>, %n: index) -> memref<2xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0.0 : f32
  %offsets = memref.get_global @offsets : memref<2xf32>
  %totals = memref.alloc() : memref<2xf32>
  linalg.fill ins(%zero : f32) outs(%totals : memref<2xf32>)
  scf.for %i = %c0 to %n step %c1 {
    %pair = memref.subview %a[%i, 1] [1, 2] [1, 3] : memref<4x8xf32> to memref<2xf32, strided<[3], offset: ?>>
    linalg.add ins(%pair, %totals : memref<2xf32, strided<[3], offset: ?>>, memref<2xf32>) outs(%totals : memref<2xf32>)
    %is_second = arith.cmpi eq, %i, %c1 : index
    scf.if %is_second {
      memref.copy %offsets, %pair : memref<2xf32> to memref<2xf32, strided<[3], offset: ?>>
    }
  }
  %flat = memref.collapse_shape %a [[0, 1]] : memref<4x8xf32> into memref<32xf32>
  scf.parallel (%j) = (%c0) to (%c2) step (%c1) {
    %total = memref.load %totals[%j] : memref<2xf32>
    %place = affine.apply affine_map<(d0) -> (d0 + 30)>(%j)
    memref.store %total, %flat[%place] : memref<32xf32>
  }
  return %totals : memref<2xf32>
}
func.func @into(%x: tensor<4x8xf32>, %a: memref<4x8xf32>) {
  %old = bufferization.to_tensor %a restrict writable : memref<4x8xf32>
  %new = linalg.mul ins(%x, %old : tensor<4x8xf32>, tensor<4x8xf32>) outs(%old : tensor<4x8xf32>) -> tensor<4x8xf32>
  bufferization.materialize_in_destination %new in writable %a : (tensor<4x8xf32>, memref<4x8xf32>) -> ()
  return
}
func.func @tiled(%a: tensor<4x8xf32>, %b: tensor<8x6xf32>, %c: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %c8 = arith.constant 8 : index
  %all = scf.forall (%i, %j) = (0, 0) to (4, 6) step (2, 3) shared_outs(%out = %c) -> (tensor<4x6xf32>) {
    %start = tensor.extract_slice %out[%i, %j] [2, 3] [1, 1] : tensor<4x6xf32> to tensor<2x3xf32>
    %tile = scf.for %k = %c0 to %c8 step %c3 iter_args(%sums = %start) -> (tensor<2x3xf32>) {
      %depth = affine.min affine_map<(d0) -> (3, 8 - d0)>(%k)
      %x = tensor.extract_slice %a[%i, %k] [2, %depth] [1, 1] : tensor<4x8xf32> to tensor<2x?xf32>
      %y = tensor.extract_slice %b[%k, %j] [%depth, 3] [1, 1] : tensor<8x6xf32> to tensor<?x3xf32>
      %more = linalg.matmul ins(%x, %y : tensor<2x?xf32>, tensor<?x3xf32>)
        outs(%sums : tensor<2x3xf32>) -> tensor<2x3xf32>
      scf.yield %more : tensor<2x3xf32>
    }
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %tile into %out[%i, %j] [2, 3] [1, 1] : tensor<2x3xf32> into tensor<4x6xf32>
    }
  }
  return %all : tensor<4x6xf32>
}
func.func @halvings(%n: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %r:2 = scf.while (%x = %n, %count = %zero) : (i32, i32) -> (i32, i32) {
    %go = arith.cmpi sgt, %x, %one : i32
    scf.condition(%go) %x, %count : i32, i32
  } do {
  ^bb0(%y: i32, %seen: i32):
    %half = arith.shrsi %y, %one : i32
    %next = arith.addi %seen, %one : i32
    scf.yield %half, %next : i32, i32
  }
  return %r#1 : i32
}
"""


def compiled(function, **options):
    return tw.compile(BUFFERS, function=function, threads=1, **options)


def matrices():
    return [RNG.integers(-4, 5, shape).astype("f") for shape in [(4, 8), (8, 6), (4, 6)]]


def test_a_memref_is_written_in_place_from_python_and_from_c(tmp_path, tool):
    (a, b, c), model = matrices(), compiled("accumulate")
    expected = c + a @ b
    assert (model(a, b, c), model.updates) == (None, ["arg2"])
    np.testing.assert_array_equal(c, expected)
    model.export(tmp_path / "gemm")
    body = """float a[32] = {2}, b[48] = {3}, c[24] = {1}; void *workspace = malloc(GEMM_WORKSPACE_BYTES);
        int status = gemm(a, b, c, workspace); printf("%d %g %d", status, c[0], gemm(a, b, b, workspace));"""
    assert run_c(tool, tmp_path, body, ["gemm"]) == b"0 7 -2"


def test_views_of_a_memref_see_each_other_through_loops_and_branches():
    a, model = matrices()[0], compiled("patch")
    expected, totals = a.copy(), a[:3, 1:5:3].sum(0)
    expected[1, 1:5:3], expected[3, 6:] = [1, 2], totals
    np.testing.assert_array_equal(model(a, 3), totals)
    np.testing.assert_array_equal(a, expected)
    with pytest.raises(tw.Error, match="a slice on line 20 does not lie within its array"):
        model(a, 5)
    np.testing.assert_array_equal(a, expected)


def test_a_tensor_is_materialised_in_a_memref():
    x, a = matrices()[0], matrices()[0]
    expected = x * a
    compiled("@into")(x, a)
    np.testing.assert_array_equal(a, expected)
    with pytest.raises(tw.Error, match="arg1 is fixed as a constant"):
        compiled("into", constants={"arg1": a})


def test_loops_over_slices_with_an_uneven_last_tile():
    a, b, c = matrices()
    np.testing.assert_array_equal(compiled("tiled")(a, b, c), c + a @ b)
    assert list(map(compiled("halvings"), (1, 1000))) == [0, 9]


def test_a_function_is_chosen_by_its_name(tmp_path):
    (tmp_path / "m.mlir").write_text(BUFFERS)
    assert cli_json("tasks", tmp_path / "m.mlir", "--function", "accumulate")[0]["workload"] == "matmul:4x6x8:residual"
    for name, message in ((None, "accumulate, patch.*--function"), ("main", "no function 'main'; its functions are")):
        with pytest.raises(tw.Error, match=message):
            compiled(name)
