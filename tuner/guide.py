"""The guided strategy's judgement: which untried schedules are most worth measuring."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.costmodel.belief import Belief
from tilewright.costmodel.model import Forecaster
from tilewright.ir.dtypes import Array
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .candidates import Candidates

OPENING = 10
"""With no model to go by, so many of the space's own starting points are measured first."""
SAMPLES = 96
"""Random candidates at the start. Each batch adds as many as it measures."""
SHORTLIST = 300
"""Of all candidates, so many with the best scores are also weighed by their doubt."""
OPTIMISM, DARING = 1.0, 3.0
"""How many deviations of doubt count in a candidate's favour: usually, and when exploring."""
EXPLORE_EVERY = 6
SWITCH_AFTER = 32
REMEMBERED = 192
IN_VIEW = 3000
"""Of more candidates than this, only the newest are scored again."""


@dataclass(frozen=True)
class Advice:
    """What is known before a workload's first trial."""

    model: Forecaster
    winners: Sequence[Knobs] = ()
    """The winners of very similar workloads on this target. They are measured first."""
    hints: Sequence[Knobs] = ()
    """Winners from further away, which are only candidates."""


class Guide:
    def __init__(self, key: Key, space: Space, advice: Advice, rng: random.Random) -> None:
        self._space, self._rng = space, rng
        starts = list(space.starting_points())
        winners = [space.nearest(schedule) for schedule in advice.winners]
        self._opening = [space.default, *winners, *starts[: space.kinds if advice.model.is_informed else OPENING]]
        self._opening += space.hints.worth_measuring(starts)
        sampled = [space.sample(rng) for _ in range(SAMPLES)]
        first = [space.default, *sampled, *starts, *winners, *map(space.nearest, advice.hints)]
        self._pool = Candidates(key, space, advice.model, first)
        self._suggested, self._is_informed = 0, advice.model.is_informed

    def pick(self, times: Mapping[Knobs, float], rounds: int = 8) -> Knobs | None:
        """The schedule to use with no more trials: the fastest of any that were made.

        Otherwise it is the default, unless another is forecast to gain more than is in doubt.
        """
        if any(map(math.isfinite, times.values())):
            return min(times, key=times.__getitem__)
        pool, belief = self._pool, self._believe({})
        for _ in range(rounds):
            self._climb(belief, 3)
        cautious = pool.points.scores - pool.points.doubts / 2
        cautious[0] = pool.points.scores[0]
        return next((each for at in np.argsort(-cautious) if (each := pool.schedules[at]) not in times), None)

    def suggest(
        self, times: Mapping[Knobs, float], is_new: Callable[[Knobs], bool], count: int, descend: bool = False
    ) -> list[Knobs]:
        """Up to `count` schedules. `times` holds what was measured, with infinity for a failure.

        To `descend` is to try only the neighbours of the best.
        """
        pool = self._pool
        batch = [schedule for schedule in dict.fromkeys(self._opening) if is_new(schedule)][:count]
        ranked = sorted((each for each in times if math.isfinite(times[each])), key=times.__getitem__)
        if len(batch) == count or not (ranked or self._is_informed):
            return batch
        belief = self._believe(times)

        def take(numbers: Array, wanted: int, optimism: float) -> None:
            listed = self._shortlist(belief, numbers, lambda each: is_new(each) and each not in batch)
            batch.extend(
                pool.schedules[listed[index]] for index in belief.choose(pool.points[listed], wanted, optimism)
            )

        near = pool.around(ranked[0] if ranked else self._space.default)
        if ranked and len(times) >= SWITCH_AFTER:
            # The forecast may be wrong about a knob on this machine, so some trials switch one whatever it says.
            switched = (pool.schedules[number] for number in near)
            untried = [each for each in switched if _is_switch(ranked[0], each) and is_new(each) and each not in batch]
            batch += self._rng.sample(untried, min(len(untried), (count - len(batch)) // (2 if descend else 4)))
        if descend:
            take(near, count - len(batch), OPTIMISM)
        if len(batch) < count:
            for _ in range(1 if self._suggested else 3):
                self._climb(belief, max(1, count // 2))
            pool.add(self._space.sample(self._rng) for _ in range(count))
            everything = np.arange(len(pool.schedules))
            explorers = (self._suggested + count) // EXPLORE_EVERY - self._suggested // EXPLORE_EVERY
            take(everything, max(0, count - len(batch) - explorers), OPTIMISM)
            take(np.setdiff1d(everything, near), count - len(batch), DARING)
        self._suggested += len(batch)
        return batch

    def _believe(self, times: Mapping[Knobs, float]) -> Belief:
        """From the fastest trials and the latest, since the cost grows with the cube of their number."""
        kept = [*heapq.nsmallest(REMEMBERED // 2, times, key=times.__getitem__), *reversed(list(times))]
        kept = list(itertools.islice(dict.fromkeys(kept), REMEMBERED))
        numbers = self._pool.add(kept)
        return Belief(self._pool.points[numbers], np.array([times[each] for each in kept]))

    def _climb(self, belief: Belief, count: int) -> None:
        """Bring into view the neighbours of some promising, and different, candidates."""
        pool = self._pool
        listed = self._shortlist(belief, np.arange(len(pool.schedules)), lambda each: not pool.is_explored(each))
        for index in belief.choose(pool.points[listed], count, OPTIMISM):
            pool.around(pool.schedules[listed[index]])

    def _shortlist(self, belief: Belief, numbers: Array, is_eligible: Callable[[Knobs], bool]) -> Array:
        numbers = np.unique(numbers)[-IN_VIEW:]
        points = self._pool.points[numbers]
        ranked = numbers[np.argsort(-(belief.scores(points) + points.doubts))]
        eligible = (number for number in ranked if is_eligible(self._pool.schedules[number]))
        return np.fromiter(itertools.islice(eligible, SHORTLIST), int)


def _is_switch(old: Knobs, new: Knobs) -> bool:
    """Whether they differ only in knobs that are not sizes."""
    before = old.knobs()
    return all(type(value) is not int for name, value in new.knobs().items() if value != before[name])
