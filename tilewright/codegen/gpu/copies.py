"""Copying an operand's tile from global to shared memory. What lies outside the operand arrives as zeros."""

from dataclasses import dataclass

from tilewright.schedules.gpu.loops import extent_of
from tilewright.schedules.gpu.product import SharedFeed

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

    def moved(self, line: Index, k: Index) -> "SharedTile":
        slow, fast = (line, k) if self.feed.layout == "k" else (k, line)
        return SharedTile(self.feed, self.start + slow * self.feed.pitch + fast)


def copy_tile(thread: Thread, threads: int, tile: SharedTile, batch: Value, first_line: Value, first_k: Value) -> None:
    """Emit this thread's share of a tile's copies. Neighbouring threads read neighbouring global memory."""
    feed, source = tile.feed, tile.feed.source
    is_along_k = (feed.layout if feed.width > 1 else source.along) == "k"
    in_a_run = (feed.depth if is_along_k else feed.lines) // feed.width

    def position(number: Index) -> tuple[Index, Index]:
        slow, fast = number // in_a_run, number % in_a_run * feed.width
        return (slow, fast) if is_along_k else (fast, slow)

    own_line, own_k = position(thread.number)
    with thread.fn.when(feed.copies >= threads or thread.number < feed.copies):
        for more_lines, more_k in map(position, range(0, feed.copies, threads)):
            line = first_line + own_line + more_lines
            k = first_k + own_k + more_k
            place = (
                thread.unravel(batch, source.batch) | thread.unravel(line, source.line) | thread.unravel(k, source.k)
            )
            pointer, inside = thread.locate(source.element, place)
            inside = both(inside, extent_of(source.line) % feed.lines == 0 or line < extent_of(source.line))
            inside = both(inside, k < extent_of(source.k))
            assert isinstance(inside, Value)
            destination = tile.moved(own_line, own_k).moved(more_lines, more_k).start
            if feed.is_asynchronous:
                # No byte is read when none is asked for, but the address is kept valid all the same.
                safe = inside.select(pointer.address, thread.pointer(source.element.operand).address)
                thread.copy(destination, Pointer(safe, pointer.element), feed.width * feed.size, inside)
            else:
                destination.store(thread.read(pointer, feed.width, inside), aligned=True)
