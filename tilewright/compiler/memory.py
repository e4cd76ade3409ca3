"""Giving back the memory that compiling used."""

import contextlib
import ctypes
import gc
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from weakref import WeakSet

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Node
from tilewright.ir.interpreter import move_value
from tilewright.targets.target import CACHE_LINE

from .cache import cache_folder

LEAST_BYTES = 1 << 22
"""Weights that take less than this in all are not worth any trouble."""

_set_aside: WeakSet[mmap.mmap] = WeakSet()
_has_large_garbage = False


def set_aside(constants: Iterable[Node]) -> None:
    """Move these nodes' values to a file without a name, from which they are mapped.

    A source that may be compiled again must keep its weights as given, beside the packed ones. This way they take
    memory only while they are read. The user's own file would not do, since it may be overwritten. If there is no room
    on the disk, they stay where they are.
    """
    values = {node: node.value for node in constants if node.value is not None and not _is_mapped(node.value)}
    if sum(each.nbytes for each in values.values()) < LEAST_BYTES:
        return
    # The usual folder for temporary files often lies in memory, and the cache's does not.
    folder, offsets = cache_folder(), {}
    with contextlib.suppress(OSError):
        if folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            for node, value in values.items():
                file.write(bytes(-file.tell() % CACHE_LINE))
                offsets[node] = file.tell()
                file.write(value.view(np.uint8).data)
            file.flush()
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
        _set_aside.add(memory)
        for node, offset in offsets.items():
            move_value(node, np.ndarray(node.size, node.dtype.numpy, memory, offset))


def note_weights(nbytes: int) -> None:
    """Say that a graph with so many bytes of weights was compiled, and will soon be garbage."""
    global _has_large_garbage
    _has_large_garbage |= nbytes >= LEAST_BYTES


@contextlib.contextmanager
def tidying() -> Iterator[None]:
    """Compile within this, and the system gets back what that used.

    That is the graph, the pages of weights that were set aside, and what the C library has kept after `free`.
    """
    global _has_large_garbage
    yield
    if _has_large_garbage:
        # Cycles among expressions hold the graph, and with it the weights as given. A collection can take 0.3 s.
        _has_large_garbage = False
        gc.collect()
    for memory in _set_aside.copy():
        memory.madvise(mmap.MADV_DONTNEED)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)


def _is_mapped(array: Array) -> bool:
    return isinstance(array.base, mmap.mmap)
