import math
import random
import statistics

import pytest
from helpers import fixed_key, fixed_space, key_of

from tilewright.costmodel.lessons import Lesson
from tilewright.costmodel.model import CostModel
from tilewright.costmodel.prior import NO_PRIOR, shipped_prior
from tilewright.tuner.campaign import expected_saving
from tilewright.tuner.guide import Advice, Guide
from tilewright.tuner.search import Search
from tilewright.tuner.standing import Standing


def search(spec, strategy, trials, time_of, seed=0, before=None, prior=None, winners=()):
    before, key, space = before or {}, fixed_key(spec), fixed_space(spec)
    if strategy == "guided":
        model = CostModel(
            prior or shipped_prior(), "Schedule", key, [Lesson.of(key, before)] if len(before) > 2 else []
        )
        strategy = Guide(key, space, Advice(model, winners), random.Random(seed))
    study, tried = Search(space, strategy, seed, before, before.__contains__), []
    while len(tried) < trials and (batch := study.propose(4, is_ending=len(tried) >= 0.75 * trials)):
        for schedule in batch:
            study.observe(schedule, time_of(schedule))
        tried += batch
    return tried


@pytest.mark.parametrize("strategy", ["guided", "tpe", "random"])
def test_a_small_space_is_tried_once_over_and_ends(strategy):
    space = fixed_space("matmul:2x3x2")
    everything = list(space)
    before = {everything[0]: 1.0, everything[1]: math.inf}
    tried = search("matmul:2x3x2", strategy, 10_000, lambda schedule: 1.0 + schedule.unroll, before=before)
    assert sorted(map(repr, tried)) == sorted(map(repr, everything[2:]))


@pytest.mark.parametrize("strategy", ["guided", "tpe", "random"])
def test_the_search_goes_on_when_everything_fails(strategy):
    assert len(set(search("matmul:60x70x80", strategy, 24, lambda _: math.inf))) >= 24


@pytest.mark.thorough
@pytest.mark.parametrize("prior", [None, NO_PRIOR])
def test_guided_search_learns_a_machine_that_is_nothing_like_the_prior(prior):
    spec = "matmul:200x500x700"

    def time_of(s):
        misses = [s.pack_a != "block", s.pack_b != "block", s.unroll != 2, not s.prefetch_b, s.prefetch_out]
        return 1 + 0.06 * (sum(misses) + (s.prefetch_steps != 4) + abs(math.log2(s.block_k / 192)))

    def turns(strategy, seed):
        """As in a campaign, each turn's model has learned from the turns before."""
        times = {}
        for turn in range(3):
            times |= {x: time_of(x) for x in search(spec, strategy, 32, time_of, 3 * seed + turn, times, prior)}
        return min(times.values())

    def best(strategy):
        return statistics.mean(turns(strategy, seed) for seed in range(4))

    assert best("guided") < min(best("random"), time_of(fixed_space(spec).default)) - 0.03


def test_guided_search_opens_with_the_default_and_similar_winners_and_ends_by_descending():
    spec, rng = "matmul:200x500x700", random.Random(5)
    space, similar = fixed_space(spec), fixed_space("matmul:192x512x700").sample(rng)
    times = {}
    tried = search(spec, "guided", 32, lambda schedule: times.setdefault(schedule, 1 + rng.random()), winners=[similar])
    assert tried[:2] == [space.default, space.nearest(similar)]
    assert set(tried[28:]) <= set(space.neighbours(min(tried[:28], key=times.get)))


def test_time_goes_to_heavy_workloads_until_they_stop_gaining():
    key = key_of("matmul:8x8x8")

    def saving(count, seconds, trials=1, last_gain_at=1):
        return expected_saving(Standing(key, count, trials=trials, winner_seconds=seconds, last_gain_at=last_gain_at))

    assert saving(100, 1e-4) > saving(1, 1e-3) > saving(1, 1e-4)
    assert saving(1, 1e-3, 200, 190) > saving(1, 1e-3, 200, 10)
    assert saving(1, 1e-4) > saving(1, 1e-3, 2000, 10)
