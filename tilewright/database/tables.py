"""The tables of findings: what was learnt about a model as a whole, or about anything else that is not one key.

A table is one declaration here. Its SQL, its lines in an export and its merging all follow from that. Rows are only
added, and the latest row about a subject holds, so the order of merging makes no difference.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, TypeAlias, get_args

from tilewright.ir.errors import quote

ColumnType: TypeAlias = type | UnionType
"""`str`, `int`, `float`, or for JSON `dict` or `list`. With `| None`, the column may be NULL."""

_SQL_TYPES = {str: "TEXT", int: "INTEGER", float: "REAL", dict: "TEXT", list: "TEXT"}


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    subject: Mapping[str, ColumnType]
    """The columns that say what a row is about."""
    finding: Mapping[str, ColumnType]
    """The columns that say what was found."""
    is_exported: bool = True
    """What only a search needs stays out of exports, as trials do."""

    @property
    def columns(self) -> dict[str, ColumnType]:
        return {**self.subject, **self.finding, "created": str}

    @property
    def definition(self) -> str:
        """What follows the table's name in `CREATE TABLE`."""
        columns = ["id TEXT NOT NULL UNIQUE"]
        for name, declared in self.columns.items():
            constraint = "" if NoneType in get_args(declared) else " NOT NULL"
            columns.append(f'"{name}" {_SQL_TYPES[_plain(declared)]}{constraint}')
        return f"({', '.join(columns)})"

    def row(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The row that stores these values. Its id is a hash of them, so it is known again wherever it travels.

        It raises `ValueError` if a value is missing or has the wrong type.
        """
        row = {}
        for name, declared in self.columns.items():
            if name not in values:
                raise ValueError(f"it has no {name}")
            row[name] = stored(name, declared, values[name])
        content = json.dumps([self.name, row], sort_keys=True)
        return row | {"id": hashlib.sha256(content.encode()).hexdigest()[:20]}

    def values(self, row: Mapping[str, Any]) -> dict[str, Any] | None:
        """The values that a row stores, or None if someone has damaged it."""
        values = {name: row[name] for name in self.columns}
        try:
            for name, declared in self.columns.items():
                if _plain(declared) in (dict, list) and row[name] is not None:
                    values[name] = json.loads(row[name])
                stored(name, declared, values[name])
        except (ValueError, TypeError, RecursionError):
            return None
        return values


def stored(name: str, declared: ColumnType, value: Any) -> Any:
    """A value as its column holds it. Equal values give equal text."""
    plain = _plain(declared)
    if value is None and NoneType in get_args(declared):
        return None
    if plain in (dict, list) and isinstance(value, plain):
        return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    if plain is str and isinstance(value, str):
        value.encode()  # Refuses lone surrogates, which SQLite cannot store.
        return value
    is_number = isinstance(value, int | plain) and not isinstance(value, bool)
    if plain in (int, float) and is_number and abs(value) < 2**63:
        return plain(value)
    raise ValueError(f"{name} cannot be {quote(value)}")


def _plain(declared: ColumnType) -> type:
    """The type without its `| None`."""
    plain: type = (get_args(declared) or (declared,))[0]
    return plain


SCALES = Table("scales", subject={"model": str, "source": str}, finding={"samples": int, "ranges": dict})
"""The ranges of values that calibration saw in a model's tensors. `source` is the digest of the samples."""

CASE = {"model": str, "target": str, "threads": int, "shapes": str, "flags": str, "source": str}
"""What one search of a whole model was about. Only the figures of one case can be compared."""

PLANS = Table(
    "plans",
    subject={**CASE, "layers": dict},
    finding={"name": str, "seconds": float, "ratio": float, "distance": float, "worst": float, "samples": int},
)
"""A choice for each of a model's layers, with the speed and the distance from the exact model that it gave.

The choices are part of the subject, so a model keeps all its plans, and any tolerance can be served from them. `ratio`
is its time over the exact model's, both with the default schedules, so tuning kernels never changes which plan serves.
"""

LAYER_CHOICES = Table(
    "layer_choices",
    subject={**CASE, "layer": str, "base": str, "choice": str},
    finding={"share": float, "saving": float, "conversion": float, "error": float | None},
    is_exported=False,
)
"""What it does to a model if one layer has another choice than its `base`. Times are shares of the model's time."""

MODEL_TIMES = Table(
    "model_times",
    subject=CASE,
    finding={
        **{"name": str, "tolerance": float | None, "layers": dict, "parts": dict, "workloads": dict},
        **{"seconds": float, "default_seconds": float, "distance": float | None},
    },
    is_exported=False,
)
"""How a campaign left a model: its time, beside that of the untuned model in the same race.

`layers` has each layer's choice, `parts` its spec, and `workloads` the count of each kernel.
"""

TABLES = {table.name: table for table in (SCALES, PLANS, LAYER_CHOICES, MODEL_TIMES)}
