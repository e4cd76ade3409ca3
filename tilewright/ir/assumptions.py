"""What a model needs of its sizes, beyond the ranges that they were given.

A model may add an array of `total` columns to one of `past + length`, or take `length` rows from a table of 512.
The step that meets such a need proposes an assumption and fails. The front end adopts it and reads the model again.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from .sizes import (
    Dim,
    Step,
    Symbol,
    UndecidedError,
    at_most,
    exact_quotient,
    greatest,
    is_fixed,
    least,
    maximum,
    minimum,
    symbols_in,
    terms_of,
    value_of,
)


@dataclass(frozen=True)
class Replacement:
    """A symbol always equals `size`: other symbols, a number, or a namesake with fewer values."""

    symbol: Symbol
    size: Dim


@dataclass(frozen=True)
class Bound:
    """`size <= limit`, where the ranges of single symbols cannot say so."""

    size: Dim
    limit: Dim


@dataclass
class Assumptions:
    bounds: list[Bound] = field(default_factory=list)
    proposed: list[Replacement | Bound] = field(default_factory=list)
    """Any one of these would let the step that last failed go on. The most natural comes first."""
    names: dict[Hashable, str] = field(default_factory=dict)
    """The symbol's name for each place in the model that measures a size, in the order of their first reading."""
    measured: dict[str, Dim] = field(default_factory=dict)
    """By those names, what each measured size is taken to be."""


_current: ContextVar[Assumptions] = ContextVar("assumptions")


@contextmanager
def assuming(assumptions: Assumptions) -> Iterator[None]:
    token = _current.set(assumptions)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Assumptions:
    return _current.get(Assumptions())


def are_equal(left: Dim, right: Dim) -> bool:
    """Compare two sizes that a valid model has equal. If that depends on the call, propose that it is so."""
    difference = left - right
    if is_fixed(difference) or least(difference) > 0 or greatest(difference) < 0:
        return difference == 0
    _propose(*_solutions(difference))
    raise UndecidedError(f"the sizes {left} and {right} must be equal")


def is_at_most(size: Dim, limit: Dim) -> bool:
    """Compare two sizes that a valid model has in this order. If that depends on the call, propose that it is so."""
    if _is_known(size, limit) or at_most(limit + 1, size):
        return _is_known(size, limit)
    _propose(_narrowed(size, limit))
    raise UndecidedError(f"{size} must be at most {limit}")


def lesser(left: Dim, right: Dim) -> Dim:
    """As `minimum`, but it knows the bounds that have been assumed."""
    return left if _is_known(left, right) else right if _is_known(right, left) else minimum(left, right)


def greater(left: Dim, right: Dim) -> Dim:
    return right if _is_known(left, right) else left if _is_known(right, left) else maximum(left, right)


def _is_known(size: Dim, limit: Dim) -> bool:
    bounds = current().bounds
    return at_most(size, limit) or any(at_most(each.limit - each.size, limit - size) for each in bounds)


def _propose(*choices: Replacement | Bound) -> None:
    current().proposed = list(choices)


def _solutions(difference: Dim) -> list[Replacement | Bound]:
    """The assumptions that bring a difference to zero, or nearer to it."""
    steps = [atom for atoms, _ in terms_of(difference) for atom in atoms if isinstance(atom, Step)]
    if extreme := next(filter(None, map(_innermost_extreme, steps)), None):
        # A slice was cut off at the end of its array, or at its start. Assume that it need not be.
        varying, limit = sorted((extreme.left, extreme.right), key=lambda each: -len(symbols_in(each)))
        return [_narrowed(varying, limit) if extreme.op == "min" else _narrowed(limit, varying)]
    if steps:
        return list(_multiples(steps[0]))
    found: list[Replacement] = []
    for symbol in reversed(symbols_in(difference)):
        rest = value_of(difference, {symbol.name: 0})
        factor = exact_quotient(difference - rest, symbol.size)
        size = None if factor is None or symbol in symbols_in(factor) else exact_quotient(-rest, factor)
        if size is not None and at_most(0, size) and symbol.low <= greatest(size) and least(size) <= symbol.high:
            found.append(Replacement(symbol, size))
    return list(found)


def _innermost_extreme(step: Step) -> Step | None:
    atoms = (atom for side in (step.left, step.right) for atoms, _ in terms_of(side) for atom in atoms)
    inner = (_innermost_extreme(atom) for atom in atoms if isinstance(atom, Step))
    return next(filter(None, inner), None if step.op == "floordiv" else step)


def _multiples(quotient: Step) -> Iterator[Replacement]:
    """A quotient was rounded. Assume that its symbol is a multiple of the divisor."""
    divisor = quotient.right
    if not is_fixed(divisor):
        return
    for symbol in symbols_in(quotient.left):
        low, high = -(-symbol.low // divisor), symbol.high // divisor
        if low <= high:
            yield Replacement(symbol, divisor * replace(symbol, low=low, high=high).size)


def _narrowed(size: Dim, limit: Dim) -> Replacement | Bound:
    """Narrow the range of a symbol if the comparison depends on no other, and holds at one end of that range."""
    slack = limit - size
    symbol, *others = symbols_in(slack)

    def holds(low: int, high: int) -> bool:
        return least(value_of(slack, {symbol.name: replace(symbol, low=low, high=high).size})) >= 0

    values = range(symbol.low, symbol.high + 1)
    if not others and holds(symbol.low, symbol.low):
        count = bisect_left(values, True, key=lambda high: not holds(symbol.low, high))
        return Replacement(symbol, replace(symbol, high=values[count - 1]).size)
    if not others and holds(symbol.high, symbol.high):
        first = bisect_left(values, True, key=lambda low: holds(low, symbol.high))
        return Replacement(symbol, replace(symbol, low=values[first]).size)
    return Bound(size, limit)
