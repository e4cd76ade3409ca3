"""Intel's tile registers (AMX): asking for them, giving them their shapes, and the instructions that use them.

There are eight. Each holds up to 16 rows of 16 words, and all shapes are set at once, which also zeroes them.
"""

import struct
from collections.abc import Sequence
from typing import TypeAlias

from .builder import Function
from .values import I8, I32, I64, VOID, Index, Pointer, Value

Shape: TypeAlias = tuple[Index, int]
"""A register's rows, and the words in each. The rows may only be known at run time."""

_WORD_BYTES = 4
_ROWS_AT = 48
"""Where the table of shapes has a byte for each register's rows."""
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_UNASKED, _GRANTED, _REFUSED = range(3)


def ask_permission(fn: Function) -> Value:
    """Whether this process may use the registers. Linux is asked on the first call, and its answer is kept.

    It refuses on a processor without them, before version 5.16, and while some thread's signal stack is too small.
    """
    name = "tilewright_tile_permission"
    state = Pointer(fn.value(fn.module.raw.globals.get(name) or fn.module.variable(name, I32, 1, 4)), I32)
    with fn.when(state.load().equals(_UNASKED)):
        status = fn.call("syscall", I64, _ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)
        state.store(status.equals(0).select(fn.value(I32(_GRANTED)), _REFUSED), aligned=True)
    return state.load(aligned=True).equals(_GRANTED)


class TileRegisters:
    """The registers as one function uses them. Each is known by its number."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn
        self._numbers: dict[str, int] = {}
        self._current = fn.local(I32, 1)
        """The number of the set of shapes that the registers have, or 0 before they have any."""
        self._current.store(0)

    def shape(self, shapes: Sequence[Shape]) -> None:
        """Give the first registers these shapes. That takes about 100 cycles, so it is skipped if they have them.

        All the registers whose rows are only known at run time must have as many.
        """
        fn, varying = self.fn, {place: rows for place, (rows, _) in enumerate(shapes) if isinstance(rows, Value)}
        known = [(0 if isinstance(rows, Value) else rows, words) for rows, words in shapes]
        rows, words = zip(*known, *[(0, 0)] * (16 - len(shapes)), strict=True)
        table = struct.pack("<B15x16H16B", 1, *(_WORD_BYTES * each for each in words), *rows)
        name = "tilewright_tiles_" + "_".join(f"{rows}x{words}" for rows, words in known)
        number: Index = self._numbers.setdefault(name, len(self._numbers) + 1)
        if varying:
            number = ((next(iter(varying.values())) << 16) + number).convert("trunc", I32)
        with fn.when(~self._current.load().equals(number)):
            config = Pointer(fn.value(fn.module.constant(name, table)), I8)
            if varying:
                fixed, config = config.load(len(table)), fn.local(I8, len(table))
                config.store(fixed)
                for place, count in varying.items():
                    (config + (_ROWS_AT + place)).store(count.convert("trunc", I8))
            fn.call("llvm.x86.ldtilecfg", VOID, config)
            self._current.store(number)

    def release(self) -> None:
        """Registers that are in use make every switch between threads save 8 KB more."""
        with self.fn.when(~self._current.load().equals(0)):
            self.fn.call("llvm.x86.tilerelease", VOID)

    def zero(self, register: int) -> None:
        self.fn.call("llvm.x86.tilezero", VOID, self._register(register))

    def load(self, register: int, first_row: Pointer, stride: int, is_streamed: bool = False) -> None:
        """`stride` counts words. What is streamed does not push other data out of the first-level cache."""
        intrinsic = "llvm.x86.tileloaddt164" if is_streamed else "llvm.x86.tileloadd64"
        self.fn.call(intrinsic, VOID, self._register(register), first_row, stride * _WORD_BYTES)

    def store(self, register: int, first_row: Pointer, stride: int) -> None:
        self.fn.call("llvm.x86.tilestored64", VOID, self._register(register), first_row, stride * _WORD_BYTES)

    def multiply(self, intrinsic: str, sums: int, a: int, b: int) -> None:
        self.fn.call(intrinsic, VOID, *map(self._register, (sums, a, b)))

    def _register(self, number: int) -> Value:
        return self.fn.value(I8(number))
