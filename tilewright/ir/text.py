"""Reading users' text files."""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import webencodings

from .errors import Error

MAX_LINE = 1 << 20
"""In characters. Reading holds one line and one block at a time, so a long file takes no more memory."""

_BLOCK_BYTES = 1 << 15


class TextError(Error):
    """A file cannot be read as lines of text."""


class LongLineError(TextError):
    pass


def read_lines(path: Path) -> Iterator[str]:
    r"""The lines of a file or a pipe, with any line ending. It is UTF-8, or UTF-16 with a byte-order mark.

    A byte that is not UTF-8, such as a letter of Windows-1252, arrives as an escape like `\xfc`.
    """
    with path.open("rb") as file:
        blocks = iter(partial(file.read1, _BLOCK_BYTES), b"")
        text, _ = webencodings.iter_decode(blocks, webencodings.UTF8, errors="backslashreplace")
        for number, line in enumerate(_split_lines(text), 1):
            if number == 1 and "\0" in line.lstrip("\0"):
                raise TextError(f"{path} is not a text file, or is UTF-32 or unmarked UTF-16; save it as UTF-8")
            if len(line) > MAX_LINE:
                raise LongLineError(f"{path}, line {number}: a line is longer than {MAX_LINE:,} characters")
            yield line


def _split_lines(text: Iterable[str]) -> Iterator[str]:
    """Join pieces of text, and cut them into lines. It stops at a line that grows past MAX_LINE, and gives that."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished = ""
    for piece in text:
        *lines, unfinished = (unfinished + newlines.decode(piece)).split("\n")
        yield from lines
        if len(unfinished) > MAX_LINE:
            break
    if unfinished:
        yield unfinished
