"""Applying a contraction's epilogue: to sums in registers, or as a pass over sums in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..ir.contraction import Access, Contraction
from ..ir.expr import SUM, evaluate
from .builder import Span
from .elementwise import FUNCTIONS
from .values import Index, Pointer, Value
from .vectors import Vectors


@dataclass(frozen=True)
class View:
    """An operand, seen from some position of the contraction."""

    origin: Pointer
    access: Access

    def at(self, **offsets: Index) -> "View":
        origin = self.origin
        for axis, offset in offsets.items():
            if stride := self.access.stride(axis):
                origin += offset * stride
        return View(origin, self.access)


@dataclass(frozen=True)
class Strip:
    """`count` neighbouring results along `axis`, which one vector holds."""

    position: dict[str, Index]
    axis: str
    count: int

    def load(self, vectors: Vectors, view: View) -> Value:
        pointer = view.at(**self.position).origin
        return vectors.load(pointer, self.count) if view.access.stride(self.axis) else vectors.broadcast(pointer)

    def store(self, vectors: Vectors, view: View, value: Value) -> None:
        vectors.store(view.at(**self.position).origin, value, self.count)


def apply_epilogue(
    vectors: Vectors, contraction: Contraction, views: Mapping[str, View], strip: Strip, sums: Value
) -> Value:
    def read(name: str) -> Value:
        return sums if name == SUM.name else strip.load(vectors, views[name])

    return sums.like(evaluate(contraction.epilogue, read, FUNCTIONS))


def epilogue_pass(vectors: Vectors, contraction: Contraction, views: Mapping[str, View], parts: Sequence[View]) -> None:
    """Add up partial sums in a fixed order, apply the epilogue and write the result, which may be a part."""
    fn, extents = vectors.fn, contraction.extents
    outer, inner = ("n", "m") if extents["n"] == 1 else ("m", "n")
    for batch in fn.loop(0, extents["batch"]):
        for row in fn.loop(0, extents[outer]):
            for column, count in fn.tiles(Span.whole(extents[inner]), vectors.lanes):
                strip = Strip({"batch": batch, outer: row, inner: column}, inner, count)
                sums = strip.load(vectors, parts[0])
                for part in parts[1:]:
                    sums += strip.load(vectors, part)
                result = apply_epilogue(vectors, contraction, views, strip, sums)
                strip.store(vectors, views[contraction.out.name], result)
