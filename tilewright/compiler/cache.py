"""Compiled objects on disk. An entry is written whole and checked when read, so processes need no lock."""

import contextlib
import hashlib
import os
import random
from collections.abc import Callable
from pathlib import Path

import platformdirs

from tilewright.codegen.digest import generator_digest
from tilewright.ir.errors import Error
from tilewright.ir.files import write_file

MAX_ENTRIES = 4000
SUFFIX = ".twobj"
"""Of the files with this ending, only the most recently used are kept."""


def cache_folder() -> Path | None:
    chosen = os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_path("tilewright")
    return None if chosen == "off" else Path(chosen).expanduser()


def cached(identity: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, which `identity` must determine. A cache that cannot be used only costs time."""
    if (code := recall(identity)) is None:
        remember(identity, code := make())
    return code


def recall(identity: str) -> bytes | None:
    if folder := cache_folder():
        path = folder / (_name(identity) + SUFFIX)
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == _seal(path.stem, stored[32:]):
                with contextlib.suppress(OSError):
                    path.touch()
                return stored[32:]
    return None


def remember(identity: str, code: bytes) -> None:
    if folder := cache_folder():
        path = folder / (_name(identity) + SUFFIX)
        with contextlib.suppress(Error, OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            write_file(path, _seal(path.stem, code) + code)
            if random.SystemRandom().random() < 50 / MAX_ENTRIES:
                _prune(folder)


def _name(identity: str) -> str:
    return hashlib.sha256(f"{generator_digest()}\n{identity}".encode()).hexdigest()


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _prune(folder: Path) -> None:
    for path in sorted(folder.glob(f"*{SUFFIX}"), key=lambda each: -each.stat().st_mtime)[MAX_ENTRIES:]:
        path.unlink(missing_ok=True)
