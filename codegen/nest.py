"""One thread's loop nest: batches, then blocks in the schedule's order, then tiles."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..schedules.plan import Axis, Plan, Source
from .builder import Function, Span
from .epilogue import View
from .microkernel import Stream, Tile, microkernel
from .panels import Panels, pack
from .values import I64, Index, Pointer, choose, minimum
from .vectors import Vectors


def share(axis: Axis, part: Index, parts: int) -> Span:
    """One of `parts` even shares of an axis, in whole tiles."""
    if parts == 1:
        return Span.whole(axis.extent)
    start, stop = ((index * axis.tiles) // parts * axis.tile for index in (part, part + 1))
    return Span(start, minimum(stop, axis.extent), axis.extent)


@dataclass
class _Feed:
    """The state of one source within the nest."""

    source: Source
    tiles_done: Pointer
    """Counts the tiles computed from the current block."""
    panels: Panels = field(init=False)
    next_block: Pointer = field(init=False)


class Nest:
    def __init__(
        self,
        vectors: Vectors,
        plan: Plan,
        views: Mapping[str, View],
        buffers: Mapping[str, Pointer],
        shares: Mapping[str, Span],
    ) -> None:
        """`buffers` says where this thread finds, or puts, each packed operand."""
        self.vectors, self.plan, self.buffers, self.shares = vectors, plan, buffers, shares
        self.fn: Function = vectors.fn
        self.operands = self.views = views
        self.feeds = [_Feed(source, self.fn.local(I64, 1)) for source in (plan.row_source, plan.column_source)]

    def emit(self) -> None:
        for batch in self.fn.loop(self.shares["batch"].start, self.shares["batch"].stop):
            self.batch = batch
            self.views = {name: view.at(batch=batch) for name, view in self.operands.items()}
            self._blocks(0, self.shares)

    def _blocks(self, level: int, block: Mapping[str, Span]) -> None:
        for feed in self.feeds:
            if self.plan.level(feed.source) == level:
                self._begin_block(feed, block)
        if level == len(self.plan.loops):
            self._tiles(block)
            return
        axis = self.plan.loops[level]
        whole = self.shares[axis.name]
        for start in self.fn.loop(whole.start, whole.stop, axis.block):
            span = Span(start, minimum(start + axis.block, whole.stop), axis.extent)
            self._blocks(level + 1, {**block, axis.name: span})

    def _begin_block(self, feed: _Feed, block: Mapping[str, Span]) -> None:
        source, name = feed.source, feed.source.access.name
        lines, depth = block[source.axis.name], block["k"]
        if source.packing == "once":
            whole = Panels(self.buffers[name] + self.batch * source.layout.batch_stride, source.layout)
        else:
            whole = Panels(self.views[name].origin, source.stored)
        feed.panels = whole
        if source.packing == "block":
            feed.panels = Panels(self.buffers[name], source.layout, lines.start, depth.start)
            pack(self.vectors, whole, feed.panels, lines, depth)
        if source.prefetch:
            following = self._following(source, block)
            feed.next_block = whole.at(following[source.axis.name], following["k"])
            feed.tiles_done.store(0)

    def _following(self, source: Source, block: Mapping[str, Span]) -> dict[str, Index]:
        """Where the source's next block starts: the loops around it advance like an odometer."""
        starts = {name: span.start for name, span in block.items()}
        carries = True
        for axis in reversed(self.plan.loops[: self.plan.level(source)]):
            span, whole = block[axis.name], self.shares[axis.name]
            wraps = span.stop >= whole.stop
            starts[axis.name] = choose(carries, choose(wraps, whole.start, span.stop), span.start)
            carries = wraps if carries is True else carries & wraps
        return starts

    def _tiles(self, block: Mapping[str, Span]) -> None:
        plan, depth = self.plan, block["k"]
        inner = plan.axes[plan.schedule.sweep]
        outer = plan.n if inner is plan.m else plan.m
        continues = plan.k.blocks > 1 and depth.start > self.shares["k"].start
        completes = plan.k.threads == 1 and depth.stop >= depth.extent
        for outer_start, outer_size in self.fn.tiles(block[outer.name], outer.tile):
            for inner_start, inner_size in self.fn.tiles(block[inner.name], inner.tile):
                start = {outer.name: outer_start, inner.name: inner_start}
                size = {outer.name: outer_size, inner.name: inner_size}
                rows, columns = (size[feed.source.axis.name] for feed in self.feeds)
                row_panel, column_panel = (
                    feed.panels.at(start[feed.source.axis.name], depth.start) for feed in self.feeds
                )
                streams = [s for feed in self.feeds if feed.source.prefetch for s in self._prefetches(feed)]
                views = {name: view.at(**start) for name, view in self.views.items()}
                tile = Tile(rows, columns, row_panel, column_panel, depth, streams, views, continues, completes)
                microkernel(self.vectors, plan, tile)

    def _prefetches(self, feed: _Feed) -> Iterator[Stream]:
        """This tile's part of the source's next block."""
        ahead = self.plan.lookahead(feed.source)
        slots = ahead.runs * ahead.run_lines
        first: Index = 0
        if ahead.per_tile < slots:
            done = feed.tiles_done.load()
            feed.tiles_done.store(done + 1)
            first = minimum(done * ahead.per_tile, slots - ahead.per_tile)
        for slot in (first + index for index in range(ahead.per_tile)):
            run, line = slot // ahead.run_lines, slot % ahead.run_lines
            start = feed.next_block + (run * ahead.run_stride + line * self.plan.line_elements)
            yield Stream(start, ahead.layout.depth_stride)
