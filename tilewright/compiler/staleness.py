"""Telling whether a stored record was measured with other code than this installation generates."""

from functools import cache

from tilewright.backends.protocols import Backend
from tilewright.backends.registry import backend_for
from tilewright.codegen.probes import ANCHOR_VERSION
from tilewright.database.records import Record
from tilewright.ir.errors import TargetError
from tilewright.targets.lookup import resolve_target


def is_stale(record: Record) -> bool:
    """Each record is compared with the version of its own target's backend.

    If that backend is not installed, there is no version to compare with, and only the anchor's counts.
    """
    if record["anchor_version"] != ANCHOR_VERSION:
        return True
    backend = _installed_backend(record["target"])
    return backend is not None and record["generator_version"] != backend.version


@cache
def _installed_backend(target: str) -> Backend | None:
    try:
        return backend_for(resolve_target(target))
    except TargetError:
        return None
