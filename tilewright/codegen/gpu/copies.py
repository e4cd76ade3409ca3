"""Copying an operand's tile from global to shared memory. What lies outside the operand arrives as zeros."""

from dataclasses import dataclass, replace

from tilewright.schedules.gpu.loops import extent_of
from tilewright.schedules.gpu.operands import SharedFeed

from ..values import Index, Pointer, Value, both, element_type
from .thread import Thread


@dataclass(frozen=True)
class SharedTile:
    """One operand's tile in shared memory, for one stage of the pipeline."""

    feed: SharedFeed
    start: Pointer

    @staticmethod
    def of(feed: SharedFeed, memory: Pointer) -> "SharedTile":
        return SharedTile(feed, memory.to(element_type(feed.source.element.dtype)))

    @property
    def turned(self) -> "SharedTile":
        """The same memory, with its lines taken as k and its k as lines."""
        feed = self.feed
        layout = "line" if feed.layout == "k" else "k"
        return SharedTile(replace(feed, layout=layout, lines=feed.depth, depth=feed.lines), self.start)

    def moved(self, line: Index, k: Index) -> "SharedTile":
        slow, fast = (line, k) if self.feed.layout == "k" else (k, line)
        return SharedTile(self.feed, self.start + slow * self.feed.pitch + fast)


def copy_tile(
    thread: Thread, threads: int, tile: SharedTile, batch: Value, first: tuple[Value, Value], lines: Value | None = None
) -> None:
    """Emit this thread's share of a tile's copies. Neighbouring threads read neighbouring global memory.

    `first` is the tile's first line and k. If a number of `lines` is given, the operand is taken to end there.
    """
    feed, source = tile.feed, tile.feed.source
    is_along_k = (feed.layout if feed.width > 1 else source.along) == "k"
    in_a_run = (feed.depth if is_along_k else feed.lines) // feed.width
    is_regular = threads % in_a_run == 0 or in_a_run % threads == 0

    def position(number: Index) -> tuple[Index, Index]:
        slow, fast = number // in_a_run, number % in_a_run * feed.width
        return (slow, fast) if is_along_k else (fast, slow)

    def copy(own: Value, more: int) -> None:
        """Make copy number `own + more`. The constant part folds into the addresses."""
        (own_line, own_k), (more_lines, more_k) = position(own), position(more)
        line, k = first[0] + own_line + more_lines, first[1] + own_k + more_k
        place = thread.unravel(batch, source.batch) | thread.unravel(line, source.line) | thread.unravel(k, source.k)
        pointer, inside = thread.locate(source.element, place)
        if lines or extent_of(source.line) % feed.lines:
            inside = both(inside, line < (lines or extent_of(source.line)))
        inside = both(inside, k < extent_of(source.k))
        assert isinstance(inside, Value)
        destination = tile.moved(own_line, own_k).moved(more_lines, more_k).start
        if feed.is_asynchronous:
            # No byte is read when none is asked for, but the address is kept valid all the same.
            safe = inside.select(pointer.address, thread.pointer(source.element.operand).address)
            thread.copy(destination, Pointer(safe, pointer.element), feed.width * feed.size, inside)
        else:
            destination.store(thread.read(pointer, feed.width, inside), aligned=True)

    if is_regular and feed.copies <= feed.written_out * threads:
        for more in range(0, feed.copies, threads):
            with thread.fn.when(more + threads <= feed.copies or thread.number < feed.copies - more):
                copy(thread.number, more)
    else:
        for number in thread.fn.loop(thread.number, feed.copies, threads):
            copy(thread.fn.index(number), 0)
