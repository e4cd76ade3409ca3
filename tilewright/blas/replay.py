"""Making a recorded call again on arrays of our own, through any function that has its interface."""

import ctypes
import time
from functools import cache
from typing import Any

import numpy as np

from tilewright.codegen.builder import Module
from tilewright.codegen.values import VOID
from tilewright.frontends.recorded import RecordedCall
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import SpecError, quote
from tilewright.ir.update import SLOTS, Matrix
from tilewright.runtime.buffers import address_of, allocate
from tilewright.runtime.loaded import Loaded
from tilewright.runtime.loader import load_module
from tilewright.targets.host import host_target
from tilewright.targets.limits import require_memory
from tilewright.targets.target import CACHE_LINE

from .entries import ARGUMENT_WORDS, MAX_WORDS, forward
from .interfaces import ARRAYS, BY_SYMBOL, COLUMN_MAJOR, LEADING, OPTIONS, ROW_MAJOR, SCALARS, STRIDES, Entry, Flag
from .table import flags_of
from .words import function

_REPEAT = "tilewright_blas_repeat"
_BETAS = {"0": 0, "1": 1, "other": 0.5}


class Replay:
    """The arrays have the recorded strides and alignment, and random contents."""

    def __init__(self, call: RecordedCall) -> None:
        assert call.workload
        self._call, self._workload, self._entry = call, call.workload, entry_of(call)
        self._kept: list[Array] = []
        self._random = np.random.default_rng(0)
        self._matrices = {ARRAYS[SLOTS.index(matrix.name)]: matrix for matrix in call.workload.matrices}
        self._count = call.scattered or call.workload.batches
        self._offsets = {name: self._place_matrices(name, matrix) for name, matrix in self._matrices.items()}
        self._arrays = {name: self._fill(name, matrix) for name, matrix in self._matrices.items()}
        self._first_result = self._arrays["c"].copy()
        self._shape_triangle(diagonal=1.25, scale=1 / self._matrices["a"].rows)
        self._arguments = self._pack()

    def result(self, address: int) -> Array:
        """All the memory of the result, after one call on its first contents."""
        self._arrays["c"][:] = self._first_result
        self.time(address, 1)
        return self._arrays["c"].copy()

    def steady(self) -> None:
        """Make the calls that work in place change little, so that repeating them neither overflows nor underflows."""
        self._arrays["c"][:] = self._first_result
        self._shape_triangle(diagonal=1, scale=1e-6)

    def time(self, address: int, calls: int) -> float:
        repeat = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(_repeat().address)
        arguments = address_of(self._arguments)
        start = time.perf_counter()
        repeat(address, arguments, calls)
        return time.perf_counter() - start

    def _place_matrices(self, name: str, matrix: Matrix) -> Array:
        size = matrix.rows * matrix.leading
        stride = size if self._call.scattered else self._call.batch_strides[ARRAYS.index(name)]
        require_memory(3 * (self._count * stride + size) * self._workload.number.size, f"racing {self._workload}")
        offsets = np.arange(self._count) * stride
        return offsets[::-1] if self._call.scattered else offsets

    def _fill(self, name: str, matrix: Matrix) -> Array:
        number, skew = self._workload.number, self._call.alignment[ARRAYS.index(name)] % CACHE_LINE
        length = int(self._offsets[name].max()) + matrix.rows * matrix.leading
        parts = allocate(skew + length * number.size)[skew:].view(number.part.numpy)
        parts[:] = self._random.random(parts.size, parts.dtype) - 0.5
        return parts.view(number.numpy)

    def _shape_triangle(self, diagonal: float, scale: float) -> None:
        """Give a triangular matrix a diagonal that outweighs the rest, so that solving with it is well conditioned."""
        if self._workload.has_beta:
            return
        matrix = self._matrices["a"]
        self._arrays["a"] *= scale
        self._arrays["a"][:: matrix.leading + 1][: matrix.rows] = diagonal

    def _pack(self) -> Array:
        """The words and floats that `forward` passes on."""
        entry, flags = self._entry, flags_of(self._workload)
        # Conjugating with no transpose is gemv's column-major C, and has no row-major spelling.
        is_row_major = entry.spelling.is_cblas and flags & (Flag.TA | Flag.CONJA) != Flag.CONJA
        values = self._values(flags if is_row_major else flags ^ entry.family.flips)
        arguments = np.zeros(ARGUMENT_WORDS, np.int64)
        for place, name in enumerate(entry.words):
            if name == "order":
                arguments[place] = ROW_MAJOR if is_row_major else COLUMN_MAJOR
            elif name.startswith("length"):
                arguments[place] = 1
            else:
                arguments[place] = self._word(name, values[name if is_row_major else entry.family.opposite(name)])
        for place, name in enumerate(entry.floats, MAX_WORDS):
            arguments[place:].view(entry.number.part.numpy)[0] = values[name]
        return arguments

    def _values(self, flags: Flag) -> dict[str, Any]:
        workload = self._workload
        if workload.has_real_scalars and Flag.TA in flags:
            flags |= Flag.CONJA
        values: dict[str, Any] = {name: getattr(workload, name) for name in workload.sizes}
        values |= {"alpha": 1, "beta": _BETAS[self._call.beta], "batch": self._count, "groups": 1}
        for option, choices in OPTIONS.items():
            mask = Flag(max(meaning for _, _, meaning in choices))
            spellings = {meaning: (letter, number) for letter, number, meaning in choices}
            letter, number = spellings.get(flags & mask, spellings[mask])
            values[option] = number if self._entry.spelling.is_cblas else ord(letter)
        for name, matrix in self._matrices.items():
            place = ARRAYS.index(name)
            addresses = address_of(self._arrays[name]) + self._offsets[name] * workload.number.size
            values |= {name: addresses, LEADING[place]: matrix.leading, STRIDES[place]: self._call.batch_strides[place]}
        return values

    def _word(self, name: str, value: Any) -> int:
        """An integer behind a pointer has 64 bits, whose low half a 32-bit library reads."""
        entry = self._entry
        if name in ARRAYS:
            return self._keep(value) if entry.family.is_grouped else int(value[0])
        if name in SCALARS:
            return self._keep(np.array([value], entry.number.numpy))
        is_by_value = entry.spelling.is_cblas and (name == "groups" or not entry.family.is_grouped)
        return int(value) if is_by_value else self._keep(np.array([value], np.int64))

    def _keep(self, array: Array) -> int:
        self._kept.append(array)
        return address_of(array)


def entry_of(call: RecordedCall) -> Entry:
    """The entry point that a call came through, if that can express its workload. A record may have been edited."""
    entry, workload = BY_SYMBOL.get(call.symbol), call.workload
    assert workload
    is_batch = bool(call.scattered) or workload.batches > 1
    if (
        not entry
        or (entry.family.operator, entry.number) != (workload.operator, workload.number)
        or (is_batch and "batch" not in entry.family.parameters)
        or (call.scattered and not entry.family.is_grouped)
    ):
        raise SpecError(f"{workload} is not a call of {quote(call.symbol)}; record the program again")
    return entry


@cache
def _repeat() -> Loaded:
    module = Module(host_target())
    fn = function(module, _REPEAT, 3, VOID, exported=True)
    address, arguments, calls = fn.arguments
    for _ in fn.loop(0, calls):
        forward(fn, address, arguments)
    fn.ret()
    return load_module(module, _REPEAT)
