"""Kernels and models with ranges, called from Python and from C."""

import numpy as np
import onnx
import pytest
from from_c import run_c

import tilewright as tw

WEIGHTS = np.arange(8 * 20, dtype="f").reshape(8, 20) % 7


@pytest.fixture(scope="module")
def product():
    return tw.compile("matmul:1..40x20x8:const", constants={"b": WEIGHTS}, threads=2, db="/nonexistent/t.db")


def rows(count):
    return np.arange(count * 8, dtype="f").reshape(count, 8) % 5


def test_a_kernel_takes_its_sizes_from_its_arrays(product):
    for count in (1, 7, 40):
        a = rows(count)
        assert np.array_equal(product(a), a @ WEIGHTS)
        out = np.empty((20, count), "f").T
        assert product(a=np.asfortranarray(a), out=out) is out and np.array_equal(out, a @ WEIGHTS)
    with pytest.raises(tw.Error, match=r"a of matmul:1\.\.40.* 40"):
        product(rows(41))
    with pytest.raises(tw.Error, match=r"out of .* must have shape \(3, 20\)"):
        product(rows(3), out=np.empty((4, 20), "f"))


def test_c_passes_the_sizes_and_is_refused_those_outside_the_range(product, tool, tmp_path):
    product.export(tmp_path / "layer")
    body = r"""
        float a[40 * 8], out[41 * 20];
        for (int i = 0; i < 40 * 8; i++) a[i] = i % 5;
        void *workspace = malloc(layer_workspace_bytes(LAYER_S0_MAX));
        if (layer(0, a, out, workspace) != -4 || layer(41, a, out, workspace) != -4) return 1;
        if (layer_workspace_bytes(-1) != -4 || layer_output_bytes(1, 3) != -4) return 2;
        if (layer(3, NULL, out, workspace) != 1 || layer(3, out + 59, out, workspace) != -2) return 3;
        if (layer(3, out + 60, out, workspace) != 0) return 4;
        for (int count = LAYER_S0_MIN; count <= LAYER_S0_MAX; count += 13) {
            if (layer(count, a, out, workspace)) return 5;
            fwrite(out, layer_output_bytes(0, count), 1, stdout);
        }
    """
    printed = np.frombuffer(run_c(tool, tmp_path, body, ["layer"]), "f").reshape(-1, 20)
    assert np.array_equal(printed, np.concatenate([rows(count) @ WEIGHTS for count in (1, 14, 27, 40)]))


def test_a_model_with_open_sizes_runs_from_c(tool, tmp_path):
    def totals(x, y):
        return np.concatenate([x, y]).sum(axis=0), y @ WEIGHTS @ WEIGHTS.T

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 12]>
        totals (float[kept, 8] x, float[n, 8] y, float[8, 20] w) => (float[8] sums, float[n, 8] out) {
            both = Concat<axis = 0>(x, y)
            sums = ReduceSum<axes = [0], keepdims = 0>(both)
            inner = MatMul(y, w)
            out = Gemm<transB = 1>(inner, w)
        }""")
    tw.export(model, tmp_path / "net", shapes={"x": "0..x8", "y": "1..x8"}, constants={"w": WEIGHTS}, threads=1)
    body = r"""
        float x[9 * 8], sums[8], out[9 * 8];
        for (int i = 0; i < 9 * 8; i++) x[i] = i % 5;
        for (int count = 0; count < 9; count += 4) {
            void *workspace = malloc(net_workspace_bytes(count, count + 1));
            if (net(count, count + 1, count ? x : NULL, x, sums, out, workspace)) return 1;
            fwrite(sums, NET_OUTPUT_0_BYTES, 1, stdout);
            fwrite(out, net_output_bytes(1, count, count + 1), 1, stdout);
            free(workspace);
        }
    """
    expected = [each.ravel() for count in (0, 4, 8) for each in totals(rows(count), rows(count + 1))]
    assert np.array_equal(np.frombuffer(run_c(tool, tmp_path, body, ["net"]), "f"), np.concatenate(expected))


def test_sizes_whose_bytes_would_overflow_are_refused(tool, tmp_path):
    tw.export("loops:s0xs0xs0:s0=1..:x=f32[s0]:out=x[k]", tmp_path / "cube", threads=1)
    run_c(tool, tmp_path, "return cube_output_bytes(0, 10) != 4000 || cube_output_bytes(0, 1 << 22) != -4;", ["cube"])
