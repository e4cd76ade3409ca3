"""Index arithmetic: affine forms, their ranges, and the loads and substitutions that keep indices tidy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from .dtypes import INT64
from .errors import SpecError
from .expr import Expr, Term, cast, constant, nodes, typed
from .functions import REDUCTIONS
from .operand import Operand

MAX_STEP = 2**48
"""No coefficient of an index is larger, so that addresses cannot overflow unnoticed."""


@dataclass(frozen=True)
class Affine:
    """A constant plus multiples of atoms. An atom is an axis, or any expression that is not affine."""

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
        ends = [sorted(coefficient * end for end in bounds(atom)) for atom, coefficient in self.terms]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @cached_property
    def expr(self) -> Expr:
        if any(abs(number) > MAX_STEP for number in (self.constant, *(factor for _, factor in self.terms))):
            raise SpecError(f"an index has a number beyond {MAX_STEP}")
        total: Expr | None = None
        for atom, coefficient in self.terms:
            if total is None:
                total = atom if coefficient == 1 else coefficient * atom
            else:
                part = atom if abs(coefficient) == 1 else abs(coefficient) * atom
                total = total + part if coefficient > 0 else total - part
        if total is None:
            return constant(self.constant, INT64)
        return total + self.constant if self.constant > 0 else total - -self.constant if self.constant else total


def affine(index: Expr) -> Affine:
    if index.form is None:
        index.form = _form(index, list(map(affine, index.arguments)) if index.op in _ARITHMETIC else [])
    form: Affine = index.form
    return form


_ARITHMETIC = ("add", "sub", "neg", "mul", "floordiv", "mod")


def _form(node: Expr, parts: Sequence[Affine]) -> Affine:
    if node.op == "constant":
        return Affine((), node.detail)
    if node.op == "axis" and node.extent == 1:
        return Affine()
    if node.op in ("add", "sub", "neg"):
        return Affine.sum(zip(parts, {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op], strict=True))
    if node.op == "mul" and not (parts[0].terms and parts[1].terms):
        factor, other = parts if parts[1].terms else reversed(parts)
        return Affine.sum([(other, factor.constant)])
    if node.op in ("floordiv", "mod") and not parts[1].terms and parts[1].constant > 0:
        return _divide(parts[0], parts[1].constant)[node.op == "mod"]
    return Affine(((node, 1),))


def _divide(form: Affine, divisor: int) -> tuple[Affine, Affine]:
    """The quotient and the remainder. Only what is left of `form` after its whole multiples is really divided."""
    if divisor == 1:
        return form, Affine()
    whole = Affine(tuple((atom, c // divisor) for atom, c in form.terms if c % divisor == 0), form.constant // divisor)
    rest = Affine.sum([(form, 1), (whole, -divisor)])
    low, high = (end // divisor for end in rest.bounds)
    if low == high:
        quotient, remainder = Affine((), low), Affine(rest.terms, rest.constant - low * divisor)
    else:
        quotient, remainder = Affine(((rest.expr // divisor, 1),)), Affine(((rest.expr % divisor, 1),))
    return Affine.sum([(whole, 1), (quotient, 1)]), remainder


def bounds(atom: Expr) -> tuple[int, int]:
    """The least and the greatest value that an atom can have."""
    if atom.op == "axis":
        return 0, atom.extent - 1
    if atom.op in ("floordiv", "mod") and atom.arguments[1].op == "constant" and atom.arguments[1].detail > 0:
        divisor, (low, high) = atom.arguments[1].detail, affine(atom.arguments[0]).bounds
        if atom.op == "mod":
            return 0, divisor - 1
        if -MAX_STEP < low <= high < MAX_STEP:
            return low // divisor, high // divisor
    return -(2**63), 2**63 - 1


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
    return [(index, size) for index, size in dimensions if not 0 <= index.bounds[0] <= index.bounds[1] < size]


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


def _rebuilt(node: Expr, arguments: Sequence[Expr]) -> Expr:
    if tuple(arguments) == node.arguments:
        return node
    if node.op == "load":
        return load(node.operand, *arguments)
    return Expr(node.op, tuple(arguments), node.dtype, node.detail)
