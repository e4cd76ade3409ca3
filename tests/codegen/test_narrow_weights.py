import random
from dataclasses import replace

import workloads
from helpers import RUNNABLE, seeds, with_tiny_caches

from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.verify import Verifier
from tilewright.ir.dtypes import BF16, F16, F32, UINT8
from tilewright.ir.grouped import GroupedMatmul
from tilewright.ir.spec import parse_spec
from tilewright.ir.weight_format import Groups, WeightFormat
from tilewright.targets.catalog import parse_target
from tilewright.targets.host import host_target

BACKEND = CpuBackend()
TARGETS = [*RUNNABLE, *map(parse_target, ("x86_64-znver4", "aarch64-neoverse-v1", "aarch64-generic"))]


def random_grouped(rng):
    size = rng.choice([0, 16, 32, 32, 48, 64, 128, 256, 512])
    groups = Groups(
        rng.choice([2, 4, 4, 8, 8]), size, rng.choice([F32, F16, BF16]), rng.choice([None, None, UINT8, F32])
    )
    block = rng.choice([0, 0, *(each for each in (16, 32, 48, 64, 256) if size % each == 0)])
    sizes = (
        rng.choice([1, rng.randint(2, 20)]),
        rng.randint(1, 90),
        rng.choice([rng.randint(1, 70), rng.randint(500, 700)]),
    )
    panels = WeightFormat.of_codes(groups, rng.choice([4, 16, 48, 64])) if rng.random() < 0.4 else None
    epilogue = {"bias": rng.random() < 0.5, "activation": rng.choice([None, "relu"])}
    return GroupedMatmul(*sizes, groups, block, weight_format=panels, **epilogue)


def check(workload, target, schedule):
    host = host_target()
    artifact = BACKEND.compile(workload, schedule, target, None if host.can_run(target) else host)
    assert Verifier(workload, CpuDevice(host)).check(artifact) is None, f"{workload} {target} {schedule!r}"


@seeds(7)
def test_random_schedules_of_weights_by_group(seed):
    rng, target = random.Random(seed), with_tiny_caches(TARGETS[seed % len(TARGETS)])
    workload = random_grouped(rng)
    assert parse_spec(str(workload)) == workload
    check(workload, target, BACKEND.space(workload, target, 1 + seed % 2).sample(rng))


@seeds(4)
def test_random_schedules_of_half_weights_under_f32(seed):
    rng, target = random.Random(seed), with_tiny_caches(TARGETS[seed % len(TARGETS)])
    workload = workloads.matmul(rng, ("f32",)) if seed % 2 else workloads.conv2d(rng)
    workload = replace(workload.bare, dtype=F32, weight_dtype=rng.choice([BF16, BF16, F16]), const=True, bias=True)
    check(workload, target, BACKEND.space(workload, target, 1 + seed // 2 % 2).sample(rng))
