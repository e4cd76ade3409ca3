"""Reading a file of shapes in one pass, whichever kind its content shows it to be.

A file with any line from a library's verbose log is a log, and its other lines are the program's own output.
Any other file is a list, in which only comments and a title may be something else than a shape.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import OPERATORS, parse_spec
from tilewright.ir.text import read_lines
from tilewright.ir.workload import Workload

from ..tally import Missed, SkippedError, Tally
from . import blas_logs, onednn, tables

_EXPECTED = "specs, a table with the columns m, n and k, an MKL or oneDNN log, or a TunableOp or benchdnn file"
_LOG_LINE = re.compile(r"(mkl_verbose\s+(?:\w+\(|onemkl |intel\(r\)))|dnnl?_verbose,\w+[,.:]")
_LOOKS_LIKE_A_SHAPE = re.compile(
    r"(?:\w+[\s:=]+)?\d+\s*[x\u00d7*]\s*\d+\s*[x\u00d7*:]\s*\d|\w+:\d+x\d|\d+(?:[\s,;]+\d+){2}|ic\d|.*tunableop_",
    re.IGNORECASE,
)
_MISSED_WITH = re.compile(
    r"# missed with --target (\S+) --threads ([0-9]{1,3}) --cache (\w+)"
    r"(?: --objective (\w+))?(?: --max-workspace (\w+))?"
)


def read_shape_list(path: Path) -> Tally:
    reader = _Reader(path)
    try:
        return reader.read()
    except OSError as error:
        raise SpecError(f"cannot read {quote(path, 300)}: {error.strerror}") from None
    except UnicodeError as error:
        raise SpecError(f"cannot read {path} as text: {error}") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._number = path, 0
        self._log: Tally | None = None

    def read(self) -> Tally:
        lines, listed, problem = self._other_lines(), Tally(), None
        try:
            self._read_list(lines, listed)
        except SpecError as error:
            problem = SpecError(f"{self._path}, line {self._number}: {error}")
        for _ in lines:  # The file may yet turn out to be a log.
            pass
        if self._log is not None:
            if not self._log.counts and not self._log.skipped:
                self._log.skip(f"{self._path}, a log with no calls in it")
            return self._log
        if problem:
            raise problem
        if not listed.counts and not listed.skipped:
            raise SpecError(f"{self._path} holds no workloads; it should hold {_EXPECTED}")
        return listed

    def _other_lines(self) -> Iterator[str]:
        """Count the log's lines, and pass on the others until there has been one."""
        for self._number, line in enumerate(read_lines(self._path), 1):  # noqa: B020
            match = _LOG_LINE.search(lowered) if "_verbose" in (lowered := line.lower()) else None
            if match and not self._is_comment(line):
                self._log = self._log or Tally()
                try:
                    _count(self._log, blas_logs.mkl_call if match[1] else onednn.verbose_call, line)
                except SpecError as error:
                    self._log.skip(f"{self._path}, line {self._number}: {error}")
            elif self._number == 1 and "\0" in line:
                raise SpecError(f"it is not a text file; it should hold {_EXPECTED}")
            elif self._log is None:
                yield line.rstrip("\x1a")

    def _read_list(self, lines: Iterator[str], tally: Tally) -> None:
        context = onednn.Context()
        for raw in lines:
            line = _without_comment(raw).strip().rstrip(",;")
            is_index_column = raw.startswith(("#,", "#;", "#\t")) and tables.find_header(raw)
            if not line or line.startswith("```") or (self._is_comment(line) and not is_index_column):
                continue
            is_opening = not tally.counts and not tally.skipped
            operator = line.strip('"').lower().partition(":")[0].strip() if ":" in line else ""
            if operator in OPERATORS:
                tally.add(workload := parse_spec(line.partition("#")[0].strip('"')))
                if missed := _MISSED_WITH.search(raw):
                    tally.missed_with.setdefault(workload, set()).add(
                        Missed(missed[1], int(missed[2]), *missed.groups()[2:])
                    )
            elif blas_logs.is_tunable_row(line):
                _count(tally, blas_logs.tunable_call, line)
            elif onednn.is_benchdnn_line(line):
                onednn.read_benchdnn_line(line, context, tally)
            elif header := tables.find_header(raw):
                self._read_table(header, lines, tally)
            elif not is_opening:
                raise SpecError(f"{quote(line)} is not a shape; begin a comment with #")
            elif _LOOKS_LIKE_A_SHAPE.match(line):
                raise SpecError(f"cannot tell what {quote(line)} means; a file should hold {_EXPECTED}")

    def _read_table(self, header: tables.Header, lines: Iterator[str], tally: Tally) -> None:
        for row in header.rows(lines):
            try:
                workload, count, name = tables.read_row(row, header.delimiter)
                if count:
                    tally.add(workload, count, name)
            except SkippedError as skipped:
                tally.skip(f"{self._path}, line {self._number}: {skipped}")
        for name in header.unknown:
            tally.skip(f"the unknown column {quote(name)} of {self._path}")

    @staticmethod
    def _is_comment(line: str) -> bool:
        return line.lstrip().startswith("#")


def _without_comment(line: str) -> str:
    """A `#` inside quotes, as in a benchdnn name, begins none."""
    quoted, quote_mark, rest = line.rpartition('"')
    return quoted + quote_mark + re.split(r"\s#", rest, maxsplit=1)[0]


def _count(tally: Tally, read: Callable[[str], Workload | None], line: str) -> None:
    try:
        if workload := read(line):
            tally.add(workload, 1)
    except SkippedError as skipped:
        tally.skip(str(skipped))
