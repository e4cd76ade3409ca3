"""A workload's schedule space: a menu, with ways to sample it, walk it and move within it."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tilewright.ir.errors import Error, ScheduleError
from tilewright.ir.sizes import greatest

from .goal import Goal
from .knobs import Knobs
from .menu import WHOLE, AnyPlan, Chosen, Features, Hints, Menu, Wish

REACH = 3
"""A neighbour's size lies at most this many choices away, or at an end of the range."""
_MAX_WALK = 100_000
"""Under a cap on the workspace, a walk stops after this many schedules, since nearly all may exceed the cap."""


def own_features(plan: Any, cold: bool) -> Features:
    """The features of a plan that describes itself, as a plug-in's does."""
    return dict(plan.features())


class Space:
    """The schedules on a menu that need no more than `max_workspace` bytes. Every one that it gives is legal."""

    def __init__(
        self,
        menu: Menu,
        max_workspace: int | None = None,
        *,
        features: Callable[[Any, bool], Features] = own_features,
    ) -> None:
        self.menu = menu
        self.max_workspace = max_workspace
        self.hints: Hints = getattr(menu, "hints", Hints())
        self._knobs = menu.knobs
        self._features = features

    @property
    def dimensions(self) -> tuple[str, ...]:
        return tuple(self._knobs)

    @property
    def family(self) -> str:
        """Spaces of one family have the same features, and share a cost model."""
        return str(getattr(self.menu, "name", self.menu.family.__name__))

    @property
    def kinds(self) -> int:
        """How many of the first starting points differ in kind. The model cannot rank them, so each is measured."""
        return int(getattr(self.menu, "kinds", 1))

    def within(self, goal: Goal) -> "Space":
        """The part of the space that can meet a goal."""
        if goal == Goal():
            return self
        least = self._workspace(self._most_frugal)
        if goal.max_workspace is not None and least > goal.max_workspace:
            raise Error(f"no schedule fits in {goal.max_workspace:,} bytes of workspace; the least is {least:,}")
        cap = least if goal.objective == "memory" else goal.max_workspace
        return Space(self.menu, cap, features=self._features)

    def plan(self, schedule: Knobs) -> AnyPlan:
        """Raises `ScheduleError` if the schedule is illegal or over the cap. It need not be on the menu."""
        plan = self.menu.plan(schedule)
        if self.max_workspace is not None and greatest(plan.workspace_bytes) > self.max_workspace:
            raise ScheduleError(f"it needs {greatest(plan.workspace_bytes):,} bytes of workspace")
        return plan

    def features(self, schedule: Knobs, cold: bool) -> Features:
        """A schedule as the cost model sees it. `cold` says that the weights come from memory on every call."""
        return self._features(self.plan(schedule), cold)

    def read(self, knobs: Mapping[str, Any]) -> Knobs:
        """The schedule with these stored knobs. Raises as `plan` does."""
        schedule: Knobs = getattr(self.menu, "read", self.menu.family.from_knobs)(knobs)
        self.plan(schedule)
        return schedule

    @cached_property
    def default(self) -> Knobs:
        return next(self.starting_points())

    def starting_points(self) -> Iterator[Knobs]:
        """Schedules that follow from the machine's description alone, the most promising first."""
        return (self.admit(self._grant(wish)) for wish in self.menu.starting_points())

    def understands(self, schedule: Knobs) -> bool:
        """Whether a schedule is of this space's family, or of one that extends it or that it extends."""
        return isinstance(schedule, self.menu.family) or issubclass(self.menu.family, type(schedule))

    def offers_the_same(self, other: "Space") -> bool:
        """Whether two spaces offer the same choices for their first knob, on which all the others depend."""
        first = self.dimensions[0]
        return other.dimensions[0] == first and list(self._knobs[first]({})) == list(other._knobs[first]({}))

    def nearest(self, schedule: Knobs) -> Knobs:
        """The schedule on this menu that is most like one from another. An unrelated family's gives the default."""
        return self.admit(self._grant(self.menu.chosen(schedule))) if self.understands(schedule) else self.default

    def decode(self, point: Mapping[str, float]) -> Knobs:
        """The schedule at a point of the unit cube. Each coordinate picks among its knob's choices."""

        def pick(name: str, choices: Sequence[Any], _: Chosen) -> Any:
            return choices[min(int(point[name] * len(choices)), len(choices) - 1)]

        return self.admit(self._build(pick))

    def encode(self, schedule: Knobs) -> dict[str, float]:
        """A point that decodes to `schedule`, or to the nearest schedule on the menu."""
        return {name: (choices.index(value) + 0.5) / len(choices) for name, choices, value in self._path(schedule)}

    def sample(self, rng: random.Random) -> Knobs:
        return self.admit(self._build(lambda _, choices, __: rng.choice(choices)))

    def neighbours(self, schedule: Knobs) -> list[Knobs]:
        """Change one knob at a time to a nearby choice. The later knobs keep as close to their values as they can."""
        path = self._path(schedule)
        chosen = {name: value for name, _, value in path}
        wish = dict(chosen)
        for name, choices, value in path:
            if name in self.hints.most_stays and value == choices[-1]:
                wish[name] = WHOLE
            elif name in self.hints.least_stays and value == choices[0]:
                wish[name] = 1
        found = []
        for index, (name, choices, value) in enumerate(path):
            before = dict(itertools.islice(chosen.items(), index))
            here = choices.index(value)
            for place, choice in enumerate(choices):
                is_near = type(choice) is not int or abs(place - here) <= REACH or place in (0, len(choices) - 1)
                if place != here and is_near:
                    found.append(self.admit(self._grant(wish, before | {name: choice})))
        return found

    def admit(self, schedule: Knobs) -> Knobs:
        """Return a schedule unchanged if it fits under the cap, and otherwise the mildest economy that does."""
        if self._fits(schedule):
            return schedule
        return next(filter(self._fits, self._economies(schedule)), None) or self._most_frugal

    def __iter__(self) -> Iterator[Knobs]:
        knobs = list(self._knobs.items())

        def walk(chosen: dict[str, Any]) -> Iterator[Knobs]:
            if len(chosen) == len(knobs):
                yield self.menu.schedule(chosen)
                return
            name, choices = knobs[len(chosen)]
            for choice in choices(chosen):
                yield from walk(chosen | {name: choice})

        if self.max_workspace is None:
            return walk({})
        return filter(self._fits, itertools.islice(walk({}), _MAX_WALK))

    def _build(self, pick: Callable[[str, Sequence[Any], Chosen], Any], given: Chosen | None = None) -> Knobs:
        """Go through the knobs in order, and let `pick` choose each one that is not `given`."""
        chosen = dict(given or {})
        for name, choices in self._knobs.items():
            if name not in chosen:
                chosen[name] = pick(name, choices(chosen), chosen)
        return self.menu.schedule(chosen)

    def _grant(self, wish: Wish, given: Chosen | None = None) -> Knobs:
        """Return the schedule that comes closest to a wish, knob by knob. The knobs in `given` are already decided."""

        def pick(name: str, choices: Sequence[Any], chosen: Chosen) -> Any:
            wanted = wish[name]
            return self._closest(choices, wanted(chosen, choices) if callable(wanted) else wanted)

        return self._build(pick, given)

    def _path(self, schedule: Knobs) -> list[tuple[str, Sequence[Any], Any]]:
        """List each knob's name, choices and value on the way to the nearest schedule on the menu."""
        wish = self.menu.chosen(schedule)
        path = []

        def pick(name: str, choices: Sequence[Any], _: Chosen) -> Any:
            value = self._closest(choices, wish[name])
            path.append((name, choices, value))
            return value

        self._build(pick)
        return path

    def _fits(self, schedule: Knobs) -> bool:
        return self.max_workspace is None or self._workspace(schedule) <= self.max_workspace

    def _workspace(self, schedule: Knobs) -> int:
        """For a range of sizes, what the greatest of them needs."""
        return greatest(self.menu.plan(schedule).workspace_bytes)

    def _economies(self, schedule: Knobs) -> Iterator[Knobs]:
        return map(self._grant, self.menu.economies(self.menu.chosen(schedule)))

    @cached_property
    def _most_frugal(self) -> Knobs:
        starts = map(self._grant, self.menu.starting_points())
        candidates = (each for start in starts for each in (start, *self._economies(start)))
        return min(candidates, key=self._workspace)

    def _closest(self, choices: Sequence[Any], wanted: Any) -> Any:
        if wanted in choices:
            return wanted
        if isinstance(wanted, str):
            stand_in = self.hints.stand_ins.get(wanted)
            return stand_in if stand_in in choices else choices[0]
        if isinstance(wanted, tuple):
            return min(reversed(choices), key=lambda choice: sum(map(_distance, choice, wanted)))
        return min(choices, key=lambda choice: _distance(choice, wanted))


def _distance(a: float, b: float) -> float:
    """Compare two sizes by their ratio. The offset keeps the ratio finite when a size is 0."""
    return abs(math.log((abs(a) + 1.5) / (abs(b) + 1.5)))
