"""Tables of shapes, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload

from ..tally import SkippedError

_DELIMITERS = (",", ";", "\t", "|", " ")
_FLAGS = ("ta", "tb", "const", "bias", "relu", "gelu")
_COLUMNS = ("m", "n", "k", "batch", "dtype", "count", "name", "workload", *_FLAGS)
_HEADINGS = {
    "spec": "workload",
    "batchsize": "batch",
    "datatype": "dtype",
    "calls": "count",
    "transa": "ta",
    "transb": "tb",
}
_DTYPES = {
    **dict.fromkeys(("", "f32", "fp32", "float32", "float", "single"), "f32"),
    **dict.fromkeys(("f64", "fp64", "float64", "double"), "f64"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("int8", "i8", "s8"), "int8"),
}
_TOTALS = ("total", "totals", "sum", "grand total", "summe", "gesamt")
_HALF = ("f16", "fp16", "float16", "half")
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "t", "x"), True),
    **dict.fromkeys(("", "0", "0.0", "false", "no", "n", "f"), False),
}


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: Sequence[str]

    @property
    def unknown(self) -> list[str]:
        return [name for name in self.names if name and name not in _COLUMNS]

    def rows(self, lines: Iterator[str]) -> Iterator[dict[str, str]]:
        """The cells of each row that has any, by column."""
        try:
            for cells in _reader((line for line in lines if not _is_decoration(line)), self.delimiter):
                cells = [_clean(cell) for cell in cells]
                # A number past the last heading is what an unquoted `1,024` leaves behind.
                named = max(index for index, name in enumerate(self.names, 1) if name)
                if any(cells[len(self.names) :]) or any(cell.isdigit() for cell in cells[named:]):
                    raise SpecError(
                        f"the row has {len(cells)} cells and the header {named}; "
                        f"put quotes around a cell that holds {self.delimiter!r}"
                    )
                row = {name: cell for name, cell in zip(self.names, cells, strict=False) if name in _COLUMNS}
                if any(row.values()) and list(map(_heading, cells)) != self.names:
                    is_total = any(cell.lower().rstrip(":") in _TOTALS for cell in cells[:1])
                    yield row | {"name": cells[0]} if is_total else row
        except csv.Error as error:
            raise SpecError(f"the row cannot be split into cells ({error}); check its quotes") from None


def find_header(line: str) -> Header | None:
    for delimiter in _DELIMITERS:
        try:
            names = [_heading(cell) for cell in next(_reader(iter([line]), delimiter))]
        except csv.Error:
            continue
        is_prose = delimiter == " " and not set(names) <= {"", *_COLUMNS}
        if ({"m", "n", "k"} <= set(names) or "workload" in names) and not is_prose:
            if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
                raise SpecError(f"the header has the column {repeated[0]} twice")
            return Header(delimiter, names)
    return None


def read_row(row: Mapping[str, str], delimiter: str) -> tuple[Workload, int, str]:
    """A row's workload, count and name."""

    def cell(column: str) -> str:
        return re.split(r"\s#", row.get(column, ""), maxsplit=1)[0].strip()

    def number(column: str, default: int | None = None) -> int:
        if cell(column):
            return _whole_number(cell(column), column, delimiter)
        if default is None:
            raise SpecError(f"the column {column} is empty")
        return default

    name, spec, dtype = row.get("name", ""), cell("workload"), cell("dtype").lower().rpartition(".")[2]
    if name.lower().rstrip(":") in _TOTALS:
        raise SkippedError("a row of totals")
    if dtype in _HALF:
        raise SkippedError(f"a row in {dtype}")
    if dtype not in _DTYPES:
        raise SpecError(f"unknown dtype {quote(row['dtype'])}; use f32, f64, bf16 or int8")
    for flag in _FLAGS:
        if cell(flag).lower() not in _TRUTH:
            raise SpecError(f"{flag} must be yes or no, not {quote(row[flag])}")
    if not spec or (":" not in spec and cell("m")):
        name, spec = name or spec, "matmul:" + "x".join(str(number(column)) for column in "mnk")
    # The other columns add to the spec. One that contradicts it gives an option twice, which is an error.
    options = [_DTYPES[dtype] if dtype else "", f"batch={number('batch')}" if cell("batch") else ""]
    options += [flag for flag in _FLAGS if _TRUTH[cell(flag).lower()]]
    added = [option for option in options if option and option not in spec.lower().split(":")]
    return parse_spec(":".join([spec, *added])), number("count", 1), name


def _whole_number(text: str, column: str, delimiter: str) -> int:
    """A number with any usual grouping of thousands, and no fraction but zeros."""
    plain = re.sub(r"\s", " ", text).removeprefix("'").removeprefix("+")
    if len(plain) <= 30:
        # One mark before three digits may be a decimal point. A comma is not, in `1,024` or where commas group.
        lone = re.fullmatch(r"[1-9][0-9]{0,2}([.,])([0-9]{3})", plain)
        if lone and (lone[1] == "." or (lone[2] == "000" and delimiter == ";")):
            raise SpecError(f"{column} is {quote(text)}, which is ambiguous; write it with digits alone")
        if match := re.fullmatch(r"([1-9][0-9]{0,2}([,. '\u2019_])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]0+)?", plain):
            return int(match[1].replace(match[2], ""))
        if re.fullmatch(r"0[0-9]{2}", plain) and delimiter == ",":
            raise SpecError(f"{column} is {quote(text)}, which looks like part of a number such as 1,024; quote it")
        if match := re.fullmatch(r"([0-9]+)(?:[.,]0*)?", plain):
            return int(match[1])
        # Scientific notation counts only if it shows every digit: a spreadsheet rounds 1024 to 1.02E+03.
        match = re.fullmatch(r"([0-9])[.,]([0-9]+)[eE]\+?([0-9]{1,2})", plain)
        if match and len(match[2]) >= (shift := int(match[3])) and not match[2][shift:].strip("0"):
            return int(match[1] + match[2][:shift])
    raise SpecError(f"{column} must be a whole number, not {quote(text)}")


def _reader(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    lines = (f"{line.strip() if delimiter == ' ' else line}\n" for line in lines)
    return csv.reader(_closed(lines), delimiter=delimiter, skipinitialspace=True)


def _closed(lines: Iterator[str]) -> Iterator[str]:
    """The lines, or an error if they end inside quotes, where `csv` would swallow them silently."""
    quotes = 0
    for line in lines:
        if quotes % 2 or re.search(r'(?:^|[,;\t| ])"', line):
            quotes += line.count('"')
        yield line
    if quotes % 2:
        raise csv.Error("a quote is never closed")


def _is_decoration(line: str) -> bool:
    """A comment (but not a name such as `#1`), or Markdown's rule or fence."""
    return bool(re.match(r"\s*#(?![0-9])|[-|:= ]+$|```", line))


def _clean(cell: str) -> str:
    cell = cell.replace("\u200b", "").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _heading(cell: str) -> str:
    name = re.sub(r"\(.*\)|\[.*\]|[\s_*:'-]", "", _clean(cell[:80]).lower())
    return _HEADINGS.get(name, name)
