"""The function that C programs call. It checks its arguments, adds the constants, and runs a kernel or a program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Function, Module
from .values import I8, I32, I64, PTR, VOID, Pointer, Type, Value

NULL_ARGUMENT = 1
"""The status for a null pointer. A model's own failed check gives this plus its number, so these fill the positives."""

UNSUPPORTED = -1
"""The status on a processor that lacks the instructions of every target in the export."""

OVERLAP = -2
"""The status for a result or a workspace that overlaps another array."""


@dataclass(frozen=True)
class PassedArray:
    """An array that the C caller passes. One of no bytes is never touched, so it may be null or lie anywhere."""

    nbytes: int
    is_written: bool


@dataclass(frozen=True)
class EmbeddedArray:
    """A constant that lies in the object, under this symbol."""

    symbol: str


def generate_interface(
    target: CpuTarget, name: str, entry: str, slots: Sequence[PassedArray | EmbeddedArray], has_status: bool
) -> Module:
    """`int name(...)`, which takes a pointer for each passed array and calls `entry` with all the slots.

    With `has_status`, the entry leaves its status at the start of the last array, which is the workspace.
    """
    module = Module(target)
    passed = [slot for slot in slots if isinstance(slot, PassedArray)]
    fn = module.function(name, [PTR] * len(passed), I32, exported=True, baseline=True)

    used = [
        (array, pointer.convert("ptrtoint", I64))
        for array, pointer in zip(passed, fn.arguments, strict=True)
        if array.nbytes
    ]
    for _, address in used:
        with fn.when(address.equals(0)):
            fn.ret(NULL_ARGUMENT)
    _refuse_overlaps(fn, used)

    table, parameters = fn.local(PTR, len(slots)), iter(fn.arguments)
    for place, slot in enumerate(slots):
        pointer = next(parameters) if isinstance(slot, PassedArray) else fn.value(module.external(slot.symbol, I8))
        (table + place).store(pointer)
    fn.call(entry, VOID, table)
    if has_status:
        status = Pointer(fn.arguments[-1], I32).load()
        with fn.when(status > 0):
            fn.ret(status + NULL_ARGUMENT)
    fn.ret(0)
    return module


def generate_dispatch(
    target: CpuTarget, name: str, test_name: str, parameters: Sequence[Type], chooser: str, variants: Sequence[str]
) -> Module:
    """`int name(...)`, which calls the variant whose place `chooser` gives, and `int test_name(void)`."""
    module = Module(target)
    fn = module.function(name, parameters, I32, exported=True, baseline=True)
    chosen = fn.call(chooser, I32)
    for place, variant in enumerate(variants):
        with fn.when(chosen.equals(place)):
            fn.ret(fn.call(variant, I32, *fn.arguments))
    fn.ret(UNSUPPORTED)

    test = module.function(test_name, [], I32, exported=True, baseline=True)
    test.ret((test.call(chooser, I32) >= 0).convert("zext", I32))
    return module


def _refuse_overlaps(fn: Function, arrays: Sequence[tuple[PassedArray, Value]]) -> None:
    """Return OVERLAP if an array that is written shares a byte with any other. Inputs may overlap each other.

    The pairs are compared in loops, so that a model with many results does not need code for each pair.
    """
    written_first = sorted(arrays, key=lambda each: not each[0].is_written)
    written_count = sum(array.is_written for array, _ in arrays)
    starts, ends = fn.local(I64, len(arrays)), fn.local(I64, len(arrays))
    for place, (array, address) in enumerate(written_first):
        (starts + place).store(address)
        (ends + place).store(address + array.nbytes)
    for written in fn.loop(0, written_count):
        start, end = (starts + written).load(), (ends + written).load()
        for other in fn.loop(written + 1, len(arrays)):
            with fn.when(((starts + other).load() < end) & (start < (ends + other).load())):
                fn.ret(OVERLAP)


def generate_data(target: CpuTarget, symbol: str, array: Array) -> str:
    """A module that defines one constant. It is written as text, since llvmlite would take a Python step per byte."""
    escaped = np.ascontiguousarray(array).tobytes().hex("\\")
    return (
        f'target triple = "{target.triple}"\n'
        f'@{symbol} = constant [{array.nbytes} x i8] c"\\{escaped}", align {CACHE_LINE}'
    )
