"""Attention as one kernel: a warp's scores become weights in its registers, and go straight into the second product.

A lane holds two of every 16 rows, and shares each with three other lanes. Lists of sums are flat, so that loops can
carry them: four for each fragment, with the fragments of 16 rows side by side.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from tilewright.ir.dtypes import F16, F32
from tilewright.ir.expr import axis
from tilewright.schedules.gpu.fused_attention import AttentionStep
from tilewright.schedules.gpu.operands import dense_run
from tilewright.targets.gpus import TENSOR_DEPTH

from ..values import Index, Value
from .copies import SharedTile, copy_tile
from .fragments import FLOAT, Terms, halves_of, load_terms, multiply_terms, split, zero_sums
from .thread import Thread

_LOG2_E = math.log2(math.e)
_F16_SCALE = 2**14
"""Weights are at most 1, and the small ones would be subnormal in f16. Dividing by their total cancels this factor."""


class _Running:
    """What a lane keeps for its rows from one tile of keys to the next, as views of one list that a loop can carry."""

    def __init__(self, values: list[Value], rows: int) -> None:
        self.peaks, self.totals, self.results = values[:rows], values[rows : 2 * rows], values[2 * rows :]


def run_attention(thread: Thread, step: AttentionStep) -> None:
    schedule, fn, warp = step.schedule, thread.fn, _Warp(thread, step)
    ahead, zero = schedule.stages - 1, thread.index(0)
    seen = warp.keys_seen_by(warp.first_row + (schedule.block_queries - 1))
    all_trips = (seen + (schedule.block_keys - 1)) // schedule.block_keys
    own_trips = (all_trips + (schedule.split_keys - 1)) // schedule.split_keys
    first_trip = warp.share * own_trips
    trips = own_trips.intrinsic("smin", all_trips - first_trip)

    def tiles(trip: Index) -> tuple[SharedTile, SharedTile]:
        memory = thread.shared() + step.q.nbytes + trip % schedule.stages * (step.k.nbytes + step.v.nbytes)
        return SharedTile.of(step.k, memory), SharedTile.of(step.v, memory + step.k.nbytes)

    def first_key(trip: Index) -> Value:
        return (first_trip + trip) * schedule.block_keys

    def fetch(trip: Index) -> None:
        """Begin a trip's copies. Even a trip past the end closes a group, because `wait` counts groups."""
        with fn.when(trips > trip):
            for tile, left in zip(tiles(trip), (zero, warp.first_column), strict=True):
                copy_tile(thread, step.threads, tile, warp.batch, (first_key(trip), left), seen)
        thread.end_group()

    queries = SharedTile.of(step.q, thread.shared())
    copy_tile(thread, step.threads, queries, warp.batch, (warp.first_row, zero))
    for early in range(ahead):
        fetch(early)
    rows = len(warp.rows)
    carried = [fn.value(FLOAT(x)) for x in [-math.inf] * rows + [0] * (rows + rows * step.columns // 4)]
    for trip in fn.loop(zero, trips, carry=carried):
        thread.wait(ahead - 1)
        thread.barrier()  # Everyone's copies for this trip have arrived, and everyone has left the last trip's tiles.
        fetch(trip + ahead)
        (keys, values), running = tiles(trip), _Running(carried, rows)
        scores = warp.score(queries.moved(warp.top, 0), keys)
        warp.adjust(scores, first_key(trip))
        weights, decays = warp.weigh(scores, running.peaks, running.totals)
        carried[:] = *running.peaks, *running.totals, *warp.mix(weights, values, running.results, decays)
    thread.wait(0)
    warp.store(_Running(carried, rows))


class _Warp:
    """One warp's rows, and what it does with them for each tile of keys."""

    def __init__(self, thread: Thread, step: AttentionStep) -> None:
        self._thread, self._step, self._attention = thread, step, step.attention
        schedule = step.schedule
        self.share, rest = thread.block % schedule.split_keys, thread.block // schedule.split_keys
        self.first_column, tile = rest % step.parts * step.columns, rest // step.parts
        self.batch = tile // step.row_tiles
        # Under a causal mask the last rows take longest, so they start first.
        self.first_row = (step.row_tiles - 1 - tile % step.row_tiles) * schedule.block_queries
        self.top = thread.warp * schedule.warp_queries
        self.rows = [self.first_row + self.top + thread.lane // 4 + x for x in range(0, schedule.warp_queries, 8)]
        self._column = thread.lane % 4 * 2
        self._head = thread.unravel(self.batch, step.elements.batch)
        self._past = self._read_past()
        self._tops = range(0, schedule.warp_queries, 16)
        self._k_step = TENSOR_DEPTH // self._attention.dtype.size

    def keys_seen_by(self, row: Value) -> Value:
        attention = self._attention
        if not attention.hides_the_future:
            return self._thread.index(attention.keys)
        last = self._past + _least(row // attention.group, attention.queries - 1)
        return _least((last < 0).select(0, last + 1), attention.keys)

    def score(self, queries: SharedTile, keys: SharedTile) -> list[Value]:
        thread, step, dtype = self._thread, self._step, self._attention.dtype
        keys_in_a_tile = step.schedule.block_keys
        sums = zero_sums(thread) * (len(self._tops) * keys_in_a_tile // 8)
        depths: Iterable[Index] = range(0, step.depth, self._k_step)
        if dtype == F32:  # Written out, its many terms would be loaded so far ahead that they spill.
            depths = thread.fn.loop(thread.index(0), step.depth, self._k_step, sums)
        for k in depths:
            a = {top: load_terms(thread, queries, top, k, step.terms) for top in self._tops}
            for first in range(0, keys_in_a_tile, 16):
                halves = halves_of(load_terms(thread, keys, first, k, step.terms))
                for top, (half, b) in itertools.product(a, enumerate(halves)):
                    own = _fragment(keys_in_a_tile, top, first + 8 * half)
                    if len(b) == 1:
                        sums[own] = multiply_terms(thread, dtype, [(a[top], b)], sums[own])
                    else:  # Three truncations for each step would lose too much of a large sum.
                        part = multiply_terms(thread, dtype, [(a[top], b)], zero_sums(thread))
                        sums[own] = [x + y for x, y in zip(sums[own], part, strict=True)]
        return sums

    def adjust(self, scores: list[Value], first_key: Value) -> None:
        """Scale the scores, add the mask, and hide the keys that a row may not see.

        Without a mask they are scaled for powers of two as well. A mask may be so large that this would overflow it.
        """
        thread, attention, e = self._thread, self._attention, self._step.elements
        places = list(self._places(self._step.schedule.block_keys))
        for at, (row, column) in enumerate(places):
            if e.masks:
                place = self._head | thread.unravel(_least(self.rows[row], self._step.rows - 1), e.row)
                place[e.key] = _least(first_key + self._column + column, attention.keys - 1)
                mask = thread.read(thread.locate(e.masks[0], place)[0], 1).lane(0)
                scores[at] = scores[at].multiply_add(attention.factor, mask)
            else:
                scores[at] *= attention.factor * _LOG2_E
        is_partly_hidden = first_key + self._step.schedule.block_keys > self.keys_seen_by(self.first_row + self.top)
        with thread.fn.when(is_partly_hidden, scores):
            seen = [self.keys_seen_by(each) - first_key - self._column for each in self.rows]
            scores[:] = [(seen[row] > x).select(s, -math.inf) for s, (row, x) in zip(scores, places, strict=True)]

    def weigh(self, scores: list[Value], peaks: list[Value], totals: list[Value]) -> tuple[list[Value], list[Value]]:
        """Update each row's peak and this lane's part of its total. Return the weights, and the older ones' decay."""
        rows = [row for row, _ in self._places(self._step.schedule.block_keys)]
        weights, decays = list(scores), []
        for row, old in enumerate(peaks):
            own = [at for at, each in enumerate(rows) if each == row]
            peak = old
            for at in own:
                peak = peak.intrinsic("maxnum", scores[at])
            peaks[row] = peak = self._across_the_row(peak, lambda x, y: x.intrinsic("maxnum", y))
            base = peak.equals(-math.inf).select(0, peak)  # A row that has seen no key yet gets weights of 0.
            decays.append(self._power(old - base))
            for at in own:
                weights[at] = self._power(scores[at] - base) * (_F16_SCALE if self._attention.dtype == F16 else 1)
            totals[row] = totals[row].multiply_add(decays[row], sum((weights[at] for at in own[1:]), weights[own[0]]))
        return weights, decays

    def mix(self, weights: list[Value], values: SharedTile, results: list[Value], decays: list[Value]) -> list[Value]:
        """Shrink the results, and add the weighted values.

        Unless `fast` is set, a tile's sum starts from zero and is added with rounding. Otherwise the tensor cores would
        truncate a large result once for every few keys.
        """
        thread, step, dtype = self._thread, self._step, self._attention.dtype
        keys = range(0, step.schedule.block_keys, self._k_step)
        a = {top: [self._weights(weights, top, key) for key in keys] for top in self._tops}
        mixed = list(results)
        for first in range(0, step.columns, 16):
            b = [self._values(values, first, key) for key in keys]
            for top, half in itertools.product(self._tops, (0, 1)):
                own = _fragment(step.columns, top, first + 8 * half)
                olds = [(old, decays[top // 8 + at // 2]) for at, old in enumerate(results[own])]
                steps = [(x, y[half]) for x, y in zip(a[top], b, strict=True)]
                if step.terms == 1:
                    mixed[own] = multiply_terms(thread, dtype, steps, [old * decay for old, decay in olds])
                else:
                    part = multiply_terms(thread, dtype, steps, zero_sums(thread))
                    mixed[own] = [old.multiply_add(decay, new) for (old, decay), new in zip(olds, part, strict=True)]
        return mixed

    def store(self, running: _Running) -> None:
        """Divide the results by their totals. If the keys are split, the launch that joins the shares does that."""
        thread, step, e = self._thread, self._step, self._step.elements
        totals = [self._across_the_row(each, Value.__add__) for each in running.totals]
        share = axis("share", step.schedule.split_keys)
        places = [self._head | thread.unravel(row, e.row) | {share: self.share} for row in self.rows]
        results, factors = e.out, [each.like(1) / each for each in totals]
        if step.scratch:
            (results, *summaries), factors = step.of_share(share), [each.like(1) for each in totals]
            for own_row, place, *values in zip(self.rows, places, running.peaks, totals, strict=True):
                with thread.fn.when((own_row < step.rows) & (self.first_column + self._column).equals(0)):
                    for element, value in zip(summaries, values, strict=True):
                        thread.locate(element, place)[0].store(value, aligned=True)
        width = min(2, dense_run(results, (e.depth,)))
        for at, (row, right) in list(enumerate(self._places(step.columns)))[::width]:
            column = self.first_column + self._column + right
            with thread.fn.when((self.rows[row] < step.rows) & (column < self._attention.depth)):
                run = running.results[at].splat(width).with_lane(width - 1, running.results[at + width - 1])
                pointer, _ = thread.locate(results, places[row] | {e.depth: column})
                pointer.store(run * factors[row].splat(width), aligned=True)

    def _places(self, columns: int) -> Iterator[tuple[int, int]]:
        """For each of a flat list of sums, the number of its row among `rows`, and its column from the lane's first."""
        for top, left, down, right in itertools.product(self._tops, range(0, columns, 8), (0, 1), (0, 1)):
            yield top // 8 + down, left + right

    def _weights(self, weights: list[Value], top: int, key: int) -> Terms:
        """Sums lie in a lane as halves of `a` do. For tf32 they do so if its k counts the even keys first."""
        start, dtype = _fragment(self._step.schedule.block_keys, top, key).start, self._attention.dtype
        order = (0, 2, 1, 3) if dtype == F32 else range(8)
        return split(self._thread, [weights[start + at] for at in order], dtype, self._step.terms)

    def _values(self, values: SharedTile, first: int, key: int) -> tuple[Terms, Terms]:
        """Two operands `b`, for the 16 places along the depth from `first` on."""
        thread = self._thread
        if self._attention.dtype != F32:
            return halves_of(load_terms(thread, values.turned, first, key))
        own = values.moved(self._column, thread.lane // 4)
        read = [thread.read(own.moved(key + odd, first + x).start, 1).lane(0) for odd in (0, 1) for x in (0, 8)]
        return halves_of(split(thread, read, F32, self._step.terms))

    def _across_the_row(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for distance in (1, 2):
            value = combine(value, self._thread.swap(value.splat(1), distance).lane(0))
        return value

    def _power(self, difference: Value) -> Value:
        exponent = difference * _LOG2_E if self._step.elements.masks else difference
        return self._thread.call("ex2.approx.ftz.f32", FLOAT, exponent)

    def _read_past(self) -> Value:
        """The keys before the first query, cut to the range in which their number matters."""
        thread, attention, element = self._thread, self._attention, self._step.elements.past
        if not element:
            return thread.index(0)
        past = thread.read(thread.locate(element, self._head)[0], 1).lane(0)
        return thread.as_index(_least(past, attention.keys).intrinsic("smax", -attention.queries))


def _fragment(columns: int, top: int, left: int) -> slice:
    """Where a flat list of sums with so many columns has the fragment that begins at a row and a column."""
    start = 4 * (top // 16 * columns + left) // 8
    return slice(start, start + 4)


def _least(value: Value, limit: int) -> Value:
    return value.intrinsic("smin", limit)
