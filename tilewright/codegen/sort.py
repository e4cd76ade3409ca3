"""The generator of a sort. A row is sorted in one of three ways, by its length and by how much of it is wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llvmlite import ir

from tilewright.ir.dtypes import INT64
from tilewright.ir.sizes import at_most
from tilewright.schedules.sort import SortPlan

from .builder import Function, Span
from .kernel import Frame, Phases
from .values import I32, I64, Index, Pointer, Value, both, element_type, even_share, minimum, negated
from .vectors import Vectors

_FEW = 128
"""The most keys that are picked from a row by insertion. They must also be a small share of it."""
_SHARE = 16
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def sort_phases(plan: SortPlan) -> Phases:
    return [(partial(_sort, plan), plan.threads)]


@dataclass(frozen=True)
class _Row:
    vectors: Vectors
    keys: Pointer
    length: Index
    out: Pointer
    count: Index
    scratch: Pointer

    @property
    def fn(self) -> Function:
        return self.vectors.fn


def _sort(plan: SortPlan, frame: Frame, thread: Index) -> None:
    sort, fn = plan.sort, frame.fn
    vectors = Vectors(fn, element_type(sort.dtype), plan.lanes)
    length, stride = frame.size(sort.length), frame.size(sort.count)
    count, scratch = minimum(stride, length), frame.scratch + thread * frame.size(plan.thread_bytes)
    is_short = at_most(sort.length, plan.schedule.short) or length <= plan.schedule.short
    wants_few = sort.count != sort.length and both(count <= _FEW, count * _SHARE <= length)
    ways: dict[Callable[[_Row], None], Value | bool] = {
        _rank_by_counting: is_short,
        _pick_by_insertion: both(negated(is_short), wants_few),
        _sort_by_digits: both(negated(is_short), negated(wants_few)),
    }
    for way, applies in ways.items():
        if applies is not False:
            with fn.when(applies):
                for row in fn.loop(*even_share(frame.size(sort.rows), thread, frame.size(plan.threads))):
                    keys, out = frame.pointer("keys", sort.dtype), frame.pointer("out", INT64)
                    way(_Row(vectors, keys + row * length, length, out + row * stride, count, scratch))
                    if not at_most(sort.count, sort.length):
                        for place in fn.loop(count, stride):
                            (out + row * stride + place).store(-1)


def _rank_by_counting(row: _Row) -> None:
    """A key's rank is the number of keys that go before it. A vector of keys is ranked at a time, with no branch."""
    fn, vectors = row.fn, row.vectors
    ranks = fn.local(I32, vectors.lanes)
    for start, used in fn.masked_tiles(Span.whole(row.length), vectors.lanes):
        own, places = vectors.load(row.keys + start, used), vectors.counting(start)
        before = [fn.zeros(I32, vectors.lanes)]
        for place in fn.loop(0, row.length, carry=before):
            other, is_earlier = vectors.broadcast(row.keys + place), vectors.counting(place, 0) < places
            goes_before = (other < own) | (other.equals(own) & is_earlier)
            before[0] += goes_before.each("zext", I32)
        ranks.store(before[0])
        for lane in fn.loop(0, used):
            rank = (ranks + lane).load().convert("zext", I64)
            with fn.when(rank < row.count):
                (row.out + rank).store(start + lane)


def _pick_by_insertion(row: _Row) -> None:
    """The least keys so far are kept in order. Most vectors of keys have none below the last of those."""
    fn, vectors = row.fn, row.vectors
    least = row.scratch.to(vectors.element)
    bar = least + (row.count - 1)

    def insert(place: Index, last: Index) -> None:
        """Larger keys move up by one, over the key at `last`."""
        key, gap = (row.keys + place).load(), fn.local(I64, 1)
        gap.store(last)
        with fn.forever() as moving:
            here = gap.load()
            moving.leave_if(here.equals(0))
            moving.leave_if((least + (here - 1)).load() <= key)
            for array in (least, row.out):
                (array + here).store((array + (here - 1)).load())
            gap.store(here - 1)
        (least + gap.load()).store(key)
        (row.out + gap.load()).store(place)

    for place in fn.loop(0, row.count):
        insert(place, place)
    for offset, used in fn.masked_tiles(Span.whole(row.length - row.count), vectors.lanes):
        start = row.count + offset
        are_below = vectors.load(row.keys + start, used) < vectors.broadcast(bar)
        with fn.when(~are_below.convert("bitcast", ir.IntType(vectors.lanes)).equals(0)):
            for place in fn.loop(start, start + used):
                with fn.when((row.keys + place).load() < bar.load()):
                    insert(place, row.count - 1)


def _sort_by_digits(row: _Row) -> None:
    """A radix sort from the lowest digit up, between the two copies in the scratch.

    A digit in which all keys agree is skipped, as the high digits of small integers are.
    """
    fn, element, length = row.fn, row.vectors.element, row.length
    keys = row.scratch.to(element)
    places, starts = (keys + 2 * length).to(I32), fn.local(I64, _DIGITS)
    sign = -1 << element.width - 1
    first = row.keys.load()
    differing = [first.like(0)]
    for place in fn.loop(0, length, carry=differing):
        key = (row.keys + place).load()
        differing[0] |= key ^ first
        (keys + place).store(key ^ sign)  # With this bit flipped, signed keys are in the order of their digits.
        (places + place).store(fn.index(place).convert("trunc", I32))

    def digit_of(key: Value, shift: Index) -> Value:
        return (key.convert("zext", I64) >> shift) & (_DIGITS - 1)

    current = [fn.index(0)]
    for shift in fn.loop(0, element.width, _DIGIT_BITS, current):
        with fn.when(digit_of(differing[0], shift) > 0, current):
            source, destination = current[0], length - current[0]
            for digit in fn.loop(0, _DIGITS):
                (starts + digit).store(0)
            for place in fn.loop(0, length):
                _post_increment(starts + digit_of((keys + source + place).load(), shift))
            total = [fn.index(0)]
            for digit in fn.loop(0, _DIGITS, carry=total):
                count = (starts + digit).load()
                (starts + digit).store(total[0])
                total[0] += count
            for place in fn.loop(0, length):
                key = (keys + source + place).load()
                moved = destination + _post_increment(starts + digit_of(key, shift))
                (keys + moved).store(key)
                (places + moved).store((places + source + place).load())
            current[0] = destination
    for rank in fn.loop(0, row.count):
        (row.out + rank).store((places + current[0] + rank).load().convert("zext", I64))


def _post_increment(counter: Pointer) -> Value:
    before = counter.load()
    counter.store(before + 1)
    return before
