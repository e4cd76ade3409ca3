import random
import re
from dataclasses import replace

import numpy as np
import pytest
import workloads
from from_c import check_schedules
from helpers import RUNNABLE, fixed_key, seeds, with_tiny_caches

import tilewright as tw
from tilewright.backends import verify
from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.registry import space_for
from tilewright.backends.verify import Verifier
from tilewright.codegen.machine import emit_assembly
from tilewright.frontends.ops.grouped import round_weights, unpacked
from tilewright.ir.dtypes import BF16, F16, F32, UINT8
from tilewright.ir.grouped import GroupedMatmul
from tilewright.ir.samples import sample_inputs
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


@pytest.mark.thorough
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


def using(instruction, spec, name):
    key = fixed_key(spec, target=name)
    return key, next(each for each in space_for(key).starting_points() if each.instruction == instruction)


@pytest.mark.parametrize(("bits", "instruction"), [(2, "pmaddubsw"), (4, "pmaddubsw"), (8, "pmaddwd")])
def test_integer_sums_are_exact_at_their_extremes(monkeypatch, bits, instruction):
    key, schedule = using(instruction, f"matmul:2x16x256:bits={bits}:group=256:block=256", "x86_64-v3")
    inputs = sample_inputs(key.workload) | {"a": np.repeat(np.float32([[1], [-1]]), 256, axis=1)}
    inputs["b"][:] = 255
    monkeypatch.setattr(verify, "sample_inputs", lambda _: inputs)
    check(key.workload, key.setting.target, schedule)


def test_quantised_activations_keep_zeros_tiny_values_and_nans_to_their_own_rows():
    workload = parse_spec("matmul:5x16x40:bits=4:group=32:block=32")
    given = sample_inputs(workload)
    a = np.tile(given.pop("a")[0], (5, 1))
    a[1], a[2], a[3, 35], a[4, 0] = 0, a[2] * 2.0**-100, np.nan, np.inf
    out = tw.compile(str(workload), constants=given, threads=1)(a)
    assert (out[1] == 0).all() and np.isnan(out[3:]).all()
    np.testing.assert_allclose(out[2] * 2.0**100, out[0], rtol=1e-5)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 0)])
def test_rounded_weights_are_within_a_step_of_the_floats_whatever_their_size(bits, group):
    weights = np.random.default_rng(0).standard_normal((4, 70), np.float32) * np.float32([[1], [0], [1e-20], [1e20]])
    rounded = round_weights(weights, bits, group)
    codes, scales = (node.value.reshape(4, -1) for node in rounded.nodes)
    steps = np.repeat(scales.astype(float), rounded.groups.length(70), axis=1)[:, :70]
    errors = np.abs((unpacked(codes, bits)[:, :70] - 2.0 ** (bits - 1)) * steps - weights)
    assert (errors <= 1.5 * np.abs(steps)).all() and errors[0].mean() < 0.3 * np.abs(steps[0]).mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("bits=3", "2, 4 or 8 bits"),
        ("bits=4:group=24", "multiple of 16"),
        ("bits=4:group=32:block=64", "must divide the group"),
        ("bits=4:block=512", "up to 256"),
        ("bits=4:scales=int8", "scales must be f32, f16 or bf16"),
        ("bits=4:bf16", "needs f32 data"),
        ("bits=4:format=16xf32", "try format=16x4xuint8"),
    ],
)
def test_a_spec_that_cannot_be_is_refused_with_the_remedy(options, message):
    with pytest.raises(tw.Error, match=message):
        parse_spec(f"matmul:1x8x64:{options}")


def test_half_weights_stay_half_as_large_for_any_number_of_rows():
    for spec in ("matmul:1x96x64", "matmul:500x96x64", "conv2d:1x16x20x20:filters=96:kernel=2:nhwc"):
        key = fixed_key(f"{spec}:weights=bf16:const")
        space = space_for(key)
        (packing,) = space.plan(space.default).packings(key.workload.operands).values()
        assert packing.nbytes == 96 * 64 * 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "pattern"),
    [("x86_64-znver3", r"vpmaddubsw\s.*%ymm"), ("x86_64-znver4", r"vpdpbusd\s.*%zmm"), ("aarch64-neoverse-n1", "sdot")],
)
def test_one_row_uses_the_integer_instruction_and_prefetches_its_weights(name, pattern):
    key = fixed_key("matmul:1x576x576:bits=4:group=32:block=32", target=name)
    target = key.setting.target
    text = emit_assembly([BACKEND.source(key.workload, space_for(key).default, target)], target)
    assert re.search(pattern, text) and re.search("prefetch|prfm", text)


@pytest.mark.thorough
def test_narrow_weights_run_as_arm_code(tool, tmp_path):
    cases = {
        "smmla": "5x12x72:bits=4:group=32:block=32:zeros=uint8",
        "sdot.lane": "3x12x72:bits=8:group=32:block=16:scales=f16:bias",
        "widen.lane": "1x12x40:bits=4:group=16",
    }
    scheduled = [using(name, f"matmul:{spec}", "aarch64-neoverse-v1") for name, spec in cases.items()]
    check_schedules(tool, tmp_path, scheduled, "max")
