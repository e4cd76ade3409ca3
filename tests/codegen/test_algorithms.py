import random

import numpy as np
import pytest
from from_c import check_schedules
from helpers import cli_json, key_of

import tilewright as tw
from tilewright.backends.cpu import CpuBackend
from tilewright.backends.registry import device_for, space_for
from tilewright.backends.verify import Verifier
from tilewright.compiler.lookup import Choice
from tilewright.compiler.offload import kernel_for
from tilewright.ir import matmul

WINOGRAD = [
    "conv2d:2x19x13x11:filters=21:kernel=3:pad=1:nhwc:const:bias:residual:relu:fast",
    "conv2d:1x8x3x3:filters=8:kernel=3:nhwc:const:fast",
    "conv2d:1x16x9x20:filters=9:kernel=3:pad=4x0x2x1:f64:nhwc:const:gelu:fast",
]
STRASSEN = ["matmul:36x76x52:const:bias:residual:relu:fast", "matmul:68x20x44:ta:tb:f64:fast"]


@pytest.fixture(autouse=True)
def small_halves(monkeypatch):
    monkeypatch.setattr(matmul, "_LEAST_HALF", 4)


def one_of_each(key):
    space, rng = space_for(key), random.Random(1)
    sampled = (space.sample(rng) for _ in range(60))
    return {(each.algorithm, each.bands > 0): each for each in sampled if each.algorithm != "direct"}


@pytest.mark.parametrize("spec", [*WINOGRAD, *STRASSEN, "matmul:9x7x5:batch=2:tb:bias:blas", "matmul:1x7x5:f64:blas"])
def test_every_algorithm_matches_the_reference(spec):
    key = key_of(spec, threads=2)
    verifier, schedules = Verifier(key.workload, device_for(key.setting.target)), one_of_each(key)
    assert len(schedules) == 6 or (schedules and spec != WINOGRAD[0])
    for schedule in schedules.values():
        assert space_for(key).read(schedule.knobs()) == schedule
        assert verifier.check(CpuBackend().compile(key.workload, schedule, key.setting.target)) is None, schedule


@pytest.mark.thorough
def test_the_algorithms_run_as_arm_code(tool, tmp_path):
    keys = [key_of(spec, 2, target="aarch64-neoverse-n1") for spec in (WINOGRAD[0], STRASSEN[0])]
    check_schedules(tool, tmp_path, [(key, max(one_of_each(key).items())[1]) for key in keys], "max")


def test_they_are_only_offered_when_allowed():
    schedule = one_of_each(key_of(WINOGRAD[0]))["winograd4", False]
    with pytest.raises(tw.Error, match="algorithm"):
        space_for(key_of(WINOGRAD[0].removesuffix(":fast"))).read(schedule.knobs())
    assert cli_json("tasks", "matmul:8x8x8", "--fast", "--blas")[0]["workload"] == "matmul:8x8x8:fast:blas"
    w, x = np.ones((4, 4), "f"), np.ones((3, 4), "f")
    assert tw.compile(lambda x: x @ w, inputs=x, fast=True).kernels()[0]["workload"] == "matmul:3x4x4:const:fast"


@pytest.mark.thorough
def test_every_algorithm_is_measured_early_and_a_cap_leaves_the_direct_one(tmp_path):
    tw.tune([WINOGRAD[1], "matmul:8x8x8:blas"], db=tmp_path / "t.db", trials=4, threads=1, quiet=True)
    trials = cli_json("log", "--db", tmp_path / "t.db")
    assert {row["schedule"]["algorithm"] for row in trials} == {"direct", "winograd2", "winograd3", "winograd4", "blas"}
    assert {row["status"] for row in trials} == {"ok"}
    assert space_for(key_of(STRASSEN[1], max_workspace=8000)).default.algorithm == "direct"


def test_a_library_call_is_marked_and_cannot_be_exported(tmp_path):
    key = key_of("matmul:8x8x8:blas")
    kernel = kernel_for(Choice(key, one_of_each(key)["blas", False], "tuned", tmp_path), {})
    assert "library call" in kernel.explain() and kernel(*np.ones((2, 8, 8), "f")).min() == 8
    with pytest.raises(tw.Error, match="calls BLAS"):
        kernel.export(tmp_path / "k")
