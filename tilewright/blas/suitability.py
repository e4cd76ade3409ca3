"""Whether a kernel may take a call's arrays: their strides are legal, and the result overlaps no other operand."""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I64, Value

from .decoding import CALL
from .entries import ENTRY
from .interfaces import ARRAYS, LEADING, STRIDES, Flag
from .table import ROW
from .words import Fields, function, is_set, pointer


@dataclass(frozen=True)
class _Matrices:
    """One operand of a call. All is in numbers, and an operand that the routine lacks has no rows."""

    rows: Value
    columns: Value
    leading: Value
    stride: Value
    batch: Value

    @property
    def extent(self) -> Value:
        return (self.batch - 1) * self.stride + (self.rows - 1) * self.leading + self.columns


def is_suitable(fn: Function, entry: Fields, call: Fields, row: Fields) -> Value:
    return is_set(fn.call("is_suitable", I64, entry.address, call.address, row.address))


def each_product(fn: Function, call: Fields) -> Iterator[list[Value]]:
    """Loop over the addresses of the arrays for each call of the kernel. Only a scattered batch takes several."""
    is_scattered = _is_scattered(call)
    for index in fn.loop(0, is_scattered.select(call["batch"], 1)):
        arrays = [call[name] for name in ARRAYS]
        with fn.when(is_scattered, arrays):
            arrays[:] = [(pointer(call[f"list_{name}"]) + index).load() for name in ARRAYS]
        yield arrays


def generate_suitability(module: Module) -> None:
    fn = function(module, "is_suitable", 3)
    entry, call, row = ENTRY.at(fn.arguments[0]), CALL.at(fn.arguments[1]), ROW.at(fn.arguments[2])
    batch, number_bytes = _is_scattered(call).select(1, call["batch"]), entry["number_bytes"]
    *factors, result = operands = [
        _Matrices((row.place("rows") + n).load(), (row.place("columns") + n).load(), call[leading], call[stride], batch)
        for n, (leading, stride) in enumerate(zip(LEADING, STRIDES, strict=True))
    ]
    for operand in operands:
        with fn.when((operand.leading < operand.columns) | (operand.stride < 0)):
            fn.ret(0)
    with fn.when((batch > 1) & ~_has_legal_strides(entry, factors, result)):
        fn.ret(0)
    for *factor_starts, result_start in each_product(fn, call):
        with fn.when(result_start.equals(0)):
            fn.ret(0)
        for factor, start in zip(factors, factor_starts, strict=True):
            with fn.when(factor.rows > 0):
                distance = result_start - start
                with fn.when(start.equals(0) | ~_are_apart(factor, result, distance, number_bytes)):
                    fn.ret(0)
    fn.ret(1)


def _is_scattered(call: Fields) -> Value:
    return is_set(call["code"] & int(Flag.SCATTERED))


def _has_legal_strides(entry: Fields, factors: list[_Matrices], result: _Matrices) -> Value:
    """The strided interface wants its matrices one after another. Lists of pointers may also put them side by side."""
    are_in_sequence = result.stride >= result.rows * result.leading
    is_legal = are_in_sequence
    for factor in factors:
        is_legal = is_legal & (factor.stride.equals(0) | (factor.stride >= factor.rows * factor.leading))
    width = result.stride * (result.batch - 1) + result.columns
    are_side_by_side = (result.stride >= result.columns) & (width <= result.leading)
    return is_legal | is_set(entry["is_grouped"]) & (are_in_sequence | are_side_by_side)


def _are_apart(factor: _Matrices, result: _Matrices, distance: Value, number_bytes: Value) -> Value:
    """`distance` is in bytes, from the factor to the result.

    A blocked factorisation works on blocks of one array, which lie in each other's range and share no column.
    """
    are_ranges_apart = (distance >= factor.extent * number_bytes) | (0 - distance >= result.extent * number_bytes)
    row_bytes = result.leading * number_bytes
    across = (distance.binary(row_bytes, "srem") + row_bytes) % row_bytes
    are_in_one_array = factor.leading.equals(result.leading) & result.batch.equals(1)
    is_beside = (across >= factor.columns * number_bytes) & (across + result.columns * number_bytes <= row_bytes)
    return are_ranges_apart | are_in_one_array & is_beside
