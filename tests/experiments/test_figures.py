"""Intervals, the warning about a busy machine, and the roofline."""

import csv
import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
from helpers import cli, key_of

from tilewright.experiments.bench import _summarise
from tilewright.experiments.contest import Outcome
from tilewright.experiments.disturbance import Counters, disturbance, read_counters
from tilewright.experiments.intervals import Speedup, geometric_mean, median_speedup
from tilewright.experiments.roofline import Point, Roofs, rate_over_f32, roofline_plot
from tilewright.ir.dtypes import BF16, F32, F64, INT8
from tilewright.ir.spec import parse_spec
from tilewright.targets.catalog import parse_target


def noisy_speedup(rng, truth, rounds=21):
    """The machine drifts for both contestants, and now and then stalls one of them."""
    drift = [rng.uniform(1, 2) for _ in range(rounds)]

    def samples(seconds):
        return [seconds * each * rng.lognormvariate(0, 0.03) * rng.choice([1] * 19 + [3]) for each in drift]

    return median_speedup(samples(truth), samples(1))


def test_intervals_hold_the_true_speedup_and_are_narrow():
    rng = random.Random(0)
    singles = [noisy_speedup(rng, 1.2) for _ in range(400)]
    means = [geometric_mean([noisy_speedup(rng, truth) for truth in (0.6, 1.2, 1.2, 2.4)]) for _ in range(200)]
    for speedups, widest in ((singles, 0.08), (means, 0.04)):
        assert sum(each.low <= 1.2 <= each.high for each in speedups) >= 0.93 * len(speedups)
        assert sum(each.high - each.low for each in speedups) / len(speedups) < widest


@pytest.mark.parametrize(("rounds", "low", "high"), [(1, 1, 1), (8, 1, 8), (9, 2, 8), (21, 6, 16), (100, 40, 61)])
def test_an_interval_ends_at_the_ranks_of_the_sign_tests_tables(rounds, low, high):
    assert median_speedup(range(rounds, 0, -1), [1] * rounds) == ((rounds + 1) / 2, low, high)


def test_an_interval_allows_for_a_second_peer_that_may_be_the_fastest():
    samples = {"tuned": [1.0] * 3, "MKL": [1.4, 1.5, 1.6], "onednn": [1.1, 1.55, 2.0]}
    row = _summarise(key_of("matmul:8x8x8"), "tuned", Outcome(samples, 1.0, {"MKL": "", "onednn": ""})).row()
    assert (row["speedup"], row["speedup_interval"], row["busy"]) == (1.5, [1.1, 1.6], False)


def test_a_printed_interval_is_rounded_outwards():
    assert (Speedup(1.1, 1.099, 1.101).interval, Speedup(1.1, 1.1, 1.15).interval) == ("1.09-1.11", "1.10-1.15")


START = Counters(clock=0, cores=4, idle=0, stolen=0, own=0, waits={"1": 5.0})


def after_a_second(own, others, waited, stolen=0.0):
    waits = {} if waited is None else {"1": 5 + waited / 2, "new thread": waited / 2}
    return replace(START, clock=1, idle=4 - own - others - stolen, stolen=stolen, own=own, waits=waits)


@pytest.mark.parametrize(
    ("threads", "after", "blamed"),
    [
        pytest.param(4, after_a_second(own=3.5, others=0.03, waited=0.01, stolen=0.2), None, id="quiet"),
        pytest.param(4, after_a_second(own=4, others=0, waited=3), None, id="a peer's threads spin on"),
        pytest.param(1, after_a_second(own=1, others=3, waited=0.01), None, id="others use spare cores"),
        pytest.param(1, after_a_second(own=0.8, others=3.2, waited=0.2), "processes took 20%", id="a shared core"),
        pytest.param(4, after_a_second(own=3, others=1, waited=1), "processes took 25%", id="one core of four"),
        pytest.param(2, after_a_second(own=1, others=0, waited=0, stolen=1), "host took 50%", id="steal"),
        pytest.param(2, after_a_second(own=2, others=2, waited=None), None, id="spare cores, and waits are not kept"),
        pytest.param(2, after_a_second(own=1, others=3, waited=None), "processes took 50%", id="waits are not kept"),
    ],
)
def test_only_time_that_others_took_from_our_threads_is_a_disturbance(threads, after, blamed):
    found = disturbance(START, after, threads)
    assert blamed in found if blamed else found is None


def test_counters_come_from_our_own_cores(tmp_path, monkeypatch):
    assert read_counters(tmp_path) is None and disturbance(None, None, 1) is None
    (tmp_path / "stat").write_text("".join(f"cpu{n} 1 2 3 400 50 6 7 80 0 0\n" for n in ("", 0, 1, 2)) + "intr 9\n")
    (tmp_path / "self/task/7").mkdir(parents=True)
    (tmp_path / "self/task/8").mkdir()
    (tmp_path / "self/task/7/schedstat").write_text("9000000000 250000000 3\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2})
    counters = read_counters(tmp_path)
    assert (counters.cores, counters.idle, counters.stolen, counters.waits) == (2, 9.0, 1.6, {"7": 0.25})


@pytest.mark.thorough
def test_bench_warns_when_another_process_shares_its_core():
    on_one_core = partial(os.sched_setaffinity, 0, {min(os.sched_getaffinity(0))})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=on_one_core) as rival:
        try:
            result = cli("bench", "matmul:64x64x64", "--threads", 1, "--format", "csv", preexec_fn=on_one_core)
        finally:
            rival.kill()
    (row,) = csv.DictReader(result.stdout.splitlines())
    assert "the machine is busy" in result.stderr and row["busy"] == "True"
    assert json.loads(row["speedup_interval"]) == [float(row["speedup_low"]), float(row["speedup_high"])]


def test_each_type_lies_under_its_own_roof():
    specs = {
        "matmul:64x64x64:f64": F64,
        "matmul:64x64x64:int8": INT8,
        "softmax:64x64:bf16": F32,
        "softmax:8x8:f64": F64,
    }
    points = [Point(spec, parse_spec(spec), 20, 10) for spec in specs]
    assert [point.dtype for point in points] == list(specs.values())
    roofs = Roofs({F32: 100, F64: 50, BF16: 200, INT8: 400}, {"L2": 90, "L3": 40, "memory": 10})
    for shown, expected in ((points[:1], {"f64": 50}), (points, {"f32": 100, "f64": 50, "int8": 400})):
        (axes,) = roofline_plot(shown, roofs).axes
        levels = {line.get_label().split()[0]: line.get_ydata()[0] for line in axes.lines if "peak" in line.get_label()}
        assert levels == expected


def test_narrow_roofs_follow_the_targets_instructions():
    zen4, zen3 = parse_target("x86_64-znver4"), parse_target("x86_64-znver3")
    assert [rate_over_f32(zen4, INT8), rate_over_f32(zen4, BF16), rate_over_f32(zen3, BF16)] == [4, 2, 1]
    assert rate_over_f32(parse_target("x86_64-sapphirerapids"), BF16) == 16
