"""Saved and pickled models."""

import copy
import multiprocessing
import operator
import pickle
import struct
import sys
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import onnx_model, small_network
from helpers import cli, python

import tilewright as tw
from tilewright.compiler import model_file
from tilewright.targets.catalog import TARGET_NAMES, parse_target
from tilewright.targets.host import host_target

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only models for Linux are saved")

IDS = np.arange(-3, 4)[None]
IMAGE = np.random.default_rng(0).standard_normal((1, 4, 9, 9), "f")
X = np.arange(6, dtype="f").reshape(2, 3)


@pytest.fixture(scope="module")
def net():
    return tw.compile(small_network(), shapes={"ids": "1x7:int64"}, threads=1)


@pytest.fixture
def saved(net, tmp_path):
    return net.save(tmp_path / "net.tw")


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_a_loaded_model_is_the_one_that_was_saved(net, saved, tmp_path):
    loaded = tw.load(saved)
    assert isinstance(loaded, tw.Model)
    assert_same(loaded(IDS, IMAGE), net(IDS, IMAGE))
    assert_same(loaded(image=np.asfortranarray(IMAGE), ids=IDS.tolist()), net(IDS, IMAGE))
    for facts in (repr, tw.Model.explain, tw.Model.kernels, operator.attrgetter("inputs", "outputs", "flops")):
        assert facts(loaded) == facts(net)
    assert all(row["seconds"] > 0 for row in loaded.profile(IDS, IMAGE, rounds=1))
    assert loaded.save(tmp_path / "again.tw").read_bytes() == saved.read_bytes()
    with pytest.raises(tw.Error, match="outside the range"):
        loaded(IDS + 1000, IMAGE)
    with pytest.raises(tw.Error, match=r"image .* dtype float32"):
        loaded(IDS, IMAGE.astype("d"))
    with pytest.raises(tw.Error, match="compile its source"):
        loaded.export(tmp_path / "net")


def test_a_threaded_model_loads_without_llvm_or_onnx(tmp_path):
    weights = np.random.default_rng(1).standard_normal((256, 256), "f")
    model = tw.compile(lambda x: np.sin(x @ weights), inputs=(weights,), threads=2)
    assert "tilewright_parallel" in model.save(tmp_path / "m.tw").read_bytes().decode("latin-1")
    np.savez(tmp_path / "arrays.npz", x=weights, y=model(weights))
    modules = python(
        "import os, sys, numpy as np, tilewright as tw\n"
        "arrays, threads = np.load('arrays.npz'), lambda: len(os.listdir('/proc/self/task'))\n"
        "before, models = threads(), [tw.load('m.tw') for _ in range(3)]\n"
        "assert all((model(arrays['x']) == arrays['y']).all() and model.explain() for model in models)\n"
        "assert threads() == before + 1\n"
        "print(*sys.modules)",
        cwd=tmp_path,
    )
    assert not {"llvmlite", "onnx", "sqlite3", "ml_dtypes"} & set(modules.split())


def test_a_quantised_model_with_a_range_survives():
    text = """net (float[n,32] x) => (int32[n,16] y) {
        codes, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(codes, w, zero)
    }"""
    weights = np.arange(-256, 256).astype(np.int8).reshape(32, 16)
    model = tw.compile(onnx_model(text, w=weights), shapes={"n": range(1, 10)}, threads=1)
    loaded, x = pickle.loads(pickle.dumps(model)), IMAGE.reshape(-1)[:320].reshape(10, 32)
    assert (loaded.inputs, loaded.explain()) == (model.inputs, model.explain())
    assert_same([loaded(x[:rows]) for rows in (1, 9)], [model(x[:rows]) for rows in (1, 9)])
    with pytest.raises(tw.Error, match=r"x of .* 1.*9"):
        loaded(x)


def test_types_that_numpy_lacks_survive():
    x = X.astype(ml_dtypes.bfloat16)
    model = pickle.loads(pickle.dumps(tw.compile(lambda x: (x + x, x > 2), inputs=(x,))))
    assert_same(model(x), (x + x, x > 2))


def test_a_loaded_model_outlives_its_file(net, saved):
    loaded = tw.load(saved)
    tw.compile(lambda x: x + 1, inputs=(X,)).save(saved)
    assert_same(loaded(IDS, IMAGE), net(IDS, IMAGE))
    saved.unlink()
    assert_same(pickle.loads(pickle.dumps(loaded))(IDS, IMAGE), net(IDS, IMAGE))
    assert copy.deepcopy(loaded) is loaded


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_receive_a_model(net, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert_same(pool.submit(net, IDS, IMAGE).result(), net(IDS, IMAGE))


def test_a_file_that_is_cut_short_or_changed_is_refused(saved):
    whole = saved.read_bytes()

    def flipped(place):
        return whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]

    cases = [
        *((whole[:length], "truncated") for length in (0, 5, 40, 300, len(whole) - 1)),
        *((flipped(place), "damaged") for place in (8, 20, 41, 100, len(whole) // 2, len(whole) - 1)),
        (whole + b"\n", "damaged"),
        (whole[:8] + struct.pack("<Q", model_file.FORMAT + 1) + whole[16:], "newer format.*upgrade"),
        (pickle.dumps("a model"), "not a saved Tilewright model"),
    ]
    for content, cause in cases:
        saved.write_bytes(content)
        with pytest.raises(tw.Error, match=f"net.tw .*{cause}"):
            tw.load(saved)
    for path, cause in ((saved.parent, "not a file"), (saved.parent / "other.tw", "No such file"), (3, "by its path")):
        with pytest.raises(tw.Error, match=cause):
            tw.load(path)


def test_a_failed_save_leaves_the_old_file(net, saved, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    before = saved.stat().st_ino
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(tw.Error, match="No space left"):
        net.save(saved)
    assert [each.stat().st_ino for each in saved.parent.iterdir()] == [before]


def test_a_processor_that_cannot_run_the_code_is_refused(tmp_path):
    host = host_target()
    on_linux = [each for each in map(parse_target, TARGET_NAMES) if "linux" in each.triple]
    richest = max((each for each in on_linux if each.triple == host.triple), key=lambda each: len(each.features))
    foreign = next(each for each in on_linux if each.triple != host.triple)
    lacking = [name for name in host.architecture.features if name in richest.features - host.features]
    for target, cause in ((foreign, "this machine runs"), (richest, lacking and f"lacks {', '.join(lacking)};")):
        path = tw.compile(lambda x: x + 1, inputs=(X,), target=target.name).save(tmp_path / "m.tw")
        if cause:
            with pytest.raises(tw.Error, match=f"{target.name}.*{cause}"):
                tw.load(path)
        else:
            assert_same(tw.load(path)(X), X + 1)


def test_a_model_for_another_system_is_not_saved(tmp_path):
    for target in ("aarch64-apple-m1", "cuda-sm_90"):
        with pytest.raises(tw.Error, match="only a model for Linux"):
            tw.compile(lambda x: x + 1, inputs=(X,), target=target).save(tmp_path / "m.tw")
    assert not (tmp_path / "m.tw").exists()


@pytest.mark.thorough
def test_the_command_line_saves_a_model_with_open_sizes(net, tmp_path):
    onnx.save(small_network(), tmp_path / "net.onnx")
    flags = ("--emit", "model", "--threads", 1, "-o", tmp_path / "net-v1.2")
    assert cli("compile", tmp_path / "net.onnx", *flags).stdout == f"{tmp_path / 'net-v1.2.tw'}\n"
    for result, wanted in zip(tw.load(tmp_path / "net-v1.2.tw")(IDS[:, :3], IMAGE), net(IDS, IMAGE), strict=True):
        np.testing.assert_allclose(result, wanted[:, : result.shape[1]], atol=1e-5)


def test_what_cannot_be_one_saved_model_is_refused(tmp_path):
    for source, options, cause in (
        ("matmul:4x4x4", {}, "only a model"),
        (small_network(), {"target": ["x86_64-v3", "x86_64-v4"]}, "one target"),
        (small_network(), {"shapes": {"ids": "1x7:f32"}}, "takes ids as int64, not f32"),
        (small_network(), {"shapes": {"tokens": "7:f32"}}, "has no type"),
        (small_network(), {"shapes": {"ids": "1x7:long"}}, "type 'long'; the types are"),
    ):
        with pytest.raises(tw.Error, match=cause):
            tw.export(source, tmp_path / "net", emit="model", **options)
