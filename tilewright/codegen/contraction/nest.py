"""One thread's loop nest: batches, then blocks in the schedule's order, then tiles."""

from collections.abc import Iterator, Mapping

from tilewright.schedules.contraction.lookahead import stretch
from tilewright.schedules.contraction.plan import Axis, PanelSource, Plan

from ..builder import Span
from ..values import Index, Pointer, Value, both, choose, minimum
from ..vectors import Vectors
from .epilogue import View
from .feeds import AheadFeed, Block, Feed, Turn
from .microkernel import Tile, microkernel
from .panels import Panel, Panels, window
from .tile_kernel import TileKernel


def share(axis: Axis, part: Index, parts: int) -> Span:
    """One of `parts` even shares of an axis, in whole tiles."""
    if parts == 1:
        return Span.whole(axis.extent)
    start, stop = ((index * axis.tiles) // parts * axis.tile for index in (part, part + 1))
    return Span(start, minimum(stop, axis.extent), axis.extent)


class ThreadNest:
    def __init__(
        self, vectors: Vectors, plan: Plan, buffers: Mapping[str, Pointer], shares: Mapping[str, Span]
    ) -> None:
        """`buffers` says where this thread finds, or puts, each packed operand."""
        self.vectors, self.plan, self.buffers, self.shares = vectors, plan, buffers, shares
        self.fn = vectors.fn
        self.feeds = [
            (AheadFeed if source.packing == "ahead" else Feed)(vectors, plan, source, buffers.get(source.name))
            for source in (plan.row_source, plan.column_source)
        ]
        self.homes: dict[str, Panels] = {}
        self.panels: dict[str, Panels] = {}
        self.tile_kernel = TileKernel(vectors, plan) if plan.instruction.on_tiles else None

    def emit(self, operands: Mapping[str, View]) -> None:
        for batch in self.fn.loop(self.shares["batch"].start, self.shares["batch"].stop):
            views = {name: view.at(batch=batch) for name, view in operands.items()}
            for source in self.plan.sources:
                start = views[source.name].origin
                if source.packing == "once":
                    start = self.buffers[source.name] + batch % source.batches * source.home.batch_stride
                self.homes[source.name] = Panels(start, source.home, is_subdivided=source.home.width > source.axis.tile)
            self._blocks(0, self.shares, views)
        if self.tile_kernel:
            self.tile_kernel.close()

    def _blocks(self, level: int, block: Mapping[str, Span], views: Mapping[str, View]) -> None:
        for feed in self.feeds:
            if self.plan.level(feed.source) == level:
                name = feed.source.name
                self.panels[name] = feed.begin(self.homes[name], self._turn(feed.source, block))
        if level == len(self.plan.loops):
            self._tiles(block, views)
            return
        axis = self.plan.loops[level]
        for start in self.fn.loop(self.shares[axis.name].start, self.shares[axis.name].stop, axis.block):
            self._blocks(level + 1, {**block, axis.name: self._block_at(axis, start)}, views)

    def _block_at(self, axis: Axis, start: Index) -> Span:
        return Span(start, minimum(start + axis.block, self.shares[axis.name].stop), axis.extent)

    def _turn(self, source: PanelSource, block: Mapping[str, Span]) -> Turn:
        """The loops around a source's blocks advance like an odometer, which tells the following block."""
        following = dict(block)
        is_first: Value | bool = True
        is_last: Value | bool = True
        for axis in reversed(self.plan.loops[: self.plan.level(source)]) if source.looks_ahead else ():
            span, whole = block[axis.name], self.shares[axis.name]
            wraps = span.stop >= whole.stop
            start = choose(is_last, choose(wraps, whole.start, span.stop), span.start)
            following[axis.name] = self._block_at(axis, start)
            is_first, is_last = both(is_first, span.start <= whole.start), both(is_last, wraps)
        this, next_ = (Block(spans[source.axis.name], spans["k"]) for spans in (block, following))
        return Turn(this, next_, is_first, is_last)

    def _tiles(self, block: Mapping[str, Span], views: Mapping[str, View]) -> None:
        plan, depth = self.plan, block["k"]
        inner = plan.axes[plan.schedule.sweep]
        outer = plan.n if inner is plan.m else plan.m
        rows, columns = plan.row_source, plan.column_source
        for outer_start, outer_size in self.fn.tiles(block[outer.name], outer.tile):
            for inner_start, inner_size in self.fn.tiles(block[inner.name], inner.tile):
                start = {outer.name: outer_start, inner.name: inner_start}
                size = {outer.name: outer_size, inner.name: inner_size}
                tile = Tile(
                    rows=size[rows.axis.name],
                    columns=size[columns.axis.name],
                    row_panel=self._panel(rows, start[rows.axis.name], size[rows.axis.name], depth),
                    column_panel=self._panel(columns, start[columns.axis.name], size[columns.axis.name], depth),
                    depth=depth,
                    stretches=self._stretches,
                    views={name: view.at(**start) for name, view in views.items() if name not in ("a", "b")},
                    continues=plan.product.accumulates or (plan.k.blocks > 1 and depth.start > self.shares["k"].start),
                    completes=plan.k.threads == 1 and depth.stop >= depth.extent,
                )
                if self.tile_kernel:
                    self.tile_kernel(tile)
                else:
                    microkernel(self.vectors, plan, tile)

    def _panel(self, source: PanelSource, line: Index, count: int, depth: Span) -> Panel:
        if source is self.plan.a and self.plan.product.is_scattered:
            return window(self.homes[source.name].origin, source.access, line, count, source.axis.tile)
        return self.panels[source.name].panel(line, depth.start)

    def _stretches(self, depth: Span, sums: list[Value]) -> Iterator[Span]:
        steps = stretch(self.plan)
        if steps is None:
            yield depth
            return
        for start in self.fn.loop(depth.start, depth.stop, steps, carry=sums):
            for feed in self.feeds:
                if feed.source.looks_ahead:
                    feed.pause(steps)
            yield Span(start, minimum(start + steps, depth.stop), depth.extent)
