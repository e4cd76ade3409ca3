"""The calls that `tilewright record` lists, and the line of JSON that stores each. docs/blas.md gives the format."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.routines import Routine
from tilewright.ir.spec import parse_spec
from tilewright.targets.limits import MAX_THREADS

VERSION_FIELD, VERSION = "calls_format", 1
BETAS = ("0", "1", "other")


@dataclass(frozen=True, kw_only=True)
class RecordedCall:
    """All the calls that a program made with the same arguments, apart from addresses and the scalars' values."""

    routine: str
    shape: str
    """The sizes of the row-major call, for people to read."""
    workload: Routine | None
    reason: str = ""
    """Why there is no workload."""
    count: int
    seconds: float
    threads: int
    """How many the library had at the time."""
    library: str
    symbol: str
    beta: str = "0"
    alignment: tuple[int, ...] = (64, 64, 64)
    """In bytes, the least that each of the three arrays had, up to a cache line."""
    batch_strides: tuple[int, ...] = (0, 0, 0)
    scattered: int = 0
    """For a batch whose matrices are not evenly spaced, their number. The workload is then one of its products."""

    def as_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {VERSION_FIELD: VERSION, **values, "workload": self.workload and str(self.workload)}


def read_call(line: str) -> RecordedCall:
    """Fields that it does not know are ignored, and those with a default may be left out."""
    try:
        stored = json.loads(line, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"a call record has one JSON object on each line, and this is none ({error})") from None
    if (version := stored.get(VERSION_FIELD)) is None:
        raise SpecError(f"this is not a line of a call record, since it has no {VERSION_FIELD}")
    if not _is_whole(version, 1):
        raise SpecError(f"{VERSION_FIELD} cannot be {quote(json.dumps(version))} in a call record")
    if version > VERSION:
        raise SpecError(
            f"this call record has format {version}, and we read formats up to {VERSION}; upgrade Tilewright"
        )

    values = {each.name: stored[each.name] for each in fields(RecordedCall) if each.name in stored}
    for name, value in values.items():
        if not _CHECKS[name](value):
            raise SpecError(f"{name} cannot be {quote(json.dumps(value))} in a call record")
    if missing := [name for name in _CHECKS if name not in values and not hasattr(RecordedCall, name)]:
        raise SpecError(f"this call has no {missing[0]}; record the program again")
    workload = None if values["workload"] is None else parse_spec(values["workload"])
    if not isinstance(workload, Routine | None):
        raise SpecError(f"the workload of a recorded call is one of BLAS's routines, not {workload}")
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    values["workload"] = workload
    return RecordedCall(**values)


def _number(text: str) -> int | float:
    """A tool that filters a record may write 3 as 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _is_whole(value: Any, least: int = 0, most: int = 2**62) -> bool:
    return type(value) is int and least <= value <= most


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_triple(value: Any, least: int, most: int = 2**62) -> bool:
    return isinstance(value, list) and len(value) == 3 and all(_is_whole(each, least, most) for each in value)


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("routine", "shape", "reason", "library", "symbol"), _is_text),
    "workload": lambda value: value is None or _is_text(value),
    "count": lambda value: _is_whole(value, 1),
    "seconds": lambda value: _is_whole(value) or (type(value) is float and 0 <= value < math.inf),
    "threads": lambda value: _is_whole(value, 1, MAX_THREADS),
    "beta": lambda value: value in BETAS,
    "alignment": lambda value: _is_triple(value, 1, 64),
    "batch_strides": lambda value: _is_triple(value, 0),
    "scattered": _is_whole,
}
