"""Exports: winners and findings as sorted JSON Lines, for version control. Each line stands on its own."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

from tilewright.ir.errors import DatabaseError, quote
from tilewright.ir.text import LongLineError, read_lines

from .files import refuse_newer
from .records import JSON_COLUMNS, Record, machine_id, to_json
from .schema import FORMAT
from .tables import TABLES, Table
from .uses import Use

WINNER_FORMAT = 1
"""A line states the oldest format that has its kind, so exports of winners still open in older releases."""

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
_OPTIONAL_FIELDS: Mapping[str, tuple[type, ...]] = {
    "count": (int,),
    "name": (str,),
    "count_stated": (str,),
    "name_stated": (str,),
    "flops": (int,),
}
"""A line has these only where they are known. A reader ignores the fields that it does not know."""


@dataclass(frozen=True)
class Line:
    """The line of a winner or of an override."""

    promotion: Record
    machine: str
    """The description of the machine that measured it."""
    use: Use
    flops: int | None
    """Of a user's own kernel."""

    def __str__(self) -> str:
        fields = self.promotion | {name: json.loads(self.promotion[name]) for name in JSON_COLUMNS}
        fields["machine"] = json.loads(self.machine)
        known: Record = {"format": WINNER_FORMAT, **{name: fields[name] for name in _FIELDS}}
        if self.use.count_stated:
            known |= {"count": self.use.count, "count_stated": self.use.count_stated}
        if self.use.name_stated:
            known |= {"name": self.use.name, "name_stated": self.use.name_stated}
        if self.flops is not None:
            known["flops"] = self.flops
        return json.dumps(known)


@dataclass(frozen=True)
class FindingLine:
    """The line of a row from one of the tables of findings."""

    table: Table
    values: Record

    def __str__(self) -> str:
        return json.dumps({"format": FORMAT, "table": self.table.name, **self.values})


def read_export(path: Path) -> Iterator[Line | FindingLine]:
    number = 0
    try:
        for number, text in enumerate(read_lines(path), 1):  # noqa: B007
            if text.strip():
                fields = _of_known_format(path, json.loads(text))
                yield _finding_line(fields) if "table" in fields else _line(_checked(fields))
    except (ValueError, RecursionError, LongLineError) as error:
        raise DatabaseError(f"{path}, line {number or 1}: not a line of a Tilewright export ({error})") from None


def _line(fields: Record) -> Line:
    """A count or a name that was added by hand, without a time, is taken to be as old as the winner."""
    use = Use()
    if fields.get("count"):
        use.count, use.count_stated = fields["count"], fields.get("count_stated") or fields["created"]
    if fields.get("name"):
        use.name, use.name_stated = fields["name"], fields.get("name_stated") or fields["created"]
    machine = to_json(fields["machine"])
    texts = {name: to_json(fields[name]) for name in JSON_COLUMNS}
    return Line(fields | texts | {"machine": machine_id(machine)}, machine, use, fields.get("flops"))


def _finding_line(fields: Record) -> FindingLine:
    if not isinstance(fields["table"], str) or fields["table"] not in TABLES:
        raise ValueError(f"there is no table {quote(fields['table'])}")
    table = TABLES[fields["table"]]
    table.row(fields)  # It checks the values while the line's number is known.
    return FindingLine(table, fields)


def _of_known_format(path: Path, fields: Any) -> Record:
    if not isinstance(fields, dict) or type(fields.get("format")) is not int:
        raise ValueError("it has no format number")
    refuse_newer(path, fields["format"])
    return fields


def _checked(fields: Record) -> Record:
    present = {name: types for name, types in _OPTIONAL_FIELDS.items() if name in fields}
    for name, types in {**_FIELDS, **present}.items():
        if name not in fields:
            raise ValueError(f"it has no {name}")
        value = fields[name]
        is_number = type(value) in (int, float)
        if type(value) not in types or (is_number and not (0 <= value < 2**63 and math.isfinite(value))):
            raise ValueError(f"{name} cannot be {quote(value)}")
        if isinstance(value, str):
            value.encode()  # Refuses lone surrogates, which SQLite cannot store.
    return fields
