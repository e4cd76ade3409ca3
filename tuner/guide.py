"""The guided strategy's judgement: which untried schedules are most worth measuring."""

import itertools
import math
import operator
import random
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..costmodel.model import CostModel, describe
from ..ir.dtypes import Array
from ..schedules.schedule import Schedule
from ..schedules.space import Space

OPENING = 10
"""So many of the space's own starting points are measured before the model has a say."""
PARENTS = 4
"""Candidates are the neighbours of this many of the best schedules, and random ones."""
OPTIMISM = 0.7
"""How many standard deviations of the model's doubt count in a candidate's favour."""


class Guide:
    def __init__(self, space: Space, rng: random.Random) -> None:
        self._space, self._rng = space, rng
        self._described: dict[Schedule, Array] = {}
        self._neighbours: dict[Schedule, list[Schedule]] = {}

    def suggest(
        self, times: Mapping[Schedule, float], is_new: Callable[[Schedule], bool], count: int
    ) -> list[Schedule]:
        """Up to `count` schedules. `times` holds what was measured, with infinity for a failure."""
        ranked = sorted((s for s in times if math.isfinite(times[s])), key=times.__getitem__)
        if len(times) < OPENING or not ranked:
            opening = dict.fromkeys(itertools.islice(self._space.starting_points(), OPENING))
            if unopened := [schedule for schedule in opening if is_new(schedule)]:
                return unopened[:count]
        if not ranked:
            return []
        model = CostModel(self._describe(list(times)), list(times.values()), self._rng.getrandbits(31))

        def promising(candidates: list[Schedule]) -> list[Schedule]:
            fresh = [schedule for schedule in dict.fromkeys(candidates) if is_new(schedule)]
            self._rng.shuffle(fresh)
            if not fresh:
                return []
            speed, doubt = model.predict(self._describe(fresh))
            return [fresh[index] for index in np.argsort(-(speed + OPTIMISM * doubt), kind="stable")]

        near = promising([each for parent in ranked[:PARENTS] for each in self._around(parent)])
        further = promising([each for step in near[:2] for each in self._around(step)])
        far = promising([*self._space.starting_points(), *(self._space.sample(self._rng) for _ in range(48))])
        # Trees know nothing of a knob that never changed, so every batch also changes the least tested ones.
        probes = self._least_tested(ranked[0], times, promising(self._around(ranked[0])))
        steps, probing = _varied(near), iter(probes)
        return _take_turns([steps, probing, _varied(further), steps, probing, iter(far)], count)

    def _least_tested(self, best: Schedule, times: Mapping[Schedule, float], moves: list[Schedule]) -> list[Schedule]:
        """One move for each knob, beginning with the knobs least often varied among the good schedules."""
        good = [self._space.menu.chosen(s) for s in times if times[s] < 1.15 * times[best]]
        origin = self._space.menu.chosen(best)
        by_knob: dict[str, tuple[int, Schedule]] = {}
        for move in moves:
            chosen = self._space.menu.chosen(move)
            knob = next((name for name in self._space.dimensions if chosen[name] != origin[name]), "")
            if knob and knob not in by_knob:
                by_knob[knob] = sum(other[knob] != origin[knob] for other in good), move
        return [move for _, move in sorted(by_knob.values(), key=lambda entry: entry[0])]

    def _around(self, schedule: Schedule) -> list[Schedule]:
        if schedule not in self._neighbours:
            self._neighbours[schedule] = self._space.neighbours(schedule)
        return self._neighbours[schedule]

    def _describe(self, schedules: list[Schedule]) -> Array:
        if new := [schedule for schedule in schedules if schedule not in self._described]:
            self._described.update(zip(new, describe([self._space.plan(each) for each in new]), strict=True))
        return np.array([self._described[schedule] for schedule in schedules])


def _varied(ranked: list[Schedule]) -> Iterator[Schedule]:
    """The ranking, without schedules that differ in one knob only from one given before."""
    given: list[Schedule] = []
    for schedule in ranked:
        knobs = vars(schedule).values()
        if all(sum(map(operator.ne, knobs, vars(other).values())) > 1 for other in given):
            given.append(schedule)
            yield schedule


def _take_turns(lanes: list[Iterator[Schedule]], count: int) -> list[Schedule]:
    """Each lane in turn gives its next schedule that no other has given."""
    taken: list[Schedule] = []
    while lanes and len(taken) < count:
        lane = lanes.pop(0)
        if (schedule := next((each for each in lane if each not in taken), None)) is not None:
            taken.append(schedule)
            lanes.append(lane)
    return taken
