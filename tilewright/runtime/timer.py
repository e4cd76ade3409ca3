"""Timing a kernel in a native loop."""

import ctypes
import time
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from tilewright.codegen.probes import REPEAT, generate_repeat
from tilewright.targets.host import host_target

from .buffers import address_of
from .loaded import Loaded
from .loader import load_module

_REPEAT_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


class NativeTimer:
    """Calls a kernel on each row of addresses in turn, and goes on next time from where it stopped."""

    def __init__(self, kernel: Loaded, rows: ArrayLike, keep: object = None) -> None:
        """`keep` is whatever owns the memory at those addresses."""
        self._kernel, self._keep = kernel, keep
        self._table = np.array(rows, np.uint64)
        self._repeat = _REPEAT_TYPE(_repeat().address)
        self._row = 0

    def __call__(self, calls: int) -> float:
        """The seconds that this many calls take in all."""
        rows, width = self._table.shape
        arguments = (self._kernel.address, address_of(self._table), rows, width, self._row, calls)
        self._row = (self._row + calls) % rows
        start = time.perf_counter()
        self._repeat(*arguments)
        return time.perf_counter() - start


@cache
def _repeat() -> Loaded:
    return load_module(generate_repeat(host_target()), REPEAT)
