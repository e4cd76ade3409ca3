"""Host memory for kernels."""

import contextlib
import ctypes
import itertools
import mmap
import os

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.schedules.layout import round_up
from tilewright.targets.limits import CACHE_LINE

HUGE_PAGE = 2 << 20
_SMALL = 128 << 10
_allocations = itertools.count()


def allocate(nbytes: int) -> Array:
    """Zeroed bytes on a cache line. Large buffers lie on huge pages, which map evenly onto cache sets."""
    if nbytes < _SMALL:
        return _aligned(np.zeros(nbytes + CACHE_LINE, np.uint8), nbytes, CACHE_LINE)
    # Buffers that all began on a page boundary would compete for the same cache sets.
    stagger = next(_allocations) * 17 % 256 * CACHE_LINE
    region = _map(round_up(stagger + nbytes, HUGE_PAGE) + HUGE_PAGE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            region.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(region, np.uint8), stagger + nbytes, HUGE_PAGE)[stagger:]


def allocate_fenced(nbytes: int) -> Array:
    """Zeroed bytes that end where an inaccessible page begins, and begin within a page of another."""
    inside = round_up(nbytes, mmap.PAGESIZE)
    pages = np.frombuffer(_map(inside + 2 * mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    for fence in (0, mmap.PAGESIZE + inside):
        if libc.mprotect(ctypes.c_void_p(address_of(pages) + fence), ctypes.c_size_t(mmap.PAGESIZE), 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pages[mmap.PAGESIZE + inside - nbytes : mmap.PAGESIZE + inside]


def aligned_copy(array: Array) -> Array:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def _map(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def _aligned(raw: Array, nbytes: int, alignment: int) -> Array:
    start = -address_of(raw) % alignment
    return raw[start : start + nbytes]
