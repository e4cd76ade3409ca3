"""The error bound for tensor cores, against a simulation of their sums."""

import numpy as np
import pytest
from emulated_gpu import emulated_fault
from helpers import seeds

from tilewright.backends.cuda import CudaBackend
from tilewright.backends.truncation import gpu_expectation
from tilewright.ir.dtypes import BF16, F16
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec
from tilewright.targets.gpus import GPUS

# The bytes along k that are added at once, and the bits that are kept beyond an f32's while they are.
AMPERE, HOPPER = (16, 1), (32, 2)


def cut(values, scale, bits):
    """Truncate toward zero, keeping so many bits from the top of `scale`."""
    unit = np.ldexp(1.0, np.frexp(scale)[1] - bits)
    return np.trunc(values / unit) * unit


def tensor_core_product(a, b, hardware=AMPERE, keep=lambda sums: sums):
    group_bytes, extra_bits = hardware
    group, sums = group_bytes // a.itemsize, np.zeros((len(a), b.shape[1]))
    a, b = a.astype(float), b.astype(float)
    for k in range(0, len(b), group):
        terms = np.concatenate([sums[None], a.T[k : k + group, :, None] * b[k : k + group, None, :]])
        total = cut(terms, np.abs(terms).max(axis=0), 24 + extra_bits).sum(axis=0)
        sums = keep(cut(total, total, 24))
    return sums.astype(np.float32)


@seeds(1)
@pytest.mark.parametrize("hardware", [AMPERE, HOPPER])
@pytest.mark.parametrize("shape", ["32x32x64:f16", "16x16x4096:f16", "15x15x4096:fast", "6x6x16384:bf16"])
def test_truncated_sums_take_under_a_quarter_of_the_bound(shape, hardware, seed):
    """These are hundreds of results. The rest of the bound is for the rarer ones among millions."""
    workload = parse_spec(f"matmul:{shape}")
    inputs = sample_inputs(workload, seed)
    expected = gpu_expectation(workload, inputs)
    error = np.abs(tensor_core_product(inputs["a"], inputs["b"], hardware) - expected.value)
    assert (error < expected.error / 4).all()


@pytest.mark.thorough
def test_a_long_product_on_emulated_tensor_cores_needs_the_wider_bound(tool):
    tool("cc")
    workload, target = parse_spec("matmul:15x15x32768:fast:bias"), GPUS[0]
    space = CudaBackend().space(workload, target, 1)
    schedule = space.read(space.default.knobs() | {"split_k": 1})
    assert schedule.instruction == "mma"
    assert emulated_fault(workload, schedule, target) is None
    assert "differ from the reference" in emulated_fault(workload, schedule, target, bound=expectation)


@pytest.mark.parametrize("shape", ["8x8x512:bf16", "8x8x16384:f16", "8x8x8192:fast"])
def test_wrong_kernels_are_still_caught(shape):
    workload = parse_spec(f"matmul:{shape}")
    inputs = sample_inputs(workload)
    (a, b), expected = inputs.values(), gpu_expectation(workload, inputs)
    right, last_term = tensor_core_product(a, b), a[:, -1:].astype("f") * b[-1:].astype("f")
    assert agrees(right, expected).all()
    assert not agrees(right - last_term, expected).any()
    assert not agrees(right + last_term, expected).any()
    assert not agrees(right.astype(BF16.numpy).astype("f"), expected).all()
    summed_in_f16 = tensor_core_product(a, b, keep=lambda sums: sums.astype(F16.numpy).astype(float))
    assert not agrees(summed_in_f16, expected).all()


@pytest.mark.parametrize(
    "spec", ["matmul:4x4x4096", "matmul:4x4x4096:f64:fast", "matmul:4x4x4096:int8", "softmax:4x4096:bf16"]
)
def test_what_tensor_cores_do_not_truncate_keeps_the_bound_of_a_cpu(spec):
    workload = parse_spec(spec)
    inputs = sample_inputs(workload)
    assert np.array_equal(gpu_expectation(workload, inputs).error, expectation(workload, inputs).error)
