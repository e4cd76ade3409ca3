import random
import re

import numpy as np
import pytest
from emulated_gpu import emulated_fault
from helpers import cli, cli_json
from mixed import MIXTURES, Mixed
from ptxas import assemble, assert_no_waste
from workloads import FAMILIES, NESTS, loops, matmul

import tilewright as tw
from tilewright.backends.cuda import CudaBackend
from tilewright.codegen.gpu.ptx import find_libdevice
from tilewright.ir.contraction import Types
from tilewright.ir.dtypes import DTYPES
from tilewright.ir.evaluate import Estimate
from tilewright.ir.spec import parse_spec
from tilewright.schedules.gpu.product_plan import exceeded
from tilewright.targets.lookup import resolve_target

BACKEND, AMPERE, HOPPER = CudaBackend(), resolve_target("cuda-sm_80"), resolve_target("cuda-sm_90")


@pytest.fixture(autouse=True)
def _tools(tool, library):
    tool("cc"), library("nvidia")


def check(workload, rng, **wanted):
    space = BACKEND.space(workload, HOPPER, 1)
    sampled = (space.sample(rng) for _ in range(500))
    schedule = next(each for each in sampled if wanted.items() <= each.knobs().items())
    assert emulated_fault(workload, schedule, HOPPER) is None, f"{workload} [{schedule}]"


@pytest.mark.parametrize("family", ["matmul", "conv2d", "depthwise", "rows", "attention"])
def test_random_kernels_agree_with_the_reference(family):
    rng = random.Random(family)
    for _ in range(5):
        check(FAMILIES[family](rng) if family != "matmul" else matmul(rng, ("f32", "f32", "f64", "int8")), rng)


def test_every_kind_of_nest_agrees_with_the_reference():
    rng = random.Random(0)
    for number in range(NESTS):
        check(loops(rng, number), rng)


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        ("matmul:40x48x72:bf16:ta", {"layout_a": "line", "layout_b": "line"}),
        ("matmul:37x41x70:f16:tb:bias:relu", {"layout_a": "k", "layout_b": "k"}),
        ("matmul:33x20x300:int8:const", {"split_k": 2}),
        ("matmul:20x36x44:fast:residual", {}),
    ],
)
def test_the_tensor_cores_take_every_type(spec, wanted):
    check(parse_spec(spec), random.Random(0), instruction="mma", **wanted)


@pytest.mark.thorough
@pytest.mark.parametrize("names", MIXTURES)
def test_each_of_a_products_four_types_is_honoured(names):
    types = Types(*map(DTYPES.get, names.split()))

    def bound(workload, inputs):
        a, b, residual = (each.astype(float) for each in inputs.values())
        exact, magnitudes = a @ b + residual, np.abs(a) @ np.abs(b) + np.abs(residual)
        if not types.sum.is_real:
            return Estimate(exact.astype(np.int64).astype(types.result.numpy))
        return Estimate(exact, 16 * types.sum.epsilon * magnitudes + types.result.epsilon * np.abs(exact))

    workload = Mixed(13, 24, 130, types=types)
    space = BACKEND.space(workload, HOPPER, 1)
    for split in (1, 2):
        schedule = space.read(space.default.knobs() | {"split_k": split})
        assert emulated_fault(workload, schedule, HOPPER, bound=bound) is None


def test_f32_only_goes_to_the_tensor_cores_when_fast_allows_it():
    fast, exact = (BACKEND.space(parse_spec(f"matmul:512x512x512{x}"), HOPPER, 1) for x in (":fast", ""))
    assert (fast.default.instruction, exact.default.instruction) == ("mma", "fma")
    with pytest.raises(tw.Error, match="does not multiply"):
        exact.plan(fast.default)


@pytest.mark.parametrize(
    ("spec", "knobs", "call"),
    [
        ("matmul:64x64x128", {"split_k": 1}, "barrier"),
        ("matmul:64x64x128", {"split_k": 1}, "cp.async.wait"),
        ("matmul:64x64x256:bf16", {"split_k": 1}, "barrier"),
        ("matmul:64x64x256:bf16", {"split_k": 1}, "cp.async.commit"),
        ("attention:1x1x64x32:keys=100:bf16", {"block_queries": 64, "block_keys": 16}, "barrier"),
        ("attention:1x1x64x32:keys=100:bf16", {"block_keys": 16}, "cp.async.wait"),
        ("softmax:3x700", {"team": 128, "block": 128}, "barrier"),
    ],
)
def test_a_removed_barrier_or_wait_is_caught(spec, knobs, call):
    workload = parse_spec(spec)
    space = BACKEND.space(workload, AMPERE, 1)
    schedule = space.read(space.default.knobs() | knobs)
    assert emulated_fault(workload, schedule, HOPPER) is None
    removed = re.compile(rf'^ *call void @"llvm\.nvvm\.{call}.*$', re.MULTILINE)
    assert "differ from the reference" in emulated_fault(workload, schedule, HOPPER, lambda ir: removed.sub("", ir))


@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=str)
@pytest.mark.parametrize(
    ("spec", "instruction"),
    [
        ("matmul:4096x4096x4096", "fma.rn.f32"),
        ("matmul:4096x4096x4096:bf16", "mma.sync.aligned.m16n8k16|wgmma.mma_async.sync.aligned.m64n256k16"),
        ("matmul:1024x1024x1024:int8:tb", "mma.sync.aligned.m16n8k32|wgmma.mma_async"),
        ("matmul:1000x1001x999:f16", "mma.sync.aligned.m16n8k16"),
        ("attention:4x32x4096x128:group=4:bf16:causal:fast", "mma.sync.aligned.m16n8k16"),
        ("attention:8x8x1000x256:bf16:causal", "mma.sync.aligned.m16n8k16"),
        ("attention:1x12x128x64:mask", "mma.sync.aligned.m16n8k8"),
        ("matmul:197x3072x768:const:bias:gelu:fast", "mma.sync.aligned.m16n8k8"),
        ("conv2d:8x64x56x56:filters=64:kernel=3:pad=1:nhwc:const", "cp.async.cg"),
        ("layernorm:4096x768", "shfl.sync"),
    ],
)
@pytest.mark.thorough
def test_default_schedules_assemble_with_no_spills(target, spec, instruction):
    workload = parse_spec(spec)
    ptx = BACKEND.compile(workload, BACKEND.space(workload, target, 1).default, target).code
    assert instruction.split("|")[-(target is HOPPER)] in ptx.decode()
    assert_no_waste(ptx)


@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=str)
def test_sampled_schedules_assemble(target):
    rng = random.Random(target.name)
    for workload in [*(make(rng) for make in FAMILIES.values()), loops(rng, NESTS - 2)]:
        ptx = BACKEND.compile(workload, BACKEND.space(workload, target, 1).sample(rng), target).code
        assert "registers" in assemble(ptx)


@pytest.mark.parametrize("spec", ["matmul:4096x4096x4096:f64", "matmul:1x7x100001:int8", "matmul:999x888x7776:bf16"])
def test_the_space_only_offers_what_fits_the_gpu(spec):
    target, rng = HOPPER if "bf16" in spec else resolve_target("cuda-sm_86"), random.Random(0)
    space = BACKEND.space(parse_spec(spec), target, 1)
    for schedule in [*space.neighbours(space.default), *(space.sample(rng) for _ in range(60))]:
        assert not exceeded(space.plan(schedule).main, target)
    with pytest.raises(tw.Error, match=r"too many|warp groups"):
        space.read(space.default.knobs() | {"block_k": 256, "block_m": 512, "stages": 6})


@pytest.mark.parametrize(
    ("dtype", "formula", "wide_loads"),
    [
        ("int64", "shl(x[i],int64(n[i]))", 2),
        ("int64", "shr(x[i],int64(n[i]))", 2),
        ("uint64", "shr(x[i],n[i])", 2),
        ("uint32", "where(n[i]<32,shl(x[i],uint32(n[i])),0)", 1),
        ("uint16", "where(n[i]>15,0,shr(x[i],uint16(n[i])))", 1),
    ],
)
def test_a_shift_reads_all_64_bits_of_its_count(dtype, formula, wide_loads):
    """PTX shifts by a count of 32 bits. Loading no more than those would make a shift by 2**32 one by 0."""
    workload = parse_spec(f"loops:1:n=uint64[1]:x={dtype}[1]:out={formula}")
    ptx = BACKEND.compile(workload, BACKEND.space(workload, HOPPER, 1).default, HOPPER).code.decode()
    assert len(re.findall(r"ld\.global\S*64\s", ptx)) == wide_loads


def test_libdevice_is_taken_from_cuda_home_first(tmp_path, monkeypatch, library):
    library("nvidia")
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    installed, own = find_libdevice(), tmp_path / "nvvm/libdevice/libdevice.10.bc"
    assert installed.is_file()
    own.parent.mkdir(parents=True)
    own.symlink_to(installed)
    monkeypatch.delenv("CUDA_PATH")
    assert find_libdevice() == own


@pytest.mark.thorough
def test_ptx_and_predictions_need_no_gpu(tmp_path):
    flags = ["--target", "cuda-sm_90", "--db", tmp_path / "t.db"]
    (winner,) = cli_json("tune", "matmul:200x300x400", "--trials", 0, *flags)
    assert (winner["origin"], winner["threads"]) == ("predicted", 1)
    cli("compile", "matmul:200x300x400", "--emit", "asm", "-o", tmp_path / "layer", *flags)
    assert "registers" in assemble((tmp_path / "layer.ptx").read_bytes())
    assert "--emit asm" in cli("compile", "matmul:2x3x4", "-o", tmp_path / "layer", *flags, status=2).stderr
