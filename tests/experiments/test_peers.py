"""Each peer computes the same thing as we do, in the set-up that the manual describes."""

import os
import platform
import random
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import cli, cli_json, key_of, python, random_matmul, seeds

from tilewright.backends.cpu import CpuDevice
from tilewright.compiler.precision.rules import has_dot_products
from tilewright.experiments import model_contest
from tilewright.experiments.peers import dnnl, models, onednn_peer
from tilewright.experiments.peers.frameworks import WholeRun
from tilewright.experiments.peers.libraries import wheel_file
from tilewright.ir.dtypes import F32, INT8
from tilewright.ir.errors import Error
from tilewright.measure import rig as rigs
from tilewright.targets.host import host_target


def needs_wheel(distribution):
    if platform.machine() != "x86_64":
        pytest.skip(f"{distribution} is for x86-64")
    if not wheel_file(distribution, "*.so*"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{distribution} is not installed")


def onednn_ways(spec, cache="hot"):
    """Its contestants, each of which has passed the check against the reference, and what was noted."""
    needs_wheel("onednn-cpu-gomp")
    key, notes = key_of(str(spec), cache=cache), []
    rig = rigs.Rig(key, CpuDevice(host_target()))
    contestants = list(onednn_peer.onednn_contestants(key.workload, 1, rig, notes.append))
    assert all(each.run(2) > 0 for each in contestants)
    return contestants, notes


@seeds(12)
def test_onednn_computes_any_product(seed):
    rng = random.Random(seed)
    workload = replace(random_matmul(rng), dtype=F32, residual=rng.random() < 0.4)
    contestants, notes = onednn_ways(workload)
    assert len(contestants) >= 1 + workload.const and not notes


@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:1x16x9x9:filters=32:kernel=3:pad=1:nhwc:const:bias:residual:relu",
        "conv2d:2x3x11x9:filters=20:kernel=3x2:stride=2x1:pad=0x1x2x0:gelu",
        "conv2d:1x16x9x9:filters=16:kernel=3:stride=2:pad=1:groups=16:const:bias",
        "conv2d:2x32x9x9:filters=32:kernel=3:dilation=2:groups=2:layout=nchw8c:bias:residual",
        "softmax:8x40",
        "layernorm:8x40:eps=0.5:const",
    ],
)
def test_onednn_computes_the_other_operators(spec):
    contestants, notes = onednn_ways(spec)
    assert contestants and not notes


@pytest.mark.parametrize(("dtype", "feature"), [("bf16", "avx512bf16"), ("int8", "avx512vnni")])
def test_onednn_computes_narrow_types_where_the_processor_has_them(dtype, feature):
    if feature not in host_target().features:
        pytest.skip(f"the processor lacks {feature}")
    for spec in ("matmul:20x40x64:tb:const:bias:relu", "conv2d:1x16x6x6:filters=16:kernel=3:nhwc:const:bias"):
        contestants, notes = onednn_ways(f"{spec}:{dtype}")
        assert contestants and not notes


def test_onednn_is_left_out_where_it_has_no_code_or_a_wrong_result(monkeypatch):
    assert onednn_ways("matmul:8x8x8:f64") == ([], [])
    monkeypatch.setitem(onednn_peer._ACTIVATIONS, "relu", onednn_peer._ACTIVATIONS["gelu"])
    contestants, (note,) = onednn_ways("matmul:8x8x8:relu")
    assert not contestants and "wrong result" in note


def test_onednns_reordered_weights_are_as_cold_as_ours(monkeypatch):
    monkeypatch.setattr(rigs, "cold_bytes", lambda key: 1 << 20)
    contestants, _ = onednn_ways("matmul:4x33x17:const", cache="cold")
    for timer in (each.run for each in contestants):
        addresses, nbytes = np.sort(timer._table[:, 1]), timer._keep.sizes["b"]
        assert np.diff(addresses).min() >= nbytes and addresses[-1] + nbytes - addresses[0] > 0.9 * (1 << 20)
    assert max(each.run._keep.sizes["b"] for each in contestants) > 33 * 17 * 4


def test_condas_onednn_gets_its_own_cpp_library(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    monkeypatch.setenv("LD_PRELOAD", "other.so")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libstdc++.so.6").touch()
    assert dnnl.loading_environment() == {}
    (tmp_path / "lib/libdnnl.so.3").touch()
    assert dnnl.loading_environment() == {"LD_PRELOAD": f"{tmp_path}/lib/libstdc++.so.6 other.so"}


@pytest.mark.thorough
def test_peers_with_different_openmp_runtimes_share_a_process():
    for distribution in ("onednn-cpu-gomp", "aoclda"):
        needs_wheel(distribution)
    (row,) = cli_json("bench", "matmul:256x256x256:bias", "--threads", 2, "--rounds", 2)
    assert {"OpenBLAS", "AOCL", "onednn"} <= row["peers"].keys()


@pytest.mark.thorough
def test_a_model_is_timed_against_onnx_runtime_and_openvino_in_f32(library, tmp_path):
    """In bf16, OpenVINO's result would differ too much, and it would be left out."""
    onnx = library("onnx")
    library("onnxruntime")
    needs_wheel("openvino")
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        model (float[rows, 64] x, float[1] unused) => (float[rows, 64] y, float[rows, 64] z) {
            y = MatMul(x, w)
            z = Relu(y)
        }""")
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx")
    (row,) = cli_json("bench", tmp_path / "m.onnx", "--shape", "x=32x64", "--threads", 1, "--rounds", 2)
    assert list(row["peers"]) == ["ONNX Runtime", "OpenVINO"]


@pytest.mark.thorough
def test_openvinos_telemetry_is_not_imported_even_if_it_is_installed(tmp_path):
    needs_wheel("openvino")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    script = f"import sys; sys.path.append({str(tmp_path)!r}); from tilewright.experiments.peers import openvino_peer"
    assert python(f"{script}; print(openvino_peer.NAME)") == "OpenVINO\n"


def test_a_model_peer_that_fails_or_differs_is_named_and_left_out(monkeypatch):
    def peer(name, result):
        def whole_model(*_):
            value = result()
            return [WholeRun(list, lambda _: [np.full(2, value)])]

        return SimpleNamespace(NAME=name, VERSION="1", whole_model=whole_model, idle=lambda _: list)

    def contest(*peers):
        monkeypatch.setattr(models, "installed_frameworks", lambda _: peers)
        graph, notes = SimpleNamespace(outputs={"y": SimpleNamespace(dtype=F32)}, steps=[]), []
        entrants = models.ModelPeers(Path("m.onnx"), {}, 1, notes.append).as_given()
        kept = model_contest.agreeing(entrants, graph, {}, [np.ones(2)], notes.append)
        return [each.contestant for each in kept], notes

    right, wrong, broken = peer("right", lambda: 1.00001), peer("wrong", lambda: 1.001), peer("broken", lambda: 1 / 0)
    (kept,), notes = contest(wrong, broken, right)
    assert kept.name == "right" and "broken cannot run it" in notes[0] and "differs from that of wrong" in notes[1]
    with pytest.raises(Error, match="its output y differs from that of wrong"):
        contest(wrong, broken)


@pytest.mark.thorough
def test_each_peer_takes_the_mixed_types_and_options_that_it_has_and_leaves_the_rest():
    convolution = "conv2d:1x8x9x9:filters=8:kernel=3:pad=1:nhwc"
    peers = {
        "matmul:8x32x64:uint8:weights=int8:const:bias": has_dot_products(host_target(), INT8),
        "matmul:8x32x64:bits=4:group=32:block=32": True,
        "attention:1x4x8x16:group=2:causal": True,
        "attention:1x4x8x16:bshd:mask=1x1x1x8": True,
        "attention:1x4x1x16:keys=9:past": False,
        "matmul:8x32x64:weights=bf16:const": False,
        "matmul:8x32x64:int8:weights=uint8": False,
        f"{convolution}:uint8:weights=int8:fill": False,
        f"{convolution}:weights=bf16:const": False,
    }
    rows = cli_json("bench", *peers, "--rounds", 1, "--threads", 1)
    assert [bool(row["peers"]) for row in rows] == list(peers.values())
    assert "at one size" in cli("bench", "matmul:1..9x8x8", status=2).stderr
