"""Finding the files of weights that a loader has mapped into this process."""

import contextlib
import re
from pathlib import Path

_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) rw-p \S+ \S+ \S+ +(/.*)$", re.MULTILINE)
"""A line of /proc/self/maps for a private, writable mapping of a file."""


def mapped_checkpoints() -> list[range]:
    """The addresses at which files of safetensors or of `torch.save` lie, in mappings that never write to the file."""
    mappings = _MAPPING.findall(Path("/proc/self/maps").read_text(errors="surrogateescape"))
    return [range(int(start, 16), int(stop, 16)) for start, stop, path in mappings if _is_checkpoint(Path(path))]


def _is_checkpoint(path: Path) -> bool:
    """One of safetensors has a length in 8 bytes and then JSON. `torch.save` writes a zip archive."""
    start = b""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(10)
    return start.startswith(b"PK\x03\x04") or start[8:] == b'{"'
