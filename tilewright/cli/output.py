"""Printing rows as a table, JSON or CSV."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .options import Format

Row: TypeAlias = Mapping[str, Any]
Columns: TypeAlias = Mapping[str, Callable[[Row], object]]
"""A table's headings, and how each cell comes from a row. A heading that begins with `>` is set right."""


def print_rows(rows: Iterable[Row], form: Format, fields: Sequence[str], columns: Columns) -> None:
    """JSON and CSV give all `fields` and are streamed. The table is for people, and gives its `columns`."""
    if form is Format.json:
        opening = "["
        for row in rows:
            sys.stdout.write(f"{opening}\n  {json.dumps(row)}")
            opening = ","
        print("[]" if opening == "[" else "\n]")
    elif form is Format.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_csv_cell, fields))
        writer.writerows([_csv_cell(row[field]) for field in fields] for row in rows)
    else:
        print_table(rows, columns)


def print_table(rows: Iterable[Row], columns: Columns) -> None:
    """Plain text that is never wrapped or cut, so that it survives pipes and specs can be copied."""
    lines = [[heading.lstrip(">") for heading in columns]]
    lines += [[printable(cell(row)) for cell in columns.values()] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    aligns = [str.rjust if heading.startswith(">") else str.ljust for heading in columns]
    for line in lines:
        print("  ".join(align(cell, width) for align, cell, width in zip(aligns, line, widths, strict=True)).rstrip())


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def printable(value: object) -> str:
    """Text from a file must not be able to command the terminal."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show_factor(factor: float | None) -> str:
    return f"{factor:.2f}x" if factor else "-"


def _csv_cell(value: object) -> object:
    if isinstance(value, dict | list):
        return json.dumps(value)
    # A spreadsheet would run such a cell as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
