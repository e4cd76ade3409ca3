"""Code that lies in this process's memory, and a way to call it that needs no LLVM."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilewright.ir.operand import Operand

T = TypeVar("T")

_DATA = object.__basicsize__
"""Where an array's address lies in PyArrayObject_fields (numpy/ndarraytypes.h), which is part of NumPy's ABI."""


@dataclass(frozen=True)
class Loaded:
    """A function in memory. Its code is unloaded when this object is collected."""

    address: int
    _owners: Any


def immortal(value: T) -> T:
    """Keep `value` even while Python shuts down, since other threads may still be running its code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def bind_plainly(entry: Loaded, operands: Sequence[Operand], sizes: Sequence[int] = ()) -> Callable[..., bool]:
    """What `pycall.bind` gives, in Python: a function of an array for each operand, and then a workspace.

    It runs the code and gives True if every array is exactly as the code needs it, and otherwise gives False.
    The caller sees to it that results are writeable and overlap nothing. `sizes` are passed after the workspace.
    """
    wanted = [(each.shape, each.dtype.numpy) for each in operands]
    table, word_at = ctypes.c_size_t * (len(operands) + 1 + len(sizes)), ctypes.c_size_t.from_address
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry.address)
    function.entry = entry  # type: ignore[attr-defined]  # The code must live as long as the function.

    def run(*arrays: Any) -> bool:
        for array, (shape, dtype) in zip(arrays, wanted, strict=False):
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return False
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned):
                return False
        function(table(*[word_at(id(array) + _DATA).value for array in arrays], *sizes))
        return True

    return run
