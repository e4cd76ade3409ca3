"""Tables of shapes, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.dtypes import OPERATOR_DTYPES, dtype_named
from tilewright.ir.errors import SpecError, quote
from tilewright.ir.workload import Workload

from ..tally import SkippedError
from .numbers import whole_number
from .specs import listed_workload

_DELIMITERS = (",", ";", "\t", "|", " ")
_FLAGS = ("ta", "tb", "const", "bias", "residual", "relu", "gelu")
_COLUMNS = ("m", "n", "k", "batch", "dtype", "count", "name", "workload", *_FLAGS)
_OTHER_HEADINGS = {
    "spec": "workload",
    "batchsize": "batch",
    "datatype": "dtype",
    "calls": "count",
    "transa": "ta",
    "transb": "tb",
}
_TOTALS = ("total", "totals", "sum", "grand total", "summe", "gesamt")
_YES = ("1", "1.0", "true", "yes", "y", "t", "x")
_NO = ("", "0", "0.0", "false", "no", "n", "f")

# What a spreadsheet shows in place of a cell's value, in any language: #REF!, #NAME?, #BEZUG!, #N/A and so on.
_SPREADSHEET_ERROR = re.compile(r"\s*#(?:[^\s,;|#]{2,20}[!?]|N/[A-Z]|NV|GETTING_DATA)\s*(?:[,;\t| ]|$)")

# A no-break space and an apostrophe group the digits of numbers. These are their bytes in Windows-1252, as escapes.
_DIGIT_MARKS = {r"\xa0": " ", r"\x92": "'"}


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: Sequence[str]

    @property
    def unknown(self) -> list[str]:
        return [name for name in self.names if name and name != "#" and name not in _COLUMNS]

    def is_comment(self, line: str) -> bool:
        """Whether a line begins with a # that is not part of its first cell."""
        if not line.lstrip().startswith("#") or begins_with_spreadsheet_error(line):
            return False
        first_cell_is_a_label = self.names[0] == "name" or self.names[0] not in _COLUMNS
        is_label = re.match(r"\s*#[0-9]", line) or (re.match(r"\s*#{3,}[,;\t|]", line) and self.looks_like_a_row(line))
        return not (first_cell_is_a_label and is_label)

    def looks_like_a_row(self, line: str) -> bool:
        """Whether a comment has a shape in it, so that it may be a row which someone wanted read."""
        cells = [cell.strip(' #"') for cell in line.split(self.delimiter)]
        has_spec = any(re.match(r"\w+:[0-9]+x[0-9]", cell) for cell in cells)
        return has_spec or sum(cell[:1].isdigit() for cell in cells) >= 3

    def rows(self, lines: Iterator[str]) -> Iterator[dict[str, str]]:
        """The cells of each row by column, leaving out empty rows and repeats of the header."""
        try:
            for raw_cells in _split_cells((line for line in lines if not _is_markdown(line)), self.delimiter):
                cells = [_clean(cell) for cell in raw_cells]
                self._check_width(cells)
                row = {name: cell for name, cell in zip(self.names, cells, strict=False) if name in _COLUMNS}
                if any(row.values()) and not self._is_repeated_in(cells):
                    yield row | {"name": cells[0]} if _is_total(cells[0]) else row
        except csv.Error as error:
            raise SpecError(f"the row cannot be split into cells ({error}); check its quotes") from None

    def _check_width(self, cells: Sequence[str]) -> None:
        """An unquoted `1,024` is two cells, and pushes a number past the last heading."""
        headings = max(place for place, name in enumerate(self.names, 1) if name)
        if any(cells[len(self.names) :]) or any(cell.isdigit() for cell in cells[headings:]):
            raise SpecError(
                f"the row has {len(cells)} cells and the header {headings}; "
                f"put quotes around a cell that holds {self.delimiter!r}"
            )

    def _is_repeated_in(self, cells: Sequence[str]) -> bool:
        pairs = zip(cells, self.names, strict=False)
        return len(cells) == len(self.names) and all(_heading(cell) == name for cell, name in pairs)


def find_header(line: str) -> Header | None:
    for delimiter in _DELIMITERS:
        try:
            names = [_heading(cell) for cell in next(_split_cells(iter([line]), delimiter))]
        except csv.Error:
            continue
        is_prose = delimiter == " " and not set(names) <= {"", *_COLUMNS}
        if ({"m", "n", "k"} <= set(names) or "workload" in names) and not is_prose:
            if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
                raise SpecError(f"the header has the column {repeated[0]} twice")
            return Header(delimiter, names)
    return None


def begins_with_spreadsheet_error(line: str) -> bool:
    match = _SPREADSHEET_ERROR.match(line)
    return match is not None and match[0] == match[0].upper()


def read_row(row: Mapping[str, str], delimiter: str) -> tuple[Workload, int | None, str]:
    """A row's workload, its count if it states one, and its name."""
    name = row.get("name", "")
    if _is_total(name):
        raise SkippedError("a row of totals")
    cells = {column: _without_comment(cell) for column, cell in row.items() if cell}

    def number(column: str) -> int:
        if not cells.get(column):
            raise SpecError(f"the column {column} is empty")
        return whole_number(cells[column], column, delimiter)

    options = [flag for flag in _FLAGS if flag in cells and _is_yes(flag, cells[flag])]
    if cells.get("dtype"):
        options.append(_type_name(cells["dtype"]))
    spec = cells.get("workload", "")
    # Beside the columns m, n and k, a column named `workload` may hold just a name.
    if not spec or (":" not in spec and cells.get("m")):
        name, spec = name or spec, f"matmul:{number('m')}x{number('n')}x{number('k')}"
    if cells.get("batch"):
        options.append(f"batch={number('batch')}")
    # The other columns add to the spec. One that contradicts it gives an option twice, which is an error.
    added = [option for option in options if option not in spec.lower().split(":")]
    workload = listed_workload(":".join([spec, *added]))
    count = number("count") if cells.get("count") else None
    if count == 0:
        raise SkippedError("a row with a count of 0")
    return workload, count, name


def _type_name(cell: str) -> str:
    dtype = dtype_named(cell.rpartition(".")[2])  # A prefix such as `torch.` or `np.` says nothing more.
    if dtype is None:
        raise SpecError(f"unknown dtype {quote(cell)}; use one of {', '.join(OPERATOR_DTYPES)}")
    if not dtype.is_operator_type:
        raise SkippedError(f"a row in {dtype}")
    return dtype.name


def _is_yes(column: str, cell: str) -> bool:
    if cell.lower() not in (*_YES, *_NO):
        raise SpecError(f"{column} must be yes or no, not {quote(cell)}")
    return cell.lower() in _YES


def _is_total(label: str) -> bool:
    return label.lower().rstrip(":") in _TOTALS


def _without_comment(cell: str) -> str:
    return re.split(r"\s#", cell, maxsplit=1)[0].strip() if "#" in cell else cell


def _split_cells(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    ended = (f"{line.strip() if delimiter == ' ' else line}\n" for line in lines)
    return csv.reader(_with_closed_quotes(ended), delimiter=delimiter, skipinitialspace=True)


def _with_closed_quotes(lines: Iterator[str]) -> Iterator[str]:
    """The lines, and then an error if they end inside quotes. `csv` would silently take them all for one cell."""
    quotes = 0
    for line in lines:
        is_inside_quotes = quotes % 2 == 1
        if is_inside_quotes or re.search(r'(?:^|[,;\t| ])"', line):
            quotes += line.count('"')
        yield line
    if quotes % 2:
        raise csv.Error("a quote is never closed")


def _is_markdown(line: str) -> bool:
    """Whether it is the rule under a Markdown table's header, or the fence around a block."""
    return bool(re.match(r"[-|:= ]+$|```", line))


def _clean(cell: str) -> str:
    """A cell's text, without the spaces around it or the `="..."` by which a spreadsheet keeps it as text."""
    for escape, mark in _DIGIT_MARKS.items():
        cell = cell.replace(escape, mark)
    cell = cell.replace("\u200b", "").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _heading(cell: str) -> str:
    """A column's name, without its unit in brackets, its punctuation or its letter case."""
    name = re.sub(r"\(.*\)|\[.*\]|[\s_*:'-]", "", _clean(cell[:80]).lower())
    return _OTHER_HEADINGS.get(name, name)
