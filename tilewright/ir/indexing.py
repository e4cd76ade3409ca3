"""Index arithmetic: affine forms, their ranges, and the loads and substitutions that keep indices tidy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .dtypes import INT64
from .errors import SpecError
from .expr import Expr, Term, cast, constant, nodes, typed
from .functions import REDUCTIONS
from .operand import Operand
from .sizes import Dim, at_most, exact_quotient, is_fixed, is_polynomial, least, maximum, minimum, terms_of, typical

MAX_STEP = 2**48
"""No coefficient of an index is larger, so that addresses cannot overflow unnoticed."""


@dataclass(frozen=True)
class Affine:
    """A constant plus multiples of atoms. An atom is an axis, or any expression that is not affine.

    The constant and the coefficients may be sizes that are only known at run time.
    """

    terms: tuple[tuple[Expr, int], ...] = ()
    constant: int = 0

    @staticmethod
    def sum(parts: Iterable[tuple[Affine, int]]) -> Affine:
        terms: dict[Expr, int] = {}
        total = 0
        for part, factor in parts:
            total += factor * part.constant
            for atom, coefficient in part.terms:
                terms[atom] = terms.get(atom, 0) + factor * coefficient
        ordered = sorted(terms.items(), key=lambda term: term[0].name if term[0].op == "axis" else "~")
        return Affine(tuple(term for term in ordered if term[1]), total)

    def coefficient(self, atom: Expr) -> int:
        return next((coefficient for each, coefficient in self.terms if each is atom), 0)

    @property
    def is_plain(self) -> bool:
        return all(atom.op == "axis" for atom, _ in self.terms)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [_scaled_bounds(bounds(atom), coefficient) for atom, coefficient in self.terms]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @cached_property
    def expr(self) -> Expr:
        numbers = (self.constant, *(factor for _, factor in self.terms))
        if any(is_fixed(number) and abs(number) > MAX_STEP for number in numbers):
            raise SpecError(f"an index has a number beyond {MAX_STEP}")
        total: Expr | None = None
        for atom, coefficient in self.terms:
            if total is None:
                total = atom if coefficient == 1 else coefficient * atom
            else:
                sign = _sign(coefficient)
                part = atom if coefficient == sign else sign * coefficient * atom
                total = total + part if sign > 0 else total - part
        if total is None:
            return constant(self.constant, INT64)
        if not self.constant:
            return total
        return total + self.constant if _sign(self.constant) > 0 else total - -self.constant


def _sign(number: Dim) -> int:
    """The sign with which a number other than zero is written."""
    return 1 if terms_of(number)[0][1] > 0 else -1


def _scaled_bounds(ends: tuple[Dim, Dim], factor: Dim) -> tuple[Dim, Dim]:
    low, high = ends[0] * factor, ends[1] * factor
    if at_most(0, factor):
        return low, high
    return (high, low) if at_most(factor, 0) else (minimum(low, high), maximum(low, high))


def _is_divisor(number: Dim) -> bool:
    """A size that may be zero counts, since an index is only divided by it where an array has no elements."""
    return number != 0 and least(number) >= 0


def affine(index: Expr) -> Affine:
    if index.form is None:
        index.form = _form(index, list(map(affine, index.arguments)) if index.op in _ARITHMETIC else [])
    form: Affine = index.form
    return form


_ARITHMETIC = ("add", "sub", "neg", "mul", "floordiv", "mod")


def _form(node: Expr, parts: Sequence[Affine]) -> Affine:
    if node.op in ("constant", "size"):
        return Affine((), node.detail)
    if node.op == "axis" and node.extent == 1:
        return Affine()
    if node.op in ("add", "sub", "neg"):
        return Affine.sum(zip(parts, {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op], strict=True))
    if node.op == "mul" and not (parts[0].terms and parts[1].terms):
        factor, other = parts if parts[1].terms else reversed(parts)
        return Affine.sum([(other, factor.constant)])
    if node.op in ("floordiv", "mod") and not parts[1].terms and _is_divisor(parts[1].constant):
        return _divide(parts[0], parts[1].constant)[node.op == "mod"]
    return Affine(((node, 1),))


def _divide(form: Affine, divisor: int) -> tuple[Affine, Affine]:
    """The quotient and the remainder. Only what is left of `form` after its whole multiples is really divided."""
    if divisor == 1:
        return form, Affine()
    multiples = tuple((atom, part) for atom, c in form.terms if (part := exact_quotient(c, divisor)))
    carried = form.constant // divisor
    whole = Affine(multiples, carried if is_polynomial(carried) else 0)
    rest = Affine.sum([(form, 1), (whole, -divisor)])
    low, high = (0, 0) if is_within(rest, divisor) else (end // divisor for end in rest.bounds)
    if low == high:
        quotient, remainder = Affine((), low), Affine(rest.terms, rest.constant - low * divisor)
    else:
        quotient, remainder = Affine(((rest.expr // divisor, 1),)), Affine(((rest.expr % divisor, 1),))
    return Affine.sum([(whole, 1), (quotient, 1)]), remainder


def bounds(atom: Expr) -> tuple[int, int]:
    """The least and the greatest value that an atom can have."""
    if atom.op == "axis":
        return 0, atom.extent - 1
    if atom.op in ("floordiv", "mod") and is_number(atom.arguments[1]) and _is_divisor(atom.arguments[1].detail):
        divisor, (low, high) = atom.arguments[1].detail, affine(atom.arguments[0]).bounds
        if atom.op == "mod":
            return 0, divisor - 1
        if -MAX_STEP < typical(low) <= typical(high) < MAX_STEP:
            return low // divisor, high // divisor
    return -(2**63), 2**63 - 1


def is_number(node: Expr) -> bool:
    """Whether a node is a constant or a size. Its `detail` is then its value."""
    return node.op in ("constant", "size")


def is_within(index: Affine, size: Dim) -> bool:
    """Whether an index is certain to lie in a dimension of this size."""
    low, high = index.bounds
    return at_most(0, low) and at_most(high + 1, size)


def load(operand: Operand, *indices: Term) -> Expr:
    if len(indices) != len(operand.shape):
        raise SpecError(f"{operand.name} takes {len(operand.shape)} indices, not {len(indices)}")
    if any(each.dtype.kind not in ("int", "uint") for each in indices if isinstance(each, Expr)):
        raise SpecError(f"the indices of {operand.name} must be integers")
    return Expr("load", tuple(affine(cast(index, INT64)).expr for index in indices), operand.dtype, operand)


def pad(element: Expr, fill: Term) -> Expr:
    if element.op != "load":
        raise SpecError("pad takes an element of an operand, as in pad(x[i-1],0)")
    return Expr("pad", typed("pad", (element, fill)), element.dtype)


def offset(element: Expr) -> Affine:
    """A load's distance from its operand's start, in elements."""
    return Affine.sum(zip(map(affine, element.arguments), element.operand.strides, strict=True))


def guards(element: Expr) -> list[tuple[Affine, int]]:
    """The indices of a load that may leave their dimensions, and those dimensions' sizes."""
    dimensions = zip(map(affine, element.arguments), element.operand.shape, strict=True)
    return [(index, size) for index, size in dimensions if not is_within(index, size)]


def unravel(position: Expr, shape: Sequence[int]) -> list[Expr]:
    """The indices of the element at this row-major position."""
    form = affine(position)
    return [_divide(_divide(form, math.prod(shape[at + 1 :]))[0], size)[1].expr for at, size in enumerate(shape)]


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Pass every node through `change`, from the leaves up. It sees each with its arguments already changed."""
    changed: dict[Expr, Expr] = {}
    for node in nodes(expr):
        changed[node] = change(_rebuilt(node, [changed[each] for each in node.arguments]))
    return changed[expr]


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace some nodes, all at once. An axis that a reduction runs over can only become another axis."""
    changed = dict(values)
    for node in nodes(expr, children=lambda node: () if node in values else node.arguments):
        if node not in values:
            new = _rebuilt(node, [changed[each] for each in node.arguments])
            if node.op in REDUCTIONS:
                new = Expr(new.op, new.arguments, new.dtype, tuple(values.get(each, each) for each in node.detail))
            changed[node] = new
    return changed[expr]


def resized(expr: Expr, change: Callable[[Dim], Dim]) -> Expr:
    """Pass every size through `change`: those of axes, of operands, and those that are values."""
    new: dict[Expr, Expr] = {}
    for node in nodes(expr):
        arguments = tuple(new[each] for each in node.arguments)
        if node.op == "axis":
            new[node] = Expr("axis", (), INT64, (node.name, change(node.extent)))
        elif node.op == "size":
            new[node] = constant(change(node.detail), INT64)
        elif node.op == "load":
            operand = replace(node.operand, shape=tuple(map(change, node.operand.shape)))
            new[node] = load(operand, *arguments)
        elif node.op in REDUCTIONS:
            over = tuple(resized(each, change) for each in node.detail)
            new[node] = Expr(node.op, arguments, node.dtype, over)
        else:
            new[node] = Expr(node.op, arguments, node.dtype, node.detail)
    return new[expr]


def _rebuilt(node: Expr, arguments: Sequence[Expr]) -> Expr:
    if tuple(arguments) == node.arguments:
        return node
    if node.op == "load":
        return load(node.operand, *arguments)
    return Expr(node.op, tuple(arguments), node.dtype, node.detail)
