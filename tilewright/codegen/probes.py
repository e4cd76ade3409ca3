"""Small fixed kernels for measuring: the timing loop, the anchor, and the arithmetic peak."""

import math
from collections.abc import Callable

from tilewright.ir.dtypes import F32, DType
from tilewright.targets.target import CpuTarget

from .builder import Module
from .kernel import ENTRY
from .pool import call_on_threads
from .values import I64, PTR, VOID, Pointer, Value, element_type
from .vectors import Vectors

REPEAT = "tilewright_repeat"

ANCHOR_VERSION = 1
"""Stored times are ratios to the anchor's time, so this must be raised whenever the anchor's work changes."""

PROBE_BYTES = 16384
"""A probe takes one argument, which points to this many bytes of zeros for each thread."""

_STEPS = 4096
"""How many times one call of the anchor updates its tile of sums."""
_PEAK_STEPS = 16 * _STEPS
_STREAMS = 4


def generate_repeat(target: CpuTarget) -> Module:
    """`repeat(kernel, table, rows, width, first, calls)` calls a kernel on one row of arguments after another."""
    module = Module(target)
    fn = module.function(REPEAT, [PTR, PTR, I64, I64, I64, I64], exported=True)
    kernel, table, rows, width, first, calls = fn.arguments
    row = [first]
    for _ in fn.loop(0, calls, carry=row):
        fn.call_address(kernel, VOID, Pointer(table, PTR) + row[0] * width)
        row[0] = (row[0] + 1 < rows).select(row[0] + 1, fn.index(0))
    fn.ret()
    return module


def generate_anchor(target: CpuTarget, threads: int) -> Module:
    """Generate a microkernel that is fed from the first-level cache. A busy machine slows it as it slows real ones.

    Arithmetic on registers alone would not do, because another thread on the same core slows that far less.
    """

    def work(vectors: Vectors, data: Pointer, sums: list[Value]) -> None:
        rows, width = _tile(target)
        step = (width + 2) * vectors.lanes
        for _ in vectors.fn.loop(0, _STEPS // 32, carry=sums):
            for start in vectors.fn.loop(0, 32, 4, carry=sums):
                for here in (data + start * step + offset * step for offset in range(4)):
                    columns = [(here + j * vectors.lanes).load(vectors.lanes) for j in range(width)]
                    for i in range(rows):
                        row = vectors.broadcast(here + width * vectors.lanes + i)
                        for j, column in enumerate(columns):
                            sums[i * width + j] = column.multiply_add(row, sums[i * width + j])
                        vectors.settle(sums[i * width : (i + 1) * width])

    return _probe(target, F32, threads, work)


def generate_peak(target: CpuTarget, dtype: DType, threads: int) -> Module:
    """Generate a kernel of nothing but independent multiply-accumulates on registers."""

    def work(vectors: Vectors, data: Pointer, sums: list[Value]) -> None:
        factor = data.load(vectors.lanes)
        for _ in vectors.fn.loop(0, _PEAK_STEPS, carry=sums):
            sums[:] = [factor.multiply_add(value, value) for value in sums]

    return _probe(target, dtype, threads, work)


def generate_stream(target: CpuTarget, threads: int, nbytes: int) -> Module:
    """Generate a kernel in which each thread reads its own `nbytes` of the argument once, in several streams."""

    def work(vectors: Vectors, data: Pointer, sums: list[Value]) -> None:
        length = nbytes // F32.size // _STREAMS
        for start in vectors.fn.loop(0, length, vectors.lanes, carry=sums):
            for index in range(_STREAMS):
                sums[index] += (data + start + index * length).load(vectors.lanes)

    return _probe(target, F32, threads, work, nbytes)


def peak_flops(target: CpuTarget, dtype: DType, threads: int) -> int:
    """Count the operations in one call of the peak kernel."""
    lanes = target.vector_bits // dtype.bits
    return 2 * lanes * math.prod(_tile(target)) * _PEAK_STEPS * threads


def _tile(target: CpuTarget) -> tuple[int, int]:
    """Return the rows and the vectors of a tile of sums that leaves registers for the operands."""
    return (6, 4) if target.unit.registers >= 32 else (4, 3)


def _probe(
    target: CpuTarget,
    dtype: DType,
    threads: int,
    work: Callable[[Vectors, Pointer, list[Value]], None],
    nbytes: int = PROBE_BYTES,
) -> Module:
    module = Module(target)
    task = module.function("tilewright_probe", [PTR, I64])
    arguments, thread = task.arguments
    vectors = Vectors(task, element_type(dtype), target.vector_bits // dtype.bits)
    data = Pointer(arguments, PTR).follow(vectors.element) + thread * (nbytes // dtype.size)
    # Each sum starts from its own address, or LLVM would see that they are equal and keep one.
    places = [data + index * vectors.lanes for index in range(math.prod(_tile(target)))]
    sums = [place.load(vectors.lanes) for place in places]
    work(vectors, data, sums)
    for place, value in zip(places, sums, strict=True):
        place.store(value)
    task.ret()

    entry = module.function(ENTRY, [PTR], exported=True)
    call_on_threads(entry, task, threads)
    entry.ret()
    return module
