"""AMX. Where this processor lacks it, the same nests run by the instructions' portable meaning."""

import random
import re
from dataclasses import replace

import pytest
import workloads
from helpers import fixed_key, python, seeds, with_tiny_caches

from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.registry import space_for
from tilewright.backends.verify import Verifier
from tilewright.codegen.machine import emit_assembly
from tilewright.ir.spec import parse_spec
from tilewright.targets.catalog import parse_target
from tilewright.targets.host import host_target

XEON = parse_target("x86_64-sapphirerapids")
WINDOWS = [
    "conv2d:1x64x14x14:filters=40:kernel=3:pad=1:nhwc:const:bias:int8",
    "conv2d:2x32x7x7:filters=32:kernel=3:pad=1:residual:bf16",
    "conv2d:1x64x20x20:filters=32:kernel=1:stride=2:nhwc:bf16",
    "conv2d:1x3x20x32:filters=32:kernel=7:stride=2:pad=3:fill:planar:nhwc:uint8:weights=int8:const"
    ":bias=f32:epilogue=uint8(round(f32(sum)*bias))",
]


def with_tiles(workload, rng):
    """A target and a random schedule on tile registers, if the workload has any."""
    target = with_tiny_caches(XEON) if rng.random() < 0.5 else XEON
    space = CpuBackend().space(workload, target, rng.choice([1, 2]))
    return target, next((x for x in (space.sample(rng) for _ in range(40)) if x.instruction == "amx"), None)


@seeds(10)
def test_random_schedules_match_the_reference_in_registers_and_without_them(seed):
    rng, host = random.Random(seed), host_target()
    for _ in range(20):
        workload = parse_spec(WINDOWS[seed]) if seed < len(WINDOWS) else workloads.matmul(rng, ("bf16", "int8"))
        target, schedule = with_tiles(workload, rng)
        if schedule:
            break
    verifier = Verifier(workload, CpuDevice(host))
    for machine in {host, replace(host, extensions=frozenset())}:
        artifact = CpuBackend().compile(workload, schedule, target, machine)
        assert verifier.check(artifact) is None, f"{workload} {schedule!r} {machine.extensions}"


@pytest.mark.parametrize(("dtype", "name"), [("bf16", "tdpbf16ps"), ("int8", "tdpbssd")])
def test_a_large_product_has_nothing_but_tile_instructions_in_its_inner_loop(dtype, name):
    key = fixed_key(f"matmul:256x512x1024:{dtype}:const", target=XEON.name)
    text = emit_assembly([CpuBackend().source(key.workload, space_for(key).default, XEON)], XEON)
    (inner,) = [x for x in re.findall(r"^\.LBB\w+:\n((?:\t.*\n)+)", text, re.MULTILINE) if name in x]
    inner = inner[: inner.index("\tj")]
    assert (inner.count(name), inner.count("tileloadd")) == (4, 4) and "mm" not in inner.replace("tmm", "")


def test_the_name_of_a_target_does_not_depend_on_them_and_its_code_runs_without_them():
    without = replace(XEON, extensions=frozenset())
    assert without.name == XEON.name and without.can_run(XEON)
    workload = parse_spec("matmul:256x512x1024:bf16:const")
    defaults = [CpuBackend().space(workload, each, 1).default.instruction for each in (XEON, without)]
    assert defaults == ["amx", "dpbf16"]


@pytest.mark.skipif(not host_target().extensions, reason="this processor has no AMX")
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_kernel_asks_for_the_registers_and_does_without_if_it_is_refused(is_refused):
    """Linux refuses while a thread has a signal stack that is too small for them."""
    script = f"""
import ctypes, numpy as np, tilewright as tw
libc, stack, features = ctypes.CDLL(None), ctypes.create_string_buffer(4096), ctypes.c_uint64()
if {is_refused}:
    assert libc.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
a, b = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in [(70, 300), (300, 50)])
kernel = tw.compile("matmul:70x50x300:int8", threads=2)
assert kernel.schedule["instruction"] == "amx" and (kernel(a, b) == a.astype(int) @ b).all()
libc.syscall(158, 0x1022, ctypes.byref(features))
print(features.value >> 18 & 1)
"""
    assert int(python(script)) == (not is_refused)
