"""Contractions whose operands, sums and results differ in type."""

import random

import numpy as np
import pytest
from helpers import RUNNABLE, with_tiny_caches
from mixed import MIXTURES, Mixed

from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.ir.contraction import Types
from tilewright.ir.dtypes import DTYPES


def run(workload, schedule, target, arrays):
    artifact, device = CpuBackend().compile(workload, schedule, target), CpuDevice(target)
    given = [
        np.ascontiguousarray(artifact.prepare(x.name, each)) for x, each in zip(workload.inputs, arrays, strict=True)
    ]
    out, workspace = device.allocate(workload.output.nbytes, fenced=True), device.allocate(artifact.workspace_bytes)
    device.load(artifact)([*(each.ctypes.data for each in given), out.address, workspace.address])
    return out.read().view(workload.output.dtype.numpy).reshape(workload.output.shape)


@pytest.mark.parametrize("names", MIXTURES)
def test_each_of_the_four_types_is_honoured(names):
    """The values are whole numbers, so the sums are exact and the result is rounded once."""
    types, rng, values = Types(*map(DTYPES.get, names.split())), random.Random(names), np.random.default_rng(0)
    workload = Mixed(13, 37, 530, tb=rng.random() < 0.5, const=rng.random() < 0.5, types=types)
    assert workload.lower().types == types
    a, b, residual = (
        values.integers(
            *((-100, 100) if x.dtype.is_real or x.dtype.size > 1 else x.dtype.limits), x.shape, endpoint=True
        )
        for x in workload.inputs
    )
    expected = (a @ (b.T if workload.tb else b) + residual).astype(types.sum.numpy).astype(types.result.numpy)
    arrays = [each.astype(x.dtype.numpy) for x, each in zip(workload.inputs, (a, b, residual), strict=True)]
    for target in (RUNNABLE[0], RUNNABLE[-1]):
        space = CpuBackend().space(workload, with_tiny_caches(target), 2)
        sampled = [space.sample(rng) for _ in range(60)]
        in_blocks = next(each for each in sampled if space.plan(each).k.blocks > 1 and each.threads_k == 1)
        split = [each for each in sampled if each.threads_k > 1][:1]
        for schedule in (space.default, in_blocks, *split):
            np.testing.assert_array_equal(run(workload, schedule, target, arrays), expected, str(schedule))
