"""Fused attention, by the online softmax.

A block of queries lies side by side in vectors, and goes through the keys one block at a time. Each block's scores
become weights relative to the largest score so far. Whenever that maximum grows, the results gathered up to then are
scaled down to match. So only one block of scores exists at a time.
"""

import math
from collections.abc import Callable
from functools import partial

from tilewright.ir.operand import Operand, Role
from tilewright.schedules.attention.plan import AttentionPlan
from tilewright.schedules.layout import Layout, ceil_div

from .builder import Span
from .contraction.multiply import Multiplier
from .contraction.panels import Panels, pack
from .kernel import Frame, Phases
from .transcendental import decay
from .values import I32, Index, Pointer, Value, constant_vector, element_type, even_share, minimum
from .vectors import Vectors

_TOP, _NEW_TOP, _TOTAL, _SHRINK = range(4)
"""The lines of a block's state.

They hold, for each query, the largest score before the current keys, the largest score with them, the sum of the
weights so far, and the factor by which the current keys scale the earlier results down.
"""


def attention_phases(plan: AttentionPlan) -> Phases:
    return [(partial(attend, plan), plan.schedule.threads)]


def attend(plan: AttentionPlan, frame: Frame, thread: Index) -> None:
    """Emit one thread's share of the tasks. A task is one block of queries of one head."""
    attention, fn = plan.attention, frame.fn
    threads = plan.schedule.split
    # In causal attention later queries see more keys. Unless each thread gets whole heads, dealing the tasks out in
    # turn balances the work better than cutting them into ranges.
    if attention.causal and attention.batch * attention.heads % threads:
        tasks = fn.loop(thread, plan.tasks, threads)
    else:
        tasks = fn.loop(*even_share(plan.tasks, thread, threads))
    for task in tasks:
        first = task % plan.query_blocks * plan.width
        queries = Span(first, minimum(first + plan.width, attention.queries), attention.queries)
        for start, count in fn.tiles(queries, plan.width):
            _Block(plan, frame, thread, task // plan.query_blocks, start, count).emit()


class _Block:
    """Emits the attention of `count` queries of one head, beginning with query `first`.

    The scratch arrays are made of lines, and a line holds one value for each query.
    """

    def __init__(self, plan: AttentionPlan, frame: Frame, thread: Index, head: Index, first: Index, count: int) -> None:
        self.plan = plan
        self.attention = plan.attention
        self.fn = frame.fn
        self.first = first
        self.count = count
        self.vectors = Vectors(frame.fn, element_type(plan.dtype), plan.schedule.lanes)
        self.columns = range(ceil_div(count, plan.schedule.lanes))
        self.scratch: dict[str, Pointer] = {}
        start = (frame.scratch + thread * plan.thread_bytes).to(self.vectors.element)
        for name, lines in plan.lines.items():
            self.scratch[name] = start
            start += lines * plan.width

        def of_head(operand: Operand) -> Pointer:
            """Point to this head's part of an operand. A mask may be broadcast over the batch or the heads."""
            home = operand.name if operand.dtype == plan.dtype else f"{operand.name}_wide"
            shape = (1, 1, *operand.shape)[-4:]
            strides = [
                stride if size > 1 else 0 for size, stride in zip(shape, (0, 0, *operand.strides)[-4:], strict=True)
            ]
            head_axis = 2 if self.attention.bshd and operand.role is not Role.MASK else 1
            batch_index, head_index = head // self.attention.heads, head % self.attention.heads
            return frame.pointer(home, plan.dtype) + batch_index * strides[0] + head_index * strides[head_axis]

        self.operands = {operand.name: of_head(operand) for operand in self.attention.operands}
        self.token_stride = self.attention.depth * (self.attention.heads if self.attention.bshd else 1)

    def emit(self) -> None:
        attention, schedule, fn = self.attention, self.plan.schedule, self.fn
        self._transpose("q", self.token_stride, "queries", Span.whole(attention.depth))
        for line, value in ((_TOP, -math.inf), (_NEW_TOP, -math.inf), (_TOTAL, 0.0)):
            self._store("state", line, [self.vectors.zero().like(value) for _ in self.columns])
        for depth in fn.loop(0, attention.depth):
            self._store("results", depth, [self.vectors.zero() for _ in self.columns])
        stop: Index = attention.keys
        if attention.causal:
            # No query sees a key after the block's last query, so the keys stop at the next whole tile.
            visible_tiles = (self.first + self.count + schedule.key_rows - 1) // schedule.key_rows
            stop = minimum(visible_tiles * schedule.key_rows, stop)
        for start in fn.loop(0, stop, schedule.block_keys):
            keys = Span(start, minimum(start + schedule.block_keys, stop), attention.keys)
            self._score(keys)
            self._weigh(keys)
            self._gather(keys)
        self._finish()

    def _score(self, keys: Span) -> None:
        """Compute these keys' scores into the scratch, and raise each query's maximum to cover them."""
        attention, vectors = self.attention, self.vectors
        width = len(self.columns)
        # A mask that differs between queries is transposed into the lines that the scores will then overwrite.
        by_query = attention.mask and attention.mask[2] > 1
        if by_query:
            self._transpose("mask", attention.keys, "scores", keys)
        for key, rows in self.fn.tiles(keys, self.plan.schedule.key_rows):
            sums = [vectors.zero()] * (rows * width)
            k = self.operands["k"] + key * self.token_stride
            self._multiply(sums, "queries", Span.whole(attention.depth), lambda d: k + d, self.token_stride)  # noqa: B023
            scores = [total * attention.factor for total in sums]
            if attention.mask:
                for i in range(rows):
                    if by_query:
                        masks = self._load("scores", key - keys.start + i)
                    else:
                        masks = [vectors.broadcast(self.operands["mask"] + key + i)] * width
                    for j, mask in enumerate(masks):
                        scores[i * width + j] += mask
            if attention.causal:
                self._hide_the_future(scores, key, rows)
            top = self._load("state", _NEW_TOP)
            for i in range(rows):
                line = scores[i * width : (i + 1) * width]
                self._store("scores", key - keys.start + i, line)
                top = [(score > old).select(score, old) for score, old in zip(line, top, strict=True)]
            self._store("state", _NEW_TOP, top)

    def _hide_the_future(self, scores: list[Value], key: Index, rows: int) -> None:
        """Set a score to minus infinity wherever its key comes after its query."""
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
        # While all of a query's scores are minus infinity, subtracting their maximum would give NaN. Zero stands in.
        tops = [top.equals(-math.inf).select(0.0, top) for top in new]
        shrink = [decay(old - top) for old, top in zip(self._load("state", _TOP), tops, strict=True)]
        self._store("state", _TOP, new)
        self._store("state", _SHRINK, shrink)
        totals = [self.vectors.zero() for _ in self.columns]
        for line in self.fn.loop(0, keys.stop - keys.start, carry=totals):
            weights = [decay(score - top) for score, top in zip(self._load("scores", line), tops, strict=True)]
            self._store("scores", line, weights)
            totals[:] = [total + weight for total, weight in zip(totals, weights, strict=True)]
        self._store("state", _TOTAL, list(map(Value.multiply_add, self._load("state", _TOTAL), shrink, totals)))

    def _gather(self, keys: Span) -> None:
        """Scale the earlier results down, and add these keys' values to them, each times its weight."""
        width = len(self.columns)
        for first, rows in self.fn.tiles(Span.whole(self.attention.depth), self.plan.schedule.value_rows):
            shrink = self._load("state", _SHRINK)
            v = self.operands["v"] + first + keys.start * self.token_stride
            sums = [x * y for i in range(rows) for x, y in zip(self._load("results", first + i), shrink, strict=True)]
            self._multiply(sums, "scores", keys.stop - keys.start, lambda key: v + key * self.token_stride, 1)  # noqa: B023
            for i in range(rows):
                self._store("results", first + i, sums[i * width : (i + 1) * width])

    def _finish(self) -> None:
        """Divide the results by their weights' totals, and transpose them into the output's rows."""
        vectors = self.vectors
        out = self.operands["out"] + self.first * self.token_stride
        inverses = [total.like(1.0) / total for total in self._load("state", _TOTAL)]
        for first, count in self.fn.tiles(Span.whole(self.attention.depth), vectors.lanes):
            for j, (query, queries) in enumerate(vectors.split(self.count)):
                lines = [
                    (self._line("results", first + i) + query).load(vectors.lanes) * inverses[j] for i in range(count)
                ]
                for i, row in enumerate(vectors.transpose(lines)[:queries]):
                    vectors.store(out + first + (query + i) * self.token_stride, row, count)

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

    def _transpose(self, operand: str, stride: int, lines: str, steps: Span) -> None:
        """Transpose the columns `steps` of these queries' rows of an operand into the scratch array `lines`."""
        width = self.plan.width
        rows = self.operands[operand] + self.first * stride
        source = Panels(rows, Layout.in_place(width, 0, stride, 1))
        packed = Panels(self.scratch[lines], Layout.across(width, width, 1), first_step=steps.start)
        pack(self.vectors, source, packed, Span.whole(self.count), steps)

    def _line(self, name: str, line: Index) -> Pointer:
        return self.scratch[name] + line * self.plan.width

    def _load(self, name: str, line: Index) -> list[Value]:
        start = self._line(name, line)
        return [(start + j * self.vectors.lanes).load(self.vectors.lanes) for j in self.columns]

    def _store(self, name: str, line: Index, values: list[Value]) -> None:
        start = self._line(name, line)
        for j, value in enumerate(values):
            (start + j * self.vectors.lanes).store(value)
