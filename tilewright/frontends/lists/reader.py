"""Reading a file of shapes in one pass, whichever kind its content shows it to be.

A file with any line from a library's verbose log is a log, and its other lines are the program's own output.
Any other file is a list. In a list, every line is a shape, a comment, or part of a title before the first shape.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import OPERATORS
from tilewright.ir.text import read_lines

from ..recorded import read_call
from ..tally import Missed, SkippedError, Tally
from . import tables, tunableop
from .logs import LogReader, shows_a_log
from .onednn import benchdnn
from .specs import listed_workload

_EXPECTED = (
    "specs, a call record, a table with the columns m, n and k, an MKL or oneDNN log, or a TunableOp or benchdnn file"
)

# An opening line like these is a mistaken shape, and must not be passed over as a title.
_LOOKS_LIKE_A_SHAPE = re.compile(
    r"""(?:\w+[\s:=]+)? \d+ \s*(?:[x\u00d7*]|\\xd7)\s* \d+ \s*(?:[x\u00d7*:]|\\xd7)\s* \d  # Three sizes in a product.
    | \w+:\d+x\d                                                                       # A misspelt operator.
    | \d+(?:[\s,;]+\d+){2}                                                             # A row with no header.
    | (?:g\d+_?)?(?:mb\d+_?)?ic\d                                                      # A benchdnn problem.
    | .*(?:tunableop_ | \b[nt]{2}[_\s]\d+[_\s]\d)                                      # A row of TunableOp's.
    """,
    re.IGNORECASE | re.VERBOSE,
)
_MISSED_WITH = re.compile(
    r"# missed with --target (?P<target>\S+) --threads (?P<threads>[0-9]{1,3}) --cache (?P<cache>\w+)"
    r"(?: --objective (?P<objective>\w+))?(?: --max-workspace (?P<max_workspace>\w+))?"
)
_INVISIBLE = "\ufeff\x1a"
"""Joining files leaves these at the ends of lines: the second file's mark, and the end-of-file character of DOS."""


def read_shape_list(path: Path) -> Tally:
    try:
        return _Reader(path).read()
    except OSError as error:
        raise SpecError(f"cannot read {quote(path, 300)}: {error.strerror}") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._line_number = 0
        self._log: LogReader | None = None
        self._listed = Tally()
        self._benchdnn = benchdnn.Reader(self._listed)

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line_number}"

    def read(self) -> Tally:
        lines, problem = self._lines_outside_a_log(), None
        try:
            self._read_list(lines)
        except SpecError as error:
            problem = SpecError(f"{self._place}: {error}")
        # A mistake in a list is no mistake if a later line shows the file to be a log.
        for _ in lines:
            pass
        if self._log:
            return self._log.finish()
        if problem:
            raise problem
        listed = self._listed
        if not listed.counts and not listed.skipped:
            raise SpecError(f"{self._path} holds no workloads; it should hold {_EXPECTED}")
        # Listing a workload several times states its count. Recorded misses repeat for other reasons.
        listed.stated.update(x for x, count in listed.counts.items() if count > 1 and x not in listed.missed_with)
        return listed

    def _lines_outside_a_log(self) -> Iterator[str]:
        """The lines before the first one that shows the file to be a log. That line and the rest go to the log."""
        for line in read_lines(self._path):
            self._line_number += 1
            line = line.strip(_INVISIBLE)
            if not self._log and shows_a_log(line) and not _is_commented_out(line):
                self._log = LogReader(self._path)
            if not self._log:
                yield line
            elif not _is_commented_out(line):
                self._log.read_line(line, self._line_number)

    def _read_list(self, lines: Iterator[str]) -> None:
        for raw in lines:
            if "\0" in raw:
                raise SpecError("it is not text, or is UTF-16 with no mark; save the file as UTF-8")
            line = _without_comment(raw).strip().rstrip(",;")
            if not line or line.startswith("```"):
                continue
            if _is_comment(line):
                self._read_comment(raw, lines)
            elif line.startswith("{"):
                self._listed.add_recorded(read_call(raw))
            elif _is_spec(line):
                self._read_spec(line, raw)
            elif tunableop.is_row(line):
                tunableop.read_row(line, self._listed)
            elif self._benchdnn.other_driver or benchdnn.is_line(line):
                self._benchdnn.read_line(line)
            elif header := tables.find_header(raw):
                self._read_table(header, lines)
            elif self._listed.counts or self._listed.skipped:
                raise SpecError(f"{quote(line)} is not a shape; begin a comment with #")
            elif _LOOKS_LIKE_A_SHAPE.match(line):
                raise SpecError(f"cannot tell what {quote(line)} means; a file should hold {_EXPECTED}")

    def _read_comment(self, raw: str, lines: Iterator[str]) -> None:
        """Two things begin with # and are not comments: a header with a column of row numbers, and a broken cell."""
        if raw.startswith(("#,", "#;", "#\t")) and (header := tables.find_header(raw)):
            self._read_table(header, lines)
        elif tables.begins_with_spreadsheet_error(raw):
            self._listed.skip(f"{self._place}: the spreadsheet error {quote(raw.strip())}")

    def _read_spec(self, line: str, raw: str) -> None:
        workload = listed_workload(line.partition("#")[0].strip('"'))
        self._listed.add(workload)
        if missed := _MISSED_WITH.search(raw):
            setting = Missed(
                missed["target"], int(missed["threads"]), missed["cache"], missed["objective"], missed["max_workspace"]
            )
            self._listed.missed_with.setdefault(workload, set()).add(setting)

    def _read_table(self, header: tables.Header, lines: Iterator[str]) -> None:
        """A table runs to the end of the file."""
        for row in header.rows(self._without_comments(header, lines)):
            try:
                self._listed.add(*tables.read_row(row, header.delimiter))
            except SkippedError as skipped:
                self._listed.skip(f"{self._place}: {skipped}")
        for name in header.unknown:
            self._listed.skip(f"the unknown column {quote(name)} of {self._path}")

    def _without_comments(self, header: tables.Header, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            if not header.is_comment(line):
                yield line
            elif header.looks_like_a_row(line):
                self._listed.skip(f"{self._place}: a row that begins with #; put its first cell in quotes to read it")


def _is_spec(line: str) -> bool:
    operator, colon, _ = line.strip('"').partition(":")
    return bool(colon) and operator.strip().lower() in OPERATORS


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _is_commented_out(log_line: str) -> bool:
    """A log's line may also begin with a rank such as `#3`, or with a progress bar such as `###`."""
    return _is_comment(log_line) and not re.match(r"\s*#(?:[0-9]|##)", log_line)


def _without_comment(line: str) -> str:
    """The line up to a `#` that follows a space. One inside quotes, as in a benchdnn name, begins no comment."""
    quoted, quote_mark, rest = line.rpartition('"')
    return quoted + quote_mark + re.split(r"\s#", rest, maxsplit=1)[0]
