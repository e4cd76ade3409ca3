"""The kernels of BLAS's routines."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
from helpers import RUNNABLE, seeds, with_tiny_caches
from routines import every_form, random_routine

import tilewright as tw
from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.verify_routines import RoutineVerifier
from tilewright.ir.errors import ScheduleError
from tilewright.ir.routines import ROUTINES
from tilewright.ir.spec import parse_spec
from tilewright.ir.update import NUMBERS
from tilewright.schedules.contraction.plan import Axis
from tilewright.targets.catalog import parse_target
from tilewright.targets.host import host_target

TARGETS = [*RUNNABLE, parse_target("aarch64-neoverse-n1")]


def check(routine, schedule, target):
    host = host_target()
    artifact = CpuBackend().compile(routine, schedule, target, None if host.can_run(target) else host)
    assert RoutineVerifier(routine, CpuDevice(host)).check(artifact) is None, f"{routine} on {target}: {schedule}"


def check_a_random_schedule(routine, rng):
    target = with_tiny_caches(rng.choice(TARGETS))
    space = CpuBackend().space(routine, target, rng.randint(1, 4))
    check(routine, space.sample(rng), target)


@pytest.mark.parametrize("kind", ROUTINES.values())
def test_random_schedules_are_right(kind):
    rng = random.Random(kind.operator)
    for _ in range(4):
        check_a_random_schedule(random_routine(kind, rng), rng)


@pytest.mark.thorough
@seeds(1)
@pytest.mark.parametrize("kind", ROUTINES.values())
def test_every_form_is_right(kind, seed):
    rng = random.Random(f"{kind.operator} {seed}")
    for form in every_form(kind):
        if form["number"].letter in "sc":  # Each is given one of the two precisions.
            number = NUMBERS[rng.choice("cz" if form["number"].is_complex else "sd")]
            check_a_random_schedule(random_routine(kind, rng, form | {"number": number}, largest=100), rng)


@pytest.mark.thorough
@pytest.mark.parametrize("spec", ["trmm:43x37", "trmm:37x43:right:c64", "trsm:43x37:upper", "trsm:37x43:right:upper"])
def test_work_in_place_is_right_in_every_order_of_blocks(spec):
    routine, target = parse_spec(spec), with_tiny_caches(RUNNABLE[-1])
    space = CpuBackend().space(routine, target, 1)
    side = "n" if routine.right else "m"
    smallest = {"vectors": 1, "rows": 4, "lanes": 4, "block_m": 8, "block_n": 8, "block_k": 16, "unroll": 2}
    chosen = space.menu.chosen(space.default) | smallest | {"pack_a": "block", "pack_b": "block"}
    blocked = space.menu.schedule({name: chosen[name] for name in space.dimensions})
    for order, block in itertools.product(("mkn", "nkm", "mnk", "nmk"), (8, 24)):
        check(routine, dataclasses.replace(blocked, order=order, **{f"block_{side}": block}), target)


def test_threads_that_split_the_sum_keep_to_the_triangle():
    routine, target = parse_spec("herk:21x900:c64:upper:ta"), RUNNABLE[0]
    check(routine, dataclasses.replace(CpuBackend().space(routine, target, 1).default, threads_k=3), target)


@pytest.mark.parametrize("kind", ROUTINES.values())
def test_every_schedule_on_the_menu_is_legal_and_has_a_products_features(kind):
    rng, target = random.Random(kind.operator), parse_target("x86_64-v4")
    product = CpuBackend().space(parse_spec("matmul:64x64x64"), target, 1)
    for _ in range(10):
        space = CpuBackend().space(random_routine(kind, rng, largest=3000), rng.choice([target, *TARGETS]), 6)
        assert space.family == product.family
        for schedule in [space.default, *(space.sample(rng) for _ in range(8))]:
            assert space.features(schedule, False).keys() == product.features(product.default, False).keys()
            assert space.decode(space.encode(schedule)) == schedule


@pytest.mark.parametrize(
    ("spec", "changes", "rule"),
    [
        ("gemm:64x64x64:c64", {"tile_m": 3, "block_m": 30}, "splits a complex number"),
        ("trmm:256x256", {"threads_m": 2}, "in order"),
        ("trsm:256x256", {"threads_k": 2}, "in order"),
        ("trsm:256x256", {"pack_b": "once"}, "before it is known"),
        ("syrk:256x256", {"threads_m": 2, "threads_n": 2}, "one of its sides"),
        ("symm:256x256", {"pack_a": "none"}, "must be packed"),
    ],
)
def test_a_schedule_that_would_be_wrong_is_refused(spec, changes, rule):
    space = CpuBackend().space(parse_spec(spec), parse_target("x86_64-v3"), 1)
    with pytest.raises(ScheduleError, match=rule):
        space.plan(dataclasses.replace(space.default, **changes))


@pytest.mark.parametrize(("threads", "slope"), list(itertools.product((2, 3, 16), (1, -1))))
def test_threads_get_equal_areas_of_a_triangle(threads, slope):
    axis = Axis("m", 8000, 8, 8, threads, slope)
    work = np.arange(1, axis.tiles + 1)[::slope]
    areas = [work[start:stop].sum() for start, stop in itertools.pairwise(axis.bounds)]
    assert sum(areas) == work.sum() and max(areas) < 1.03 * min(areas)
    assert Axis("m", threads, 1, 1, threads, slope).bounds == list(range(threads + 1))


@pytest.mark.parametrize("spec", ["trsm:70x70", "trsm:70x70:c64:right:upper"])
def test_a_solve_is_backward_stable_however_ill_conditioned(spec):
    """The solution is small beside what the inverse could make it, which is where multiplying by an inverse fails."""
    routine, rng = parse_spec(spec), np.random.default_rng(0)
    a, x = rng.standard_normal((2, 70, 70 * routine.number.parts), np.float32).view(routine.number.numpy)
    a = np.triu(a) if routine.upper else np.tril(a)
    assert np.linalg.cond(a.astype(complex)) > 1e8

    def product(x, a):
        return x @ a if routine.right else a @ x

    b = product(x, a)
    solution = tw.compile(spec, threads=1)(a, b).astype(complex)
    bound = 16 * routine.number.part.epsilon * product(np.abs(solution), np.abs(a))
    assert (np.abs(product(solution, a) - b) <= bound).all()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_complex_diagonal_may_have_a_square_that_is_out_of_range(scale):
    a = np.diag(np.array([3 + 4j, 1j, -2], np.complex64)) * np.float32(scale)
    np.testing.assert_allclose(tw.compile("trsm:3x3:c64", threads=1)(a, a), np.eye(3), atol=1e-6)
