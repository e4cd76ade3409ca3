"""Small fixed kernels for measuring: the timing loop, the anchor, and the arithmetic peak."""

from ..ir.dtypes import F32, DType
from ..targets.target import Target
from .builder import Function, Module
from .contraction import ENTRY
from .pool import PARALLEL
from .values import I64, PTR, VOID, Pointer, Value, float_type
from .vectors import Vectors

REPEAT = "tilewright_repeat"

ANCHOR_VERSION = 1
"""Stored times are ratios to the anchor. Raise this if its work changes."""

PROBE_BYTES = 16384
"""A probe takes one argument: this many bytes of zeros for each thread."""

_ROWS, _VECTORS, _ROUNDS, _STEPS = 4, 3, 64, 64


def generate_repeat(target: Target) -> Module:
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


def generate_anchor(target: Target, threads: int) -> Module:
    """A register tile fed from the first-level cache. It slows down when the machine does."""
    return _probe(target, F32, threads, loads=True)


def generate_peak(target: Target, dtype: DType, threads: int) -> Module:
    """Independent multiply-accumulates on registers, and nothing else."""
    return _probe(target, dtype, threads, loads=False)


def peak_flops(target: Target, dtype: DType, threads: int) -> int:
    """The operations in one call of the peak kernel."""
    return 2 * (target.vector_bits // dtype.bits) * _peak_sums(target) * _ROUNDS * _STEPS * 16 * threads


def _peak_sums(target: Target) -> int:
    return min(target.unit.registers - 4, 24)


def _probe(target: Target, dtype: DType, threads: int, loads: bool) -> Module:
    module = Module(target)
    task = module.function("tilewright_probe", [PTR, I64])
    vectors = Vectors(task, float_type(dtype), target.vector_bits // dtype.bits)
    data = Pointer(task.arguments[0], PTR).follow(vectors.element) + task.arguments[1] * (PROBE_BYTES // dtype.size)
    # Each sum starts from its own address, or LLVM would see that they are equal and keep one.
    count = _ROWS * _VECTORS if loads else _peak_sums(target)
    sums = [(data + index * vectors.lanes).load(vectors.lanes) for index in range(count)]
    (_tile_loop if loads else _register_loop)(task, vectors, data, sums)
    for index, value in enumerate(sums):
        (data + index * vectors.lanes).store(value)
    task.ret()

    entry = module.function(ENTRY, [PTR], exported=True)
    if threads == 1:
        entry.call(task.raw.name, VOID, entry.arguments[0], 0)
    else:
        entry.call(PARALLEL, VOID, entry.address_of(task), entry.arguments[0], threads)
    entry.ret()
    return module


def _tile_loop(fn: Function, vectors: Vectors, data: Pointer, sums: list[Value]) -> None:
    for _ in fn.loop(0, _ROUNDS, carry=sums):
        for step in fn.loop(0, _STEPS, carry=sums):
            here = data + step * (_VECTORS + 1) * vectors.lanes
            columns = [(here + j * vectors.lanes).load(vectors.lanes) for j in range(_VECTORS)]
            for i in range(_ROWS):
                row = vectors.broadcast(here + _VECTORS * vectors.lanes + i % vectors.lanes)
                for j, column in enumerate(columns):
                    sums[i * _VECTORS + j] = column.multiply_add(row, sums[i * _VECTORS + j])


def _register_loop(fn: Function, vectors: Vectors, data: Pointer, sums: list[Value]) -> None:
    factor = data.load(vectors.lanes)
    for _ in fn.loop(0, _ROUNDS * _STEPS * 16, carry=sums):
        sums[:] = [value.multiply_add(factor, factor) for value in sums]
