import time

import numpy as np
import planted
import pytest
from helpers import key_of

from tilewright.backends.cpu import CpuDevice
from tilewright.backends.registry import space_for
from tilewright.measure import jobs
from tilewright.measure import runner as runner_module
from tilewright.measure.results import Failure, Timing
from tilewright.measure.rig import Rig
from tilewright.measure.runner import OutOfTimeError, Runner
from tilewright.measure.timing import Clock, Stopwatch, turning_order
from tilewright.measure.verdict import beats
from tilewright.schedules.contraction.schedule import Schedule

KEY = key_of(planted.SPEC)
DEFAULT = space_for(KEY).default


@pytest.mark.parametrize(
    ("fault", "status", "detail"),
    [
        (planted.skips_a_tile, "wrong", "4 of 960 results differ"),
        (planted.does_nothing, "wrong", "960 of 960"),
        (planted.is_slightly_off, "wrong", "1 of 960"),
        (planted.writes_past_the_end, "wrong", "out of bounds"),
        (planted.writes_before_the_start, "wrong", "out of bounds"),
        (planted.writes_into_an_input, "wrong", "its input a"),
        (planted.reads_past_an_input, "crash", "Segmentation"),
        (planted.crashes, "crash", "Abort"),
    ],
)
def test_a_faulty_kernel_is_caught_even_after_a_sound_one_filled_the_output(fault, status, detail):
    with Runner() as runner:
        (sound,) = runner.compile(KEY, [DEFAULT])
        assert isinstance(runner.measure(KEY, sound), Timing)
        failure = runner.measure(KEY, planted.plant(KEY, DEFAULT, fault))
    assert failure.status == status
    assert detail in failure.detail


def test_a_schedule_that_does_not_compile_leaves_the_others_alone():
    with Runner() as runner:
        bad, good = runner.compile(KEY, [Schedule("outer-n", 3, 1, 1, 1, 1, 1), DEFAULT])
    assert (bad.status, bool(good.code)) == ("compile-error", True)


def test_a_race_drops_a_faulty_entrant_and_pairs_the_rest():
    with Runner() as runner:
        (sound,) = runner.compile(KEY, [DEFAULT])
        first, faulty, last = runner.race(KEY, [sound, planted.plant(KEY, DEFAULT, planted.crashes), sound], 0.01)
    assert isinstance(faulty, Failure)
    assert len(first.samples) == len(last.samples) == len(first.anchors) - 1


def test_a_race_that_fails_by_chance_blames_nobody(monkeypatch):
    with Runner() as runner:
        (sound,) = runner.compile(KEY, [DEFAULT])
        run, mishaps = runner._run, [Failure("timeout", "the machine stalled")]
        monkeypatch.setattr(
            runner, "_run", lambda *call: mishaps.pop() if mishaps and call[2] is jobs.race else run(*call)
        )
        assert all(isinstance(each, Timing) for each in runner.race(KEY, [sound, sound], 0.01))
    assert not mishaps


def test_a_job_killed_from_outside_is_tried_again(monkeypatch):
    with Runner() as runner:
        (sound,) = runner.compile(KEY, [DEFAULT])
        waiting, kills = runner._first_to_finish, [2]

        def kill_the_worker_twice(slots):
            if kills[0] and runner._prepared:
                kills[0] -= 1
                runner._workers[0]._process.kill()
            return waiting(slots)

        monkeypatch.setattr(runner, "_first_to_finish", kill_the_worker_twice)
        assert isinstance(runner.measure(KEY, sound), Timing)
    assert kills == [0]


def test_workers_are_recycled(monkeypatch):
    monkeypatch.setattr(runner_module, "JOBS_PER_WORKER", 3)
    with Runner() as runner:
        (sound,) = runner.compile(KEY, [DEFAULT])
        first = runner._workers[0]
        assert all(isinstance(runner.measure(KEY, sound), Timing) for _ in range(3))
        assert not first.is_alive


def test_the_campaigns_deadline_is_no_fault_of_the_candidate():
    with Runner(time.monotonic() + 1) as runner, pytest.raises(OutOfTimeError):
        runner.measure(KEY, planted.plant(KEY, DEFAULT, planted.hangs))


def timing(samples):
    return Timing(tuple(samples), (1.0,) * (len(samples) + 1))


def test_only_a_win_beyond_the_noise_counts():
    rng = np.random.default_rng(0)
    drift = rng.uniform(1, 1.5, 30)

    def run(speed):
        return timing(drift * rng.normal(speed, 0.01, 30))

    assert beats(run(0.97), run(1))
    assert sum(beats(run(1), run(1)) for _ in range(200)) <= 10
    assert not beats(timing([0.1] * 3 + [1.001] * 27), timing([1.0] * 30))


def test_the_ratio_to_the_anchor_cancels_a_slow_machine():
    assert Timing((8.0, 8.0), (2.0, 2.0, 2.0)).ratio == Timing((4.0, 9.0), (1.0, 1.0, 3.0)).ratio == 4


def test_a_clear_loser_is_timed_briefly():
    clock = Clock(lambda calls: calls * 1e-5)
    rounds = [len(clock.trial(Stopwatch(lambda calls, t=t: calls * t), 10).samples) for t in (1e-4, 1e-3)]
    assert rounds[1] == 2 <= rounds[0]


def test_every_entrant_takes_every_place():
    orders = [turning_order(3, turn) for turn in range(6)]
    assert len({tuple(order) for order in orders}) == 6


def test_cold_weights_are_spread_beyond_the_caches_and_hot_ones_stay():
    spans = {}
    for cache in ("hot", "cold"):
        key = key_of("matmul:4x256x256", cache=cache)
        a, b, *_ = Rig(key, CpuDevice(key.setting.target)).arguments(None).T
        assert set(a % 64) == {0, 16}
        spans[cache] = np.ptp(b)
    assert spans["hot"] == 16
    assert spans["cold"] > key.setting.target.caches.l3
