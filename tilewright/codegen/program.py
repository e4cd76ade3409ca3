"""A whole model's entry point: it calls one kernel after another, on addresses that are all worked out ahead.

    void tilewright_program(void **arguments)

`arguments` holds the inputs, the outputs, then the workspace. That begins with the status: 0, or the number,
from 1, of the check that stopped the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Module
from .values import I8, I32, I64, PTR, VOID, Pointer

PROGRAM = "tilewright_program"
CLOCKS = "tilewright_clocks"
HEADER_BYTES = 4 + CACHE_LINE
"""The status, and room to reach a cache line."""


@dataclass(frozen=True)
class Location:
    space: Literal["argument", "constant", "arena"]
    at: int
    """The number of the argument or constant, or the offset in the arena."""


@dataclass(frozen=True)
class KernelCall:
    kernel: int
    arguments: Sequence[Location]
    """Its operands, then its workspace."""
    check: int = 0
    """If not 0, the status with which to stop if its result is true."""


def kernel_symbol(number: int) -> str:
    return f"tilewright_kernel_{number}"


def constant_symbol(number: int | str) -> str:
    return f"tilewright_constant_{number}"


def generate_program(target: CpuTarget, arrays: int, calls: Sequence[KernelCall], clock: int | None = None) -> Module:
    """With the id of a `clock`, its time before each call and after the last is written to `CLOCKS`."""
    module = Module(target)
    fn = module.function(PROGRAM, [PTR], exported=True, baseline=True)
    table = fn.local(PTR, max((len(call.arguments) for call in calls), default=1))
    given = Pointer(fn.arguments[0], PTR)
    status = (given + arrays).follow(I32)
    arena = (status + 1).to(I8)
    arena += (0 - arena.address.convert("ptrtoint", I64)) & (CACHE_LINE - 1)

    def pointer(place: Location) -> Pointer:
        if place.space == "constant":
            return Pointer(fn.value(module.external(constant_symbol(place.at), I8)), I8)
        return arena + place.at if place.space == "arena" else (given + place.at).follow(I8)

    def read_clock(number: int) -> None:
        if clock is not None:
            times = Pointer(fn.value(module.external(CLOCKS, I8)), I64)
            fn.call("clock_gettime", I32, fn.value(I32(clock)), times + 2 * number)

    status.store(0)
    for number, call in enumerate(calls):
        read_clock(number)
        for slot, place in enumerate(call.arguments):
            (table + slot).store(pointer(place).address)
        fn.call(kernel_symbol(call.kernel), VOID, table)
        if call.check:
            with fn.when(~pointer(call.arguments[-2]).load().equals(0)):
                status.store(call.check)
                fn.ret()
    read_clock(len(calls))
    fn.ret()
    return module
