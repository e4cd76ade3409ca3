"""Writing a file all at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import Error


@contextmanager
def replacing(path: Path, is_durable: bool = False) -> Iterator[BinaryIO]:
    """Give a file that takes the place of `path` once it is whole, so that a failure leaves the old one as it was.

    A durable file is on the disk before it gets its name. A device or a pipe is written to directly.
    """
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            with draft.open("wb") as file:
                yield file
                if is_durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def write_file(path: Path, content: bytes) -> None:
    """Replace a file all at once, so that a failure leaves the old one as it was."""
    with replacing(path) as file:
        file.write(content)
