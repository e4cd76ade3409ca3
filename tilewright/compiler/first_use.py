"""Checking a kernel against the reference at its first use, if its kind has never run on its hardware."""

import json
import os
import platform
import warnings
from collections.abc import Sequence

from tilewright.backends.registry import backend_for, runs_here, space_for
from tilewright.backends.rehearsal import faults_of
from tilewright.schedules.knobs import Knobs

from .cache import recall, remember
from .lookup import Choice

SWITCH = "TILEWRIGHT_FIRST_USE_CHECK"

_passed: set[str] = set()


def proven(choices: Sequence[Choice]) -> list[Choice]:
    """The choices, with an older kernel in place of each that proves wrong on this machine."""
    result = list(choices)
    doubted = {place: rest for place, each in enumerate(choices) if (rest := _fallbacks(each)) is not None}
    while doubted := {place: rest for place, rest in doubted.items() if not _has_passed(result[place])}:
        tried = {place: result[place] for place in doubted}
        faults = faults_of([(x.key.workload, x.schedule, x.key.setting.target) for x in tried.values()])
        for (place, choice), fault in zip(tried.items(), faults, strict=True):
            if not fault:
                _passed.add(_identity(choice))
                remember(_identity(choice), b"")
            elif doubted[place]:
                result[place] = older = _older(choice, doubted[place].pop(0))
                _warn(choice, f"{fault}. It is replaced by [{older.schedule}]")
            else:
                del doubted[place]
                _warn(choice, f"{fault}. There is no older kernel, so its results may be wrong")
    return result


def _older(failed: Choice, schedule: Knobs) -> Choice:
    reason = f"[{failed.schedule}] failed its first-use check, so this is an older kernel"
    return Choice(failed.key, space_for(failed.key).admit(schedule), "default", failed.database, reason=reason)


def _warn(failed: Choice, outcome: str) -> None:
    warnings.warn(f"{failed.key.workload} [{failed.schedule}] failed its first-use check: {outcome}.", stacklevel=3)


def _fallbacks(choice: Choice) -> list[Knobs] | None:
    """None if there is nothing to check. A winner was verified when it was tuned, and a given schedule is as given."""
    target = choice.key.setting.target
    fallbacks = getattr(backend_for(target), "fallbacks", None)
    if not fallbacks or not choice.is_miss or os.environ.get(SWITCH) == "off" or not runs_here(target):
        return None
    older: list[Knobs] | None = fallbacks(choice.key.workload, choice.schedule, target)
    return older


def _has_passed(choice: Choice) -> bool:
    return _identity(choice) in _passed or recall(_identity(choice)) is not None


def _identity(choice: Choice) -> str:
    """Machines may share a cache, so it names this one."""
    key = choice.key
    return json.dumps(
        ["first use", platform.node(), key.setting.target.name, str(key.workload), choice.schedule.knobs()]
    )
