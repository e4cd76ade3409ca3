"""Sums of 16 bits stay exact: the weights that could saturate them are added apart."""

import itertools
import random

import numpy as np
import pytest
from helpers import seeds, with_tiny_caches

import tilewright as tw
from tilewright.backends import verify
from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.compiler.passes.shorten_sums import shorten_sums
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.samples import sample_inputs
from tilewright.ir.short_sums import LIMIT, RUNS, find_outliers
from tilewright.ir.spec import parse_spec
from tilewright.targets.catalog import parse_target
from tilewright.targets.host import host_target

BACKEND = CpuBackend()
SHAPES = [
    "matmul:9x37x530:uint8:weights=int8",
    "conv2d:2x32x5x6:filters=38:groups=2:kernel=3:pad=1:fill:nhwc:uint8:weights=int8",
    "matmul:7x20x1100:batch=2:tb:int8",
    "conv2d:1x7x9x9:filters=19:kernel=3x4:stride=2:int8",
]


@pytest.mark.parametrize("run", RUNS)
def test_the_outliers_are_the_fewest_without_which_no_run_saturates(run):
    words = np.random.default_rng(run).normal(0, 200 / run, (3, 9, 4)).clip(-128, 127).astype(np.int8)
    words[0, :4] = -128
    kept, steps = words.astype(int), run // 2
    kept[find_outliers(words, run)] = 0
    for line, first, half, sign in itertools.product(range(3), range(0, 9, steps), (0, 2), (1, -1)):
        before, after = (
            np.maximum(sign * x[line, first : first + steps, half : half + 2].astype(int), 0) for x in (words, kept)
        )
        assert after.sum() <= LIMIT
        assert np.count_nonzero(after) == np.count_nonzero(np.cumsum(np.sort(before[before > 0])) <= LIMIT)


@seeds(4)
def test_the_largest_data_never_saturates_a_sum(monkeypatch, seed):
    rng, run = random.Random(seed), (8, 4, 8, 2)[seed % 4]
    workload = parse_spec(f"{SHAPES[seed % len(SHAPES)]}:const:short_sums={run}")
    target = parse_target(rng.choice(["x86_64-skylake-avx512", "x86_64-znver3", "x86_64-v2"]))
    space = BACKEND.space(workload, with_tiny_caches(target), 2)
    schedule = next(x for x in (space.sample(rng) for _ in range(200)) if x.instruction.startswith("pmaddubsw"))
    artifact = BACKEND.compile(workload, schedule, target, None if host_target().can_run(target) else host_target())
    inputs, (data, weights) = sample_inputs(workload), (each.name for each in workload.inputs[:2])
    largest = np.full_like(inputs[data], workload.dtype.limits[1])
    is_small = np.abs(inputs[weights].astype(int)) <= LIMIT // run
    at_limit = [{data: largest, weights: np.where(is_small, x // run, inputs[weights])} for x in (LIMIT, -LIMIT)]
    for changed in ({}, *at_limit):
        monkeypatch.setattr(verify, "sample_inputs", lambda _, changed=changed: inputs | changed)
        assert verify.Verifier(workload, CpuDevice(host_target())).check(artifact) is None, f"{target} {schedule}"


def test_weights_that_are_too_large_are_refused():
    workload, target = parse_spec("matmul:8x16x64:int8:const:short_sums=4"), parse_target("x86_64-znver3")
    space = BACKEND.space(workload, target, 1)
    (packing,) = space.plan(space.default).packings(workload.operands).values()
    with pytest.raises(tw.Error, match="too large for short_sums=4"):
        packing.apply(np.full((64, 16), 100, np.int8))


@pytest.mark.parametrize(("spreads", "run"), [((5,), 8), ((16,), 4), ((32,), 2), ((80,), 0), ((5, 32), 2)])
def test_a_model_gets_the_longest_runs_that_pay_for_all_layers_of_a_shape(spreads, run):
    workload, rng = parse_spec("matmul:4x64x256:uint8:weights=int8:const"), np.random.default_rng(0)
    x = Tensor.input((4, 256), workload.dtype)
    weights = [rng.normal(0, spread, 256 * 64).clip(-128, 127).astype(np.int8) for spread in spreads]
    outputs = {str(i): Tensor(Node.of(workload, x.node, Node.constant(w)), (4, 64)) for i, w in enumerate(weights)}
    assert {node.workload.short_sums for node in shorten_sums(Graph({"x": x}, outputs)).steps} == {run}
