"""Feeds: how each block of `a` or `b` reaches the microkernel, and how the next one is prepared meanwhile."""

from dataclasses import dataclass

from tilewright.schedules.contraction.lookahead import lookahead
from tilewright.schedules.contraction.plan import PanelSource, Plan

from ..builder import Span
from ..values import I64, Index, Pointer, Value, choose, minimum
from ..vectors import Vectors
from .panels import Panels, copy_step, pack
from .structured import pack_source

COPY_DISTANCE = 3
"""How many pauses before it is packed a row is prefetched."""


@dataclass(frozen=True)
class Block:
    lines: Span
    depth: Span


@dataclass(frozen=True)
class Turn:
    """A block's place in the sequence of blocks."""

    block: Block
    following: Block
    is_first: Value | bool
    is_last: Value | bool
    ready: Span
    """The part of the block's depth that is there to be packed. A solve has yet to produce the rest."""


class Feed:
    """Reads each block where it lies, or packs it into `buffer` first. It may prefetch the next block."""

    def __init__(self, vectors: Vectors, plan: Plan, source: PanelSource, buffer: Pointer | None) -> None:
        self.vectors, self.plan, self.source, self.buffer = vectors, plan, source, buffer
        self.fn = vectors.fn
        self.progress = self.fn.local(I64, 1)
        """The first piece of the next block that is still to be done."""

    def begin(self, home: Panels, turn: Turn) -> Panels:
        """Get a block of `home` ready, and say where the microkernel finds it."""
        self.home, self.following = home, turn.following
        if self.source.prefetch:
            self.progress.store(choose(turn.is_last, lookahead(self.plan, self.source).pieces, 0))
        if not self.source.packs_blocks:
            return home
        packed = self._packed(turn.block, 0)
        self.pack(home, packed, turn.block.lines, turn.ready)
        return packed

    def pack(self, home: Panels, packed: Panels, lines: Span, depth: Span) -> None:
        pack_source(self.vectors, self.plan, self.source, home, packed, lines, depth)

    def pause(self, pieces: Index) -> None:
        """Do one pause's share of the work on the next block."""
        ahead, done = lookahead(self.plan, self.source, self.home.layout), self.progress.load()
        stop = done + pieces
        origin = self.home.at(self.following.lines.start, self.following.depth.start)
        with self.fn.when(done < ahead.pieces):
            for piece in self.fn.loop(done, stop):
                run = origin + piece // ahead.run_pieces * ahead.run_stride
                self._prefetch(run + piece % ahead.run_pieces * ahead.piece_length, level=2)
            self.progress.store(stop)

    def _packed(self, block: Block, half: Index) -> Panels:
        assert self.buffer is not None
        layout = self.source.layout
        return Panels(self.buffer + half * layout.batch_stride, layout, block.lines.start, block.depth.start)

    def _prefetch(self, piece: Pointer, level: int) -> None:
        length = lookahead(self.plan, self.source).piece_length
        # A piece of the caller's array may straddle one more cache line.
        last = [] if self.source.packing == "once" else [length - 1]
        for offset in (*range(0, length, self.plan.line_elements), *last):
            (piece + offset).prefetch(level)


class AheadFeed(Feed):
    """Packs the next block into one half of the buffer, row by row, while the other half is read."""

    def __init__(self, vectors: Vectors, plan: Plan, source: PanelSource, buffer: Pointer | None) -> None:
        super().__init__(vectors, plan, source, buffer)
        self.half = self.fn.local(I64, 1)
        self.half.store(0)
        self.progress.store(0)

    def begin(self, home: Panels, turn: Turn) -> Panels:
        self.home, self.following = home, turn.following
        half, depth = self.half.load(), turn.block.depth
        packed = self._packed(turn.block, half)
        undone = Span(choose(turn.is_first, depth.start, self.progress.load()), depth.stop, depth.extent)
        pack(self.vectors, home, packed, turn.block.lines, undone)
        self.half.store(1 - half)
        self.next = self._packed(turn.following, 1 - half)
        self.progress.store(choose(turn.is_last, turn.following.depth.stop, turn.following.depth.start))
        return packed

    def pause(self, pieces: Index) -> None:
        lines, depth = self.following.lines, self.following.depth
        rows, done = pieces, self.progress.load()
        with self.fn.when(done < depth.stop):
            stop = done + 1 if rows == 1 else minimum(done + rows, depth.stop)
            for row in [done] if rows == 1 else self.fn.loop(done, stop):
                self._prefetch(self.home.at(lines.start, row + COPY_DISTANCE * rows), level=1)
                copy_step(self.vectors, self.home, self.next, lines, row)
            self.progress.store(stop)
