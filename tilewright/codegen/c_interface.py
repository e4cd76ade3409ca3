"""The function that C programs call. It checks its arguments, adds the constants, and runs a kernel or a program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.sizes import Dim, Symbol, is_fixed, least
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Function, Module
from .sizes import emit_magnitude, emit_size
from .values import I8, I32, I64, PTR, VOID, Index, Pointer, Type, Value, both, choose

NULL_ARGUMENT = 1
"""The status for a null pointer. A model's own failed check gives this plus its number, so these fill the positives."""

UNSUPPORTED = -1
"""The status on a processor that lacks the instructions of every target in the export."""

OVERLAP = -2
"""The status for a result or a workspace that overlaps another array."""

BAD_SIZE = -4
"""The status for a size outside its range, or for sizes at which no memory could hold the arrays."""

_MAX_BYTES = float(2**62)


@dataclass(frozen=True)
class PassedArray:
    """An array that the C caller passes. One of no bytes is never touched, so it may be null or lie anywhere."""

    nbytes: Dim
    is_written: bool


@dataclass(frozen=True)
class EmbeddedArray:
    """A constant that lies in the object, under this symbol."""

    symbol: str


@dataclass(frozen=True)
class _Place:
    """Where a passed array lies in one call."""

    address: Value
    nbytes: Index
    is_written: bool


def generate_interface(
    target: CpuTarget,
    name: str,
    entry: str,
    slots: Sequence[PassedArray | EmbeddedArray],
    has_status: bool,
    symbols: Sequence[Symbol] = (),
) -> Module:
    """`int name(...)`, which takes each symbol's value and each passed array, and calls `entry` with all the slots.

    With `has_status`, the entry leaves its status at the start of the last array, which is the workspace.
    """
    module = Module(target)
    passed = [slot for slot in slots if isinstance(slot, PassedArray)]
    fn = module.function(name, [I64] * len(symbols) + [PTR] * len(passed), I32, exported=True, baseline=True)
    values = _checked_sizes(fn, symbols, fn.arguments, [array.nbytes for array in passed])
    pointers = fn.arguments[len(symbols) :]
    nbytes = {size: emit_size(size, values) for size in dict.fromkeys(array.nbytes for array in passed)}

    used = [
        _Place(pointer.convert("ptrtoint", I64), nbytes[array.nbytes], array.is_written)
        for array, pointer in zip(passed, pointers, strict=True)
        if array.nbytes
    ]
    for each in used:
        with fn.when(both(each.address.equals(0), each.nbytes > 0)):
            fn.ret(NULL_ARGUMENT)
    _refuse_overlaps(fn, used)
    if not has_status and not is_fixed(result := passed[-2].nbytes) and least(result) <= 0:
        with fn.when(nbytes[result] <= 0):  # A kernel is never called for an empty result.
            fn.ret(0)

    table, parameters = fn.local(PTR, len(slots) + len(symbols)), iter(pointers)
    for place, slot in enumerate(slots):
        pointer = next(parameters) if isinstance(slot, PassedArray) else fn.value(module.external(slot.symbol, I8))
        (table + place).store(pointer)
    for place, value in enumerate(values.values(), len(slots)):
        (table + place).to(I64).store(value)
    fn.call(entry, VOID, table)
    if has_status:
        status = Pointer(fn.arguments[-1], I32).load()
        fn.ret((status > 0).select(status + NULL_ARGUMENT, status))
        return module
    fn.ret(0)
    return module


def generate_byte_counts(
    target: CpuTarget, names: tuple[str, str], symbols: Sequence[Symbol], workspace: Dim, outputs: Sequence[Dim]
) -> Module:
    """`int64_t names[0](sizes...)` for the workspace, and `int64_t names[1](int output, sizes...)` for a result."""
    module = Module(target)
    fn = module.function(names[0], [I64] * len(symbols), I64, exported=True, baseline=True)
    fn.ret(emit_size(workspace, _checked_sizes(fn, symbols, fn.arguments, [workspace, *outputs])))

    fn = module.function(names[1], [I32] + [I64] * len(symbols), I64, exported=True, baseline=True)
    values = _checked_sizes(fn, symbols, fn.arguments[1:], [workspace, *outputs])
    for place, nbytes in enumerate(outputs):
        with fn.when(fn.arguments[0].equals(place)):
            fn.ret(emit_size(nbytes, values))
    fn.ret(BAD_SIZE)
    return module


def _checked_sizes(
    fn: Function, symbols: Sequence[Symbol], arguments: Sequence[Value], nbytes: Sequence[Dim]
) -> dict[str, Value]:
    """The symbols' values, which are the first arguments. The function returns BAD_SIZE unless they can be used."""
    values = {symbol.name: value for symbol, value in zip(symbols, arguments, strict=False)}
    for symbol in symbols:
        with fn.when((values[symbol.name] < symbol.low) | (values[symbol.name] > symbol.high)):
            fn.ret(BAD_SIZE)
    for size in (each for each in dict.fromkeys(nbytes) if not is_fixed(each)):
        with fn.when(emit_magnitude(size, values) > _MAX_BYTES):
            fn.ret(BAD_SIZE)
    return values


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


def _refuse_overlaps(fn: Function, arrays: Sequence[_Place]) -> None:
    """Return OVERLAP if an array that is written shares a byte with any other. Inputs may overlap each other.

    The pairs are compared in loops, so that a model with many results does not need code for each pair.
    """
    written_first = sorted(arrays, key=lambda each: not each.is_written)
    written_count = sum(array.is_written for array in arrays)
    starts, ends = fn.local(I64, len(arrays)), fn.local(I64, len(arrays))
    for place, array in enumerate(written_first):
        address = choose(array.nbytes > 0, array.address, 0)  # An empty array overlaps nothing.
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
