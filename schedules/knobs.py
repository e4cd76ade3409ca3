"""What the schedules of every family share: they are flat sets of named knobs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self

from tilewright.ir.errors import ScheduleError, quote


@dataclass(frozen=True)
class Knobs:
    """The base class of schedules, whose fields are the knobs.

    Stored schedules lack any knob that was added later, so a new knob's default must keep their meaning.
    """

    @property
    def threads(self) -> int:
        """How many of the host's threads the kernel uses."""
        return 1

    @property
    def sharing(self) -> tuple[int, ...]:
        """How the threads divide the work. Schedules that agree on this leave each result in the same core's cache."""
        return (self.threads,)

    @property
    def calls_library(self) -> bool:
        """Whether the kernel calls the installed BLAS, and so cannot run without it."""
        return False

    @property
    def is_scalable(self) -> bool:
        """Whether the kernel uses SVE."""
        return False

    def knobs(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, Any]) -> Self:
        """Read stored knobs, which are data from outside and may be anything."""
        family: type = cls
        types = _types(family)
        for name, value in knobs.items():
            if type(value) is not types.get(name):
                raise ScheduleError(f"knob {quote(name)} is unknown, or cannot be {quote(value)}")
        try:
            return cls(**knobs)
        except TypeError as error:
            raise ScheduleError(f"the schedule is incomplete: {error}") from None


@cache
def _types(family: type) -> dict[str, object]:
    return {field.name: field.type for field in fields(family)}
