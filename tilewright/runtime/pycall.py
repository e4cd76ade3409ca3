"""Calling a kernel from Python in a fraction of a microsecond, with every array checked.

The entry point is a CPython built-in function, generated in LLVM IR, that reads NumPy's array structure.
It runs the kernel and gives True if every array is exactly as the kernel needs it. Otherwise it touches
nothing and gives False, and Python code finds out why.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tilewright.codegen.builder import Module
from tilewright.codegen.values import I32, I64, PTR, VOID, Pointer, Value
from tilewright.ir.dtypes import Array
from tilewright.ir.operand import Operand
from tilewright.targets.host import host_target

from .loaded import Loaded, immortal
from .loader import load_module

_SYMBOL = "tilewright_call"
_METH_FASTCALL = 0x80
MAX_SLOTS = 1024

# Words of PyObject and of PyArrayObject_fields (numpy/ndarraytypes.h), whose layout is part of NumPy's ABI.
_HEAD = object.__basicsize__ // 8
_TYPE, _DATA, _RANK, _SHAPE, _DESCR, _FLAGS = (_HEAD + word for word in (-1, 0, 1, 2, 5, 6))
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400


@dataclass(frozen=True)
class Parameter:
    """One array that the caller passes, and its place among the kernel's arguments."""

    operand: Operand
    slot: int


def bind(
    kernel: Loaded, parameters: Sequence[Parameter], fixed: dict[int, Array], releases_gil: bool
) -> Callable[..., bool]:
    """A function of the parameters' arrays. The last is the result, which must not overlap the others.

    A workspace may follow them, unchecked, for the kernel's last slot. `fixed` fills the other slots.
    """
    slots = 1 + max([*fixed, *(parameter.slot for parameter in parameters)])
    words = [kernel.address, int(releases_gil), len(parameters), slots]
    words += [fixed[slot].ctypes.data if slot in fixed else 0 for slot in range(slots + 1)]
    for parameter in reversed(parameters):
        operand = parameter.operand
        flags = _C_CONTIGUOUS | _ALIGNED | (_WRITEABLE if parameter is parameters[-1] else 0)
        words += [parameter.slot, id(operand.dtype.numpy), flags, operand.nbytes, len(operand.shape), *operand.shape]
    description = np.array(words, np.uint64).view(_Description)
    description.owners = (kernel, fixed)
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., bool] = new_function(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(_definition()), description, None
    )
    return function


class _Description(np.ndarray[Any, Any]):
    """What the entry point gets as `self`. It keeps alive all that its addresses point into."""

    owners: object


@cache
def _definition() -> ctypes.Array[ctypes.c_void_p]:
    """A PyMethodDef: the name, the function, its calling convention and no docstring."""
    names = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyBool_FromLong")
    imports = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}
    entry = immortal(load_module(_generate(), _SYMBOL, imports))
    name = immortal(ctypes.create_string_buffer(b"kernel"))
    return immortal((ctypes.c_void_p * 4)(ctypes.addressof(name), entry.address, _METH_FASTCALL, None))


def _generate() -> Module:
    module = Module(host_target())
    fn = module.function(_SYMBOL, [PTR, PTR, I64], PTR, exported=True, baseline=True)
    description, objects, given = fn.arguments
    arguments = fn.local(I64, MAX_SLOTS + 1)
    words = (Pointer(description, I64) + _DATA).follow(I64)
    count, slots = (words + 2).load(), (words + 3).load()

    def require(condition: Value) -> None:
        with fn.when(~condition):
            fn.ret(fn.call("PyBool_FromLong", PTR, 0))

    def small(array: Pointer, field: int) -> Value:
        return (array + field).to(I32).load().convert("zext", I64)

    require(given >= count)
    for place in fn.loop(0, slots + 1):
        (arguments + place).store((words + 4 + place).load())
    # The result comes first, so that each input can be compared with it.
    state = [slots + 5, fn.index(0), fn.index(0)]
    for index in fn.loop(0, count, carry=state):
        position, out_start, out_stop = state
        slot, descr, flags, nbytes, rank = ((words + position + field).load() for field in range(5))
        array = (Pointer(objects, PTR) + (count - 1 - index)).follow(I64)
        require((array + _TYPE).load().equals(id(np.ndarray)))
        require((array + _DESCR).load().equals(descr) & small(array, _RANK).equals(rank))
        require((small(array, _FLAGS) & flags).equals(flags))
        for axis in fn.loop(0, rank):
            require(((array + _SHAPE).follow(I64) + axis).load().equals((words + position + 5 + axis).load()))
        start = (array + _DATA).load()
        require((start >= out_stop) | (start + nbytes <= out_start))
        (arguments + slot).store(start)
        is_result = fn.index(index).equals(0)
        state[:] = position + rank + 5, is_result.select(start, out_start), is_result.select(start + nbytes, out_stop)
    with fn.when(given > count):
        (arguments + slots).store(((Pointer(objects, PTR) + count).follow(I64) + _DATA).load())

    kernel = words.to(PTR).load()
    with fn.when((words + 1).load().equals(0)):
        fn.call_address(kernel, VOID, arguments)
        fn.ret(fn.call("PyBool_FromLong", PTR, 1))
    thread = fn.call("PyEval_SaveThread", PTR)
    fn.call_address(kernel, VOID, arguments)
    fn.call("PyEval_RestoreThread", VOID, thread)
    fn.ret(fn.call("PyBool_FromLong", PTR, 1))
    return module
