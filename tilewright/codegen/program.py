"""A whole model's entry point: it calls one kernel after another, on addresses that follow from the sizes alone.

    void tilewright_program(void **arguments)

`arguments` holds the inputs, then the outputs, then the workspace, then the value of each symbol as an int64. If the
program measures sizes, a last output takes them, as int64. The workspace begins with a status. That is 0 after a whole
run, the number of the check that stopped it, counted from 1, or one of the negative numbers in `ir/statuses.py`.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from tilewright.ir.sizes import Dim, Symbol, symbols_in
from tilewright.ir.statuses import HOST_FAILED, NEEDS_ROOM
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .builder import Function, Module
from .instructions import Copy, Draw, HostCall, Instruction, KernelCall, Location, Measurement, While
from .sizes import Sizes, emit_size
from .values import I1, I8, I32, I64, PTR, VOID, Index, Pointer, Value

PROGRAM = "tilewright_program"
CLOCKS = "tilewright_clocks"
HOST = "tilewright_host"
"""`int tilewright_host(int64_t function, void **arguments)` gives 0 if the call succeeded."""
HEADER_BYTES = 4 + CACHE_LINE
"""The workspace holds the status before the arena, and enough padding to align the arena to a cache line."""


def kernel_symbol(number: int) -> str:
    return f"tilewright_kernel_{number}"


def constant_symbol(number: int | str) -> str:
    return f"tilewright_constant_{number}"


def generate_program(
    target: CpuTarget,
    arrays: int,
    instructions: Sequence[Instruction],
    clock: int | None = None,
    symbols: Sequence[Symbol] = (),
    measured: Sequence[Symbol] = (),
) -> Module:
    """Generate the entry point of a program that has `arrays` inputs and outputs in all.

    Given the id of a `clock`, it also times its kernels: see `_Stopwatch`.
    """
    module = Module(target)
    fn = module.function(PROGRAM, [PTR], exported=True, baseline=True)
    stopwatch = None if clock is None else _Stopwatch(fn, clock)
    _Entry(fn, arrays, symbols, measured, stopwatch, _table_length(instructions)).emit(instructions)
    if stopwatch:
        stopwatch.publish()
    fn.ret()
    return module


def _table_length(instructions: Sequence[Instruction]) -> int:
    calls = [len(x.arguments) + len(x.sizes) for x in instructions if isinstance(x, KernelCall | HostCall)]
    return max([1, *calls, *(_table_length(x.body) for x in instructions if isinstance(x, While))])


class _Stopwatch:
    """It adds up the time of each step over all the turns of its loops.

    `CLOCKS` has a pair of seconds and nanoseconds for each step, and one more. It must hold zeros before the run.
    Afterwards, a step's time is the difference between its pair and the next.
    """

    def __init__(self, fn: Function, clock: int) -> None:
        self._fn, self._clock, self._steps = fn, clock, 0
        self._timespec, self._latest = fn.local(I64, 2), fn.local(I64, 1)
        self._nanoseconds = Pointer(fn.value(fn.module.external(CLOCKS, I8)), I64) + 1
        self.restart()

    def restart(self) -> None:
        self._fn.call("clock_gettime", I32, self._fn.value(I32(self._clock)), self._timespec)
        self._latest.store(self._timespec.load() * 10**9 + (self._timespec + 1).load())

    def end_step(self) -> None:
        self._steps += 1
        total, start = self._nanoseconds + 2 * self._steps, self._latest.load()
        self.restart()
        total.store(total.load() + self._latest.load() - start)

    def publish(self) -> None:
        for step in self._fn.loop(0, self._steps):
            before = self._nanoseconds + 2 * step
            (before + 2).store((before + 2).load() + before.load())


class _Entry:
    def __init__(
        self,
        fn: Function,
        arrays: int,
        symbols: Sequence[Symbol],
        measured: Sequence[Symbol],
        stopwatch: _Stopwatch | None,
        table_length: int,
    ) -> None:
        self._fn, self._stopwatch = fn, stopwatch
        self._table = fn.local(PTR, table_length)
        self._given_size = Sizes(fn, symbols, arrays + 1)
        self._given = Pointer(fn.arguments[0], PTR)
        self._status = (self._given + arrays).follow(I32)
        self._status.store(0)
        arena = (self._status + 1).to(I8)
        self._arena = arena + ((0 - arena.address.convert("ptrtoint", I64)) & (CACHE_LINE - 1))  # Rounded up.
        self._found = {x: (self._given + (arrays - 1)).follow(I64) + place for place, x in enumerate(measured)}
        for symbol, home in self._found.items():
            home.store(symbol.low)

    def emit(self, instructions: Sequence[Instruction]) -> None:
        fn = self._fn
        for each in instructions:
            match each:
                case KernelCall():
                    self._call_kernel(each)
                case HostCall():
                    self._fill_table(each)
                    self._stop_if(~fn.call(HOST, I32, each.function, self._table).equals(0), HOST_FAILED)
                    if self._stopwatch:
                        self._stopwatch.restart()
                case Copy(source, destination, nbytes):
                    ends = self._pointer(destination), self._pointer(source)
                    fn.call("llvm.memcpy.p0.p0.i64", VOID, *ends, self._size(nbytes), fn.value(I1(0)))
                case While(flag, body):
                    with fn.forever() as turns:
                        turns.leave_if(self._pointer(flag).load().equals(0))
                        self.emit(body)
                case Measurement(place, symbol, room, check):
                    value = self._pointer(place).to(I64).load()
                    self._stop_if((value < symbol.low) | (value > symbol.high), check)
                    self._found[symbol].store(value)
                    self._stop_if(value > self._size(room), NEEDS_ROOM)
                case Draw():
                    self._draw(each)

    def _call_kernel(self, call: KernelCall) -> None:
        fn = self._fn
        self._fill_table(call)
        with nullcontext() if call.results is None else fn.when(fn.index(self._size(call.results)) > 0):
            fn.call(kernel_symbol(call.kernel), VOID, self._table)
        if call.check:
            self._stop_if(~self._pointer(call.arguments[-2]).load().equals(0), call.check)
        if self._stopwatch:
            self._stopwatch.end_step()

    def _draw(self, draw: Draw) -> None:
        fn, destination = self._fn, self._pointer(draw.destination).to(I64)
        if draw.is_repeatable:
            calls = fn.module.variable(f"tilewright_calls_{len(fn.module.raw.globals)}", I64, 1, 8)
            destination.store(fn.value(fn.builder.atomic_rmw("add", calls, I64(1), "monotonic")))
        else:
            fn.call("getentropy", I32, destination, 8)

    def _fill_table(self, call: KernelCall | HostCall) -> None:
        for slot, place in enumerate(call.arguments):
            (self._table + slot).store(self._pointer(place).address)
        for slot, value in enumerate(call.sizes, len(call.arguments)):
            (self._table + slot).to(I64).store(self._size(value))

    def _stop_if(self, condition: Value, status: int) -> None:
        with self._fn.when(condition):
            self._status.store(status)
            self._fn.ret()

    def _pointer(self, place: Location) -> Pointer:
        if place.space == "constant":
            return Pointer(self._fn.value(self._fn.module.external(constant_symbol(place.at), I8)), I8)
        if place.space == "arena":
            return self._arena + self._size(place.at)
        return (self._given + place.at).follow(I8)

    def _size(self, size: Dim) -> Index:
        """A size with a measured symbol is computed where it is used, since the symbol may change in a loop."""
        symbols = symbols_in(size)
        if not self._found.keys() & symbols:
            return self._given_size(size)
        values = (self._found[x].load() if x in self._found else self._given_size(x.size) for x in symbols)
        return emit_size(size, {x.name: self._fn.index(value) for x, value in zip(symbols, values, strict=True)})
