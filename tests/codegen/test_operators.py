"""Properties that hold for every operator, over random shapes and schedules."""

import random

import numpy as np
import pytest
import workloads
from from_c import check_schedules
from helpers import RUNNABLE, seeds, with_tiny_caches

import tilewright as tw
from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.registry import space_for
from tilewright.backends.verify import Verifier
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec
from tilewright.schedules.goal import Goal
from tilewright.schedules.key import Key, Setting
from tilewright.targets.catalog import parse_target

BACKEND = CpuBackend()


def check_at_random(workload, rng):
    target = rng.choice(RUNNABLE)
    space = BACKEND.space(workload, rng.choice([target, with_tiny_caches(target)]), rng.choice([1, 2, 3]))
    verifier = Verifier(workload, CpuDevice(target))
    assert parse_spec(str(workload)) == workload
    for schedule in (space.default, space.sample(rng)):
        assert space.decode(space.encode(schedule)) == schedule
        assert verifier.check(BACKEND.compile(workload, schedule, target)) is None, f"{workload} {target} {schedule!r}"


def run(spec, **inputs):
    constants = {x.name: inputs.pop(x.name) for x in parse_spec(spec).inputs if x.constant}
    return tw.compile(spec, constants=constants)(**inputs)


@seeds(5)
@pytest.mark.parametrize("family", ["matmul", "conv2d", "depthwise", "quantised", "rows", "attention"])
def test_random_schedules_of_random_shapes_match_the_reference(family, seed):
    rng = random.Random(seed)
    check_at_random(workloads.FAMILIES[family](rng), rng)


@pytest.mark.parametrize("number", range(workloads.NESTS))
def test_random_schedules_of_each_kind_of_loop_nest_match_the_reference(number):
    for rng in map(random.Random, range(number, 300, 100)):
        check_at_random(workloads.loops(rng, number), rng)


@pytest.mark.parametrize("family", workloads.FAMILIES)
@pytest.mark.thorough
def test_every_operator_runs_as_arm_code(tool, tmp_path, family):
    rng, setting = random.Random(family), Setting(with_tiny_caches(parse_target("aarch64-neoverse-v1")), 2)
    chosen = [workloads.loops(rng, n) for n in range(workloads.NESTS)] if family == "loops" else []
    keys = [Key(each, setting) for each in chosen or [workloads.FAMILIES[family](rng) for _ in range(6)]]
    check_schedules(tool, tmp_path, [(key, space_for(key).sample(rng)) for key in keys], "max")


@pytest.mark.parametrize("family", workloads.FAMILIES)
@pytest.mark.thorough
def test_every_point_of_every_space_is_legal_and_the_least_workspace_is_reached(family):
    rng = random.Random(family)
    for name in ("x86_64-generic", "x86_64-znver3", "x86_64-sapphirerapids", "aarch64-neoverse-v1") * 5:
        space = BACKEND.space(workloads.FAMILIES[family](rng), with_tiny_caches(parse_target(name)), rng.choice([1, 7]))
        sampled = space.sample(rng)
        needs = [space.plan(each).workspace_bytes for each in (space.default, sampled, *space.neighbours(sampled))]
        assert space.plan(space.within(Goal("memory")).default).workspace_bytes <= needs[0]


@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:1x1x1x1:filters=2:kernel=1",
        "conv2d:2x14x1x1:filters=2:kernel=1:groups=2:nhwc:const",
        "conv2d:1x3x2x2:filters=5:kernel=2:pad=5:nhwc:bias:int8",
        "conv2d:1x3x1x1:filters=3:groups=3:kernel=3:pad=7:stride=2",
        "conv2d:1x4x5x5:filters=8:groups=4:kernel=3:pad=0x0x1x1:stride=2:residual:relu",
        "conv2d:1x600x3x3:filters=5:kernel=3:pad=1:bias:gelu",
        "softmax:1x1",
        "layernorm:1x1",
        "attention:1x1x1x1:causal",
        "scatter:2x3x6x21:count=4:type=int8",
        "scatter:2x1x3x5:count=2:capacity=9:type=bf16",
        "scatter:1x2x6x19:count=30:combine=sum",
        "scatter:2x1x5x1:count=9:type=uint8:combine=max",
        "argsort:3x1",
        "argsort:3x37:count=9:type=int64",
        "argsort:2x999:count=7",
        "argsort:2x300:type=int64",
        "loops:1:out=f32(2)",
        "loops:4:x=f32[8]:out=max(pad(x[2*i+r],-inf),r=2)",
        "loops:8:x=f32[3,8]:z=f32[6,4096]:out=sum(x[r,i],r=3)/sum(max(z[s,t],t=4096),s=6)",
        "loops:1:x=f32[3,4]:out=sum(x[r+s,t],r=2,s=2,t=4)+sum(x[r+s,t],u=2,r=2,s=2,t=4)",
        "loops:4x64:x=f32[4,64]:out=(exp(x[i,j])>1)&max(exp(x[i,r])>1,r=64)",
        "loops:64:x=f32[1000,64]:out=prod(x[r,i],r=1000)",
        "loops:256:x=int8[256]:out=log(1+exp(f32(x[i])))",
        "loops:1:x=f32[8]:out=sum(where(r<=i,x[r],0),r=8)",
    ],
)
def test_corners_such_as_size_one_and_padding_larger_than_the_filter(spec):
    for seed in range(3):
        check_at_random(parse_spec(spec), random.Random(seed))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:1x3x9x9:filters=5:kernel=3:pad=1:const:bias",
        "conv2d:1x5x9x9:filters=5:kernel=3:pad=2:groups=5:nhwc:relu",
        "conv2d:1x3x9x9:filters=5:kernel=3:nhwc:bf16",
        "matmul:9x20x7:bf16:const",
        "softmax:9x37",
        "layernorm:9x37",
        "attention:1x2x21x8",
        "loops:9:x=f32[9,37]:out=max(x[i,r],r=37)+min(x[i,r],r=37)",
        "loops:5x37:x=f32[9,37]:out=max(pad(x[2*i+r-1,j],-inf),r=3)",
    ],
)
def test_nan_and_infinity_spread_as_in_numpy(spec, value):
    workload = parse_spec(spec)
    for operand in workload.inputs[:3]:
        inputs = sample_inputs(workload)
        inputs[operand.name].flat[[0, -1]] = value
        expected, result = expectation(workload, inputs).value, run(spec, **inputs)
        np.testing.assert_allclose(result, expected, atol=1e-4, err_msg=operand.name)


def test_attention_survives_masks_that_hide_whole_blocks_and_whole_rows():
    spec = "attention:1x1x40x8:keys=700:mask"
    inputs = sample_inputs(parse_spec(spec))
    inputs["mask"][:, :650], inputs["mask"][3], inputs["mask"][5, 660:] = -np.inf, -np.inf, np.finfo("f").min
    result = run(spec, **inputs)
    assert agrees(result, expectation(parse_spec(spec), inputs)).all()
    assert list(np.flatnonzero(np.isnan(result[0, 0]).any(axis=1))) == [3]


def test_no_window_and_no_score_matrix_is_ever_stored():
    image = 64 * 58 * 58 * 4
    assert tw.compile("conv2d:1x64x56x56:filters=64:kernel=3:pad=1:nhwc", threads=1).workspace_bytes < 1.5 * image
    assert tw.compile("attention:1x1x16384x64", threads=1).workspace_bytes < 200_000
    with pytest.raises(tw.Error, match="no schedule fits in 1,000 bytes of workspace; the least is"):
        tw.compile("conv2d:1x64x56x56:filters=64:kernel=3:pad=1:nhwc", max_workspace=1000)


def test_a_reduction_down_columns_is_computed_once_and_kept():
    assert tw.compile("loops:400x400:x=f32[400,400]:out=x[i,j]-max(x[r,j],r=400)").workspace_bytes == 400 * 4 + 64


def test_layernorm_keeps_its_accuracy_far_from_zero():
    x = (1000 + np.random.default_rng(0).standard_normal((4, 768))).astype("f")
    result = run("layernorm:4x768", x=x, scale=np.ones(768, "f"), bias=np.zeros(768, "f"))
    np.testing.assert_allclose(result.std(axis=1), 1, rtol=1e-4)


def test_a_gather_never_reads_outside_its_operand():
    at = np.array([0, 2, -1, 3, 2**62, -(2**63), 2**61])
    result = run("loops:7x20:x=f32[3,20]:at=int64[7]:out=pad(x[at[i],j],-1)", x=np.ones((3, 20), "f"), at=at)
    assert (result.T == [1, 1, -1, -1, -1, -1, -1]).all()


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_weights_are_widened(name):
    weights = np.arange(12).reshape(3, 4).astype(parse_spec(f"matmul:1x1x1:{name.replace('loat', '')}").dtype.numpy) / 8
    result = run("matmul:2x4x3:const", a=np.ones((2, 3), "f"), b=weights.astype(name))
    assert result.dtype == np.float32 and (result == [1.5, 1.875, 2.25, 2.625]).all()


@pytest.mark.thorough
def test_every_operator_is_tuned_stored_and_deployed(tmp_path):
    specs = [
        "conv2d:1x8x9x9:filters=16:kernel=3x3:pad=1:int8",
        "conv2d:1x16x9x9:filters=16:kernel=3x3:groups=16:nhwc",
        "layernorm:8x96",
        "attention:1x2x24x16:causal",
        "loops:24x40:x=f32[40,24]:out=x[j,i]",
    ]
    winners = tw.tune(specs, db=tmp_path / "t.db", trials=6, threads=1, quiet=True)
    assert set(tw.Database(tmp_path / "t.db").trials().status) == {"ok"}
    assert sorted(winner["workload"] for winner in winners) == sorted(specs)
    for winner in winners:
        assert (
            tw.compile(winner["workload"], db=tmp_path / "t.db", threads=1, strict=True).code_hash
            == winner["code_hash"]
        )
