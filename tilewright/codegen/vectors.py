"""Partial loads and stores, and the shuffles that transpose and reduce registers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from tilewright.targets.instructions import SCALABLE_UNIT, VectorUnit

from .builder import Function
from .scalable import broadcast, scalable
from .values import (
    I1,
    I32,
    VOID,
    Index,
    Pointer,
    Type,
    Value,
    bits_of,
    call,
    constant_vector,
    mangle,
    maximum,
    minimum,
)


@dataclass(frozen=True)
class Vectors:
    """Operations on vectors of one element type and one width, emitted into one function."""

    fn: Function
    element: Type
    lanes: int

    @property
    def unit(self) -> VectorUnit:
        return SCALABLE_UNIT if self.fn.module.is_scalable else self.fn.module.target.unit

    @property
    def _is_scalable(self) -> bool:
        module = self.fn.module
        return module.is_scalable and self.lanes * bits_of(self.element) == module.target.scalable_bits

    def zero(self) -> Value:
        return self.fn.zeros(self.element, self.lanes)

    def repeating(self, *numbers: float) -> Value:
        """Return a constant whose lanes cycle through these numbers."""
        return self.fn.value(constant_vector(self.element, tuple(map(float, numbers)) * (self.lanes // len(numbers))))

    def counting(self, first: Index, step: int = 1) -> Value:
        """Return 32-bit integers that count up from lane to lane, from which masks can be made."""
        firsts = self.fn.index(first).convert("trunc", I32).splat(self.lanes)
        return firsts + self.fn.value(constant_vector(I32, tuple(lane * step for lane in range(self.lanes))))

    def first(self, count: Index) -> Value:
        """Return the mask of the first `count` lanes. It is empty if `count` is negative, and full if it is large."""
        if isinstance(count, int):
            return self.flags([True] * count)
        clipped = self.fn.index(maximum(minimum(count, self.lanes), 0)).convert("trunc", I32)
        return self.fn.value(constant_vector(I32, tuple(range(self.lanes)))) < clipped.splat(self.lanes)

    def split(self, count: int) -> list[tuple[int, int]]:
        """Cut `count` elements into vectors, and return each one's start and its number of used lanes."""
        return [(start, min(self.lanes, count - start)) for start in range(0, count, self.lanes)]

    def broadcast(self, pointer: Pointer) -> Value:
        return broadcast(pointer, 1, self.lanes) if self._is_scalable else pointer.load().splat(self.lanes)

    def load(self, pointer: Pointer, count: Index) -> Value:
        """Read exactly `count` elements. The other lanes are zero."""
        if isinstance(count, Value):
            return self.load_where(pointer, self.first(count))
        if count == self.lanes:
            return pointer.load(count)
        vector = self.zero()
        if self.unit.masked_loads and count.bit_count() > 1:
            return self.load_where(pointer, self.flags([True] * count))
        for start, size in _pieces(count):
            piece = (pointer + start).load(size)
            piece = piece.shuffle(piece, [lane % size for lane in range(self.lanes)])
            inside = range(start, start + size)
            picks = [self.lanes + lane if lane in inside else lane for lane in range(self.lanes)]
            vector = vector.shuffle(piece, picks)
        return vector

    def store(self, pointer: Pointer, vector: Value, count: Index) -> None:
        """Write exactly the first `count` lanes."""
        if isinstance(count, Value):
            self.store_where(pointer, vector, self.first(count))
        elif count == self.lanes:
            pointer.store(vector)
        elif self.unit.masked_stores and count.bit_count() > 1:
            self.store_where(pointer, vector, self.flags([True] * count))
        else:
            for start, size in _pieces(count):
                (pointer + start).store(vector.shuffle(vector, range(start, start + size)))

    def load_where(self, pointer: Pointer, mask: Value) -> Value:
        """Read the lanes that the mask sets, and zero the rest. Without masked loads, LLVM reads lane by lane."""
        zero = self.zero()
        arguments = [pointer.address.raw, mask.raw, zero.raw]
        return call(self.fn.builder, f"llvm.masked.load.{mangle(zero.type)}.p0", zero.type, arguments)

    def store_where(self, pointer: Pointer, vector: Value, mask: Value) -> None:
        arguments = [vector.raw, pointer.address.raw, mask.raw]
        call(self.fn.builder, f"llvm.masked.store.{mangle(vector.type)}.p0", VOID, arguments)

    def settle(self, values: Sequence[Value]) -> None:
        """Force these values to be computed before any later load.

        The empty `asm` emits no instruction, but it stops LLVM from hoisting loads so far that registers spill.
        """
        module, bits = self.fn.module, bits_of(values[0].type)
        if module.is_scalable and bits == module.target.scalable_bits:
            values = list(map(scalable, values))
        elif bits > module.target.vector_bits or not self.unit.constraint:
            return
        signature = ir.FunctionType(VOID, [value.type for value in values])
        constraints = ",".join([self.unit.constraint] * len(values) + ["~{memory}"])
        self.fn.builder.asm(signature, "", constraints, [value.raw for value in values], side_effect=True)

    def broadcast_pair(self, pointer: Pointer, count: int) -> Value:
        """Load two neighbouring elements into every pair of lanes. With a `count` of 1, the second is zero."""
        if self._is_scalable and count > 1 and bits_of(self.element) == I32.width:
            return broadcast(pointer, 2, self.lanes)
        pair = pointer.load(2) if count > 1 else Vectors(self.fn, self.element, 2).load(pointer, 1)
        return pair.shuffle(pair, [lane % 2 for lane in range(self.lanes)])

    def in_every_four(self, *picks: int) -> list[int]:
        """The picks of a shuffle that does the same to every four lanes. Those of a second vector begin at `lanes`."""
        return [start + pick for start in range(0, self.lanes, 4) for pick in picks]

    def interleave(self, x: Value, y: Value, half: int) -> Value:
        """Alternate the lanes of `x` and `y`, taken from their low halves if `half` is 0 and their high ones if 1."""
        return x.shuffle(y, [(half * self.lanes + lane) // 2 + lane % 2 * self.lanes for lane in range(self.lanes)])

    def sum_pairs(self, low: Value, high: Value | None = None) -> Value:
        """Add neighbouring lanes. The sums of `low` fill the result's first half, and those of `high` its second."""
        even, odd = (low.shuffle(high or low, range(first, 2 * self.lanes, 2)) for first in (0, 1))
        return even + odd

    def transpose(self, rows: Sequence[Value], parts: int = 1) -> list[Value]:
        """Transpose a square of elements, each of which takes `parts` lanes. Rows that are not given count as zero."""
        square: dict[int, Value] = dict(enumerate(rows))
        for size in (lanes // parts for lanes in self._block_sizes() if lanes >= parts):
            for low in sorted({row & ~size for row in square}):
                pair = (square.get(row) or self.zero() for row in (low, low + size))
                square[low], square[low + size] = self._swap_blocks(size * parts, *pair)
        return [square[row] for row in range(self.lanes // parts)]

    def sum_each(self, vectors: Sequence[Value], add: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        """Return a vector whose lane `i` is the sum of all the lanes of `vectors[i]`. Zeros must not change a sum."""
        for size in self._block_sizes():
            pairs = zip(vectors[::2], [*vectors[1::2], self.zero()], strict=False)
            vectors = [add(*self._swap_blocks(size, *pair)) for pair in pairs]
        return vectors[0]

    def _block_sizes(self) -> list[int]:
        return [1 << stage for stage in range(self.lanes.bit_length() - 1)]

    def _swap_blocks(self, size: int, x: Value, y: Value) -> tuple[Value, Value]:
        """Exchange the odd blocks of `size` lanes in `x` with the even ones in `y`."""
        even = [self.lanes + lane - size if lane & size else lane for lane in range(self.lanes)]
        return x.shuffle(y, even), x.shuffle(y, [pick + size for pick in even])

    def flags(self, lanes: Iterable[bool]) -> Value:
        """Return a constant mask. Lanes that are not given are false."""
        padded = (*map(int, lanes), *[0] * self.lanes)
        return self.fn.value(constant_vector(I1, padded[: self.lanes]))


def _pieces(count: int) -> list[tuple[int, int]]:
    """Cut `count` elements into runs whose sizes are powers of two, longest first. Return their starts and sizes."""
    sizes = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [(sum(sizes[:index]), size) for index, size in enumerate(sizes)]
