"""Reading and writing users' files."""

import codecs
import io
import secrets
from collections.abc import Iterator
from pathlib import Path

from .errors import Error

MAX_LINE = 1 << 20
"""In characters. Reading never holds more than one line, so memory stays flat."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class LongLineError(Error):
    pass


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file or a pipe, in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ending."""
    with path.open("rb") as file:
        text = io.TextIOWrapper(file, _encoding(file.peek(256)[:256]), errors="tilewright-legacy")
        number = 0
        while line := text.readline(MAX_LINE + 1):
            number += 1
            if len(line) > MAX_LINE:
                raise LongLineError(f"{path}, line {number}: a line is longer than {MAX_LINE:,} characters")
            yield line.rstrip("\n").lstrip("\ufeff")


def write_file(path: Path, content: bytes) -> None:
    """Replace a file all at once, so that a failure leaves the old one as it was."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            draft.write_bytes(content)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Text that is mostly ASCII, in UTF-16 with no mark, has a zero in every other byte.
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > 0.8 * len(head) / 2:
            return encoding
    return "utf-8"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("tilewright-legacy", _as_windows_1252)
