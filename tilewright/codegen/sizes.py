"""Computing, in generated code, the sizes that are only known at run time."""

import math
from collections.abc import Mapping, Sequence

from llvmlite import ir

from tilewright.ir.sizes import Atom, Dim, Size, Symbol, least, terms_of

from .builder import Function
from .values import I64, Index, Pointer, Value, choose, maximum, minimum


def emit_size(size: Dim, values: Mapping[str, Value]) -> Index:
    """Emit a size, given the values of its symbols by name. A fixed size is returned as it is."""
    if not isinstance(size, Size):
        return size
    return sum(math.prod(_emit_atom(atom, values) for atom in atoms) * factor for atoms, factor in size.terms)


def _emit_atom(atom: Atom, values: Mapping[str, Value]) -> Index:
    if isinstance(atom, Symbol):
        return values[atom.name]
    left, right = emit_size(atom.left, values), emit_size(atom.right, values)
    if atom.op != "floordiv":
        return minimum(left, right) if atom.op == "min" else maximum(left, right)
    divisor = right if least(atom.right) > 0 else maximum(right, 1)
    if least(atom.left) >= 0:
        quotient = left // divisor
    else:  # Division is unsigned, so a negative number is mirrored around -1/2 first, and its quotient after.
        mirrored = choose(left < 0, -1 - left, left) // divisor
        quotient = choose(left < 0, -1 - mirrored, mirrored)
    return quotient if least(atom.right) > 0 else choose(right > 0, quotient, 0)


def emit_magnitude(size: Dim, values: Mapping[str, Value]) -> Value:
    """A floating-point number that neither a size nor any part of it exceeds, so that it tells of an overflow."""
    reals = {name: value.convert("sitofp", ir.DoubleType()) for name, value in values.items()}
    zero = next(iter(reals.values())).like(0.0)

    def of_atom(atom: Atom) -> Value:
        return reals[atom.name] if isinstance(atom, Symbol) else of_size(atom.left) + of_size(atom.right)

    def of_size(size: Dim) -> Value:
        terms = (math.prod(map(of_atom, atoms), start=zero.like(float(abs(x)))) for atoms, x in terms_of(size))
        return sum(terms, start=zero)

    return of_size(size)


class Sizes:
    """The sizes of one call. Each is computed once, in the function's first block, so it is in scope everywhere."""

    def __init__(self, fn: Function, symbols: Sequence[Symbol], first_slot: int) -> None:
        """The function's first argument is a table of words, which holds the symbols' values from `first_slot` on."""
        self._fn = fn
        self._known: dict[Size, Index] = {}
        with fn.builder.goto_entry_block():
            table = Pointer(fn.arguments[0], I64) + first_slot
            self._values = {symbol.name: (table + slot).load() for slot, symbol in enumerate(symbols)}

    def __call__(self, size: Dim) -> Index:
        if not isinstance(size, Size):
            return size
        if size not in self._known:
            with self._fn.builder.goto_entry_block():
                self._known[size] = emit_size(size, self._values)
        return self._known[size]
