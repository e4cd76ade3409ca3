"""One kernel serves every size in a range."""

import random
from dataclasses import replace

import pytest
from helpers import RUNNABLE, seeds, with_tiny_caches

from tilewright.backends.registry import backend_for, device_for, space_for
from tilewright.backends.verify import Verifier
from tilewright.ir.errors import ScheduleError
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.targets.catalog import parse_target
from tilewright.targets.host import host_target

LOOPS = [
    "scatter:1..3x2x0..x20:count=1..9:capacity=1..",
    "argsort:1..x1..",
    "argsort:2x3..:count=1..3:type=int64",
    "softmax:1..x1..",
    "layernorm:1..512x40:residual",
    "layernorm:3x1..300",
    "embedding:1..x5x40:bits=4:group=16:zeros=uint8:format=4x4xuint8",
    "loops:s0x40:s0=1..:x=f32[s0,40]:y=f32[40]:out=x[i,j]*y[j]",
    "loops:s0xs1:s0=1..:s1=1..:x=f32[s1,s0]:out=x[j,i]",
    "loops:s0:s0=1..:s1=0..:x=f32[s0,s1]:out=sum(x[i,r],r=s1)",
    "loops:s0:s0=1..:s1=1..:x=f32[s1,s0]:out=max(x[r,i],r=s1)",
    "loops:s0x8:s0=1..:x=f32[50,8]:at=int64[s0]:out=x[at[i],j]",
    "loops:s0:s0=1..:x=f32[50]:at=int64[s0]:out=x[at[i]]",
    "loops:3xs0+s1:s0=0..:s1=1..:x=f32[3,s0]:y=f32[3,s1]:out=where(j<s0,x[i,j],y[i,j-s0])",
    "loops:s0:s0=1..:x=f32[2*s0]:out=pad(x[2*i-1],1)+x[2*i+2]",
    "loops:s0xs0:s0=1..:x=int8[s0]:out=where(j<=i,f32(x[j])/f32(s0),0)",
    "conv2d:1..3x8x1..x1..:filters=8:kernel=3:pad=1:groups=8:stride=2",
    "conv2d:1..3x8x6x6:filters=8:kernel=3:pad=1:groups=8:nhwc:const",
]
PRODUCTS = [
    "matmul:1..512x80x40:const:bias:relu",
    "matmul:1..x3x70:tb",
    "matmul:1..x1..x24:tb:batch=2:residual",
    "matmul:1..x20x0..:bias",
    "matmul:1..x1..x1..:ta:f64",
    "matmul:5x33x17:batch=1..9",
    "matmul:1..x40x70:uint8:weights=int8:const:bias=f32:epilogue=uint8(round(f32(sum)*bias))",
    "matmul:1..x1..x1..:int8",
    "matmul:1..x48x96:bf16:const:bias:gelu",
    "matmul:1..x40x64:bits=4:group=32:scales=bf16:block=32:const:gelu",
    "matmul:1..x40x64:weights=bf16:const",
    "conv2d:1..3x8x6x6:filters=24:kernel=3:pad=1:nhwc:const",
    "conv2d:1..3x4x1..x1..:filters=24:kernel=3:pad=1:stride=2:nhwc:const:bias",
    "conv2d:1..3x32x12x12:filters=32:kernel=3:pad=1:nhwc:const:residual:fast",
    "matmul:1..x20x8:const:fast:blas",
    "conv2d:2x8x1..x5:filters=6:kernel=1",
    "matmul:1..x40x70:bits=4:group=32:block=32:residual",
    "matmul:1..x24x40:bits=8:zeros=uint8",
    "conv2d:1..3x8x1..x6:filters=24:kernel=3:pad=1:weights=bf16:nhwc:const",
]
ATTENTIONS = [
    "attention:1..3x2x1..x20:bshd",
    "attention:1x4xs0x16:s0=1..:s1=1..:keys=s1:group=2:mask=1x1xs0xs1",
    "attention:2x6x1x40:s0=1..:keys=s0:group=3:mask=2x6x1xs0",
    "attention:2x2x1..20x8:keys=150:past:bf16",
    "attention:1x2x1..30x8:keys=1..:causal:f64",
]


def check(workload, cover, target, rng, host=None, calls=5):
    artifact, device = backend_for(target).compile(workload, cover, target, host), device_for(host or target)
    executable = device.load(artifact)
    for call in range(calls):
        sizes = [rng.choice([rng.randint(1, 9), rng.randint(10, 40), rng.randint(60, 140)]) for _ in workload.symbols]
        values = {x.name: min(x.high, size) if call else x.low for x, size in zip(workload.symbols, sizes, strict=True)}
        fault = Verifier(workload.at(values), device).check(artifact.at(values), executable)
        assert not fault, f"{workload} at {values} on {target} with {cover}: {fault}"


@pytest.mark.parametrize("spec", LOOPS + PRODUCTS + ATTENTIONS)
def test_the_default_is_right_at_every_size(spec):
    workload, target = parse_spec(spec), host_target()
    check(workload, space_for(Key(workload, Setting(target, 3))).default, target, random.Random(spec))


@pytest.mark.thorough
@seeds(8)
def test_any_schedule_that_stretches_is_right_at_every_size(seed):
    rng = random.Random(seed)
    workload = parse_spec(rng.choice((LOOPS, PRODUCTS, ATTENTIONS)[seed % 3]))
    setting = Setting(with_tiny_caches(rng.choice(RUNNABLE)), rng.choice([1, 2, 4]))
    whole = space_for(Key(workload, setting))
    menu = whole.menu
    space = space_for(Key(menu.fixed(rng.choice([3, 50, 200]), ""), setting))
    covers = (menu.alone(space.sample(rng)) for _ in range(50))
    check(workload, next(filter(None, covers), whole.default), setting.target, rng)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["x86_64-sapphirerapids", "aarch64-neoverse-v1"])
def test_matrix_instructions_take_any_rows(name):
    """They run by their portable meaning where this processor lacks them."""
    workload, target = parse_spec("matmul:2..x40x128:int8:const:bias"), parse_target(name)
    check(workload, space_for(Key(workload, Setting(target, 2))).default, target, random.Random(0), host_target())


def test_pieces_must_agree_on_one_packed_copy():
    space = space_for(Key(parse_spec("matmul:1..512x256x64:const"), Setting(host_target(), 1)))
    cover = space.default
    assert space.read(cover.knobs()) == cover
    first = cover.pieces[-1]
    narrow = replace(first.schedule, tile_n=first.schedule.lanes)
    with pytest.raises(ScheduleError, match="own copy"):
        space.plan(replace(cover, format="", pieces=(replace(first, up_to=8, schedule=narrow), first)))
