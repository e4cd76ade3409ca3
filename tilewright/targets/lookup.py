"""From a name to a target: one of ours, or one that a plug-in describes."""

from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

from tilewright.ir.errors import TargetError

from .catalog import TARGET_NAMES, parse_target
from .gpus import GPUS
from .host import host_target
from .target import Target


def resolve_target(name: str) -> Target:
    """Return the target that a user named. This machine's own name gives this machine, with its real caches."""
    name = str(name).strip().lower()
    if name in ("host", host_target().name):
        return host_target()
    if name.partition("+")[0] not in TARGET_NAMES and (target := _gpu(name) or _plugged_in().get(name)):
        return target
    target = parse_target(name)
    return host_target() if target.name == host_target().name else target


def known_targets() -> list[Target]:
    """List every target that has a name, beginning with this machine's."""
    names = [host_target().name, *TARGET_NAMES, *(each.name for each in GPUS), *_plugged_in()]
    return list(map(resolve_target, dict.fromkeys(names)))


def load_plug_in(point: metadata.EntryPoint) -> Any:
    try:
        return point.load()
    except Exception as error:
        raise TargetError(f"the plug-in {point.value} cannot be loaded: {error!r}; mend it or remove it") from error


def _gpu(name: str) -> Target | None:
    return next((each for each in GPUS if each.name == name), None)


@cache
def _plugged_in() -> Mapping[str, Target]:
    found = {}
    for point in metadata.entry_points(group="tilewright.targets"):
        target = load_plug_in(point)
        if not isinstance(target, Target) or target.name != target.name.strip().lower():
            raise TargetError(f"the plug-in {point.value} must be a Target with a lower-case name")
        found[target.name] = target
    return found
