"""Attention as one kernel on the tensor cores."""

import random

import numpy as np
import pytest
from emulated_gpu import emulated_fault

from tilewright.backends.cuda import CudaBackend
from tilewright.backends.truncation import gpu_expectation
from tilewright.ir import reference
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec
from tilewright.targets.lookup import resolve_target

BACKEND, HOPPER = CudaBackend(), resolve_target("cuda-sm_90")


@pytest.fixture(autouse=True)
def _compiler(tool):
    tool("cc")


@pytest.mark.parametrize(
    "spec",
    [
        "attention:2x2x70x64:bf16:causal",
        "attention:1x6x19x40:keys=150:group=3:f16:bshd:mask",
        "attention:2x4x1x32:keys=200:group=4:bf16:past",
        "attention:1x2x45x20:keys=33:causal",
        "attention:1x2x33x7:keys=40:scale=-0.5:mask=1x2x1x40",
        "attention:1x2x50x48:bf16:causal:fast",
        "attention:1x1x40x24:keys=90:fast",
        "attention:1x1x16x144:keys=1500:bf16",
    ],
)
def test_it_agrees_with_the_reference(spec):
    """Without `fast`, that is within the same bound as on a CPU."""
    workload = parse_spec(spec)
    space = BACKEND.space(workload, HOPPER, 1)
    bound = gpu_expectation if workload.fast else reference.expectation
    assert emulated_fault(workload, space.sample(random.Random(spec)), HOPPER, bound=bound) is None


def test_it_is_one_launch_with_no_workspace():
    workload = parse_spec("attention:1x32x32768x128:group=8:bf16:causal")
    _, artifact = BACKEND.source(workload, BACKEND.space(workload, HOPPER, 1).default, HOPPER)
    assert (len(artifact.launches), artifact.workspace_bytes) == (1, 0)


def test_hidden_keys_and_the_lowest_mask_do_no_harm(monkeypatch):
    workload = parse_spec("attention:2x2x3x16:keys=70:past:mask")
    inputs = sample_inputs(workload) | {"past": np.array([0, 37])}
    for sequence, past in enumerate(inputs["past"]):
        inputs["k"][sequence, :, past + 3 :] = inputs["v"][sequence, :, past + 3 :] = np.nan
    inputs["mask"][1] = np.finfo("f").min
    inputs["mask"][2, :2] = -np.inf
    assert np.isfinite(reference.reference(workload, inputs)).all()
    monkeypatch.setattr("tilewright.backends.verify.sample_inputs", lambda _: inputs)
    schedule = BACKEND.space(workload, HOPPER, 1).default
    assert emulated_fault(workload, schedule, HOPPER) is None


def test_three_steps_remain_for_stored_schedules_for_f64_and_as_the_older_kernel():
    workload, double = parse_spec("attention:1x2x20x16:causal"), parse_spec("attention:1x2x20x16:f64")
    space = BACKEND.space(workload, HOPPER, 1)
    (older,) = BACKEND.fallbacks(workload, space.default, HOPPER)
    assert space.read(older.knobs()) == older and len(space.plan(older).steps) == 3
    assert emulated_fault(workload, older, HOPPER) is None
    assert emulated_fault(double, BACKEND.space(double, HOPPER, 1).default, HOPPER) is None


@pytest.mark.parametrize("options", ["bf16:past", "mask", "f16:causal"])
def test_few_queries_on_a_long_cache_split_their_keys(options):
    workload = parse_spec(f"attention:1x4x2x24:keys=1100:group=2:{options}")
    schedule = BACKEND.space(workload, HOPPER, 1).default
    assert schedule.split_keys == 8
    assert emulated_fault(workload, schedule, HOPPER) is None


def test_f16_keeps_the_weights_that_one_dominant_key_makes_tiny(monkeypatch):
    workload = parse_spec("attention:1x1x4x16:keys=100:f16")
    q, k, v = (np.zeros(each.shape, np.float16) for each in workload.inputs)
    q[..., 0], k[0, 0, 0, 0], v[0, 0, 1:] = 4, 12, 1
    monkeypatch.setattr("tilewright.backends.verify.sample_inputs", lambda _: {"q": q, "k": k, "v": v})
    assert emulated_fault(workload, BACKEND.space(workload, HOPPER, 1).default, HOPPER) is None
