"""Values and pointers of generated code, with Python's operators.

Python integers mix freely with them, so whatever is known while generating folds before it reaches LLVM.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

from llvmlite import ir

from tilewright.ir.dtypes import DType

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
PTR, VOID = ir.PointerType(), ir.VoidType()

Type: TypeAlias = Any
"""An `llvmlite.ir` type."""


def element_type(dtype: DType) -> Type:
    """Return the LLVM type that stores a dtype. Halves are integers, since LLVM may call a library to use them."""
    if dtype.kind == "float":
        return ir.FloatType() if dtype.bits == 32 else ir.DoubleType()
    return ir.IntType(dtype.bits)


class NamedType(ir.Type):  # type: ignore[misc]
    """A type that LLVM has and llvmlite may lack."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _to_string(self) -> str:
        return self._name


@cache
def arithmetic_type(dtype: DType) -> Type:
    """Return the LLVM type in which intrinsics take a dtype. Here a half is a floating-point type."""
    return NamedType(dtype.llvm_name) if dtype.kind == "half" else element_type(dtype)


def mangle(type_: Type) -> str:
    """Spell a type as it appears in the name of an overloaded intrinsic."""
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{type_.element.intrinsic_name}"
    return str(type_.intrinsic_name)


def bits_of(type_: Type) -> int:
    if isinstance(type_, ir.VectorType):
        return int(type_.count) * bits_of(type_.element)
    return int(type_.intrinsic_name[1:])  # The name is a letter and a width, such as `f32`.


def constant_vector(element: Type, values: tuple[float, ...]) -> Any:
    # Minus zero equals zero, so the cache would confuse them without the `repr` in its key.
    return _constant_vector(element, values, repr(values[0]))


@lru_cache(maxsize=4096)
def _constant_vector(element: Type, values: tuple[float, ...], _: str) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), [ir.Constant(element, v) for v in values])


class Value:
    """A scalar or a vector in generated code. `//` and `%` are unsigned, so their operands must not be negative."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw

    @property
    def type(self) -> Type:
        return self.raw.type

    @property
    def is_vector(self) -> bool:
        return isinstance(self.type, ir.VectorType)

    @property
    def lanes(self) -> int:
        return int(self.type.count)

    @property
    def element(self) -> Type:
        return self.type.element if self.is_vector else self.type

    def like(self, other: Value | float) -> Value:
        """Turn a Python number into a constant of this value's type. A `Value` is returned as it is."""
        if isinstance(other, Value):
            return other
        if self.is_vector:
            return Value(self.builder, constant_vector(self.element, (other,) * self.lanes))
        return Value(self.builder, ir.Constant(self.type, other))

    def binary(self, other: Value | float, integer: str, floating: str = "") -> Value:
        """Emit the instruction named `integer` or the one named `floating`, as this value's type requires."""
        emit = getattr(self.builder, integer if isinstance(self.element, ir.IntType) else floating)
        return Value(self.builder, emit(self.raw, self.like(other).raw))

    def _compare(self, predicate: str, other: Value | float) -> Value:
        is_integer = isinstance(self.element, ir.IntType)
        emit = self.builder.icmp_signed if is_integer else self.builder.fcmp_ordered
        return Value(self.builder, emit(predicate, self.raw, self.like(other).raw))

    def __add__(self, other: Value | float) -> Value:
        return self if type(other) is int and other == 0 else self.binary(other, "add", "fadd")

    def __sub__(self, other: Value | float) -> Value:
        return self if type(other) is int and other == 0 else self.binary(other, "sub", "fsub")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self if other == 1 else self.binary(other, "mul", "fmul")

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Value | int) -> Value:
        return self if other == 1 else self.binary(other, "udiv")

    def __rfloordiv__(self, other: int) -> Value:
        return self.like(other) // self

    def __rmod__(self, other: int) -> Value:
        return self.like(other) % self

    def __truediv__(self, other: Value | float) -> Value:
        return self.binary(other, "", "fdiv")

    def __rshift__(self, other: Value | int) -> Value:
        """Shift right, bringing in zeros."""
        return self.binary(other, "lshr")

    def __xor__(self, other: Value | int) -> Value:
        return self.binary(other, "xor")

    def __mod__(self, other: Value | int) -> Value:
        return self.binary(other, "urem")

    def __lshift__(self, other: Value | int) -> Value:
        return self.binary(other, "shl")

    def __and__(self, other: Value | int) -> Value:
        return self.binary(other, "and_")

    def __or__(self, other: Value | int) -> Value:
        return self.binary(other, "or_")

    def __invert__(self) -> Value:
        return Value(self.builder, self.builder.not_(self.raw))

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Value | float) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Value | float) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Value | float) -> Value:
        return self._compare("==", other)

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        return Value(self.builder, self.builder.select(self.raw, typed.like(if_true).raw, typed.like(if_false).raw))

    def each(self, operation: str, element: Type) -> Value:
        """Apply a cast to every lane."""
        return self.convert(operation, ir.VectorType(element, self.lanes))

    def lane(self, number: int) -> Value:
        return Value(self.builder, self.builder.extract_element(self.raw, I32(number)))

    def with_lane(self, number: int, value: Value) -> Value:
        return Value(self.builder, self.builder.insert_element(self.raw, value.raw, I32(number)))

    def spread(self, lanes: int) -> Value:
        """Broadcast a vector of one lane to `lanes`. A vector that is already wide enough is returned as it is."""
        return self if self.lanes >= lanes else self.shuffle(self, (0,) * lanes)

    def folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a vector to one lane by combining its two halves again and again."""
        total = self
        while half := total.lanes // 2:
            total = combine(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
        return total

    def convert(self, operation: str, type_: Type) -> Value:
        """Apply one of LLVM's casts, such as `bitcast` or `zext`."""
        return Value(self.builder, getattr(self.builder, operation)(self.raw, type_))

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        mask = constant_vector(I32, tuple(picks))
        return Value(self.builder, self.builder.shuffle_vector(self.raw, other.raw, mask))

    def splat(self, lanes: int) -> Value:
        undefined = ir.Constant(ir.VectorType(self.type, lanes), ir.Undefined)
        first = Value(self.builder, self.builder.insert_element(undefined, self.raw, I32(0)))
        return first.shuffle(first, (0,) * lanes)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call an LLVM intrinsic whose arguments and result all have this value's type."""
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        return call(self.builder, f"llvm.{name}.{mangle(self.type)}", self.type, arguments)

    def multiply_add(self, factor: Value | float, addend: Value | float) -> Value:
        """`self * factor + addend`, fused where the target can."""
        if isinstance(self.element, ir.IntType):
            return self * factor + addend
        return self.intrinsic("fmuladd", factor, addend)


Index: TypeAlias = Value | int


def call(builder: Any, name: str, result: Type, arguments: Sequence[Any]) -> Value:
    """Call a function by name, declaring it if the module does not have it."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return Value(builder, builder.call(function, arguments))


def choose(condition: Value | bool, if_true: Index, if_false: Index) -> Index:
    """Select between two indices, while generating if the condition is already known."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    indices = (Value(condition.builder, I64(x)) if isinstance(x, int) else x for x in (if_true, if_false))
    return condition.select(*indices)


def both(a: Value | bool, b: Value | bool) -> Value | bool:
    """Return the conjunction of two conditions. No instruction is emitted if either is already known."""
    if isinstance(a, bool):
        return a and b
    if isinstance(b, bool):
        return b and a
    return a & b


def negated(condition: Value | bool) -> Value | bool:
    return not condition if isinstance(condition, bool) else ~condition


def even_share(count: Index, thread: Index, threads: Index) -> tuple[Index, Index]:
    """Return the start and the stop of one thread's share of `count` items."""
    return thread * count // threads, (thread + 1) * count // threads


def quotient_up(a: Index, b: Index) -> Index:
    return (a + (b - 1)) // b


def minimum(a: Index, b: Index) -> Index:
    return choose(a < b, a, b)


def maximum(a: Index, b: Index) -> Index:
    return choose(a < b, b, a)


@dataclass(frozen=True)
class Pointer:
    """The address of an element. Adding to it moves by whole elements."""

    base: Value
    element: Type
    offset: int = 0
    """A constant distance from `base`. It is added last, so that it can fold into the instruction's addressing."""

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, int):
            return Pointer(self.base, self.element, self.offset + elements)
        return Pointer(self._moved(elements.raw), self.element, self.offset)

    @property
    def address(self) -> Value:
        return self._moved(I64(self.offset)) if self.offset else self.base

    def to(self, element: Type) -> Pointer:
        return Pointer(self.address, element)

    def load(self, lanes: int | None = None, aligned: bool = False) -> Value:
        """Read one element, or a vector of them. Unless it is `aligned` to its whole size, it may lie anywhere."""
        type_ = self.element if lanes is None else ir.VectorType(self.element, lanes)
        builder = self.base.builder
        return Value(builder, builder.load(self.address.raw, typ=type_, align=bits_of(type_) // 8 if aligned else 1))

    def opaque(self) -> Pointer:
        """The same pointer, of which LLVM knows nothing. No instruction is emitted.

        Strength reduction then leaves alone the addresses that come from it. With many addresses at run-time distances,
        its search would take most of the compile time.
        """
        builder = self.base.builder
        raw = builder.asm(ir.FunctionType(PTR, [PTR]), "", "=r,0", [self.base.raw], side_effect=False)
        return Pointer(Value(builder, raw), self.element, self.offset)

    def follow(self, element: Type) -> Pointer:
        """Read the pointer that is stored here."""
        return Pointer(self.to(PTR).load(), element)

    def store(self, value: Value | int, aligned: bool = False) -> None:
        raw = self.element(value) if isinstance(value, int) else value.raw
        self.base.builder.store(raw, self.address.raw, align=bits_of(raw.type) // 8 if aligned else 1)

    def prefetch(self, level: int, write: bool = False) -> None:
        """Ask for this cache line in cache level 1 or 2. The address need not be valid."""
        locality = 4 - level  # LLVM counts from 3, for the nearest cache, downwards.
        is_data = I32(1)
        call(self.base.builder, "llvm.prefetch.p0", VOID, [self.address.raw, I32(int(write)), I32(locality), is_data])

    def _moved(self, elements: Any) -> Value:
        builder = self.base.builder
        return Value(builder, builder.gep(self.base.raw, [elements], source_etype=self.element))
