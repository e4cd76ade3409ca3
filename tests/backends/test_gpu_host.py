"""The host's side of the CUDA backend: the real cuda-bindings, over a stand-in driver."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from emulated_gpu import stand_in_environment
from helpers import ROOT, cli, python

import tilewright as tw
from tilewright.backends import conformance
from tilewright.backends.cuda import best_target
from tilewright.backends.registry import runs_here
from tilewright.targets.gpus import GPUS

PRELUDE = """
import numpy as np, pytest, tilewright as tw
from stand_in_driver import state
rng, gpu = np.random.default_rng(0), "cuda-sm_90"
x, w = rng.standard_normal((20, 24), "f"), rng.standard_normal((24, 24), "f")
def close(a, b): np.testing.assert_allclose(np.asarray(a), b, atol=1e-3, rtol=1e-4)
"""


@pytest.fixture
def driver(tmp_path, tool, library):
    """The environment of a process that has the stand-in."""
    tool("cc"), library("cuda.bindings")
    return stand_in_environment(tmp_path)


def test_a_kernel_takes_host_arrays_and_device_arrays(driver):
    script = """
from concurrent.futures import ThreadPoolExecutor
kernel = tw.compile("matmul:20x24x24:const", constants={"b": w}, target=gpu)
assert isinstance(kernel, tw.Kernel) and kernel.origin == "default" and kernel.code_hash in kernel.explain()
close(kernel(np.asfortranarray(x)), x @ w)

class Pinned(np.ndarray):
    def __dlpack_device__(self): return 3, 0
close(kernel(x.view(Pinned), out=np.empty_like(x).view(Pinned)), x @ w)
for y in ThreadPoolExecutor(3).map(kernel, [x] * 3): close(y, x @ w)

from tilewright.backends.registry import device_for
from tilewright.ir.spec import parse_spec
from tilewright.runtime.dlpack import DeviceArray
from tilewright.targets.gpus import GPUS
buffer = device_for(GPUS[-1]).allocate(x.nbytes)
buffer.write(x)
there, before = DeviceArray(buffer, parse_spec("matmul:20x24x24").output, (2, 0)), dict(state)
once = kernel(there)
assert kernel(once, out=there) is there
assert (state["to_device"], state["to_host"]) == (before["to_device"], before["to_host"])
close(there, x @ w @ w)
with pytest.raises(tw.Error, match="overlaps"): kernel(there, out=there)
with pytest.raises(tw.Error, match="shape"): tw.compile("softmax:24x20", target=gpu)(there)
with pytest.raises(tw.Error, match="dtype"): tw.compile("softmax:20x24:f64", target=gpu)(there)

from tilewright.ir.dtypes import DTYPES
from tilewright.ir.operand import Operand
from tilewright.runtime.dlpack import borrow
for operand in (Operand("x", shape, dtype) for dtype in DTYPES.values() for shape in [(), (3, 1, 2)]):
    assert borrow(DeviceArray(buffer, operand, (2, 0)), operand, (2, 0), 16).address == buffer.address

import gc, weakref
capsule, memory = once.__dlpack__(stream=1, max_version=(1, 0)), weakref.ref(once._buffer)
del once; gc.collect()
assert memory()
del capsule; gc.collect()
assert not memory()
"""
    python(PRELUDE + script, env=driver)


def test_another_librarys_array_is_read_in_place_or_refused(library):
    from tilewright.ir.spec import parse_spec
    from tilewright.runtime.dlpack import borrow

    torch, operand = library("torch"), parse_spec("matmul:4x6x6:bf16").inputs[0]
    library("cuda.core")
    memory, host, no_stream = torch.arange(40, dtype=torch.bfloat16), (1, 0), -1
    tensor = memory[8:32].reshape(4, 6)
    assert borrow(tensor, operand, host, no_stream).address == tensor.data_ptr()
    for refused in (tensor.reshape(6, 4).T, memory[1:25].reshape(4, 6), memory[:6].expand(4, 6)):
        with pytest.raises(tw.Error, match="row-major and aligned"):
            borrow(refused, operand, host, no_stream)
    with pytest.raises(tw.Error, match="lies on"):
        borrow(tensor, operand, (2, 0), no_stream)


def test_a_whole_model_runs_on_the_device(driver):
    script = """
def model(ids):
    h = np.tanh(tw.take(x, ids) @ w + 1)
    scores = np.exp((s := h @ h.T / 5) - s.max(-1, keepdims=True))
    h = scores / scores.sum(-1, keepdims=True) @ h
    return (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5), h.argmax(-1)
ids = np.arange(12)
compiled = tw.compile(model, inputs=[ids], target=gpu)
assert isinstance(compiled, tw.Model) and "attention" in compiled.explain() and len(compiled.outputs) == 2
for ours, theirs in zip(compiled(ids), model(ids), strict=True): close(ours, theirs)
before, calls = state["to_device"], state["calls"].copy()
compiled(ids)
assert state["to_device"] - before == ids.nbytes
made = state["calls"] - calls
assert made["cuGraphLaunch"] == 1 and not made["cuLaunchKernel"] and not made["cuMemAlloc"]
assert sum(row["share"] for row in compiled.profile(ids, rounds=1)) == pytest.approx(1)
with pytest.raises(tw.Error, match="outside the range"): compiled(ids + 15)
"""
    python(PRELUDE + script, env=driver)


@pytest.mark.thorough
def test_the_backend_conforms_and_gets_shared_memory_beyond_48_kib(driver):
    script = """
from tilewright.backends import conformance, cuda, verify
from tilewright.ir.spec import parse_spec
from tilewright.targets.gpus import GPUS
assert len(conformance.check(gpu, [*conformance.SPECS[2::7], "matmul:300x72x96:bf16:const"], samples=0)) == 4
backend, target, workload = cuda.CudaBackend(), GPUS[0], parse_spec("matmul:32x32x600:bf16")
space = backend.space(workload, target, 1)
artifact = backend.compile(workload, space.read(space.default.knobs() | {"block_k": 128, "stages": 5}), target)
assert artifact.launches[0].shared_bytes > 48 << 10
assert verify.Verifier(workload, backend.device(target)).check(artifact) is None
"""
    python(PRELUDE + script, env=driver)


@pytest.mark.thorough
def test_branches_get_streams_and_results_on_the_device_reuse_their_memory(driver):
    script = """
from tilewright.backends.registry import device_for
from tilewright.ir.spec import parse_spec
from tilewright.runtime.dlpack import DeviceArray
from tilewright.targets.gpus import GPUS
def model(x):
    a, b, c = np.tanh(x @ w) @ w.T, np.sort(w, 0)[:20] * x.sum(0), np.cos(x).cumsum(1)
    return np.tanh(a + b @ w / 50 + c)
compiled = tw.compile(model, inputs=[x], target=gpu)
buffer = device_for(GPUS[-1]).allocate(x.nbytes)
buffer.write(x)
there = DeviceArray(buffer, parse_spec("matmul:20x24x24").output, (2, 0))
close(kept := compiled(there), model(x))
assert len({each.lane for each in compiled._resident._placements}) > 1
y = kept
for turn in range(6):
    calls, given = state["calls"].copy(), np.asarray(y)
    close(y := compiled(y), model(given))
made = state["calls"] - calls
assert made["cuGraphLaunch"] == 1 and not {"cuMemAlloc", "cuMemFree", "cuStreamBeginCapture"} & set(made)
close(kept, model(x))
"""
    python(PRELUDE + script, env=driver)


@pytest.mark.thorough
def test_torch_compile_runs_on_the_callers_stream(driver, library):
    """The stand-in takes the host's memory for its own, so tensors on the CPU stand for those on a GPU."""
    library("torch")
    script = """
import torch
from tilewright._torch import backend
from tilewright.frontends.pytorch import gpu as devices
from tilewright.runtime.cuda import open_gpu
from tilewright.runtime.cuda_graphs import Graph
streams = [open_gpu().new_stream(open_gpu()) for _ in range(2)]
devices.gpu_of, devices.current_stream = lambda _: torch.device("cpu"), lambda _: int(streams[0])
class Layer(torch.nn.Linear):
    def forward(self, x): return torch.softmax(super().forward(x) + torch.arange(24, device=x.device) / 9, -1)
layer = Layer(24, 24).requires_grad_(False)
compiled = torch.compile(layer, backend=backend, options={"fallback": False})
for rows in (20, 20, 20, 7):
    given = torch.randn(rows * 24 + 1)[1:].view(rows, 24)
    result = compiled(given)
    assert not torch.allclose(result, layer(given), atol=1e-5), "the call waited for its result"
    open_gpu().call("cuStreamSynchronize", streams[0])
    close(result, layer(given).numpy())
    layer.weight.data *= 1.5
    streams.reverse()
other = torch.compile(Layer(24, 24).requires_grad_(False), backend=backend)
given = torch.randn(20, 24)
pending = [module(given) for module in (compiled, other, compiled, other)]
open_gpu().call("cuCtxSynchronize")
copies = state["calls"]["cuMemcpyDtoDAsync"]
kept = other(given)
assert state["calls"]["cuMemcpyDtoDAsync"] - copies <= 1, "weights were copied"
results = []
graph = Graph(open_gpu(), streams[0], lambda: results.append(compiled(given)))
given += 1
open_gpu().call("cuCtxSynchronize")
graph.launch(streams[0])
open_gpu().call("cuStreamSynchronize", streams[0])
close(results[0], layer(given).numpy())
with pytest.warns(UserWarning, match="leaves to PyTorch"):
    close(torch.compile(torch.linalg.inv, backend=backend)(torch.eye(3) * 2), np.eye(3) / 2)
"""
    python(PRELUDE + script, env=driver | {"STAND_IN_SHARES_MEMORY": "1"})


@pytest.mark.thorough
@pytest.mark.parametrize(("failure", "cause"), [("ERRS", "differ from the reference"), ("FAULTS", "ILLEGAL_ADDRESS")])
def test_a_kernel_that_fails_its_first_use_gives_way_to_an_older_one(driver, failure, cause):
    script = f"""
import ml_dtypes, os
from tilewright.compiler import first_use
a = rng.standard_normal((256, 256)).astype(ml_dtypes.bfloat16)
with pytest.warns(UserWarning, match="wgmma.*{cause}.*replaced by .mma"):
    kernel = tw.compile("matmul:256x256x256:bf16", target=gpu)
assert kernel.schedule["instruction"] == "mma" and "first-use check" in kernel.explain()
close(kernel(a, a), a.astype(float) @ a.astype(float))
first_use._settled.clear()
assert first_use._is_settled(kernel._choice)
os.environ["STAND_IN_CAPABILITY"] = "0"  # The child finds no GPU, which says nothing about the kernel.
with pytest.warns(UserWarning, match="could not be made.*NO_DEVICE"):
    assert tw.compile("matmul:256x256x512:f16", target=gpu).schedule["instruction"] == "wgmma"
"""
    python(PRELUDE + script, env=driver | {f"STAND_IN_{failure}": '"wgmma"', "TILEWRIGHT_FIRST_USE_CHECK": ""})


@pytest.mark.thorough
def test_a_faulting_candidate_costs_one_worker_and_not_the_campaign(driver, tmp_path):
    flags = ["--target", "cuda-sm_90", "--db", tmp_path / "t.db", "--format", "json"]
    result = cli("tune", "softmax:4x4", "--trials", 3, *flags, env=driver | {"STAND_IN_FAULTS": '"team": 2'})
    trials = tw.Database(tmp_path / "t.db").trials()
    assert sorted(trials["status"]) == ["crash", "ok", "ok"] and "ILLEGAL_ADDRESS" in result.stderr
    assert json.loads(result.stdout)[0]["schedule"]["team"] != 2


@pytest.mark.thorough
def test_cublas_is_given_the_same_product_and_no_timing_counts_the_launch_of_its_graph(driver):
    script = """
from stand_in_driver import GRAPH_LAUNCH_SECONDS
from tilewright.backends.cuda import CudaBackend
from tilewright.backends.registry import space_for
from tilewright.experiments.device_contest import device_contest
from helpers import key_of
for spec in ("matmul:5x12x7:batch=2:ta:bias:residual:relu", "matmul:6x4x8:int8:tb", "matmul:3x5x4:bf16"):
    key = key_of(spec, target=gpu)
    ours = CudaBackend().compile(key.workload, space_for(key).default, key.setting.target)
    outcome = device_contest(key, {"ours": ours}, 2)
    assert outcome.versions == {"cuBLAS": "13.1.2"} and len(outcome.samples["cuBLAS"]) == 2
    assert all(0 < seconds < GRAPH_LAUNCH_SECONDS / 100 for each in outcome.samples.values() for seconds in each)
assert state["clock"] > GRAPH_LAUNCH_SECONDS
assert not device_contest(key_of("matmul:3x5x7:int8", target=gpu), {}, 1).versions
"""
    python(PRELUDE + script, env=driver)


@pytest.mark.parametrize(("capability", "message"), [(0, "NO_DEVICE"), (86, "use --target cuda-sm_86")])
@pytest.mark.thorough
def test_a_driver_without_the_right_gpu_gets_a_clear_error(driver, capability, message):
    environment = driver | {"STAND_IN_CAPABILITY": str(capability)}
    assert message in cli("tune", "matmul:8x8x8", "--target", "cuda-sm_90", env=environment, status=2).stderr


def test_a_later_gpu_than_hopper_gets_no_warp_groups():
    gpus = (SimpleNamespace(capability=each, shared_bytes=227 << 10) for each in (90, 100))
    assert [best_target(each).name for each in gpus] == ["cuda-sm_90", "cuda-sm_89"]


@pytest.mark.thorough
def test_a_users_kernel_is_called_from_python(driver):
    script = f"""
import runpy
matmul = runpy.run_path({str(ROOT / "examples/kernels.py")!r})["matmul"]
kernel = tw.compile(matmul, inputs=(x, w), target=gpu)
close(kernel(x, w), x @ w)
assert kernel.workspace_bytes == 0
"""
    python(PRELUDE + script, env=driver)


def test_a_missing_gpu_gets_a_clear_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "import numpy as np, tilewright as tw\nk = tw.compile('softmax:2x2', target='cuda-sm_80')\n"
    printed = python(script + "try: k(np.ones((2, 2), 'f'))\nexcept tw.Error as error: print(error)")
    assert "cannot run code for cuda-sm_80" in printed


def test_every_kernel_family_runs_on_a_real_gpu():
    target = next(filter(runs_here, reversed(GPUS)), None) or pytest.skip("there is no GPU")
    assert len(conformance.check(target, samples=1)) == len(conformance.SPECS)
    assert np.allclose(tw.compile("softmax:3x4", target=target.name)(np.zeros((3, 4), "f")), 0.25)
