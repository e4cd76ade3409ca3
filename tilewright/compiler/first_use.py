"""Checking a kernel against the reference at its first use, if its kind has never run on its hardware."""

import json
import os
import warnings
from collections.abc import Sequence

from tilewright.backends.registry import backend_for, runs_here, space_for
from tilewright.backends.rehearsal import verdicts_on
from tilewright.schedules.knobs import Knobs
from tilewright.targets.host import host_target

from .cache import recall, remember
from .lookup import Choice

SWITCH = "TILEWRIGHT_FIRST_USE_CHECK"

_settled: set[str] = set()
"""The kernels that this process need not check again. Only those that passed are also in the cache."""


def proven(choices: Sequence[Choice]) -> list[Choice]:
    """The choices, with an older kernel in place of each that proves wrong on this machine."""
    result = list(choices)
    doubted = {place: rest for place, each in enumerate(choices) if (rest := _fallbacks(each)) is not None}
    while doubted := {place: rest for place, rest in doubted.items() if not _is_settled(result[place])}:
        tried = {place: result[place] for place in doubted}
        verdicts = verdicts_on([(x.key.workload, x.schedule, x.key.setting.target) for x in tried.values()])
        for (place, choice), verdict in zip(tried.items(), verdicts, strict=True):
            failure = f"failed its first-use check: {verdict.fault}"
            if not verdict.fault:
                _settled.add(_identity(choice))
                remember(_identity(choice), b"")
            elif not verdict.has_run:
                _settled.add(_identity(choice))
                _warn(choice, f"is used without its first-use check, which could not be made: {verdict.fault}")
            elif doubted[place]:
                result[place] = older = _older(choice, doubted[place].pop(0))
                _warn(choice, f"{failure}. It is replaced by [{older.schedule}]")
            else:
                _settled.add(_identity(choice))
                _warn(choice, f"{failure}. There is no older kernel, so its results may be wrong")
    return result


def _older(failed: Choice, schedule: Knobs) -> Choice:
    reason = f"[{failed.schedule}] failed its first-use check, so this is an older kernel"
    return Choice(failed.key, space_for(failed.key).admit(schedule), "default", failed.database, reason=reason)


def _warn(choice: Choice, outcome: str) -> None:
    warnings.warn(f"{choice.key.workload} [{choice.schedule}] {outcome}.", stacklevel=3)


def _fallbacks(choice: Choice) -> list[Knobs] | None:
    """None if there is nothing to check. A winner was verified when it was tuned, and a given schedule is as given."""
    target = choice.key.setting.target
    fallbacks = getattr(backend_for(target), "fallbacks", None)
    if not fallbacks or not choice.is_miss or os.environ.get(SWITCH) == "off" or not runs_here(target):
        return None
    older: list[Knobs] | None = fallbacks(choice.key.workload, choice.schedule, target)
    return older


def _is_settled(choice: Choice) -> bool:
    return _identity(choice) in _settled or recall(_identity(choice)) is not None


def _identity(choice: Choice) -> str:
    """Machines of different kinds may share a cache, so it names this one's."""
    key = choice.key
    kernel = key.setting.target.name, str(key.workload), choice.schedule.knobs()
    return json.dumps(["first use", host_target().name, *kernel])
