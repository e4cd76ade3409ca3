"""One thread's loop nest: batches, then blocks in the schedule's order, then tiles."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.schedules.contraction.plan import Axis, PanelSource, Plan, stored_layout

from ..builder import Function, Span
from ..values import I64, Index, Pointer, Value, both, choose, minimum
from ..vectors import Vectors
from .edges import OpenTiles, cuts_along
from .epilogue import View
from .feeds import AheadFeed, Block, Feed, Turn
from .microkernel import Tile, microkernel
from .outliers import Outliers, microkernel_with_outliers
from .pace import Pace
from .panels import Panel, Panels, window
from .scaling import update_tile
from .substitution import solve_tile
from .tile_kernel import TileKernel
from .triangle import Pass, blocks_in_order, following_block, narrowed, ordered_pass, solved_depth


def share(axis: Axis, part: Index, parts: int) -> Span:
    """One of `parts` even shares of an axis, in whole tiles."""
    if parts == 1:
        return Span.whole(axis.extent)
    start, stop = ((index * axis.tiles) // parts * axis.tile for index in (part, part + 1))
    return Span(start, minimum(stop, axis.extent), axis.extent)


def thread_share(fn: Function, axis: Axis, part: Index) -> Span:
    """One thread's share of an axis. Those of a triangle have equal areas, and are read from a table."""
    if not axis.bounds:
        return share(axis, part, axis.threads)
    places = [min(bound * axis.tile, axis.extent) for bound in axis.bounds]
    table = fn.module.constant(f"tilewright_shares_{axis.name}", struct.pack(f"<{len(places)}q", *places))
    own = Pointer(fn.value(table), I64) + part
    return Span(own.load(), (own + 1).load(), axis.extent)


def stored_panels(source: PanelSource, view: View) -> Panels:
    """An operand where the caller holds it, with the strides of this call."""
    return Panels(view.origin, stored_layout(view.access, source.axis.name, source.stored.width))


class ThreadNest:
    def __init__(
        self, vectors: Vectors, plan: Plan, buffers: Mapping[str, Pointer], shares: Mapping[str, Span]
    ) -> None:
        """`buffers` says where this thread finds, or puts, each packed operand."""
        self.vectors, self.plan, self.buffers, self.fn = vectors, plan, buffers, vectors.fn
        self.shares = narrowed(plan, narrowed(plan, shares, by="m"), by="n")
        self.pace = Pace(plan, self.shares)
        self.feeds = [self._feed(source) for source in (plan.row_source, plan.column_source)]
        self.homes: dict[str, Panels] = {}
        self.panels: dict[str, Panels] = {}
        self.outliers: Outliers | None = None
        self.tile_kernel = TileKernel(vectors, plan) if plan.instruction.on_tiles else None
        self.open_tiles = OpenTiles(vectors, plan, self._compute) if plan.grids else None

    def emit(self, operands: Mapping[str, View]) -> None:
        self.windows = operands[self.plan.a.name].access
        for batch in self.fn.loop(self.shares["batch"].start, self.shares["batch"].stop):
            views = {name: view.at(batch=batch) for name, view in operands.items()}
            for source in self.plan.sources:
                self.homes[source.name] = self._home(source, views[source.name], batch)
            if self.plan.instruction.short_sums:
                self.outliers = Outliers.of(self.plan, self.buffers["b"], batch, views["a"])
            self._blocks(0, self.shares, views)
        if self.tile_kernel:
            self.tile_kernel.close()

    def _feed(self, source: PanelSource) -> Feed:
        kind = AheadFeed if source.packing == "ahead" else Feed
        return kind(self.vectors, self.plan, source, self.buffers.get(source.name))

    def _home(self, source: PanelSource, view: View, batch: Index) -> Panels:
        if source.packing != "once":
            return stored_panels(source, view)
        start = self.buffers[source.name] + batch % source.batches * source.home.batch_stride
        return Panels(start, source.home, is_subdivided=source.home.width > source.axis.tile)

    def _blocks(self, level: int, block: Mapping[str, Span], views: Mapping[str, View]) -> None:
        for feed in self.feeds:
            if self.plan.level(feed.source) == level:
                name = feed.source.name
                self.panels[name] = feed.begin(self.homes[name], self._turn(feed.source, block))
        if level == len(self.plan.loops):
            self._tiles(block, views)
            return
        axis = self.plan.loops[level]
        for start in blocks_in_order(self.fn, self.plan, axis, block[axis.name], self.pace.blocks[axis.name]):
            inner = {**block, axis.name: self._block_at(axis, start, block[axis.name])}
            self._blocks(level + 1, narrowed(self.plan, inner, by=axis.name), views)

    def _turn(self, source: PanelSource, block: Mapping[str, Span]) -> Turn:
        """The loops around a source's blocks advance like an odometer, which tells the following block.

        In a triangle that is only a guess, which is good enough to prefetch by.
        """
        following = dict(block)
        is_first: Value | bool = True
        is_last: Value | bool = True
        if source.looks_ahead:
            for axis in reversed(self.plan.loops[: self.plan.level(source)]):
                span, whole = block[axis.name], self.shares[axis.name]
                wraps, next_start = following_block(self.plan, axis, span, whole)
                start = choose(is_last, next_start, span.start)
                following[axis.name] = self._block_at(axis, start, whole)
                is_first, is_last = both(is_first, span.start <= whole.start), both(is_last, wraps)
        this, next_ = (Block(spans[source.axis.name], spans["k"]) for spans in (block, following))
        is_solution = self.plan.product.solves and not source.access.structure
        return Turn(this, next_, is_first, is_last, solved_depth(self.plan, block) if is_solution else this.depth)

    def _tiles(self, block: Mapping[str, Span], views: Mapping[str, View]) -> None:
        plan = self.plan
        inner = plan.axes[plan.schedule.sweep]
        outer = plan.n if inner is plan.m else plan.m
        rows, columns = plan.row_source, plan.column_source
        for outer_cut in cuts_along(self.fn, plan, outer, block[outer.name]):
            across = block[inner.name]
            if plan.product.out.structure:
                line = Span(outer_cut.start, outer_cut.start + outer_cut.size, outer.extent)
                across = narrowed(plan, {**block, outer.name: line}, by=outer.name)[inner.name]
            for inner_cut in cuts_along(self.fn, plan, inner, across):
                cuts = {outer.name: outer_cut, inner.name: inner_cut}
                start = {name: cut.start for name, cut in cuts.items()}
                size = {name: cut.size for name, cut in cuts.items()}
                work = self._pass(block["k"], start, size)
                depth = work.depth
                tile = Tile(
                    rows=size[rows.axis.name],
                    columns=size[columns.axis.name],
                    start=start,
                    sizes=size,
                    row_panel=self._panel(rows, start[rows.axis.name], size[rows.axis.name], depth),
                    column_panel=self._panel(columns, start[columns.axis.name], size[columns.axis.name], depth),
                    depth=depth,
                    stretches=self._stretches,
                    views={name: view.at(**start) for name, view in views.items() if name not in ("a", "b")},
                    continues=work.continues,
                    completes=work.completes,
                    unroll=plan.schedule.unroll,
                    limit=cuts[columns.axis.name].actual,
                )
                if self.open_tiles:
                    self.open_tiles(tile, cuts[rows.axis.name].actual)
                else:
                    self._compute(tile)

    def _block_at(self, axis: Axis, start: Index, within: Span) -> Span:
        return Span(start, minimum(start + self.pace.blocks[axis.name], within.stop), within.extent)

    def _pass(self, depth: Span, start: Mapping[str, Index], size: Mapping[str, int]) -> Pass:
        plan = self.plan
        if side := plan.product.ordered_axis:
            return ordered_pass(plan, depth, start[side], size[side])
        continues = plan.product.accumulates or (plan.k.blocks > 1 and depth.start > self.shares["k"].start)
        return Pass(depth, continues, completes=plan.k.threads == 1 and depth.stop >= depth.extent)

    def _compute(self, tile: Tile) -> None:
        product = self.plan.product
        if self.tile_kernel:
            self.tile_kernel(tile)
        elif self.outliers:
            microkernel_with_outliers(self.vectors, self.plan, tile, self.outliers)
        elif product.update:
            (solve_tile if product.solves else update_tile)(self.vectors, self.plan, tile)
        else:
            microkernel(self.vectors, self.plan, tile)

    def _panel(self, source: PanelSource, line: Index, count: int, depth: Span) -> Panel:
        if source is self.plan.a and self.plan.product.is_scattered:
            return window(self.homes[source.name].origin, self.windows, line, count, source.axis.tile)
        panels = self.panels[source.name]
        if count < source.axis.tile and source.packs_blocks and isinstance(self.shares[source.axis.name].extent, Value):
            panels = replace(panels, is_subdivided=True)  # The edge of a packed panel takes several tiles.
        return panels.panel(line, depth.start, is_opaque=bool(self.plan.grids))

    def _stretches(self, depth: Span, sums: list[Value]) -> Iterator[Span]:
        steps = self.pace.stretch
        if steps is None:
            yield depth
            return
        for start in self.fn.loop(depth.start, depth.stop, steps, carry=sums):
            for feed in self.feeds:
                if feed.source.looks_ahead:
                    feed.pause(self.pace.pieces[feed.source.name])
            yield Span(start, minimum(start + steps, depth.stop), depth.extent)
