"""What follows from a loop nest whatever its schedule: flat addresses, and the fewest loops that reach them all."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from tilewright.ir.expr import Expr, nodes, operations
from tilewright.ir.functions import REDUCTIONS
from tilewright.ir.indexing import Affine, guards, load, offset, substitute
from tilewright.ir.nest import Nest
from tilewright.ir.operand import Operand

RESULT = "out"
_WORTH_KEEPING = 8
"""A term of this many operations is quicker to store and load than to compute again."""


@dataclass(frozen=True)
class Address:
    operand: Operand
    offset: Affine
    guards: tuple[tuple[Affine, int], ...] = ()
    """Indices that must lie from 0 to below a size, or the element is zero."""

    @property
    def forms(self) -> list[Affine]:
        return [self.offset, *(index for index, _ in self.guards)]

    @property
    def atoms(self) -> list[Expr]:
        """The parts of its indices that must be computed as values."""
        return list(dict.fromkeys(atom for form in self.forms for atom, _ in form.terms if atom.op != "axis"))

    def stride(self, axis: Expr) -> int | None:
        """None if elements along this axis are not evenly spaced."""
        return None if any(axis in atom.axes for atom in self.atoms) else self.offset.coefficient(axis)


class LoopForm:
    """Two neighbouring axes merge where every address treats them as one. The outer then has only index 0."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        result = Operand(RESULT, nest.shape, nest.value.dtype)
        self.result = Address(result, offset(load(result, *nest.axes)))
        self.addresses = {
            x: Address(x.operand, offset(x), tuple(guards(x))) for x in nodes(nest.value) if x.op == "load"
        }
        self.nodes = nodes(nest.value, children=self.parts)
        """Those that are computed, each after its parts."""
        self.reductions = [node for node in self.nodes if node.op in REDUCTIONS]
        self.extents = {
            each: each.extent for each in (*nest.axes, *(x for node in self.reductions for x in node.detail))
        }
        for group in dict.fromkeys([nest.axes, *(node.detail for node in self.reductions)]):
            for outer, inner in pairwise(self.live(group)):
                if self._can_merge(outer, inner):
                    self.extents[inner] *= self.extents[outer]
                    self.extents[outer] = 1
        self.axes = self.live(nest.axes) or nest.axes[-1:]
        self.kept = self._kept()
        """A reduction, and the node that the result would compute from the same terms. They wait in the result."""

    def parts(self, node: Expr) -> Iterable[Expr]:
        return self.addresses[node].atoms if node.op == "load" else node.arguments

    def live(self, axes: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple(each for each in axes if self.extents[each] > 1)

    def strides(self, node: Expr, axis: Expr) -> list[int | None]:
        """Along an axis, of each load in `node` that depends on it."""
        return [
            self.addresses[x].stride(axis)
            for x in nodes(node, children=self.parts)
            if x.op == "load" and axis in x.axes
        ]

    def _can_merge(self, outer: Expr, inner: Expr) -> bool:
        if outer in self.nodes or inner in self.nodes:
            return False
        for node in self.reductions:
            if {outer, inner} & set(node.detail) and (outer, inner) not in pairwise(self.live(node.detail)):
                return False
        forms = (form for address in self.addresses.values() for form in address.forms)
        return all(form.coefficient(outer) == form.coefficient(inner) * self.extents[inner] for form in forms)

    def _kept(self) -> Mapping[Expr, Expr]:
        *outer, last = self.axes
        for node in sorted(self.reductions, key=lambda each: -operations(each.arguments[0])):
            (term,), r = node.arguments, node.detail[0]
            is_row = len(node.detail) == 1 and self.extents[r] == r.extent == self.extents[last] == last.extent > 1
            if (
                is_row
                and term.dtype.is_real
                and set(self.live(node.axes)) == set(outer)
                and term.dtype == self.nest.value.dtype
            ):
                # A reduction inside the term may run over the same axis, and must keep it.
                inner = {each: each for each in self.reductions if r not in each.axes}
                again = substitute(term, inner | {r: last})
                if operations(term) >= _WORTH_KEEPING and last in again.axes and again in self.nodes:
                    return {node: again}
        return {}


@lru_cache(maxsize=256)
def form_of(nest: Nest) -> LoopForm:
    return LoopForm(nest)
