"""Knobs as optuna's parameters, under their own names and with their own values.

A knob's legal values depend on the other knobs, whereas optuna wants a fixed domain for each parameter. So a domain
spans all that its knob can be, and a point that optuna asks for stands for the nearest legal schedule.
"""

import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from tilewright.database.records import to_json
from tilewright.ir.errors import ScheduleError
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

Point: TypeAlias = Mapping[str, Any]
Domains: TypeAlias = dict[str, BaseDistribution]

SAMPLES = 128
"""A space is too large to walk, so its domains come from its starting points and so many random schedules."""
SCHEDULE = "schedule"
"""The user attribute in which a trial holds the knobs that were measured."""


def domains_of(schedules: Iterable[Point]) -> Domains:
    """The least domains that hold these knobs. Whole numbers make a range, and anything else a set of choices."""
    values: dict[str, list[Any]] = {}
    for knobs in schedules:
        for name, value in knobs.items():
            values.setdefault(name, []).append(_plain(value))
    return {name: _domain(seen) for name, seen in values.items()}


def domains_for(space: Space, known: Iterable[Knobs]) -> Domains:
    rng = random.Random(0)
    schedules = [*space.starting_points(), *(space.sample(rng) for _ in range(SAMPLES)), *known]
    return domains_of(schedule.knobs() for schedule in schedules)


def point_of(knobs: Point, domains: Domains) -> dict[str, Any]:
    """The point that is nearest to some knobs."""
    return {name: _within(domains[name], _plain(value)) for name, value in knobs.items() if name in domains}


def nearest_legal(space: Space, point: Point, pinned: Collection[str] = ()) -> Knobs | None:
    """The nearest schedule on the menu. The `pinned` knobs keep their values where that is legal, even off the menu.

    It gives None if the family has no such schedule at all, not even an illegal one.
    """
    try:
        nearest = space.nearest(space.menu.family.from_knobs(point))
    except ScheduleError:
        return None
    if pinned:
        for knobs in (point, nearest.knobs() | {name: point[name] for name in pinned}):
            with suppress(ScheduleError):
                if (schedule := space.read(knobs)).threads <= nearest.threads:
                    return schedule
    return nearest


def _domain(values: Sequence[Any]) -> BaseDistribution:
    if all(type(value) is int for value in values):
        # Sizes matter by their ratios.
        return IntDistribution(min(values), max(values), log=min(values) > 0)
    return CategoricalDistribution(sorted(set(values), key=lambda value: (type(value).__name__, value)))


def _within(domain: BaseDistribution, value: Any) -> Any:
    if isinstance(domain, IntDistribution):
        return min(max(value, domain.low), domain.high)
    assert isinstance(domain, CategoricalDistribution)
    return value if value in domain.choices else domain.choices[0]


def _plain(value: Any) -> Any:
    """The schedule of a range has a list among its knobs, which a parameter cannot hold."""
    return value if isinstance(value, bool | int | float | str) else to_json(value)
