import math
import statistics

import pytest
from helpers import fixed_space, key_of

from tilewright.tuner.campaign import expected_saving
from tilewright.tuner.search import Search
from tilewright.tuner.standing import Standing


def search(space, strategy, trials, time_of, seed=0, before=None):
    before = before or {}
    study, tried = Search(space, strategy, seed, before, before.__contains__), []
    while len(tried) < trials and (batch := study.propose(8)):
        for schedule in batch:
            study.observe(schedule, time_of(schedule))
        tried += batch
    return tried


@pytest.mark.parametrize("strategy", ["guided", "tpe", "random"])
def test_a_small_space_is_tried_once_over_and_ends(strategy):
    space = fixed_space("matmul:2x3x2")
    everything = list(space)
    before = {everything[0]: 1.0, everything[1]: math.inf}
    tried = search(space, strategy, 10_000, lambda schedule: 1.0 + schedule.unroll, before=before)
    assert sorted(map(repr, tried)) == sorted(map(repr, everything[2:]))


@pytest.mark.parametrize("strategy", ["guided", "tpe", "random"])
def test_the_search_goes_on_when_everything_fails(strategy):
    assert len(set(search(fixed_space("matmul:60x70x80"), strategy, 24, lambda _: math.inf))) >= 24


def test_guided_search_learns_what_random_search_does_not():
    space = fixed_space("matmul:200x500x700")

    def time_of(s):
        misses = [s.pack_a != "block", s.pack_b != "block", s.unroll != 2, not s.prefetch_b, s.prefetch_out]
        return 1 + 0.06 * (sum(misses) + (s.prefetch_steps != 4) + abs(math.log2(s.block_k / 192)))

    def best(strategy):
        return statistics.mean(min(map(time_of, search(space, strategy, 80, time_of, seed))) for seed in range(3))

    assert best("guided") < min(best("random"), time_of(space.default)) - 0.03


def test_time_goes_to_heavy_workloads_until_they_stop_gaining():
    key = key_of("matmul:8x8x8")

    def saving(count, seconds, trials=1, last_gain_at=1):
        return expected_saving(Standing(key, count, trials=trials, winner_seconds=seconds, last_gain_at=last_gain_at))

    assert saving(100, 1e-4) > saving(1, 1e-3) > saving(1, 1e-4)
    assert saving(1, 1e-3, 200, 190) > saving(1, 1e-3, 200, 10)
    assert saving(1, 1e-4) > saving(1, 1e-3, 2000, 10)
