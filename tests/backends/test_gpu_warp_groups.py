"""Products with `wgmma` and tensor maps, under an emulation that was written apart from the generator."""

import random
import re

import pytest
from emulated_gpu import emulated_fault
from ptxas import assert_no_waste

import tilewright as tw
from tilewright.backends import DeviceError
from tilewright.backends.cuda import CudaBackend
from tilewright.ir.spec import parse_spec
from tilewright.targets.lookup import resolve_target

BACKEND, HOPPER = CudaBackend(), resolve_target("cuda-sm_90")


@pytest.fixture(autouse=True)
def _tools(tool, library):
    tool("cc"), library("nvidia")


def scheduled(spec, seed=0, **wanted):
    workload, rng = parse_spec(spec), random.Random(seed)
    space = BACKEND.space(workload, HOPPER, 1)
    sampled = (space.sample(rng) for _ in range(5000))
    return workload, next(x for x in sampled if {"instruction": "wgmma", **wanted}.items() <= x.knobs().items())


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        ("matmul:200x72x328:bf16", {"swizzle": 128, "warp_groups": 2, "block_n": 128}),
        ("matmul:136x200x150:f16:ta:bias:relu", {"swizzle": 64, "block_n": 64}),
        ("matmul:150x41x200:bf16:tb:residual", {"swizzle": 32, "warp_m": 32}),
        ("matmul:70x50x1040:int8:tb", {"split_k": 2}),
        ("matmul:1x45x136:bf16:const", {}),
        ("matmul:72x40x96:batch=3:f16:ta", {"swizzle": 128}),
        ("conv2d:2x32x5x7:filters=40:kernel=1:nhwc:const:bf16", {}),
    ],
)
def test_every_layout_swizzle_and_type_is_right(spec, wanted):
    assert emulated_fault(*scheduled(spec, **wanted), HOPPER) is None


@pytest.mark.thorough
def test_random_schedules_are_right():
    rng = random.Random(0)
    for seed in range(12):
        sizes = "x".join(str(16 * rng.randint(1, 20)) for _ in range(3))
        options = rng.choice(["bf16", "f16:ta", "bf16:tb:bias", "f16:ta:tb:batch=2", "int8:const"])
        workload, schedule = scheduled(f"matmul:{sizes}:{options}", seed)
        assert emulated_fault(workload, schedule, HOPPER) is None, f"{workload} [{schedule}]"


@pytest.mark.parametrize(
    ("mistake", "replacement"),
    [
        (r'call i1 asm sideeffect "mbarrier\.try_wait.*', "and i1 1, 1"),
        (r'call void asm sideeffect "mbarrier\.arrive\.shared.*', ""),
        (r'call void asm sideeffect "wgmma\.commit.*', ""),
        (r'call void @"llvm\.nvvm\.barrier.*', ""),
        (r"wait_group\.sync\.aligned 1", "wait_group.sync.aligned 2"),
        (r"wait_group\.sync\.aligned 0", "wait_group.sync.aligned 1"),
    ],
)
@pytest.mark.thorough
def test_a_missing_barrier_or_wait_is_caught(mistake, replacement):
    workload, schedule = scheduled("matmul:64x32x320:bf16:tb", stages=2, block_k=32, split_k=1)

    def planted(source):
        source = re.sub(r'"\s+\(', '"(', source)
        assert re.search(mistake, source)
        return re.sub(mistake, replacement, source)

    try:
        assert "differ from the reference" in emulated_fault(workload, schedule, HOPPER, planted)
    except DeviceError as fault:
        assert re.search("barrier|wgmma|deadlock|phase", str(fault))


@pytest.mark.parametrize(
    "spec", ["matmul:8192x8192x8192:f16:tb", "matmul:197x3072x768:bf16:const:bias:gelu", "matmul:512x512x512:bf16:ta"]
)
def test_it_is_the_default_for_halves_and_wastes_nothing(spec):
    workload = parse_spec(spec)
    default = BACKEND.space(workload, HOPPER, 1).default
    assert default.instruction == "wgmma" and default.stages > 2
    assert_no_waste(BACKEND.compile(workload, default, HOPPER).code)
    assert [each.instruction for each in BACKEND.fallbacks(workload, default, HOPPER)] == ["mma", "fma"]


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:256x256x252:bf16",
        "matmul:256x256x256:int8",
        "conv2d:1x64x28x28:filters=64:kernel=3:pad=1:nhwc:const:bf16",
    ],
)
def test_what_no_tensor_map_describes_keeps_mma_and_runs_on_later_gpus(spec):
    workload = parse_spec(spec)
    space = BACKEND.space(workload, HOPPER, 1)
    assert b".target sm_90\n" in BACKEND.compile(workload, space.default, HOPPER).code
    with pytest.raises(tw.Error, match="does not multiply"):
        space.plan(scheduled("matmul:256x256x256:bf16")[1])


def test_a_schedule_of_the_first_release_keeps_its_meaning():
    workload = parse_spec("matmul:40x48x72:bf16")
    stored = BACKEND.space(workload, resolve_target("cuda-sm_80"), 1).default.knobs()
    del stored["warp_groups"], stored["swizzle"]
    assert emulated_fault(workload, BACKEND.space(workload, HOPPER, 1).read(stored), HOPPER) is None
