"""Records of 64-bit words, which Python and the generated code both read. An address is a word like any other."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I32, I64, PTR, Index, Pointer, Type, Value

WORD = 8
HASH_FACTOR = 0x2545F4914F6CDD1D


class Layout:
    """Each keyword names a field and gives its length in words."""

    def __init__(self, *single: str, **several: int) -> None:
        self.lengths = dict.fromkeys(single, 1) | several
        self.dtype = np.dtype([(name, np.int64, (n,) if name in several else ()) for name, n in self.lengths.items()])
        self.nbytes = self.dtype.itemsize
        self.words = self.nbytes // WORD

    def offset(self, name: str) -> int:
        return sum(list(self.lengths.values())[: list(self.lengths).index(name)])

    def pack(self, records: Sequence[Mapping[str, object]]) -> bytes:
        """Fields that are left out are zeros."""
        table = np.zeros(len(records), self.dtype)
        for number, record in enumerate(records):
            for name, value in record.items():
                table[name][number] = value
        return table.tobytes()

    def unpack(self, data: bytes | memoryview) -> NDArray[np.void]:
        return np.frombuffer(data, self.dtype)

    def at(self, address: Value, index: Index = 0) -> "Fields":
        """The record at an address, or one of an array of them that begins there."""
        return Fields(self, pointer(address) + index * self.words)

    def local(self, fn: Function) -> "Fields":
        return Fields(self, fn.local(I64, self.words))

    def variable(self, fn: Function, name: str) -> "Fields":
        """The module's one record of this name, which starts as zeros."""
        return self.at(variable(fn, name, self.words))


class Fields:
    """A record in generated code. Indexing by a field's name reads or writes it."""

    def __init__(self, layout: Layout, start: Pointer) -> None:
        self._layout, self._start = layout, start

    @property
    def address(self) -> Value:
        return address_of(self._start)

    def place(self, name: str) -> Pointer:
        return self._start + self._layout.offset(name)

    def __getitem__(self, name: str) -> Value:
        return self.place(name).load(aligned=True)

    def __setitem__(self, name: str, value: Index) -> None:
        self.place(name).store(int(value) if isinstance(value, int) else value, aligned=True)


def function(module: Module, name: str, words: int, result: Type = I64, exported: bool = False) -> Function:
    """A function of so many words, which runs on any processor. A C++ exception from `xerbla` can pass through it."""
    fn = module.function(name, [I64] * words, result, exported=exported, baseline=True)
    fn.raw.attributes.add("uwtable")
    return fn


def pointer(address: Value, element: Type = I64) -> Pointer:
    return Pointer(address.convert("inttoptr", PTR), element)


def address_of(place: Pointer | Value) -> Value:
    return (place.address if isinstance(place, Pointer) else place).convert("ptrtoint", I64)


def variable(fn: Function, name: str, words: int) -> Value:
    return address_of(fn.value(fn.module.raw.globals.get(name) or fn.module.variable(name, I64, words, 64)))


def constant(fn: Function, name: str, data: bytes) -> Value:
    return address_of(fn.value(fn.module.constant(name, data)))


def text(fn: Function, string: str) -> Value:
    """The address of a C string."""
    return constant(fn, f"text.{string.encode().hex()}", string.encode() + b"\0")


def call_at(fn: Function, address: Value, result: Type, *arguments: Value | int) -> Value:
    return fn.call_address(address.convert("inttoptr", PTR), result, *arguments)


def widened(value: Value) -> Value:
    """A C `int` as a word with its sign, and a byte or a truth value as a word without one."""
    return value.convert("sext" if value.type == I32 else "zext", I64)


def is_set(word: Value) -> Value:
    return ~word.equals(0)


def atomically(operation: str, place: Pointer, value: Index) -> Value:
    """Apply `add`, `or` or `max` to a word that other threads and processes share. It gives the word's old value."""
    builder = place.base.builder
    raw = value.raw if isinstance(value, Value) else I64(value)
    return Value(builder, builder.atomic_rmw(operation, place.address.raw, raw, "acq_rel"))


def acquire(place: Pointer) -> Value:
    """Read a word, so that whatever was written before it can be read too."""
    builder = place.base.builder
    return Value(builder, builder.load_atomic(place.address.raw, "acquire", WORD, typ=I64))


def replace_if(place: Pointer, expected: Value, new: Value) -> Value:
    """Compare and swap. It gives the value that was there."""
    builder = place.base.builder
    outcome = builder.cmpxchg(place.address.raw, expected.raw, new.raw, "seq_cst")
    return Value(builder, builder.extract_value(outcome, 0))


def hash_of(words: Sequence[Value]) -> Value:
    """Its high bits depend on all the words. `python_hash_of` gives the same."""
    mixed = words[0] * HASH_FACTOR
    for word in words[1:]:
        mixed = (mixed ^ mixed >> 29 ^ word) * HASH_FACTOR
    return mixed


def python_hash_of(words: Sequence[int]) -> int:
    mixed = 0
    for word in words:
        mixed = (mixed ^ mixed >> 29 ^ word % 2**64) * HASH_FACTOR % 2**64
    return mixed
