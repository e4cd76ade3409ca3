"""Replaying search strategies over a recorded sample of a real space, so that many seeds cost no measurement."""

import math
import random
import time
from collections.abc import Iterator, Mapping

import numpy as np

from tilewright.backends.registry import space_for
from tilewright.costmodel.prior import NO_PRIOR, shipped_prior
from tilewright.database.store import Store
from tilewright.ir.dtypes import Array
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.menu import Features
from tilewright.schedules.space import Space
from tilewright.tuner.experience import Experience
from tilewright.tuner.guide import Guide
from tilewright.tuner.search import Search, next_batch

from .curves import CHECKPOINTS, UNAIDED, Step

_TURN = 24
"""As in a campaign, each turn ends in local descent."""


class RecordedSpace(Space):
    """A space in which every move lands on the recorded schedule that differs least from it."""

    def __init__(self, key: Key, recorded: Mapping[Knobs, float]) -> None:
        self._whole = space_for(key)
        super().__init__(self._whole.menu)
        self._recorded, self._words = list(recorded), dict[object, int]()
        self._places = np.array([self._place(schedule) for schedule in recorded])

    def admit(self, schedule: Knobs) -> Knobs:
        return self._recorded[int(np.minimum(np.abs(self._places - self._place(schedule)), 1).sum(axis=1).argmin())]

    def features(self, schedule: Knobs, cold: bool) -> Features:
        return self._whole.features(schedule, cold)

    def __iter__(self) -> Iterator[Knobs]:
        return iter(self._recorded)

    def _place(self, schedule: Knobs) -> Array:
        """A fourfold size counts like another word, and no difference counts for more."""
        return np.array(
            [
                math.log(value + 1, 4) if type(value) is int else self._words.setdefault(value, len(self._words))
                for value in schedule.knobs().values()
            ]
        )


def replay(key: Key, recorded: Mapping[Knobs, float], name: str, seed: int, trials: int) -> list[Step]:
    """One search. Its shares are of the best recorded, and its seconds are those of the search alone."""
    space, start = RecordedSpace(key, recorded), time.monotonic()
    strategy: str | Guide = name
    if name.startswith("guided"):
        with Store.in_memory() as empty:
            advice = Experience(empty, NO_PRIOR if name == UNAIDED else shipped_prior()).advise(key, space)
        strategy = Guide(key, space, advice, random.Random(seed))
    times = [recorded[space.default]]
    search, steps = Search(space, strategy, seed, {space.default: times[0]}, lambda _: False), []
    for count in (count for count in CHECKPOINTS if count <= trials):
        while len(times) < count and (
            batch := search.propose(next_batch(len(times), trials), len(times) % _TURN >= 0.75 * _TURN)
        ):
            for schedule in batch:
                search.observe(schedule, recorded[schedule])
                times.append(recorded[schedule])
        steps.append(Step(count, time.monotonic() - start, min(recorded.values()) / min(times[:count])))
    return steps
