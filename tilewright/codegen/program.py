"""A whole model's entry point: it calls one kernel after another, on addresses that follow from the sizes alone.

    void tilewright_program(void **arguments)

`arguments` holds the inputs, then the outputs, then the workspace, then the value of each symbol as an int64. The
workspace begins with a status, which is 0 after a whole run, and otherwise the number of the check that stopped it.
Checks are numbered from 1.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from tilewright.ir.sizes import Dim, Symbol
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Module
from .sizes import Sizes
from .values import I8, I32, I64, PTR, VOID, Pointer

PROGRAM = "tilewright_program"
CLOCKS = "tilewright_clocks"
HEADER_BYTES = 4 + CACHE_LINE
"""The workspace holds the status before the arena, and enough padding to align the arena to a cache line."""


@dataclass(frozen=True)
class Location:
    space: Literal["argument", "constant", "arena"]
    at: int
    """The number of the argument or constant, or the offset in the arena."""


@dataclass(frozen=True)
class KernelCall:
    kernel: int
    arguments: Sequence[Location]
    """The kernel's operands, followed by its workspace."""
    check: int = 0
    """If this is not 0, the kernel is a check: when its result is true, the run stops with this status."""
    sizes: Sequence[Dim] = ()
    """The values of the kernel's symbols."""
    results: Dim | None = None
    """The number of its results, if that may be zero. The kernel is then only called when it is not."""


def kernel_symbol(number: int) -> str:
    return f"tilewright_kernel_{number}"


def constant_symbol(number: int | str) -> str:
    return f"tilewright_constant_{number}"


def generate_program(
    target: CpuTarget,
    arrays: int,
    calls: Sequence[KernelCall],
    clock: int | None = None,
    symbols: Sequence[Symbol] = (),
) -> Module:
    """Generate the entry point of a program that has `arrays` inputs and outputs in all.

    Given the id of a `clock`, it also writes the time before each call, and after the last, to `CLOCKS`.
    """
    module = Module(target)
    fn = module.function(PROGRAM, [PTR], exported=True, baseline=True)
    table = fn.local(PTR, max((len(call.arguments) + len(call.sizes) for call in calls), default=1))
    size = Sizes(fn, symbols, arrays + 1)
    given = Pointer(fn.arguments[0], PTR)
    status = (given + arrays).follow(I32)
    arena = (status + 1).to(I8)
    arena += (0 - arena.address.convert("ptrtoint", I64)) & (CACHE_LINE - 1)  # This rounds up to a cache line.

    def pointer(place: Location) -> Pointer:
        if place.space == "constant":
            return Pointer(fn.value(module.external(constant_symbol(place.at), I8)), I8)
        if place.space == "arena":
            return arena + size(place.at)
        return (given + place.at).follow(I8)

    def read_clock(number: int) -> None:
        if clock is not None:
            times = Pointer(fn.value(module.external(CLOCKS, I8)), I64)
            fn.call("clock_gettime", I32, fn.value(I32(clock)), times + 2 * number)  # A timespec has two words.

    status.store(0)
    for number, call in enumerate(calls):
        read_clock(number)
        for slot, place in enumerate(call.arguments):
            (table + slot).store(pointer(place).address)
        for slot, value in enumerate(call.sizes, len(call.arguments)):
            (table + slot).to(I64).store(size(value))
        with nullcontext() if call.results is None else fn.when(fn.index(size(call.results)) > 0):
            fn.call(kernel_symbol(call.kernel), VOID, table)
        if call.check:
            result = call.arguments[-2]
            with fn.when(~pointer(result).load().equals(0)):
                status.store(call.check)
                fn.ret()
    read_clock(len(calls))
    fn.ret()
    return module
