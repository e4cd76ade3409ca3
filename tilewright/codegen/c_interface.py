"""The function that C programs call: it gathers its arguments and the constants, and runs a kernel or a program."""

from collections.abc import Collection, Sequence

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Module
from .values import I8, I32, I64, PTR, VOID, Pointer

NULL_ARGUMENT = 1
"""A failed check gives this plus its number."""


def generate_interface(
    target: CpuTarget, name: str, entry: str, slots: Sequence[str | None], optional: Collection[int], has_status: bool
) -> Module:
    """`int name(...)`, which fills each of the entry's slots from a constant's symbol or, for None, a parameter.

    Parameters whose slots are `optional` may be null.
    """
    module = Module(target)
    fn = module.function(name, [PTR] * slots.count(None), I32, exported=True, baseline=True)
    arguments, passed = fn.local(PTR, len(slots)), iter(fn.arguments)
    for slot, symbol in enumerate(slots):
        pointer = fn.value(module.external(symbol, I8)) if symbol else next(passed)
        if not symbol and slot not in optional:
            with fn.when(pointer.convert("ptrtoint", I64).equals(0)):
                fn.ret(NULL_ARGUMENT)
        (arguments + slot).store(pointer)
    fn.call(entry, VOID, arguments)
    if has_status:
        status = Pointer(fn.arguments[-1], I32).load()
        with fn.when(status > 0):
            fn.ret(status + NULL_ARGUMENT)
    fn.ret(0)
    return module


def generate_data(target: CpuTarget, symbol: str, array: Array) -> str:
    """Written as text directly: llvmlite would spell out megabytes of weights byte by byte in Python."""
    escaped = np.ascontiguousarray(array).tobytes().hex("\\")
    return (
        f'target triple = "{target.triple}"\n'
        f'@{symbol} = constant [{array.nbytes} x i8] c"\\{escaped}", align {CACHE_LINE}'
    )
