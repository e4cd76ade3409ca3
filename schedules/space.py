"""A workload's schedule space: the menu, with ways to sample it, walk it and move within it."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..ir.contraction import Contraction
from ..targets.target import Target
from .defaults import WHOLE, Wish, starting_points
from .legality import legal_plan
from .menu import Chosen, Menu
from .plan import Plan
from .schedule import Schedule


class Space:
    def __init__(self, contraction: Contraction, target: Target, threads: int) -> None:
        self.menu = Menu(contraction, target, threads)
        self._knobs = self.menu.knobs

    @property
    def dimensions(self) -> tuple[str, ...]:
        return tuple(self._knobs)

    def plan(self, schedule: Schedule) -> Plan:
        """Raises `ScheduleError` if the schedule is illegal. A legal one need not be on the menu."""
        return legal_plan(self.menu.contraction, schedule, self.menu.target)

    @cached_property
    def default(self) -> Schedule:
        return next(self.starting_points())

    def starting_points(self) -> Iterator[Schedule]:
        """Schedules that follow from the machine's description alone, the most promising first."""
        return map(self._grant, starting_points(self.menu))

    def decode(self, point: Mapping[str, float]) -> Schedule:
        """The schedule at a point of the unit cube. Each coordinate picks among its knob's choices."""
        return self._build(lambda name, choices, _: choices[min(int(point[name] * len(choices)), len(choices) - 1)])

    def encode(self, schedule: Schedule) -> dict[str, float]:
        """A point that decodes to `schedule`, or to the nearest schedule on the menu."""
        return {name: (choices.index(value) + 0.5) / len(choices) for name, choices, value in self._path(schedule)}

    def sample(self, rng: random.Random) -> Schedule:
        return self._build(lambda _, choices, __: rng.choice(choices))

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """Each other choice for each knob. The knobs after it keep as close to their values as they can."""
        path = self._path(schedule)
        chosen = {name: value for name, _, value in path}
        # A block that is one tile, or the whole share, stays so when the tile or the share changes.
        wish = dict(chosen)
        for name, choices, value in path:
            if name.startswith("block_") and value in (choices[0], choices[-1]):
                wish[name] = WHOLE if value == choices[-1] else value if name == "block_k" else 1
        found = []
        for index, (name, choices, value) in enumerate(path):
            before = dict(list(chosen.items())[:index])
            for choice in choices:
                if choice != value:
                    found.append(self._grant(wish, before | {name: choice}))
        return found

    def __iter__(self) -> Iterator[Schedule]:
        knobs = list(self._knobs.items())

        def walk(chosen: dict[str, Any]) -> Iterator[Schedule]:
            if len(chosen) == len(knobs):
                yield self.menu.schedule(chosen)
                return
            name, choices = knobs[len(chosen)]
            for choice in choices(chosen):
                yield from walk(chosen | {name: choice})

        return walk({})

    def _build(self, pick: Callable[[str, Sequence[Any], Chosen], Any], given: Chosen | None = None) -> Schedule:
        chosen = dict(given or {})
        for name, choices in self._knobs.items():
            if name not in chosen:
                chosen[name] = pick(name, choices(chosen), chosen)
        return self.menu.schedule(chosen)

    def _grant(self, wish: Wish, given: Chosen | None = None) -> Schedule:
        def pick(name: str, choices: Sequence[Any], chosen: Chosen) -> Any:
            wanted = wish[name]
            return _closest(choices, wanted(chosen, choices) if callable(wanted) else wanted)

        return self._build(pick, given)

    def _path(self, schedule: Schedule) -> list[tuple[str, Sequence[Any], Any]]:
        wish, path = self.menu.chosen(schedule), []

        def pick(name: str, choices: Sequence[Any], _: Chosen) -> Any:
            path.append((name, choices, _closest(choices, wish[name])))
            return path[-1][2]

        self._build(pick)
        return path


_STAND_INS = {"ahead": "block", "once": "block", "nmk": "nkm", "mnk": "mkn"}


def _closest(choices: Sequence[Any], wanted: Any) -> Any:
    if wanted in choices:
        return wanted
    if isinstance(wanted, str):
        return _STAND_INS[wanted] if _STAND_INS.get(wanted) in choices else choices[0]
    if isinstance(wanted, tuple):
        return min(reversed(choices), key=lambda choice: sum(map(_distance, choice, wanted)))
    return min(choices, key=lambda choice: _distance(choice, wanted))


def _distance(a: float, b: float) -> float:
    return abs(math.log((a + 0.5) / (b + 0.5)))
