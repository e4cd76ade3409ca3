"""What follows from a loop nest whatever its schedule: flat addresses, and the fewest loops that reach them all."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, nodes, operations
from tilewright.ir.functions import REDUCTIONS
from tilewright.ir.indexing import MAX_STEP, Affine, affine, guards, load, offset, substitute
from tilewright.ir.nest import Nest
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import is_fixed

RESULT = "out"
_WORTH_KEEPING = 8
"""A term of this many operations is quicker to store and load than to compute again."""


@dataclass(frozen=True)
class Address:
    """Where a load or a store falls in its operand, as a flat offset in elements."""

    operand: Operand
    offset: Affine
    guards: tuple[tuple[Affine, int], ...] = ()
    """Pairs of an index and a size. The element reads as zero unless `0 <= index < size` for each pair."""

    @property
    def forms(self) -> list[Affine]:
        return [self.offset, *(index for index, _ in self.guards)]

    @property
    def atoms(self) -> list[Expr]:
        """The parts of the indices that are not affine in the axes, and so must be computed as values."""
        return list(dict.fromkeys(atom for form in self.forms for atom, _ in form.terms if atom.op != "axis"))

    def stride(self, axis: Expr) -> int | None:
        """Return the step between elements along an axis, or None if they are not evenly spaced."""
        return None if any(axis in atom.axes for atom in self.atoms) else self.offset.coefficient(axis)


class LoopForm:
    """A nest with its addresses flattened and its axes merged.

    Two neighbouring axes merge if every address treats them as one. The inner axis then takes the product of their
    extents, and the outer one is left with an extent of 1.
    """

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        result = Operand(RESULT, nest.shape, nest.value.dtype)
        self.result = Address(result, offset(load(result, *nest.axes)))
        self.addresses = {
            x: Address(x.operand, offset(x), tuple(guards(x))) for x in nodes(nest.value) if x.op == "load"
        }
        self.nodes = nodes(nest.value, children=self.parts)
        """The nodes that must be computed, each after its parts."""
        self.reductions = [node for node in self.nodes if node.op in REDUCTIONS]
        reduced_axes = [each for node in self.reductions for each in node.detail]
        self.extents = {each: each.extent for each in (*nest.axes, *reduced_axes)}
        for group in dict.fromkeys([nest.axes, *(node.detail for node in self.reductions)]):
            for outer, inner in pairwise(self.live(group)):
                if self._can_merge(outer, inner):
                    self.extents[inner] *= self.extents[outer]
                    self.extents[outer] = 1
        self.axes = self.live(nest.axes) or nest.axes[-1:]
        self.has_rows = any(self.axes[-1] not in node.axes and self.live(node.detail) for node in self.reductions)
        """Whether some reduction has one value for a whole row of results, as the sum in a softmax has."""
        self.kept = self._kept()
        """Maps a reduction to the node that would compute its terms a second time, as a softmax's exponentials are.

        The reduction stores such terms in the result's memory, from where the last pass reads them back.
        """

    @cached_property
    def is_fixed(self) -> bool:
        """Whether every extent, stride and border is known while generating."""
        shapes = (size for address in self.addresses.values() for size in address.operand.shape)
        return is_fixed(*self.extents.values(), *shapes) and all(x.op != "size" for x in nodes(self.nest.value))

    @cached_property
    def thresholds(self) -> dict[Expr, tuple[Affine, int]]:
        """Each comparison of one axis with a number, as a guard that holds exactly when the comparison does."""
        compared = (
            x for x in self.nodes if x.op in ("lt", "le") and len(x.axes) == 1 and x.arguments[0].dtype == INT64
        )
        margins = {x: Affine.sum([(affine(x.arguments[1]), 1), (affine(x.arguments[0]), -1)]) for x in compared}
        return {
            node: (replace(margin, constant=margin.constant - (node.op == "lt")), MAX_STEP)
            for node, margin in margins.items()
            if self.is_fixed and margin.is_plain and max(map(abs, margin.bounds)) < MAX_STEP // 2
        }

    def is_settled(self, node: Expr) -> bool:
        """Whether a condition costs nothing away from some borders, since the loops are cut at those."""
        return all(map(self.is_settled, node.arguments)) if node.op == "and" else node in self.thresholds

    def parts(self, node: Expr) -> Iterable[Expr]:
        return self.addresses[node].atoms if node.op == "load" else node.arguments

    def live(self, axes: Iterable[Expr]) -> tuple[Expr, ...]:
        """Return those of the axes that still need a loop after merging."""
        return tuple(each for each in axes if self.extents[each] != 1)

    def strides(self, node: Expr, axis: Expr) -> list[int | None]:
        """Return the stride along `axis` of each load in `node` that depends on it."""
        return [
            self.addresses[x].stride(axis)
            for x in nodes(node, children=self.parts)
            if x.op == "load" and axis in x.axes
        ]

    def _can_merge(self, outer: Expr, inner: Expr) -> bool:
        # An axis that is used as a value must keep its own range.
        if outer in self.nodes or inner in self.nodes:
            return False
        for node in self.reductions:
            if {outer, inner} & set(node.detail) and (outer, inner) not in pairwise(self.live(node.detail)):
                return False
        forms = (form for address in self.addresses.values() for form in address.forms)
        return all(form.coefficient(outer) == form.coefficient(inner) * self.extents[inner] for form in forms)

    def _kept(self) -> Mapping[Expr, Expr]:
        """Find the costliest reduction over a row whose terms the result needs again."""
        *outer, last = self.axes
        for node in sorted(self.reductions, key=lambda each: -operations(each.arguments[0])):
            (term,) = node.arguments
            reduced = node.detail[0]
            spans_row = self.extents[reduced] == reduced.extent == self.extents[last] == last.extent != 1
            is_per_row = len(node.detail) == 1 and set(self.live(node.axes)) == set(outer)
            fits_result = term.dtype.is_real and term.dtype == self.nest.value.dtype
            if not (spans_row and is_per_row and fits_result):
                continue
            # A reduction inside the term may run over the same axis, and the substitution must leave it alone.
            untouched = {each: each for each in self.reductions if reduced not in each.axes}
            again = substitute(term, untouched | {reduced: last})
            if operations(term) >= _WORTH_KEEPING and last in again.axes and again in self.nodes:
                return {node: again}
        return {}


@lru_cache(maxsize=256)
def form_of(nest: Nest) -> LoopForm:
    return LoopForm(nest)
