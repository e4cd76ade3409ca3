"""Fused attention for many queries, by the online softmax.

A block of queries lies side by side in vectors, and goes through the keys one block at a time. Each block's scores
become weights relative to the largest score so far. Whenever that maximum grows, the results gathered up to then are
scaled down to match. So only one block of scores exists at a time.
"""

import math
from collections.abc import Callable, Iterator

from tilewright.ir.sizes import greatest
from tilewright.schedules.attention.plan import AttentionPlan
from tilewright.schedules.layout import Layout, ceil_div

from ..builder import Span
from ..contraction.panels import Panels, pack
from ..kernel import Frame
from ..lockstep import in_lockstep
from ..multiply import Multiplier
from ..transcendental import decay
from ..values import I32, Index, Pointer, Value, constant_vector, element_type, even_share, minimum
from ..vectors import Vectors
from .head import Head
from .softmax import running_maximum, safe_to_subtract

_TOP, _NEW_TOP, _TOTAL, _SHRINK = range(4)
"""The lines of a block's state.

They hold, for each query, the largest score before the current keys, the largest score with them, the sum of the
weights so far, and the factor by which the current keys scale the earlier results down.
"""


def attend_along_queries(plan: AttentionPlan, frame: Frame, thread: Index) -> None:
    """Emit one thread's share of the tasks. A task is one block of queries of one head."""
    attention, fn = plan.attention, frame.fn
    threads, blocks, queries = map(frame.size, (plan.threads, plan.query_blocks, attention.queries))
    # In causal attention later queries see more keys. Unless each thread gets whole heads, dealing the tasks out in
    # turn balances the work better than cutting them into ranges.
    if attention.causal and not attention.symbols and attention.batch * attention.heads % plan.threads:
        tasks = fn.loop(thread, plan.tasks, threads)
    else:
        tasks = fn.loop(*even_share(frame.size(plan.tasks), thread, threads))
    for task in tasks:
        first = task % blocks * plan.width
        stop = minimum(first + plan.width, queries)
        if isinstance(queries, int):
            for start, count in fn.tiles(Span(first, stop, queries), plan.width):
                _Block(plan, frame, thread, task // blocks, start, count, ceil_div(count, plan.schedule.lanes)).emit()
            continue
        # Each number of vectors has its own code, so the last block costs what it would at a fixed size.
        lanes = plan.schedule.lanes
        needed = fn.index((stop - first + (lanes - 1)) // lanes)
        for vectors in range(1, min(plan.schedule.vectors, ceil_div(greatest(attention.queries), lanes)) + 1):
            with fn.when(needed.equals(vectors)):
                _Block(plan, frame, thread, task // blocks, first, stop - first, vectors).emit()


class _Block:
    """Emits the attention of `count` queries of one head, beginning with query `first`. They fill `vectors` vectors.

    The scratch arrays are made of lines, and a line holds one value for each query.
    """

    def __init__(
        self, plan: AttentionPlan, frame: Frame, thread: Index, head: Index, first: Index, count: Index, vectors: int
    ) -> None:
        self.plan = plan
        self.attention = plan.attention
        self.fn = frame.fn
        self.first = first
        self.count = count
        self.vectors = Vectors(frame.fn, element_type(plan.dtype), plan.schedule.lanes)
        self.columns = range(vectors)
        self.scratch: dict[str, Pointer] = {}
        start = (frame.scratch + thread * plan.thread_bytes).to(self.vectors.element)
        for name, lines in plan.lines.items():
            self.scratch[name] = start
            start += lines * plan.width
        self.head = Head(plan, frame, head)

    def emit(self) -> None:
        attention, schedule, fn = self.attention, self.plan.schedule, self.fn
        self._transpose(self.head.q, self.head.query_stride, "queries", Span.whole(attention.depth))
        for line, value in ((_TOP, -math.inf), (_NEW_TOP, -math.inf), (_TOTAL, 0.0)):
            self._store("state", line, [self.vectors.zero().like(value) for _ in self.columns])
        for depth in fn.loop(0, attention.depth):
            self._store("results", depth, [self.vectors.zero() for _ in self.columns])
        stop = self.head.keys
        if not self.plan.has_fixed_edges:
            stop = self.head.keys_seen(self.first + self.count)
        elif attention.causal:
            # No query sees a key after the block's last query, so the keys stop at the next whole tile.
            visible_tiles = (self.first + self.count + schedule.key_rows - 1) // schedule.key_rows
            stop = minimum(visible_tiles * schedule.key_rows, stop)
        for start in fn.loop(0, stop, schedule.block_keys):
            keys = Span(start, minimum(start + schedule.block_keys, stop), self.head.keys)
            self._score(keys)
            self._weigh(keys)
            self._gather(keys)
        self._finish()

    def _score(self, keys: Span) -> None:
        """Compute these keys' scores into the scratch, and raise each query's maximum to cover them."""
        attention, vectors, head = self.attention, self.vectors, self.head
        width = len(self.columns)
        # A mask that differs between queries is transposed into the lines that the scores will then overwrite.
        by_query = attention.mask and attention.mask[2] != 1
        if head.mask and by_query:
            self._transpose(head.mask, head.keys, "scores", keys)
        for key, rows in self._key_tiles(keys):
            sums = [vectors.zero()] * (rows * width)
            k = head.k + key * head.key_stride
            is_main = self.plan.has_fixed_edges or rows == self.plan.schedule.key_rows
            depth = Span.whole(attention.depth) if is_main else attention.depth  # Only a span is unrolled.
            self._multiply(sums, "queries", depth, lambda d: k + d, head.key_stride)  # noqa: B023
            scores = [total * attention.factor for total in sums]
            if head.mask:
                for i in range(rows):
                    if by_query:
                        masks = self._load("scores", key - keys.start + i)
                    else:
                        masks = [vectors.broadcast(head.mask + key + i)] * width
                    for j, mask in enumerate(masks):
                        scores[i * width + j] += mask
            if attention.hides_the_future:
                self._hide_the_future(scores, key - head.past, rows)
            top = self._load("state", _NEW_TOP)
            for i in range(rows):
                line = scores[i * width : (i + 1) * width]
                self._store("scores", key - keys.start + i, line)
                top = [running_maximum(score, old) for score, old in zip(line, top, strict=True)]
            self._store("state", _NEW_TOP, top)

    def _key_tiles(self, keys: Span) -> Iterator[tuple[Index, int]]:
        """Give each tile's first key and number of keys. An edge of unknown size is cut into powers of two."""
        rows = self.plan.schedule.key_rows
        if self.plan.has_fixed_edges:
            yield from self.fn.tiles(keys, rows)
            return
        start = keys.start
        for size in (rows, *(each for each in (8, 4, 2, 1) if each < rows)):
            stop = start + (keys.stop - start) // size * size
            for key in self.fn.loop(start, stop, size):
                yield key, size
            start = stop

    def _hide_the_future(self, scores: list[Value], key: Index, rows: int) -> None:
        """Set a score to minus infinity wherever its key comes after its query. Keys count from the end of the past."""
        fn = self.fn
        lanes = self.vectors.lanes
        width = len(self.columns)
        with fn.when(key + (rows - 1) > self.first, carry=scores):
            ahead = fn.index(key - self.first).convert("trunc", I32).splat(lanes)
            for i in range(rows):
                for j in self.columns:
                    queries = fn.value(constant_vector(I32, tuple(range(j * lanes - i, (j + 1) * lanes - i))))
                    scores[i * width + j] = (ahead > queries).select(-math.inf, scores[i * width + j])

    def _weigh(self, keys: Span) -> None:
        """Turn the scores into weights, and add these to each query's total."""
        new = self._load("state", _NEW_TOP)
        tops = [safe_to_subtract(top) for top in new]
        shrink = [decay(old - top) for old, top in zip(self._load("state", _TOP), tops, strict=True)]
        self._store("state", _TOP, new)
        self._store("state", _SHRINK, shrink)
        totals = [self.vectors.zero() for _ in self.columns]
        for line in self.fn.loop(0, keys.stop - keys.start, carry=totals):
            weights = in_lockstep(decay, [x - top for x, top in zip(self._load("scores", line), tops, strict=True)])
            self._store("scores", line, weights)
            totals[:] = [total + weight for total, weight in zip(totals, weights, strict=True)]
        self._store("state", _TOTAL, list(map(Value.multiply_add, self._load("state", _TOTAL), shrink, totals)))

    def _gather(self, keys: Span) -> None:
        """Scale the earlier results down, and add these keys' values to them, each times its weight."""
        width, stride = len(self.columns), self.head.key_stride
        for first, rows in self.fn.tiles(Span.whole(self.attention.depth), self.plan.schedule.value_rows):
            shrink = self._load("state", _SHRINK)
            v = self.head.v + first + keys.start * stride
            sums = [x * y for i in range(rows) for x, y in zip(self._load("results", first + i), shrink, strict=True)]
            self._multiply(sums, "scores", keys.stop - keys.start, lambda key: v + key * stride, 1)  # noqa: B023
            for i in range(rows):
                self._store("results", first + i, sums[i * width : (i + 1) * width])

    def _finish(self) -> None:
        """Divide the results by their weights' totals, and transpose them into the output's rows."""
        if isinstance(self.count, Value):
            self._finish_any_count()
            return
        vectors, stride = self.vectors, self.head.query_stride
        out = self.head.out + self.first * stride
        inverses = list(map(self.head.inverse, self._load("state", _TOTAL)))
        for first, count in self.fn.tiles(Span.whole(self.attention.depth), vectors.lanes):
            for j, (query, queries) in enumerate(vectors.split(self.count)):
                for i, row in enumerate(self._results(first, count, query, inverses[j])[:queries]):
                    vectors.store(out + first + (query + i) * stride, row, count)

    def _finish_any_count(self) -> None:
        """Lanes beyond the last query are stored in its place, and before it, so that it overwrites them."""
        vectors = self.vectors
        for query in self.fn.loop(0, self.count, vectors.lanes):
            inverse = self.head.inverse((self._line("state", _TOTAL) + query).load(vectors.lanes))
            rows = self._rows(self.head.out, self.head.query_stride, query)
            for first, count in self.fn.tiles(Span.whole(self.attention.depth), vectors.lanes):
                results = self._results(first, count, query, inverse)
                for row, result in reversed(list(zip(rows, results, strict=True))):
                    vectors.store(row + first, result, count)

    def _results(self, first: Index, count: int, query: Index, inverse: Value) -> list[Value]:
        """For each query of one vector, `count` columns of its result."""
        lines = [(self._line("results", first + i) + query).load(self.vectors.lanes) * inverse for i in range(count)]
        return self.vectors.transpose(lines)

    def _rows(self, start: Pointer, stride: Index, query: Index) -> list[Pointer]:
        """Point to the rows of one vector of queries. The last query stands in for any beyond it."""
        return [start + (self.first + minimum(query + i, self.count - 1)) * stride for i in range(self.vectors.lanes)]

    def _multiply(
        self, sums: list[Value], lines: str, depth: Span | Index, at: Callable[[Index], Pointer], row_stride: int
    ) -> None:
        """Accumulate a matrix product into the register tile `sums`.

        Each step along `depth` multiplies one line of the scratch array `lines` by one element for each row of the
        tile. `at(step)` points to the first row's element, and the others follow at `row_stride`.
        """
        vectors, plan = self.vectors, self.plan
        multiplier = Multiplier(vectors, plan.instruction, plan.dtype)
        if isinstance(depth, Span):
            pieces = self.fn.tiles(depth, plan.schedule.unroll, carry=sums)
        else:
            pieces = ((start, 1) for start in self.fn.loop(0, depth, carry=sums))
        for start, steps in pieces:
            for step in range(steps):
                rows = at(start) + step
                columns = self._line(lines, start) + step * plan.width
                multiplier.outer_product(
                    sums,
                    len(self.columns),
                    lambda i: vectors.broadcast(rows + i * row_stride),  # noqa: B023
                    lambda j: (columns + j * vectors.lanes).load(vectors.lanes),  # noqa: B023
                )

    def _transpose(self, operand: Pointer, stride: Index, lines: str, steps: Span) -> None:
        """Transpose the columns `steps` of these queries' rows of an operand into the scratch array `lines`."""
        width, vectors = self.plan.width, self.vectors
        if self.plan.has_fixed_edges:
            assert isinstance(stride, int)
            source = Panels(operand + self.first * stride, Layout.in_place(width, 0, stride, 1))
            packed = Panels(self.scratch[lines], Layout.across(width, width, 1), first_step=steps.start)
            pack(vectors, source, packed, Span.whole(self.count), steps)
            return
        is_whole = isinstance(steps.stop, int) and isinstance(steps.start, int) and not steps.stop % vectors.lanes
        for query in self.fn.loop(0, self.count, vectors.lanes):
            rows = self._rows(operand, stride, query)
            for step in self.fn.loop(steps.start, steps.stop, vectors.lanes):
                count = vectors.lanes if is_whole else minimum(steps.stop - step, vectors.lanes)
                square = vectors.transpose([vectors.load(row + step, count) for row in rows])
                for i, line in enumerate(square):
                    (self._line(lines, step - steps.start) + query + i * width).store(line)

    def _line(self, name: str, line: Index) -> Pointer:
        return self.scratch[name] + line * self.plan.width

    def _load(self, name: str, line: Index) -> list[Value]:
        start = self._line(name, line)
        return [(start + j * self.vectors.lanes).load(self.vectors.lanes) for j in self.columns]

    def _store(self, name: str, line: Index, values: list[Value]) -> None:
        start = self._line(name, line)
        for j, value in enumerate(values):
            (start + j * self.vectors.lanes).store(value)
