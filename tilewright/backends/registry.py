"""Which backend and device serve a target."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cache
from importlib import metadata
from typing import Any

from tilewright.ir.errors import Error, ScheduleError, TargetError
from tilewright.schedules.choices import Choices
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.menu import Features
from tilewright.schedules.ranges.cover import Cover
from tilewright.schedules.space import Space
from tilewright.targets.lookup import load_plug_in
from tilewright.targets.target import Target

from .family import Family, family_of, operand_sizes
from .protocols import Backend, Device

_GROUP = "tilewright.backends"
_BUILT_IN = {"cpu": "tilewright.backends.cpu:CpuBackend", "cuda": "tilewright.backends.cuda:CudaBackend"}


def backend_for(target: Target) -> Backend:
    return _backend(target.backend)


def space_for(key: Key) -> Space:
    setting, backend = key.setting, backend_for(key.setting.target)
    space = backend.space(backend.accept(key.workload), setting.target, setting.threads)
    try:
        return space.within(setting.goal)
    except Error as error:
        raise Error(f"{key.workload}: {error}") from None


def traits_of(key: Key) -> Features:
    """What makes two workloads want the same schedule, as the family that takes this one sees it."""
    family = family_of(key.workload, _families(backend_for(key.setting.target)))
    return (family.traits if family else operand_sizes)(key.workload)


def show_schedule(knobs: object) -> str:
    """Stored knobs in words, for when their workload is not at hand."""
    if not isinstance(knobs, dict):
        return str(knobs)
    try:
        return str(
            Cover.read(knobs, _read_schedule) if isinstance(knobs.get("pieces"), list) else _read_schedule(knobs)
        )
    except ScheduleError:
        return json.dumps(knobs)


def _read_schedule(knobs: Mapping[str, Any]) -> Knobs:
    for reader in _schedule_types():
        with contextlib.suppress(ScheduleError):
            return reader.from_knobs(knobs)
    raise ScheduleError("no family has these knobs")


def device_for(target: Target) -> Device:
    return backend_for(target).device(target)


def runs_here(target: Target) -> bool:
    try:
        device_for(target)
    except TargetError:
        return False
    return True


def _families(backend: Backend) -> Sequence[Family[Any]]:
    """A plug-in need not have a table of families."""
    return getattr(backend, "families", ())


@cache
def _schedule_types() -> list[type[Knobs]]:
    """Those of the built-in families, with the fewest knobs first. `Choices` reads any knobs, so it comes last."""
    types = dict.fromkeys(family.schedule for name in _BUILT_IN for family in _families(_backend(name)))
    types.pop(Cover, None)  # It is not flat.
    return sorted(types, key=lambda each: (each is Choices, len(fields(each))))


@cache
def _backend(name: str) -> Backend:
    ours = [metadata.EntryPoint(name, _BUILT_IN[name], _GROUP)] if name in _BUILT_IN else []
    for point in ours or metadata.entry_points(group=_GROUP, name=name):
        backend: Backend = load_plug_in(point)()
        return backend
    raise TargetError(f"no backend is called {name!r}; install the plug-in that has it")
