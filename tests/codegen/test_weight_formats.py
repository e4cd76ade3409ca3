import random
from dataclasses import replace

import numpy as np
import pytest
import workloads
from helpers import RUNNABLE, fixed_key, fixed_space, seeds, with_tiny_caches

import tilewright as tw
from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.registry import space_for
from tilewright.backends.verify import Verifier
from tilewright.ir.spec import parse_spec
from tilewright.ir.weight_format import WeightFormat
from tilewright.schedules.contraction.product import word_format
from tilewright.targets.catalog import parse_target
from tilewright.targets.host import host_target

BACKEND = CpuBackend()


@seeds(12)
def test_random_schedules_read_random_formats(seed):
    rng, host = random.Random(seed), host_target()
    target = [*RUNNABLE, parse_target("aarch64-neoverse-v1")][seed % (len(RUNNABLE) + 1)]
    workload = workloads.matmul(rng, ("f32", "f64", "bf16", "int8")) if seed % 3 else workloads.conv2d(rng)
    if not workload.takes_format:
        workload = replace(workload, groups=1)
    types = workload.lower().types
    instruction = rng.choice([each[max(each)] for each in target.instructions(types).values()])
    panels = word_format(instruction, types, rng.choice([4, 12, 16, 48, 64]))
    workload = replace(workload, const=True, weight_format=panels)
    assert parse_spec(str(workload)) == workload
    space, verifier = (
        BACKEND.space(workload, with_tiny_caches(target), 1 + seed % 2),
        Verifier(workload, CpuDevice(host)),
    )
    for schedule in (space.default, space.sample(rng), space.sample(rng)):
        assert space.plan(schedule).weight_format == panels
        artifact = BACKEND.compile(workload, schedule, target, None if host.can_run(target) else host)
        assert verifier.check(artifact) is None, f"{workload} {target} {schedule!r}"


def test_kernels_of_any_height_and_tile_expect_the_same_packed_weights():
    packings, widths, rng = set(), set(), random.Random(0)
    for rows in (1, 4, 16, 200):
        key = fixed_key(f"matmul:{rows}x300x96:const:format=32xf32", target="x86_64-v4")
        space = space_for(key)
        for schedule in (space.default, *(space.sample(rng) for _ in range(10))):
            packings.add(space.plan(schedule).packings(key.workload.operands)["b"])
            widths.add(schedule.tile_n)
    assert len(packings) == 1 and min(widths) < 32 < max(widths)


def test_a_format_says_where_each_weight_lies():
    key = fixed_key("matmul:3x6x4:bf16:const:format=4x2xbf16")
    space, weights = space_for(key), np.arange(24).reshape(4, 6).astype(key.workload.dtype.numpy)
    packed = space.plan(space.default).packings(key.workload.operands)["b"].apply(weights).view(weights.dtype)
    first, second = packed.reshape(2, 2, 4, 2).astype(int).tolist()
    assert first == [[[0, 6], [1, 7], [2, 8], [3, 9]], [[12, 18], [13, 19], [14, 20], [15, 21]]]
    assert second == [[[4, 10], [5, 11], [0, 0], [0, 0]], [[16, 22], [17, 23], [0, 0], [0, 0]]]


def test_a_schedule_without_a_format_keeps_panels_as_wide_as_its_tile():
    space = fixed_space("matmul:64x96x96:const")
    schedule = replace(space.default, tile_m=4, tile_n=24, block_m=64, block_n=96)
    assert space.plan(schedule).weight_format == WeightFormat.parse("24xf32")
    with pytest.raises(tw.Error, match="does not fit the panels"):
        fixed_space("matmul:64x96x96:const:format=64xf32").plan(schedule)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("matmul:8x8x8:format=8xf32", "needs const"),
        ("matmul:8x8x8:const:fast:format=8xf32", "excludes fast"),
        ("matmul:8x8x8:const:blas:format=8xf32", "exclude each other"),
        ("matmul:8x8x8:const:format", "COLUMNSxTYPE"),
        ("matmul:8x8x8:const:format=6xf32", "multiple of 4"),
        ("matmul:8x8x8:const:format=8x2xbf16", "try format=8xf32"),
        ("matmul:8x8x8:int8:const:format=8x8xint8", "try format=8x4xint8"),
        ("conv2d:1x8x8x8:filters=8:kernel=3:groups=8:const:format=8xf32", "depthwise"),
    ],
)
def test_a_format_that_cannot_be_is_refused_with_the_remedy(spec, message):
    with pytest.raises(tw.Error, match=message):
        fixed_space(spec)


def test_a_model_holds_weights_once_for_products_of_different_heights():
    rng = np.random.default_rng(0)
    w, x, y = (rng.standard_normal(shape, np.float32) for shape in ((256, 320), (3, 256), (50, 256)))
    model = tw.compile(lambda x, y: (x @ w, y @ w), inputs=(x, y))
    assert [row["workload"].rpartition(":")[2] for row in model.kernels()] == ["format=64xf32"] * 2
    assert "constants: 320.0 KiB" in model.explain()
    for got, rows in zip(model(x, y), (x, y), strict=True):
        np.testing.assert_allclose(got, rows.astype(float) @ w, atol=1e-4)
