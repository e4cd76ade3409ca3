"""Workloads: an operator with all its sizes, types and fused steps. `str()` gives the canonical spec."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

from .dtypes import BOOL, F32, Array, DType
from .epilogue import SUM, extra, extras_of
from .errors import SpecError, quote
from .expr import Expr, apply, loads, nodes, symbol
from .functions import REDUCTIONS
from .indexing import load, substitute
from .notation import show
from .operand import Operand, Role
from .sizes import OPEN, Dim, Size, Symbol, greatest, least, symbols_in, typical, value_of

ACTIVATIONS = ("relu", "gelu")


class Workload(ABC):
    operator: ClassVar[str]

    @property
    @abstractmethod
    def inputs(self) -> tuple[Operand, ...]: ...

    @property
    @abstractmethod
    def output(self) -> Operand: ...

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def lower(self) -> Any:
        """Return the form that a generator takes, such as a contraction or a loop nest."""

    @property
    def weights(self) -> str | None:
        """The name of the input that comes from memory when the cache is cold."""
        return next((each.name for each in self.inputs if each.role is Role.WEIGHTS), None)

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The inputs and the output, in the order in which a kernel takes them."""
        return (*self.inputs, self.output)

    @property
    def overwritable(self) -> Operand | None:
        """The input that may be the very array that takes the result, if there is one."""
        return None

    @property
    def nbytes(self) -> int:
        return sum(operand.nbytes for operand in self.operands)

    @property
    def bare(self) -> Self:
        """The same arithmetic, with no epilogue and nothing constant."""
        return self

    @property
    def times_on_zeros(self) -> bool:
        """Whether its packed weights may hold indices, so that a kernel cannot be timed on random bytes."""
        return False

    def timing_inputs(self) -> dict[str, Array]:
        """Return the inputs whose values affect the time of a call. All others may hold any ordinary numbers."""
        return {}

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that a call gives, in the order in which a kernel takes them. A fixed workload has none."""
        return tuple(sorted(symbols_in(*self.varying), key=str))

    @cached_property
    def varying(self) -> tuple[Size, ...]:
        """Each distinct size in it that is not fixed, in the order of their first appearance."""
        found: dict[Size, None] = {}

        def note(size: Dim) -> Dim:
            if isinstance(size, Size):
                found[size] = None
            return size

        self.resized(note)
        return tuple(found)

    def resized(self, change: Callable[[Dim], Dim]) -> Self:
        """Pass each size that is not fixed through `change`."""

        def changed(value: object) -> object:
            if type(value) is tuple:
                return tuple(map(changed, value))
            return change(value) if isinstance(value, Size) else value

        own: Any = self
        new = {each.name: changed(getattr(own, each.name)) for each in fields(own) if each.compare}
        result: Self = own if all(getattr(own, name) == new[name] for name in new) else replace(own, **new)
        return result

    def at(self, values: Mapping[str, Dim]) -> Self:
        """Give symbols values, by name. With a number for each symbol, the result is a fixed workload."""
        return self.resized(lambda size: value_of(size, values)) if self.symbols else self

    @property
    def typical(self) -> Self:
        """A fixed workload from its range, to weigh choices by."""
        return self.at({each.name: typical(each.size) for each in self.symbols})

    def generic(self) -> tuple[Self, tuple[Dim, ...]]:
        """Return this workload as a key spells it, and the values of that one's symbols in terms of this one's.

        Each distinct size becomes a symbol of its own, so a product over `batch*length` rows is one over `s0` rows.
        """
        stand_ins = {size: stand_in(number, size) for number, size in enumerate(self.varying)}
        generic = self.resized(lambda size: stand_ins[size].size if isinstance(size, Size) else size)
        values = {symbol: size for size, symbol in stand_ins.items()}
        return generic, tuple(values[each] for each in generic.symbols)


@dataclass(frozen=True, kw_only=True)
class Fused(Workload):
    """An operator with the options that specs share. Its epilogue begins with a value of type `dtype.wide`."""

    dtype: DType = F32
    const: bool = False
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    formula: Expr | None = None
    """An epilogue that the three options above cannot spell."""
    fast: bool = False

    def __post_init__(self) -> None:
        if self.activation == "gelu" and not self.dtype.is_real:
            raise SpecError(f"gelu needs a floating-point type, not {self.dtype}")

    @property
    def epilogue(self) -> Expr:
        return self.formula or _plain_epilogue(self.dtype.wide, self.bias, self.residual, self.activation)

    @property
    def result_dtype(self) -> DType:
        return self.epilogue.dtype

    @property
    def has_plain_epilogue(self) -> bool:
        """Whether the epilogue reads only biases and residuals, and these and its result have the type of the sum."""
        inputs = extras_of(self.epilogue)
        keeps_type = all(each.dtype == self.dtype.wide for each in (self.epilogue, *inputs))
        return keeps_type and all(each.operand.role in (Role.BIAS, Role.RESIDUAL) for each in inputs)

    def with_epilogue(self, epilogue: Expr) -> Self:
        """Return this operator with another epilogue, spelled with the plain options if they can express it."""
        if any(each.dtype == BOOL for each in (epilogue, *loads(epilogue))):
            raise SpecError("an epilogue must give and read numbers, not bool; convert it, as in uint8(sum>0)")
        if any(node.op in (*REDUCTIONS, "axis", "size", "pad") for node in nodes(epilogue)):
            raise SpecError("an epilogue is elementwise, so it cannot hold a reduction, an axis or pad")
        if symbol(SUM, self.dtype.wide) not in loads(epilogue):
            raise SpecError(f"the epilogue {quote(show(epilogue))} does not use {SUM}")
        plain = next((each for each in self._plain() if each.epilogue is epilogue), None)
        return plain or replace(self, bias=False, residual=False, activation=None, formula=epilogue)

    @property
    def bare(self) -> Self:
        return replace(self._plain()[0].exact, const=False)

    @property
    def exact(self) -> Self:
        """The same workload without the options that allow other rounding or a call to a library."""
        return replace(self, fast=False)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of the result without its columns."""
        return self.output.shape[:-1]

    def extras(self, columns: int) -> tuple[Operand, ...]:
        """Return the epilogue's inputs as whole arrays, sorted by name."""
        shapes = {Role.BIAS: (columns,), Role.RESIDUAL: self.output.shape, Role.ROW: self.row_shape, Role.SCALAR: ()}

        def whole_array(element: Operand) -> Operand:
            return replace(element, shape=shapes[element.role], constant=self.const and element.role is Role.BIAS)

        elements = sorted((each.operand for each in extras_of(self.epilogue)), key=lambda each: each.name)
        return tuple(map(whole_array, elements))

    def finish(self, result: Expr, extras: tuple[Expr, ...]) -> Expr:
        """Apply the epilogue to `result`. `extras` are the loads of the epilogue's other inputs."""
        given = {SUM: result} | {each.name: each for each in extras}
        return substitute(self.epilogue, {each: given[each.name] for each in loads(self.epilogue)})

    def _plain(self) -> list[Self]:
        """List this operator with each epilogue that the plain options can spell, beginning with no epilogue."""
        activations = (None, *ACTIVATIONS) if self.dtype.is_real else (None, "relu")
        return [
            replace(self, bias=bias, residual=residual, activation=activation, formula=None)
            for bias, residual, activation in itertools.product((False, True), (False, True), activations)
        ]

    def _spell_types(self) -> list[str]:
        return [] if self.dtype == F32 else [self.dtype.name]

    def _spell(self, head: list[str], layouts: dict[str, bool] | None = None) -> str:
        inputs = sorted(extras_of(self.epilogue), key=lambda each: each.name)
        flags = {
            **dict.fromkeys(self._spell_types(), True),
            **(layouts or {}),
            "const": self.const,
            "bias": self.bias,
            "residual": self.residual,
            str(self.activation): self.activation is not None,
            **{f"{each.name}={each.dtype}": each.dtype != self.dtype.wide for each in inputs},
            f"epilogue={self.formula and show(self.formula)}": self.formula is not None,
            "fast": self.fast,
        }
        head = with_ranges(head, self.symbols)
        return ":".join([self.operator, *head, *(flag for flag, is_set in flags.items() if is_set)])


@cache
def _plain_epilogue(dtype: DType, bias: bool, residual: bool, activation: str | None) -> Expr:
    value = symbol(SUM, dtype)
    if bias:
        value += extra(Role.BIAS, dtype)
    if residual:
        value += extra(Role.RESIDUAL, dtype)
    return apply(activation, value) if activation else value


def load_extra(operand: Operand, *place: Expr) -> Expr:
    """The load of an epilogue's input for the result at `place`, whose last index is the column."""
    indices = {Role.RESIDUAL: place, Role.ROW: place[:-1], Role.SCALAR: ()}.get(operand.role, place[-1:])
    return load(operand, *indices)


def spell_sizes(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def stand_in(number: int, size: Dim) -> Symbol:
    """The symbol that stands for a size in a key. No dimension is longer than `OPEN`, whatever its factors allow."""
    return Symbol(f"s{number}", min(max(least(size), 0), OPEN - 1), min(greatest(size), OPEN))


def spell_ranges(symbols: Sequence[Symbol]) -> list[str]:
    return [f"{each}={each.range}" for each in symbols]


def with_ranges(spelled: Sequence[str], symbols: Sequence[Symbol]) -> list[str]:
    """Complete a spec's fields. A symbol that they name once, as a whole size, gives way to its range."""
    text, named = ":".join(spelled), []
    for each in symbols:
        whole_size = rf"(?<![^:x=]){re.escape(each.name)}(?![^:x])"
        if len(re.findall(rf"{re.escape(each.name)}(?![0-9])", text)) == 1 and re.search(whole_size, text):
            text = re.sub(whole_size, each.range, text)
        else:
            named.append(each)
    return [*text.split(":"), *spell_ranges(named)]
