"""The microkernel: one tile of sums, held in registers while it runs along k.

Edge tiles come from the same code, with fewer rows, fewer vectors or a partial last vector.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

from tilewright.ir.sizes import is_fixed
from tilewright.schedules.contraction.plan import Plan
from tilewright.schedules.layout import Layout, ceil_div

from ..builder import Span
from ..multiply import Multiplier
from ..values import Index, Pointer, Value, negated
from ..vectors import Vectors
from .converting import first_sums, prefetch_converted, store_converted
from .epilogue import SET_ASIDE, UNFINISHED, Strip, View, apply_epilogue
from .panels import Lines, Panel


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    start: Mapping[str, Index]
    sizes: Mapping[str, int]
    """Where it lies, and the same two sizes, along m and n."""
    row_panel: Panel
    column_panel: Panel
    depth: Span
    stretches: Callable[[Span, list[Value]], Iterator[Span]]
    """Cuts the depth into the stretches between which the nest does other work, carrying the sums."""
    views: Mapping[str, View]
    """The epilogue's inputs, the result and any unfinished sums, seen from the tile's first element."""
    continues: Value | bool
    """Whether there are sums from earlier blocks along k."""
    completes: Value | bool
    """Whether these are the last sums, so that the epilogue is due."""
    unroll: int
    limit: Value | None = None
    """If this is set, the tile is one vector wide and may cross the end of its axis. So many columns exist."""
    height: Value | None = None
    """If this is set, only so many rows exist, and the last tile register holds fewer than it could."""


def microkernel(vectors: Vectors, plan: Plan, tile: Tile) -> None:
    prefetch_results(vectors, plan, tile)
    finish_tile(vectors, plan, tile, accumulate(vectors, plan, tile))


def prefetch_results(vectors: Vectors, plan: Plan, tile: Tile) -> None:
    if not plan.schedule.prefetch_out:
        return
    strips = strips_of(vectors, plan, tile)
    if plan.product.changes_type and not plan.keeps_sums_apart:
        prefetch_converted(plan.product, tile.views, strips)
        return
    for strip in strips[:: max(1, plan.line_elements // vectors.lanes)]:
        _unfinished(plan, tile).at(**strip.position).origin.prefetch(level=1, write=True)


def finish_tile(vectors: Vectors, plan: Plan, tile: Tile, sums: list[list[Value]]) -> None:
    results = arrange(vectors, plan, tile, sums)
    if SET_ASIDE not in tile.views:
        finish_strips(vectors, plan, tile, results)
        return
    for strip, value in zip(strips_of(vectors, plan, tile), results, strict=True):
        tile.views[SET_ASIDE].at(**strip.position).origin.store(value)


def finish_strips(vectors: Vectors, plan: Plan, tile: Tile, results: list[Value]) -> None:
    """Add the sums of earlier blocks to these, apply the epilogue if it is due, and store what that gives."""
    fn, product = vectors.fn, plan.product
    out, unfinished = tile.views[product.out.name], _unfinished(plan, tile)
    strips = strips_of(vectors, plan, tile)

    def finished() -> Iterator[Value]:
        return apply_epilogue(vectors, product, tile.views, strips, results)

    def store(view: View, values: Iterable[Value]) -> None:
        for strip, value in zip(strips, values, strict=True):
            strip.store(vectors, view, value)

    if tile.continues is not False:
        with fn.when(tile.continues, carry=results):
            for index, strip in enumerate(strips):
                results[index] += strip.load(vectors, unfinished)
    if tile.completes is False:
        store(unfinished, results)
    elif product.changes_type:
        with fn.when(tile.completes):
            store_converted(vectors, plan, tile.views, strips, results)
        if tile.completes is not True:
            with fn.when(negated(tile.completes)):
                store(unfinished, results)
    elif plan.keeps_sums_apart:
        with fn.when(tile.completes):
            store(out, finished())
        with fn.when(negated(tile.completes)):
            store(unfinished, results)
    else:
        if product.has_epilogue:
            with fn.when(tile.completes, carry=results):
                results[:] = finished()
        store(out, results)


def _unfinished(plan: Plan, tile: Tile) -> View:
    """Where sums wait for the next block along k."""
    return tile.views[UNFINISHED if plan.keeps_sums_apart else plan.product.out.name]


def accumulate(vectors: Vectors, plan: Plan, tile: Tile) -> list[list[Value]]:
    """The loop along k. It gives the sums by row, then by vector."""
    multiplier = Multiplier(vectors, plan.instruction, plan.product.dtype, swapped=plan.row_source is plan.b)
    width = ceil_div(tile.columns, plan.column_lanes)
    sums = [vectors.zero()] * (ceil_div(tile.rows, plan.instruction.rows) * width)
    if plan.summed is not plan.product.sum:
        sums = first_sums(vectors, plan, tile.views, strips_of(vectors, plan, tile)[:width]) * tile.rows
    for stretch in tile.stretches(tile.depth, sums):
        for k, steps in vectors.fn.tiles(stretch, tile.unroll * plan.step, carry=sums):
            words = Iteration(vectors, plan, tile, k, steps)
            operands = [(partial(words.row, step), partial(words.column, step)) for step in range(0, steps, plan.step)]
            multiplier.outer_products(sums, width, operands)
    return [sums[start : start + width] for start in range(0, len(sums), width)]


class Iteration:
    """The operands of one unrolled iteration of so many `steps`, as each family of microkernel wants them."""

    def __init__(self, vectors: Vectors, plan: Plan, tile: Tile, k: Index, steps: int) -> None:
        self.vectors, self.plan, self.tile, self.steps = vectors, plan, tile, steps
        self.rows: Lines = tile.row_panel(k)
        self.columns: Lines = tile.column_panel(k)
        self.shared = cache(self._load)
        """For a vector that several rows or columns are taken from."""
        self.paired = cache(self.words)

    def row(self, step: int, i: int) -> Value:
        vectors, plan, layout, left = self.vectors, self.plan, self.plan.row_source.layout, self.steps - step
        if plan.vector_axis == "k":
            return self._along(self.rows, i, step, layout)
        if plan.instruction.rows > 1:
            upper, lower = (
                vectors.broadcast_pair(self.rows(min(x, self.tile.rows - 1), step), left) for x in (2 * i, 2 * i + 1)
            )
            return upper.shuffle(lower, vectors.in_every_four(0, 1, vectors.lanes, vectors.lanes + 1))
        if plan.step == 2:
            return vectors.broadcast_pair(self.rows(i, step), left)
        if plan.instruction.by_lane and layout.depth_stride == 1:
            lane = step % vectors.lanes
            held = self.shared(self.rows(i, step - lane), layout, left + lane)
        elif plan.instruction.by_lane and layout.line_stride == 1 and not plan.product.is_scattered:
            lane = i % vectors.lanes
            held = self.shared(self.rows(i - lane, step), layout, self.tile.rows - i + lane)
        else:
            return vectors.broadcast(self.rows(i, step))
        return held.shuffle(held, (lane,) * vectors.lanes)

    def column(self, step: int, j: int) -> Value:
        vectors, plan, layout = self.vectors, self.plan, self.plan.column_source.layout
        if plan.vector_axis == "k":
            return self._along(self.columns, j, step, layout)
        line = j // plan.step * vectors.lanes
        if limit := self.tile.limit:
            pointer = self.columns(line, step)
            return vectors.load(pointer, vectors.lanes if layout.padded else limit)
        if plan.step == 1:
            return self.words(line, step)
        first, second = (self.paired(line, each) if each < self.steps else vectors.zero() for each in (step, step + 1))
        return vectors.interleave(first, second, j % 2)

    def words(self, line: int, step: int) -> Value:
        """A vector of neighbouring columns at one step."""
        return self._load(self.columns(line, step), self.plan.column_source.layout, self.tile.columns - line)

    def _along(self, lines: Lines, line: int, step: int, layout: Layout) -> Value:
        """A vector of one line's steps along k."""
        lanes, left = self.vectors.lanes, self.steps - step
        if not layout.paired:
            return self._load(lines(line, step), layout, left)
        pair = lines(line - line % 2, step)
        low, high = (
            self.shared(pair + at, layout, 2 * left - at) if at < 2 * left else self.vectors.zero() for at in (0, lanes)
        )
        return low.shuffle(high, range(line % 2, 2 * lanes, 2))

    def _load(self, pointer: Pointer, layout: Layout, count: int) -> Value:
        vectors, plan = self.vectors, self.plan
        is_along = layout.depth_stride == 1 and layout.line_stride != 1
        is_padded = layout.padded and (plan.vector_axis == "k" or (layout.width % vectors.lanes == 0 and not is_along))
        vector = vectors.load(pointer, vectors.lanes if is_padded else min(count, vectors.lanes))
        ahead = plan.schedule.prefetch_steps * plan.step
        if ahead and is_fixed(layout.depth_stride) and pointer.offset % plan.line_elements < vectors.lanes:
            (pointer + ahead * layout.depth_stride).prefetch(level=1)
        return vector


def stores_along_columns(plan: Plan) -> bool:
    return plan.vector_axis == "k" or plan.product.is_dense(plan.product.out, plan.vector_axis)


def strips_of(vectors: Vectors, plan: Plan, tile: Tile) -> list[Strip]:
    """The tile cut into vectors that lie densely in the result. Two lines of a complex tile make one line there."""
    sides = [(plan.row_source.axis.name, tile.rows), (plan.column_source.axis.name, tile.columns)]
    (outer, lines), (inner, length) = sides if stores_along_columns(plan) else reversed(sides)
    strips = []
    for line in range(0, lines, plan.product.parts):
        for start, count in vectors.split(length):
            position: dict[str, Index] = {outer: line, inner: start}
            strips.append(Strip(position, inner, tile.limit or count))
    return strips


def arrange(vectors: Vectors, plan: Plan, tile: Tile, sums: list[list[Value]]) -> list[Value]:
    """The sums as vectors that lie as the strips do, line after line."""
    if plan.vector_axis == "k":
        return [vectors.sum_each(row[j : j + n]) for row in sums for j, n in vectors.split(tile.columns)]
    if plan.instruction.rows > 1:  # Every four lanes hold two columns of two rows.
        both = replace(vectors, lanes=2 * vectors.lanes)
        halves = both.in_every_four(0, 1), both.in_every_four(2, 3)
        pairs = [[(row[j], row[min(j + 1, len(row) - 1)]) for j in range(0, len(row), 2)] for row in sums]
        sums = [[left.shuffle(right, half) for left, right in row] for row in pairs for half in halves][: tile.rows]
    elif plan.step == 2:
        sums = [[vectors.sum_pairs(*row[j : j + 2]) for j in range(0, len(row), 2)] for row in sums]
    if stores_along_columns(plan):
        return [vector for row in sums for vector in row]
    results = []
    for j, (_, columns) in enumerate(vectors.split(tile.columns)):
        squares = [vectors.transpose([row[j] for row in sums[i : i + n]]) for i, n in vectors.split(tile.rows)]
        results += [square[column] for column in range(columns) for square in squares]
    return results
