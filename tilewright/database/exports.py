"""Exports: winners as sorted JSON Lines, for version control. Each line stands on its own."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from tilewright.ir.errors import DatabaseError, quote
from tilewright.ir.text import LongLineError, read_lines

from .files import refuse_newer
from .records import JSON_COLUMNS, Record, machine_id, to_json
from .schema import FORMAT

_NUMBER = (float, int, NoneType)
_FIELDS: Mapping[str, tuple[type, ...]] = {
    "workload": (str,),
    "target": (str,),
    "threads": (int,),
    "cache": (str,),
    "objective": (str,),
    "max_workspace": (int, NoneType),
    "model": (str,),
    "schedule": (dict,),
    "seconds": _NUMBER,
    "ratio": _NUMBER,
    "default_ratio": _NUMBER,
    "trials": (int,),
    "workspace_bytes": (int, NoneType),
    "code_hash": (str, NoneType),
    "generator_version": (int,),
    "anchor_version": (int,),
    "created": (str,),
    "id": (str,),
    "replaces": (list,),
    "machine": (dict,),
    "samples": (list,),
    "anchor_samples": (list,),
}


def export_lines(winners: Iterable[Record], machines: Mapping[str, str]) -> list[str]:
    lines = []
    for winner in winners:
        fields = winner | {name: json.loads(winner[name]) for name in JSON_COLUMNS}
        fields["machine"] = json.loads(machines.get(winner["machine"], "{}"))
        lines.append(json.dumps({"format": FORMAT, **{name: fields[name] for name in _FIELDS}}) + "\n")
    return sorted(lines)


def read_export(path: Path) -> Iterator[tuple[Record, str]]:
    """Each promotion, and the description of the machine that measured it."""
    number = 0
    try:
        for number, line in enumerate(read_lines(path), 1):  # noqa: B007
            if line.strip():
                fields = _checked(path, json.loads(line))
                machine = to_json(fields["machine"])
                texts = {name: to_json(fields[name]) for name in JSON_COLUMNS}
                yield fields | texts | {"machine": machine_id(machine)}, machine
    except (ValueError, RecursionError, LongLineError) as error:
        raise DatabaseError(f"{path}, line {number or 1}: not a line of a Tilewright export ({error})") from None


def _checked(path: Path, fields: Any) -> Record:
    if not isinstance(fields, dict) or type(fields.get("format")) is not int:
        raise ValueError("it has no format number")
    refuse_newer(path, fields["format"])
    for name, types in _FIELDS.items():
        if name not in fields:
            raise ValueError(f"it has no {name}")
        value = fields[name]
        is_number = type(value) in (int, float)
        if type(value) not in types or (is_number and not (0 <= value < 2**63 and math.isfinite(value))):
            raise ValueError(f"{name} cannot be {quote(value)}")
        if isinstance(value, str):
            value.encode()  # Refuses lone surrogates, which SQLite cannot store.
    return fields
