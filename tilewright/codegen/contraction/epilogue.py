"""Applying a contraction's epilogue: to sums in registers, or as a pass over sums in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.ir.contraction import SUM
from tilewright.ir.expr import Expr
from tilewright.schedules.contraction.product import Access, Product

from ..builder import Span
from ..elementwise import evaluate_each, has_long_chains
from ..lockstep import MOST_IN_LOCKSTEP
from ..values import Index, Pointer, Value
from ..vectors import Vectors

UNFINISHED = "unfinished sums"
"""Among a kernel's views, the name of the sums that wait in the scratch."""
SET_ASIDE = "sums set aside"
"""The name of a view in which a tile only leaves its sums, for other code to finish."""


@dataclass(frozen=True)
class View:
    """An operand, seen from some position of the contraction."""

    base: Pointer
    access: Access
    pending: Mapping[str, Index] = field(default_factory=dict)
    """The position along axes that are not evenly spaced, whose offsets do not add up."""

    def at(self, **offsets: Index) -> "View":
        base, pending = self.base, dict(self.pending)
        for axis, offset in offsets.items():
            if axis == "batch" or self.access.is_even(axis):
                base += self.access.offset(axis, offset)
            else:
                pending[axis] = offset + pending.get(axis, 0)
        return View(base, self.access, pending)

    @property
    def origin(self) -> Pointer:
        return self.base + sum(self.access.offset(axis, position) for axis, position in self.pending.items())


@dataclass(frozen=True)
class Strip:
    """`count` neighbouring results along `axis`, which one vector holds."""

    position: dict[str, Index]
    axis: str
    count: Index

    @property
    def start(self) -> int:
        """Where it begins within its tile."""
        start = self.position[self.axis]
        assert isinstance(start, int)
        return start

    def load(self, vectors: Vectors, view: View) -> Value:
        pointer = view.at(**self.position).origin
        vectors = replace(vectors, element=pointer.element)
        return vectors.load(pointer, self.count) if view.access.stride(self.axis) else vectors.broadcast(pointer)

    def store(self, vectors: Vectors, view: View, value: Value) -> None:
        vectors.store(view.at(**self.position).origin, value, self.count)


def apply_epilogue(
    vectors: Vectors, product: Product, views: Mapping[str, View], strips: Sequence[Strip], sums: Sequence[Value]
) -> Iterator[Value]:
    """Yield each strip's results. They are computed a few at a time, as they are asked for, to spare registers."""

    def read(number: int, symbol: Expr) -> Value:
        return sums[number] if symbol.name == SUM else strips[number].load(vectors, views[symbol.name])

    reads = [partial(read, number) for number in range(len(strips))]
    at_once = MOST_IN_LOCKSTEP if has_long_chains(vectors.fn, product.epilogue) else 1
    for first in range(0, len(reads), at_once):
        yield from evaluate_each(vectors.fn, product.epilogue, reads[first : first + at_once])


def epilogue_pass(vectors: Vectors, product: Product, views: Mapping[str, View], parts: Sequence[View]) -> None:
    """Add up partial sums in a fixed order, apply the epilogue and write the result, which may be a part."""
    fn, extents = vectors.fn, product.extents
    outer, inner = ("m", "n") if product.out.stride("n") == 1 and extents["n"] > 1 else ("n", "m")
    if not product.is_dense(product.out, inner):
        outer, inner = inner, outer
    for batch in fn.loop(0, extents["batch"]):
        for row in fn.loop(0, extents[outer]):
            for column, count in fn.tiles(Span.whole(extents[inner]), vectors.lanes):
                strip = Strip({"batch": batch, outer: row, inner: column}, inner, count)
                sums = strip.load(vectors, parts[0])
                for part in parts[1:]:
                    sums += strip.load(vectors, part)
                (result,) = apply_epilogue(vectors, product, views, [strip], [sums])
                strip.store(vectors, views[product.out.name], result)
