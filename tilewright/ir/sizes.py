"""Sizes that are only known at run time: polynomials over named symbols, each of which has a range.

Arithmetic gives a plain `int` whenever no symbol is left, so code for fixed shapes never meets a `Size`. Two sizes are
equal only if they are equal for all values. An ordering is answered if the ranges decide it, and is otherwise an
`UndecidedError`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from .errors import GraphError

OPEN = 2**31 - 1
"""The upper end of a range that has none of its own."""
TYPICAL = 128
"""The value that heuristics take a symbol to have, if its range holds it."""

if TYPE_CHECKING:
    # A size goes wherever an int does, so the type checker takes it for one, as it does PyTorch's symbolic integers.
    # At run time it is none, so that code which needs the number itself fails instead of using a wrong one.
    _Integer = int
else:
    _Integer = object


class UndecidedError(GraphError):
    """A step needs to know more about a size than its range tells."""


@dataclass(frozen=True)
class Symbol:
    """A size that a call gives. Its name is an identifier, and both ends of its range are included."""

    name: str
    low: int = 1
    high: int = OPEN

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> Dim:
        return self.low if self.low == self.high else _of(self)

    @property
    def range(self) -> str:
        """As a spec or `--shape` spells it: `1..512`, or `1..` if it is open."""
        return f"{self.low}..{'' if self.high == OPEN else self.high}"


@dataclass(frozen=True)
class Step:
    """What a polynomial cannot express: a quotient that is rounded down, or the lesser or greater of two sizes."""

    op: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim

    def __str__(self) -> str:
        if self.op == "floordiv":
            return f"({_grouped(self.left)}//{_grouped(self.right)})"
        return f"{self.op}({self.left},{self.right})"


Atom: TypeAlias = Symbol | Step
Monomial: TypeAlias = tuple[Atom, ...]


class Size(_Integer):
    """A sum of products of atoms, in one normal form. Make one with `Symbol(...).size` and arithmetic."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        """Each product with its coefficient, highest degree first. The empty product holds the constant."""
        self._hash = hash(terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        parts = []
        for atoms, coefficient in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not atoms) + list(map(str, atoms))
            parts.append(("+" if coefficient > 0 else "-") + "*".join(factors))
        return "".join(parts).removeprefix("+")

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        found = ((x,) if isinstance(x, Symbol) else symbols_in(x.left, x.right) for x in _atoms(self))
        return tuple(dict.fromkeys(itertools.chain.from_iterable(found)))

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if this is nothing but one."""
        return next((each for each in self.symbols if self.terms == (((each,), 1),)), None)

    def __add__(self, other: int) -> Dim:
        return _sum([*self.terms, *terms_of(other)]) if _is_dim(other) else NotImplemented

    def __radd__(self, other: int) -> Dim:
        return self.__add__(other)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: int) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: int) -> Dim:
        return (-self).__add__(other)

    def __mul__(self, other: int) -> Dim:
        return _product(self, other) if _is_dim(other) else NotImplemented

    def __rmul__(self, other: int) -> Dim:
        return self.__mul__(other)

    def __floordiv__(self, other: int) -> Dim:
        return _quotient(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> Dim:
        return _quotient(other, self) if _is_dim(other) else NotImplemented

    def __mod__(self, other: int) -> Dim:
        return self - self // other * other if _is_dim(other) else NotImplemented

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self if _is_dim(other) else NotImplemented

    def __divmod__(self, other: int) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __index__(self) -> int:
        raise UndecidedError(f"it needs the size {self} at compile time")

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __le__(self, other: int) -> bool:
        return _decide(self, other) if _is_dim(other) else NotImplemented

    def __ge__(self, other: int) -> bool:
        return _decide(other, self) if _is_dim(other) else NotImplemented

    def __lt__(self, other: int) -> bool:
        return not _decide(other, self) if _is_dim(other) else NotImplemented

    def __gt__(self, other: int) -> bool:
        return not _decide(self, other) if _is_dim(other) else NotImplemented


Dim: TypeAlias = int | Size


def as_size(number: Any) -> Dim:
    """As `int`, but a size stays as it is."""
    return number if isinstance(number, Size) else int(number)


def is_fixed(*sizes: Dim) -> bool:
    return not any(isinstance(each, Size) for each in sizes)


def symbols_in(*sizes: Dim) -> tuple[Symbol, ...]:
    """In the order in which they first appear."""
    return tuple(dict.fromkeys(symbol for each in sizes if isinstance(each, Size) for symbol in each.symbols))


def terms_of(size: Dim) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),) if size else ()


def value_of(size: Dim, values: Mapping[str, Dim]) -> Dim:
    """Give some symbols values, by name. A value may be another size. The result is an int if no symbol is left."""
    if not isinstance(size, Size):
        return size

    def atom_value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return atom.size if (value := values.get(atom.name)) is None else value
        return STEPS[atom.op](value_of(atom.left, values), value_of(atom.right, values))

    return sum(math.prod(map(atom_value, atoms), start=coefficient) for atoms, coefficient in size.terms)


def least(size: Dim) -> int:
    """A number that the size is never below."""
    return _least(size) if isinstance(size, Size) else size


def greatest(size: Dim) -> int:
    """A number that the size is never above."""
    return -_least(-size) if isinstance(size, Size) else size


def typical(size: Dim) -> int:
    """A number to weigh choices by. Nothing that decides a result may rest on it."""
    return value_of(size, {each.name: max(each.low, min(each.high, TYPICAL)) for each in symbols_in(size)})


def known_ends(symbols: Iterable[Symbol]) -> dict[str, int]:
    """The values for which figures are given before any call: the top of each range, or the bottom of an open one."""
    return {each.name: max(each.low, 1) if each.high == OPEN else each.high for each in symbols}


def is_polynomial(size: Dim) -> bool:
    return all(isinstance(atom, Symbol) for atom in _atoms(size))


def at_most(left: Dim, right: Dim) -> bool:
    """Whether `left <= right` is certain. Unlike the operator, it answers False where the ranges leave that open."""
    return least(right - left) >= 0


def may_exceed(left: Dim, right: Dim) -> bool:
    """Whether `left > right` is possible."""
    return not at_most(left, right)


def minimum(left: Dim, right: Dim) -> Dim:
    if is_fixed(left, right):
        return min(left, right)
    return left if at_most(left, right) else right if at_most(right, left) else _extreme("min", left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    if is_fixed(left, right):
        return max(left, right)
    return right if at_most(left, right) else left if at_most(right, left) else _extreme("max", left, right)


def exact_quotient(size: Dim, divisor: Dim) -> Dim | None:
    """`size / divisor`, if that is a whole number for all values. A divisor that may be zero is taken not to be."""
    if is_fixed(size, divisor):
        return None if not divisor or size % divisor else size // divisor
    whole, rest = _long_division(size, divisor)
    return None if rest else whole


def as_range(size: Dim) -> int | range:
    """A range that holds every value of a dimension, or its one value if it is fixed."""
    if is_fixed(size):
        return size
    step = math.gcd(*(coefficient for atoms, coefficient in terms_of(size) if atoms))
    return range(least(size), min(greatest(size), OPEN) + 1, step)


def describe_values(size: Dim) -> str:
    """The values that a size can have, in words that follow "a size"."""
    if not isinstance(values := as_range(size), range):
        return f"of {values}"
    low, high, step = values[0], values[-1], values.step
    ends = f"of at least {low}" if high > OPEN - step else f"from {low} to {high}"
    return ends if step == 1 else f"{ends} in steps of {step}"


def _is_dim(value: object) -> bool:
    return isinstance(value, int | Size | Integral)


def _of(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _atoms(size: Dim) -> list[Atom]:
    return list(dict.fromkeys(atom for atoms, _ in terms_of(size) for atom in atoms))


def _grouped(size: Dim) -> str:
    return f"({size})" if isinstance(size, Size) and not size.symbol else str(size)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        total[atoms] = total.get(atoms, 0) + coefficient
    kept = sorted((term for term in total.items() if term[1]), key=lambda x: (-len(x[0]), list(map(str, x[0]))))
    if not kept or not kept[0][0]:
        return total.get((), 0)
    return Size(tuple(kept))


@lru_cache(maxsize=4096)
def _product(left: Dim, right: Dim) -> Dim:
    pairs = itertools.product(terms_of(left), terms_of(right))
    return _sum((tuple(sorted(x + y, key=str)), a * b) for (x, a), (y, b) in pairs)


@lru_cache(maxsize=4096)
def _long_division(size: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Return `whole` and `rest`, where `size = whole * divisor + rest` and no more multiples can be taken out."""
    whole: Dim = 0
    rest = size
    for leading, factor in terms_of(divisor)[:1]:
        while part := next(filter(None, (_term_over(term, leading, factor) for term in terms_of(rest))), 0):
            whole, rest = whole + part, rest - part * divisor
    return whole, rest


def _term_over(term: tuple[Monomial, int], atoms: Monomial, factor: int) -> Dim:
    """One term divided by another, or 0 if that leaves a remainder."""
    left = list(term[0])
    for atom in atoms:
        if atom not in left:
            return 0
        left.remove(atom)
    return 0 if term[1] % factor else _sum([(tuple(left), term[1] // factor)])


def _quotient(size: Dim, divisor: Dim) -> Dim:
    """Round down. Dividing by zero gives zero, since it only happens for arrays that have no elements."""
    if is_fixed(size, divisor) or divisor == 0:
        return size // divisor if divisor else 0
    if greatest(divisor) < 0:
        return _quotient(-size, -divisor)
    if least(divisor) < 0:
        raise UndecidedError(f"the divisor {divisor} may be of either sign")
    whole, rest = _long_division(size, divisor)
    if not rest or (at_most(0, rest) and at_most(rest, divisor - 1)):
        return whole
    if at_most(rest, -1) and at_most(-rest, maximum(divisor, 1)):
        return whole - 1
    if isinstance(divisor, Size):
        return whole + _of(Step("floordiv", rest, divisor))
    carried, constant = divmod(dict(terms_of(rest)).get((), 0), divisor)
    whole, rest = whole + carried, rest - carried * divisor
    if least(rest) // divisor == greatest(rest) // divisor:
        return whole + least(rest) // divisor
    if greatest(rest - constant) <= 0:  # Products can only be bounded if their factors are not negative.
        return whole - (divisor - 1 - rest) // divisor
    if (common := math.gcd(divisor, *(coefficient for atoms, coefficient in terms_of(rest) if atoms))) > 1:
        return whole + ((rest - constant) // common + constant // common) // (divisor // common)
    match terms_of(rest - constant):
        case [([Step("floordiv", inner, int() as first)], 1)]:
            # Repeated halving, as in a stack of strided convolutions, stays one quotient.
            return whole + (inner + constant * first) // (first * divisor)
    return whole + _of(Step("floordiv", rest, divisor))


def _extreme(op: Literal["min", "max"], left: Dim, right: Dim) -> Dim:
    return _of(Step(op, *sorted((left, right), key=str)))


def _decide(left: Dim, right: Dim) -> bool:
    if at_most(left, right) or at_most(right + 1, left):
        return at_most(left, right)
    ranges = ", ".join(f"{each} in {each.range}" for each in symbols_in(left, right))
    raise UndecidedError(f"it matters which of {left} and {right} is greater, and that varies for {ranges}")


@lru_cache(maxsize=16384)
def _least(size: Dim) -> int:
    """Take the best of several bounds, since each of them loses some of what ties the atoms together."""
    bounds = [_least_of_independent(size)]
    for atoms, coefficient in terms_of(size):
        match atoms:
            case [Step("floordiv", numerator, int() as divisor) as step]:
                # The quotient is (numerator - remainder) / divisor, for some remainder below the divisor.
                scaled = (size - coefficient * _of(step)) * divisor + coefficient * numerator
                bounds.append(-((max(coefficient, 0) * (divisor - 1) - least(scaled)) // divisor))
                break
            case [Step("min" | "max" as op, left, right) as step]:
                cases = [least(size + coefficient * (side - _of(step))) for side in (left, right)]
                bounds.append(min(cases) if (op == "min") == (coefficient > 0) else max(cases))
                break
    return max(bounds)


def _least_of_independent(size: Dim) -> int:
    """Write each atom as its least value plus an excess. Then only terms with negative coefficients can lower it."""
    ranges = {atom: _range(atom) for atom in _atoms(size)}
    shifted = sum(
        math.prod((_of(atom) + ranges[atom][0] for atom in atoms), start=coefficient)
        for atoms, coefficient in terms_of(size)
    )
    return sum(
        reduce(operator.mul, (ranges[atom][1] - ranges[atom][0] for atom in atoms), coefficient)
        for atoms, coefficient in terms_of(shifted)
        if coefficient < 0 or not atoms
    )


def _range(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    left, right = ((least(each), greatest(each)) for each in (atom.left, atom.right))
    if atom.op != "floordiv":
        return STEPS[atom.op](left[0], right[0]), STEPS[atom.op](left[1], right[1])
    corners = [_quotient(top, bottom) for top in left for bottom in (*right, max(right[0], 1))]
    return min(corners), max(corners)


STEPS: Mapping[str, Callable[[Dim, Dim], Dim]] = {"floordiv": _quotient, "min": minimum, "max": maximum}
