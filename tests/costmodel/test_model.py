import math
import random

import numpy as np
from helpers import fixed_space

from tilewright.costmodel.importance import knob_importance
from tilewright.costmodel.model import CostModel, describe

SPACE = fixed_space("matmul:200x500x700")


def sample(count, seed):
    rng = random.Random(seed)
    return [SPACE.sample(rng) for _ in range(count)]


def invented_time(schedule):
    return 1 + 0.3 * (schedule.pack_b != "ahead") + 0.1 * abs(math.log2(schedule.unroll / 4))


def test_the_model_ranks_schedules_that_it_has_not_seen():
    seen, unseen = sample(150, 0), sample(100, 1)
    times = [math.inf, *map(invented_time, seen[1:])]
    model = CostModel(describe([SPACE.plan(each) for each in seen]), times, seed=0)
    speed, doubt = model.predict(describe([SPACE.plan(each) for each in unseen]))
    assert np.corrcoef(speed, [1 / invented_time(each) for each in unseen])[0, 1] > 0.9
    assert doubt.max() > 0


def test_importance_finds_the_knobs_that_matter():
    schedules = sample(200, 2)
    shares = knob_importance([each.knobs() for each in schedules], list(map(invented_time, schedules)))
    assert set(sorted(shares, key=shares.get)[-2:]) == {"pack_b", "unroll"}
