"""Cutting an axis into tiles when its extent is only known at run time.

Whole tiles come first. What is left of the columns is taken one masked vector at a time. What is left of the rows is
taken by lower tiles, each height of which has a loop along k of its own, and which share one copy of the epilogue.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from tilewright.ir.expr import operations
from tilewright.schedules.contraction.plan import Axis, Plan
from tilewright.schedules.contraction.product import Access
from tilewright.schedules.layout import round_up
from tilewright.targets.target import CACHE_LINE

from ..builder import Function, Span
from ..values import Index, Pointer, Value, choose, maximum, quotient_up
from ..vectors import Vectors
from .epilogue import SET_ASIDE, View
from .microkernel import Tile, finish_strips, stores_along_columns, strips_of
from .triangle import tiles_in_order

_HEIGHTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24)
"""The heights below its own for which a tile gets code."""
_COSTLY_EPILOGUE = 12
"""With so many operations, an epilogue is as fast in a loop over a tile's rows as it is written out for each."""
_EDGE_UNROLL = 2


@dataclass(frozen=True)
class Cut:
    """A tile's place along one axis."""

    start: Index
    size: int
    actual: Value | None = None
    """Its real size, if that is only known at run time. `size` is then the most that it can be."""


def cuts_along(fn: Function, plan: Plan, axis: Axis, span: Span) -> Iterator[Cut]:
    """Emit the loops over the tiles in a span."""
    is_open = isinstance(span.extent, Value)
    if is_open and axis.name == plan.vector_axis:
        return _column_cuts(fn, plan, axis, span)
    if is_open and axis is plan.row_source.axis:
        return _row_cuts(fn, plan, axis, span)
    return (Cut(start, size) for start, size in tiles_in_order(fn, plan, axis, span))


def _column_cuts(fn: Function, plan: Plan, axis: Axis, span: Span) -> Iterator[Cut]:
    edge = span.stop - (span.stop - span.start) % axis.tile
    if axis.extent >= axis.tile:
        for start in fn.loop(span.start, edge, axis.tile):
            yield Cut(start, axis.tile)
    for start in fn.loop(edge, span.stop, plan.schedule.lanes):
        yield Cut(start, plan.schedule.lanes, fn.index(span.stop - start))


def _row_cuts(fn: Function, plan: Plan, axis: Axis, span: Span) -> Iterator[Cut]:
    source, length, heights = plan.row_source, span.stop - span.start, _heights(plan)
    whole = length // axis.tile
    begins_anywhere = source.packing == "none" and source.access.is_even(axis.name)
    if begins_anywhere and axis.tile - 1 in heights and not plan.instruction.on_tiles:
        # A low tile mostly waits for its own sums. So where a tile may begin at any row, all get about as many rows,
        # and seven are cut into four and three instead of six and one.
        whole = maximum(length - quotient_up(length, axis.tile) * (axis.tile - 1), 0)
    edge = span.start + whole * axis.tile
    if axis.extent >= axis.tile:
        for start in fn.loop(span.start, edge, axis.tile):
            yield Cut(start, axis.tile)
    if _reshapes_registers(plan):
        with fn.when(edge < span.stop):
            yield Cut(edge, axis.tile, fn.index(span.stop - edge))
        return
    if not heights:
        return
    place = fn.local(fn.index(0).type, 1)
    place.store(edge)
    with fn.forever() as tiles:
        first = place.load()
        left = span.stop - first
        tiles.leave_if(left <= 0)
        wanted = quotient_up(left, quotient_up(left, axis.tile))
        height: Index = 1
        for each in heights[1:]:
            height = choose(wanted >= each, each, height)
        place.store(first + height)
        yield Cut(first, heights[-1], fn.index(height))


def _reshapes_registers(plan: Plan) -> bool:
    """Whether an edge is one tile, whose tile registers are given as many rows as are left."""
    return plan.instruction.on_tiles and stores_along_columns(plan)


def _heights(plan: Plan) -> list[int]:
    axis, step = plan.row_source.axis, plan.register_height
    if _reshapes_registers(plan):
        return [min(first + step, axis.tile) for first in range(0, min(axis.tile, axis.extent), step)]
    return [height for height in _HEIGHTS if height < axis.tile and height <= axis.extent]


class OpenTiles:
    """Computes the tiles of a plan with open extents, in as little code as their speed allows."""

    def __init__(self, vectors: Vectors, plan: Plan, compute: Callable[[Tile], None]) -> None:
        self._vectors, self._plan, self._compute = vectors, plan, compute
        rows, columns = plan.row_source.axis, plan.column_source.axis
        width = round_up(columns.tile, vectors.lanes)
        digits = {rows.name: ((rows.tile, width),), columns.name: ((width, 1),)}
        sums: Pointer = vectors.fn.local(vectors.element, rows.tile * width, CACHE_LINE)
        self._sums = View(sums, Access(SET_ASIDE, SET_ASIDE, digits, plan.product.dtype))

    def __call__(self, tile: Tile, height: Value | None) -> None:
        """`height` is the tile's number of rows, if that is only known at run time."""
        plan, fn = self._plan, self._vectors.fn
        tile = replace(tile, views={name: replace(view, base=view.base.opaque()) for name, view in tile.views.items()})
        # Sums from tile registers are always finished in a loop.
        is_costly = operations(plan.product.epilogue) >= _COSTLY_EPILOGUE and not plan.instruction.on_tiles
        shares_epilogue = stores_along_columns(plan) and (is_costly or height is not None)
        summing = replace(tile, views={**tile.views, SET_ASIDE: self._sums}) if shares_epilogue else tile
        if height is None:
            self._compute(summing)
        elif _reshapes_registers(plan):
            for fewer, rows in pairwise([0, *_heights(plan)]):
                with fn.when((height > fewer) & (height <= rows)):
                    self._compute(replace(self._lowered(summing, rows), height=height))
        else:
            if plan.schedule.unroll % _EDGE_UNROLL == 0 and not plan.instruction.by_lane:
                summing = replace(summing, unroll=_EDGE_UNROLL)
            for rows in _heights(plan):
                with fn.when(height.equals(rows)):
                    self._compute(self._lowered(summing, rows))
        if shares_epilogue:
            self._finish(tile, height or tile.rows)

    def _lowered(self, tile: Tile, rows: int) -> Tile:
        return replace(tile, rows=rows, sizes={**tile.sizes, self._plan.row_source.axis.name: rows})

    def _finish(self, tile: Tile, rows: Index) -> None:
        vectors, plan, axis = self._vectors, self._plan, self._plan.row_source.axis.name
        for row in vectors.fn.loop(0, rows):
            line = replace(self._lowered(tile, 1), views={name: x.at(**{axis: row}) for name, x in tile.views.items()})
            sums = self._sums.at(**{axis: row})
            results = [sums.at(**each.position).origin.load(vectors.lanes) for each in strips_of(vectors, plan, line)]
            finish_strips(vectors, plan, line, results)
