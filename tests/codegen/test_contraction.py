import math
import random

import numpy as np
import pytest
from helpers import RUNNABLE, random_matmul, seeds, with_tiny_caches

import tilewright as tw
from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.verify import Verifier
from tilewright.ir.reference import reference
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec
from tilewright.schedules.contraction.schedule import Schedule
from tilewright.targets.host import host_target

BACKEND = CpuBackend()


def check(workload, target, schedules):
    verifier = Verifier(workload, CpuDevice(target))
    for schedule in schedules:
        assert verifier.check(BACKEND.compile(workload, schedule, target)) is None, f"{workload} {target} {schedule!r}"


@seeds(24)
def test_random_schedules_of_random_shapes_match_the_reference(seed):
    rng = random.Random(seed)
    workload, target = random_matmul(rng), RUNNABLE[seed % len(RUNNABLE)]
    space = BACKEND.space(workload, with_tiny_caches(target) if seed % 5 else target, rng.choice([1, 1, 2, 3, 4]))
    check(workload, target, [space.default, *(space.sample(rng) for _ in range(3))])


@pytest.mark.parametrize("spec", ["13x23x37:bias:gelu", "9x5x7:const", "21x19x531:tb:relu", "8x11x40:f64:batch=2"])
def test_paired_steps_handle_odd_depths_and_half_vectors(spec):
    workload, rng = parse_spec(f"matmul:{spec}"), random.Random(0)
    for packing, tile_n in (("block", 6), ("once" if workload.batch == 1 else "block", 4), ("block", 2)):
        lanes = 128 // workload.dtype.bits
        check(workload, host_target(), [Schedule("pairs-n", lanes, 2, tile_n, 8, 12, 16, 2, pack_b=packing)])
    space = BACKEND.space(workload, with_tiny_caches(host_target()), 2)
    offered = (each for each in (space.sample(rng) for _ in range(40)) if each.microkernel == "pairs-n")
    check(workload, host_target(), offered)


@pytest.mark.parametrize("order", ["mkn", "nkm", "mnk", "nmk"])
@pytest.mark.parametrize("grid", [{}, {"threads_n": 2, "threads_batch": 2}, {"threads_k": 3, "threads_m": 2}])
def test_packing_ahead_survives_short_blocks_batches_and_threads(order, grid):
    schedule = Schedule("outer-n", 4, 3, 8, 9, 16, 24, 2, order, "m", "block", "ahead", prefetch_a=True, **grid)
    check(parse_spec("matmul:38x75x161:batch=3:bias:relu"), host_target(), [schedule])


@pytest.mark.parametrize(
    "spec", ["matmul:7x19x21:bias:relu", "matmul:7x19x21:f64:tb:gelu", "matmul:19x1x21", "matmul:7x19x21:const"]
)
def test_nan_and_infinity_propagate_as_in_numpy(spec):
    workload = parse_spec(spec)
    inputs = sample_inputs(workload)
    inputs["a"][1, 20], inputs["a"][3, 0], inputs["a"][6, 5], inputs["b"][0, 0] = np.nan, np.inf, -np.inf, 0
    expected = reference(workload, inputs)
    constants = {"b": inputs.pop("b")} if workload.const else {}
    assert np.isnan(expected).any() and np.isinf(expected).any() and np.isfinite(expected).any()
    np.testing.assert_allclose(tw.compile(spec, constants=constants)(**inputs), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_gelu_is_within_two_epsilons_of_its_argument(name):
    dtype = parse_spec(f"matmul:1x1x1:{name}").dtype.numpy
    far = np.geomspace(1e-30, 1e30, 1000)
    x = np.concatenate([np.linspace(-10, 10, 40001), far, -far]).astype(dtype)
    result = tw.compile(f"matmul:1x{len(x)}x1:{name}:gelu")(np.ones((1, 1), dtype), x[None])[0]
    exact = np.array([value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()])
    assert (np.abs(result - exact) <= 2 * np.finfo(dtype).eps * np.abs(x)).all()
