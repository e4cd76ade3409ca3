"""The simplest menu: each knob has a list of values, and some combinations are ruled out."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

from tilewright.ir.errors import ScheduleError, quote
from tilewright.ir.operand import Operand

from .knobs import Knobs
from .menu import Chosen, Wish
from .space import Space
from .storage import Packing

MAX_COMBINATIONS = 100_000


@dataclass(frozen=True)
class Choices(Knobs):
    """A schedule whose knobs are not known in advance. It holds pairs of a name and a value, sorted by name."""

    values: tuple[tuple[str, Any], ...]

    @property
    def threads(self) -> int:
        count = self.knobs().get("threads")
        return count if type(count) is int else 1

    def knobs(self) -> dict[str, Any]:
        return dict(self.values)

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, Any]) -> Self:
        for name, value in knobs.items():
            if type(value) not in (int, bool, float, str):
                raise ScheduleError(f"knob {quote(name)} cannot be {quote(value)}")
        return cls(tuple(sorted(knobs.items())))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values)


@dataclass(frozen=True)
class ChoicePlan:
    described: Mapping[str, float]
    workspace_bytes: int = 0

    def features(self) -> dict[str, float]:
        return dict(self.described)

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        return {}


class ChoiceMenu:
    family: ClassVar[type[Knobs]] = Choices

    def __init__(self, name: str, choices: Mapping[str, Sequence[Any]], is_legal: Callable[[Chosen], bool]) -> None:
        if math.prod(map(len, choices.values())) > MAX_COMBINATIONS:
            raise ScheduleError(f"{name} has more than {MAX_COMBINATIONS:,} combinations of choices")
        self.name = f"{name}({', '.join(choices)})"
        self._choices = choices
        self._is_legal = is_legal
        combinations = (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))
        self._legal = list(filter(is_legal, combinations))
        if not self._legal:
            raise ScheduleError(f"{name} has no legal combination of choices")
        self._next: dict[tuple[Any, ...], set[Any]] = {}
        """Maps the values of the first few knobs to the values of the next that lead to a legal combination."""
        for values in (tuple(each.values()) for each in self._legal):
            for place, value in enumerate(values):
                self._next.setdefault(values[:place], set()).add(value)

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        def offered(place: int, chosen: Chosen) -> list[Any]:
            earlier = itertools.islice(self._choices, place)
            return sorted(self._next[tuple(chosen[name] for name in earlier)])

        return {name: partial(offered, place) for place, name in enumerate(self._choices)}

    def schedule(self, chosen: Chosen) -> Choices:
        return Choices.from_knobs(chosen)

    def chosen(self, schedule: Choices) -> dict[str, Any]:
        return self._legal[0] | {name: value for name, value in schedule.values if name in self._choices}

    def plan(self, schedule: Choices) -> Any:
        knobs = schedule.knobs()
        is_offered = knobs.keys() == self._choices.keys() and all(
            type(value) is type(self._choices[name][0]) and value in self._choices[name]
            for name, value in knobs.items()
        )
        if not is_offered or not self._is_legal(knobs):
            raise ScheduleError("it is not among the choices")
        # The cost model needs numbers, so a word is described by its position among the choices.
        sizes = {name: self._choices[name].index(x) if isinstance(x, str) else abs(x) for name, x in knobs.items()}
        return ChoicePlan({name: math.log2(1 + size) for name, size in sizes.items()})

    def starting_points(self) -> Iterator[Wish]:
        yield self._legal[0]

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return iter(())


def choice_space(
    name: str, choices: Mapping[str, Sequence[Any]], is_legal: Callable[[Chosen], bool] = lambda _: True
) -> Space:
    """Make a space of every legal combination of some numbers, bools or words. The first one is the default.

    Spaces with one `name` and the same knobs share what the cost model learns.
    """
    return Space(ChoiceMenu(name, choices, is_legal))
