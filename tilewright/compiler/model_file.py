"""The file of a saved model: a header, a manifest in JSON, and then the code and the weights.

docs/saving.md describes the format. Loading a model imports this module, so it must not import LLVM.
"""

import json
import mmap
import os
import stat
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import Error, ModelFileError
from tilewright.ir.files import replacing
from tilewright.runtime.buffers import aligned_copy

from .description import Description

MAGIC = b"\x89TWM\r\n\x1a\n"
"""As in PNG's signature, some of these bytes show whether the file was passed on as text."""

FORMAT = 1

_PREAMBLE = struct.Struct("<8sQ16s")
"""The magic, the format, and the checksum of all that follows. Every later format begins with the first two."""
_LENGTHS = struct.Struct("<QQ")
"""The bytes in the whole file, and in the manifest."""
_MANIFEST_START = _PREAMBLE.size + _LENGTHS.size
_ALIGNMENT = 64


@dataclass(frozen=True)
class Requirements:
    """What a machine must have to run the code."""

    target: str
    architecture: str
    features: Sequence[str]


@dataclass(frozen=True)
class Symbols:
    """The names of what the libraries define, and of what the loader must give them."""

    entry: str
    timed_entry: str
    missing_features: str
    """A function that sets a bit for each of the required features that this processor lacks."""
    parallel: str
    clocks: str
    blas_prefix: str


@dataclass(frozen=True)
class Contents:
    name: str
    description: Description
    requirements: Requirements
    symbols: Symbols
    code: bytes
    """A shared library with the kernels and the entry points."""
    pool: bytes
    """A shared library with the thread pool. It is empty if the code uses one thread."""
    constants: Mapping[str, Array]
    """The bytes of each packed constant, by the symbol that the code knows it by."""


def write_model(given: str | os.PathLike[str], contents: Contents) -> Path:
    from tilewright.database.files import output_path  # Loading a model has no need of SQLite.

    path = output_path(_path(given))
    with replacing(path, is_durable=True) as file:
        file.writelines(_pieces(contents))
    return path


def to_bytes(contents: Contents) -> bytes:
    return b"".join(_pieces(contents))


def read_file(given: str | os.PathLike[str]) -> Contents:
    """The constants are views of the mapped file, so all the processes that load it share their pages."""
    path = _path(given)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelFileError(f"{path} is not a file; give the name of one that model.save wrote")
        with path.open("rb") as file:
            _check_header(file.read(_MANIFEST_START), os.fstat(file.fileno()).st_size, str(path))
            flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
            memory = mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ)
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from None
    return _parse(np.frombuffer(memory, np.uint8), str(path))


def from_bytes(content: bytes, origin: str) -> Contents:
    _check_header(content[:_MANIFEST_START], len(content), origin)
    return _parse(aligned_copy(np.frombuffer(content, np.uint8)), origin)


def _path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise Error(f"a saved model is given by its path, not as {type(given).__name__}")
    return Path(given).expanduser()


def _pieces(contents: Contents) -> list[bytes | memoryview]:
    """The file's bytes, in order. The weights are not copied."""
    body: list[bytes | memoryview] = []
    body_bytes = 0

    def section(content: bytes | memoryview) -> list[int]:
        nonlocal body_bytes
        start = _aligned(body_bytes)
        body.extend([bytes(start - body_bytes), content])
        body_bytes = start + len(content)
        return [start, len(content)]

    distinct = {id(array): array for array in contents.constants.values()}
    code, pool = section(contents.code), section(contents.pool)
    places = {identity: section(array.data) for identity, array in distinct.items()}
    manifest = {
        "name": contents.name,
        "requirements": vars(contents.requirements),
        "symbols": vars(contents.symbols),
        "description": contents.description.to_json(),
        "code": code,
        "pool": pool,
        "constants": {symbol: places[id(array)] for symbol, array in contents.constants.items()},
    }
    text = json.dumps(manifest).encode()
    body_start = _aligned(_MANIFEST_START + len(text))
    lengths = _LENGTHS.pack(body_start + body_bytes, len(text))
    covered = [lengths, text.ljust(body_start - _MANIFEST_START, b"\0"), *body]
    checksum = xxhash.xxh3_128()
    for piece in covered:
        checksum.update(piece)
    return [_PREAMBLE.pack(MAGIC, FORMAT, checksum.digest()), *covered]


def _check_header(header: bytes, nbytes: int, origin: str) -> None:
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ModelFileError(
            f"{origin} is not a saved Tilewright model; make one with tilewright.compile(...).save(path)"
        )
    if len(header) < _MANIFEST_START:
        raise ModelFileError(f"{origin} is truncated: it has only {nbytes} bytes; copy it or save the model again")
    _, version, _ = _PREAMBLE.unpack_from(header)
    if version > FORMAT:
        raise ModelFileError(
            f"{origin} has the newer format {version}, and this Tilewright reads formats up to {FORMAT}; "
            "upgrade Tilewright"
        )
    expected, _ = _LENGTHS.unpack_from(header, _PREAMBLE.size)
    if nbytes < expected:
        raise ModelFileError(
            f"{origin} is truncated: it has {nbytes:,} of its {expected:,} bytes; copy it or save the model again"
        )
    if nbytes > expected or not version:
        raise _damaged(origin, "its header does not fit it")


def _parse(whole: Array, origin: str) -> Contents:
    _, _, checksum = _PREAMBLE.unpack_from(whole.data)
    if xxhash.xxh3_128_digest(whole[_PREAMBLE.size :].data) != checksum:
        raise _damaged(origin, "its checksum does not match")
    _, manifest_bytes = _LENGTHS.unpack_from(whole.data, _PREAMBLE.size)
    body = whole[_aligned(_MANIFEST_START + manifest_bytes) :]

    @cache  # Constants that share their bytes stay one array, and are written once if the model is saved again.
    def section(start: int, nbytes: int) -> Array:
        return body[start : start + nbytes]

    try:
        manifest: dict[str, Any] = json.loads(whole[_MANIFEST_START : _MANIFEST_START + manifest_bytes].tobytes())
        return Contents(
            manifest["name"],
            Description.from_json(manifest["description"]),
            Requirements(**manifest["requirements"]),
            Symbols(**manifest["symbols"]),
            section(*manifest["code"]).tobytes(),
            section(*manifest["pool"]).tobytes(),
            {symbol: section(*place) for symbol, place in manifest["constants"].items()},
        )
    except (ValueError, TypeError, KeyError) as error:
        raise ModelFileError(
            f"{origin} has a manifest that this Tilewright cannot read ({error!r}); save the model again"
        ) from None


def _damaged(origin: str, cause: str) -> ModelFileError:
    return ModelFileError(f"{origin} is damaged: {cause}; copy it or save the model again")


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
