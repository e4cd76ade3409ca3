"""Epilogues that change type, as those of quantised layers do.

Such a layer does few instructions' worth of products for each result, so its epilogue is a large part of its time. What
is the same along a row or a column is therefore computed once for a tile, and codes are narrowed several vectors at a
time.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from tilewright.ir.contraction import SUM
from tilewright.ir.dtypes import F32
from tilewright.ir.expr import Expr, loads
from tilewright.schedules.contraction.plan import Plan
from tilewright.schedules.contraction.product import Product
from tilewright.targets.target import CACHE_LINE

from ..casts import narrow_flushing
from ..codes import PACKED_AT_ONCE, Rounding, saturate_together
from ..elementwise import compute, same_width
from ..values import Value
from ..vectors import Vectors
from .epilogue import Strip, View


def prefetch_converted(product: Product, views: Mapping[str, View], strips: Sequence[Strip]) -> None:
    """Fetch a tile's results and residuals, once for each cache line that one of its lines begins."""
    for access in (*product.extras, product.out):
        if {"m", "n"} <= access.digits.keys():
            for strip in (each for each in strips if each.start * access.dtype.size % CACHE_LINE == 0):
                views[access.name].at(**strip.position).origin.prefetch(level=1, write=access is product.out)


def first_sums(vectors: Vectors, plan: Plan, views: Mapping[str, View], strips: Sequence[Strip]) -> list[Value]:
    """What the sums of these strips begin with, so that they end as the value of `plan.summed`."""
    values = _TileEpilogue(vectors, views, strips, plan.product.sum, [vectors.zero()] * len(strips))
    return [values.of(plan.summed, number) for number in range(len(strips))]


def store_converted(
    vectors: Vectors, plan: Plan, views: Mapping[str, View], strips: Sequence[Strip], sums: Sequence[Value]
) -> None:
    """Apply the epilogue to the finished sums of a tile's strips, and store the results."""
    product, target = plan.product, vectors.fn.module.target
    values, out = _TileEpilogue(vectors, views, strips, plan.summed, sums), views[product.out.name]
    rounding = Rounding.of(product.epilogue)
    # Going down one column after another, only that column's inputs need registers.
    order = sorted(range(len(strips)), key=lambda number: strips[number].start)
    if not rounding:
        for number in order:
            strips[number].store(vectors, out, values.of(product.epilogue, number).spread(vectors.lanes))
        return
    integers = {x: rounding.integers(values.of(rounding.steps, x), values.of(rounding.zero, x), target) for x in order}
    for first in range(0, len(strips), PACKED_AT_ONCE):
        group = strips[first : first + PACKED_AT_ONCE]
        wide = [integers[first + place] for place in range(len(group))]
        codes = saturate_together(wide, rounding.dtype, target)
        for place, length in _runs(group, out, vectors.lanes):
            run, pointer = codes(place, length), out.at(**group[place].position).origin
            Vectors(vectors.fn, run.element, run.lanes).store(
                pointer, run, run.lanes if length > 1 else group[place].count
            )


def _runs(strips: Sequence[Strip], out: View, lanes: int) -> Iterator[tuple[int, int]]:
    """Cut strips into runs of 1, 2 or 4 that one store can write. Yield each one's place and length."""

    def is_one_run(run: Sequence[Strip]) -> bool:
        follow = all(each.start == run[0].start + at * lanes for at, each in enumerate(run))
        return follow and all(isinstance(each.count, int) and each.count == lanes for each in run)

    place = 0
    while place < len(strips):
        lengths = (4, 2) if out.access.is_even(strips[place].axis) else ()
        fitting = (x for x in lengths if place + x <= len(strips) and is_one_run(strips[place : place + x]))
        yield place, (length := next(fitting, 1))
        place += length


class _TileEpilogue:
    """The values of an epilogue's nodes. Strips that agree along the axes that a node varies with share its value."""

    def __init__(
        self, vectors: Vectors, views: Mapping[str, View], strips: Sequence[Strip], summed: Expr, sums: Sequence[Value]
    ) -> None:
        """`sums` has each strip's value of the node `summed`."""
        self._vectors, self._views, self._strips, self._summed, self._sums = vectors, views, strips, summed, sums
        self._known: dict[object, Value] = {}
        self._axes = cache(self._find_axes)

    def of(self, node: Expr, number: int) -> Value:
        position = self._strips[number].position
        key = (node, *(position[axis] for axis in self._axes(node)))
        if key not in self._known:
            self._known[key] = self._compute(node, number)
        return self._known[key]

    def _find_axes(self, node: Expr) -> list[str]:
        names = [each.name for each in loads(node)]
        return [axis for axis in "mn" if SUM in names or any(axis in self._views[x].access.digits for x in names)]

    def _compute(self, node: Expr, number: int) -> Value:
        if node is self._summed:
            return self._sums[number]
        if node.op == "load":
            return self._strips[number].load(self._vectors, self._views[node.name])
        if node.op == "cast" and node.dtype.kind == "half" and node.arguments[0].dtype == F32:
            return narrow_flushing(self.of(node.arguments[0], number), node.dtype, self._vectors.fn.module.target)
        if fused := self._multiply_add(node):
            return Value.multiply_add(*same_width(*(self.of(each, number) for each in fused)))
        return compute(self._vectors.fn, node, [self.of(each, number) for each in node.arguments])

    def _multiply_add(self, node: Expr) -> tuple[Expr, ...] | None:
        """Two factors and an addend, if the node adds a product that is not shared more widely than itself."""
        if node.op == "add" and node.dtype.is_real:
            for product, addend in (node.arguments[::-1], node.arguments):
                if product.op == "mul" and self._axes(product) == self._axes(node):
                    return (*product.arguments, addend)
        return None
