import ctypes
import importlib.util
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from from_c import HOST, call_from_c, run_c
from graphs import onnx_model, small_network
from helpers import COMMAND, ROOT, cli, cli_json, python, sql

import tilewright as tw
from tilewright.backends.cpu import CpuBackend
from tilewright.compiler import dynamic
from tilewright.measure.results import Timing
from tilewright.measure.timing import Clock
from tilewright.tuner.plans.workbench import Workbench

IDS = np.arange(-3, 4)[None]
IMAGE = np.random.default_rng(0).standard_normal((1, 4, 9, 9), "f")
SHAPES, FLAGS = {"ids": (1, 7)}, ("--shape", "ids=1x7", "--threads", 1)


@pytest.fixture
def net(tmp_path):
    onnx.save(small_network(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def assert_agrees(results, ids=IDS):
    expected = onnxruntime.InferenceSession(small_network().SerializeToString()).run(None, {"ids": ids, "image": IMAGE})
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.reshape(wanted.shape), wanted, atol=1e-5)


def test_a_model_takes_its_inputs_by_position_or_name_in_any_layout_and_from_many_threads(net):
    model = tw.compile(net, shapes={"tokens": 7}, threads=2)
    assert list(model.inputs) == ["ids", "image"] and model.outputs["y"] == ((1, 7, 24), np.float32)
    assert_agrees(model(image=np.asfortranarray(IMAGE), ids=IDS))
    with ThreadPoolExecutor(4) as pool:
        for shift, results in enumerate(pool.map(lambda shift: model(IDS + shift, IMAGE), range(40))):
            assert_agrees(results, IDS + shift)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((IDS,), "image is missing"),
        ((IDS[:, :5], IMAGE), r"must have shape \(1, 7\)"),
        ((IDS.astype("i"), IMAGE), "dtype int64"),
        ((IDS + 47, IMAGE), "Gather node 'x' is outside the range from -50 to 49"),
        ((IDS - 2**62, IMAGE), "outside the range"),
    ],
)
def test_a_bad_call_names_its_cause_and_spoils_nothing(net, arguments, cause):
    model = tw.compile(net, shapes=SHAPES)
    with pytest.raises(tw.Error, match=cause):
        model(*arguments)
    assert_agrees(model(IDS, IMAGE))


def test_open_sizes_come_from_each_call_and_fixed_forms_stay_in_a_bounded_cache(net, monkeypatch):
    monkeypatch.setattr(dynamic, "MAX_SHAPES", 2)
    model = tw.compile(net, threads=1)
    assert "tokens in 1.." in model.explain()
    first = model.for_shapes({"tokens": 1})
    for tokens in (2, 1, 3, 1):
        assert_agrees(model(IDS[:, :tokens], IMAGE), IDS[:, :tokens])
        assert model.for_shapes({"tokens": tokens}).inputs["ids"][0] == (1, tokens)
    assert model.for_shapes({"tokens": 1}) is first and len(model._models) == 2
    with pytest.raises(tw.Error, match=r"takes ids in the shape \(1, tokens\)"):
        model(IDS.T, IMAGE)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "leaves sizes open: ids"),
        (("--shape", "idz=1x7"), "the names are ids, image, tokens"),
        (("--shape", "ids=1xx"), "whole numbers"),
        (("--shape", "ids"), "bad --shape"),
    ],
)
def test_a_mistake_about_shapes_says_how_to_give_them(net, flags, cause):
    assert cause in cli("tasks", net, *flags, status=2).stderr


def test_results_that_are_inputs_constants_twins_or_empty():
    text = """g (float[3] x, float[0] e) => (float[3] x, float[3] w, float[3] a, float[3] b, float[0] z)
        { a = Neg(x) b = Neg(x) z = Abs(e) }"""
    x = np.ones(3, "f")
    results = tw.compile(onnx_model(text, w=x * 2))(x, x[:0])
    assert [each.tolist() for each in results] == [[1] * 3, [2] * 3, [-1] * 3, [-1] * 3, []]


def test_explain_and_profile_show_where_time_and_memory_go(net):
    model = tw.compile(net, shapes=SHAPES, threads=1)
    for text in ("matmul:7x24x32:const:bias:relu", "miss, so the default", "arena:", "live tensors"):
        assert text in model.explain()
    rows = model.profile(IDS, IMAGE)
    assert sum(row["share"] for row in rows) == pytest.approx(1) and all(row["seconds"] > 0 for row in rows)
    assert {row["workload"] for row in cli_json("profile", net, *FLAGS)} == {row["workload"] for row in rows}
    assert "layernorm:7x24" in cli("profile", net, *FLAGS).stdout


@pytest.mark.thorough
def test_the_graph_is_shown_after_each_pass(net, tmp_path):
    assert "= conv2d:1x4x9x9" in cli("compile", net, *FLAGS, "--emit", "graph").stdout
    cli("compile", net, *FLAGS, "--emit", "graph", "--passes", "-o", tmp_path / "g")
    first, *_, last = (tmp_path / "g.graph").read_text().split("; after ")[1:]
    assert first.startswith("reading") and ":bias:relu" not in first and ":bias:relu" in last


@pytest.mark.thorough
def test_kernels_come_from_the_cache_and_a_damaged_entry_is_made_again(net, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    script = f"import tilewright as tw; tw.compile({str(net)!r}, shapes={SHAPES}, threads=1)"
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(python, [script] * 3))
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "compile", None)
        assert_agrees(tw.compile(net, shapes=SHAPES, threads=1)(IDS, IMAGE))
    for number, entry in enumerate((tmp_path / "cache").iterdir()):
        entry.write_bytes(entry.read_bytes()[:-9] if number % 2 else b"")
    assert_agrees(tw.compile(net, shapes=SHAPES, threads=1)(IDS, IMAGE))
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(net))
    assert_agrees(tw.compile(net, shapes=SHAPES, threads=1)(IDS, IMAGE))


@pytest.mark.thorough
def test_a_model_is_tuned_deployed_strictly_and_benchmarked(net, tmp_path):
    db = tmp_path / "t.db"
    with pytest.raises(tw.Error, match="more miss"):
        tw.compile(net, shapes=SHAPES, db=db, threads=1, strict=True)
    tuned = cli("tune", net, *FLAGS, "--trials", 3, "--db", db, "--format", "json")
    assert "as a whole, with" in tuned.stderr
    assert {row["workload"] for row in json.loads(tuned.stdout)} == {
        row["workload"] for row in cli_json("tasks", net, *FLAGS)
    }
    assert_agrees(tw.compile(net, shapes=SHAPES, db=db, threads=1, strict=True)(IDS, IMAGE))
    (row,) = cli_json("bench", net, *FLAGS, "--db", db, "--rounds", 2, "--plot", tmp_path / "p.png")
    peers = ["ONNX Runtime", "OpenVINO"] if importlib.util.find_spec("openvino") else ["ONNX Runtime"]
    assert (row["workload"], row["origin"], list(row["peers"])) == (str(net), "tuned", peers)


def test_what_helps_the_whole_model_is_stored_for_it_alone(tmp_path, monkeypatch):
    w, x, db = np.ones((64, 48), "f"), np.ones((20, 64), "f"), tmp_path / "t.db"
    options, spec = {"db": db, "threads": 1}, "matmul:20x48x64:const"

    def tune(others):
        """In this process, only whole models race. Every rival takes `others` times as long as the holder."""
        monkeypatch.setattr(
            Clock,
            "race",
            lambda _, entrants, __: [Timing((others if at else 1.0,) * 20, (1.0,) * 21) for at in range(len(entrants))],
        )
        monkeypatch.setattr(
            Workbench, "race", lambda _, *builds, seconds: [Timing((1.0,) * 20, (1.0,) * 21) for _ in builds]
        )
        (winner,) = tw.tune(lambda x: x @ w, inputs=x, trials=4, quiet=True, **options)
        return winner["schedule"], tw.compile(lambda x: x @ w, inputs=x, strict=True, **options)

    winner, model = tune(others=0.9)
    assert model.kernels()[0]["schedule"] != winner and "timing this whole model" in model.explain()
    assert tw.compile(spec, constants={"b": w}, **options).schedule == winner
    assert tw.compile(lambda x: (x @ w, -x), inputs=x, **options).kernels()[0]["schedule"] == winner
    tw.Database(db).export(tmp_path / "w.jsonl")
    assert tw.compile(lambda x: x @ w, inputs=x, db=tmp_path / "w.jsonl", threads=1).kernels() == model.kernels()
    assert tune(others=1.1)[1].kernels()[0]["schedule"] == winner
    assert sql(db, "SELECT count(*) FROM overrides") == [(1,)]


def test_weights_beyond_the_last_cache_make_a_model_cold():
    w = np.zeros((2048, 2048), "f")
    options = {"inputs": np.zeros((1, 2048), "f"), "target": "aarch64-cortex-a72"}
    assert [row["cache"] for row in tw.compile(lambda x: (x @ w).max(), **options).kernels()] == ["cold", "hot"]
    assert tw.compile(lambda x: x @ w, cache="hot", **options).kernels()[0]["cache"] == "hot"


@pytest.mark.parametrize(("target", "cpu"), [("host", None), ("aarch64-neoverse-n1", "max")])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.thorough
def test_an_exported_model_runs_from_c(tool, net, tmp_path, target, cpu, threads):
    cli("compile", net, "--shape", "ids=1x900", "--target", target, "--threads", threads, "-o", tmp_path / "net")
    ids, outputs = np.arange(900)[None] % 50, [np.empty(900 * 24, "f"), np.empty(8, "f")]
    body = call_from_c(tmp_path, "net", [ids, IMAGE], outputs)
    body = body.replace("\n}\n", "\n((int64_t *)x0)[5] = 50; if (net(x0, x1, x2, x3, workspace) != 2) return 4;\n}\n")
    printed = np.frombuffer(run_c(tool, tmp_path, body, ["net"], "aarch64" if cpu else HOST, cpu), "f")
    assert_agrees([printed[:-8], printed[-8:]], ids)
    assert "Returns 2 if an index" in (tmp_path / "net.h").read_text()


def test_a_shared_library_loads_and_a_missing_linker_is_named(tool, tmp_path, monkeypatch):
    tool("cc")
    cli("compile", "matmul:128x768x768", "--threads", 2, "--emit", "shared", "-o", tmp_path / "product")
    assert ctypes.CDLL(str(tmp_path / "product.so")).product_supported() == 1
    assert tw.compile("matmul:128x768x768", threads=2).export(tmp_path / "small")[0].stat().st_size < 64_000
    monkeypatch.setenv("CC", "no-such-linker")
    with pytest.raises(tw.Error, match="needs the linker no-such-linker"):
        tw.compile("matmul:2x2x2", target="aarch64-apple-m1").export(tmp_path / "other", shared=True)


def test_hostile_names_stay_text_in_the_header(tool, tmp_path):
    model = onnx_model("g (float[3] x, int64[1] int) => (float[1] y) { y = Gather(x, int) }")
    model.graph.node[0].name = model.graph.input[0].name = model.graph.node[0].input[0] = "*/ #error \\\n/* ??/"
    tw.compile(model).export(tmp_path / "odd")
    assert run_c(tool, tmp_path, 'printf("%d", ODD_INPUT_0_BYTES);', ["odd"]) == b"12"


def test_the_example_program_builds_and_runs(tool, tmp_path):
    folder = shutil.copytree(ROOT / "examples/c", tmp_path / "c")
    onnx.save(onnx_model("g (float[2, 8] x) => (float[2, 8] y) { y = Softmax(x) }"), folder / "net.onnx")
    np.zeros(16, "f").tofile(folder / "input.f32")
    subprocess.run(
        [tool("make"), f"TILEWRIGHT={' '.join(COMMAND)}"], cwd=folder, check=True, env=os.environ | {"MAKEFLAGS": ""}
    )
    assert (np.frombuffer(subprocess.check_output(["./run", "input.f32"], cwd=folder), "f") == 0.125).all()
