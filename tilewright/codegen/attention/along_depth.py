"""Fused attention for a few queries, as in a step of generation. Vectors run along the depth.

The time goes into reading keys and values. So the heads of a group are computed together, and read them once, in
the order in which they lie: first all the keys, for a row of scores for each head, and then all the values.
"""

import math

from tilewright.schedules.attention.plan import AttentionPlan
from tilewright.targets.target import CACHE_LINE

from ..builder import Span
from ..kernel import Frame
from ..transcendental import decay
from ..values import Index, Pointer, Value, element_type, even_share, minimum
from ..vectors import Vectors
from .head import Head
from .softmax import running_maximum, safe_to_subtract

_KEYS_AHEAD = 16
"""How far ahead keys and values are prefetched."""


def attend_along_depth(plan: AttentionPlan, frame: Frame, thread: Index) -> None:
    """Emit one thread's share of the tasks. A task is one query of `value_rows` heads that share their keys."""
    queries = frame.size(plan.attention.queries)
    for task in frame.fn.loop(*even_share(frame.size(plan.tasks), thread, frame.size(plan.threads))):
        _Query(plan, frame, thread, task // queries * plan.schedule.value_rows, task % queries).emit()


class _Query:
    """Emits the attention of one query in each of a few neighbouring heads, which are the rows of its tiles."""

    def __init__(self, plan: AttentionPlan, frame: Frame, thread: Index, first_head: Index, query: Index) -> None:
        self.plan = plan
        self.attention = attention = plan.attention
        self.fn = frame.fn
        self.vectors = Vectors(frame.fn, element_type(plan.dtype), plan.schedule.lanes)
        self.rows = plan.schedule.value_rows
        self.head = head = Head(plan, frame, first_head)
        self.keys = head.keys_seen(query + 1)
        self.q, self.out = (each + query * head.query_stride for each in (head.q, head.out))
        self.head_stride = frame.size(attention.depth * (1 if attention.bshd else attention.queries))
        self.mask = head.mask
        self.mask_stride: Index = 0
        if head.mask and attention.mask:
            _, heads, queries, keys = attention.mask
            self.mask = head.mask + query * frame.size(keys * (queries != 1))
            self.mask_stride = frame.size(queries * keys * (heads != 1))
        self.scores = (frame.scratch + thread * frame.size(plan.thread_bytes)).to(self.vectors.element)
        self.score_stride = frame.size(plan.row_of_scores)

    def emit(self) -> None:
        lanes = self.vectors.lanes
        whole = self.keys // lanes * lanes
        for key in self.fn.loop(0, whole, lanes):
            self._score(key, lanes)
        if (has_edge := whole < self.keys) is not False:
            with self.fn.when(has_edge):
                self._score(whole, self.keys - whole)
        inverses = self.fn.local(self.vectors.element, self.rows)
        for row in self.fn.loop(0, self.rows):
            (inverses + row).store(self._weigh(self.scores + row * self.score_stride).lane(0))
        for first, count in self.fn.tiles(Span.whole(self.attention.depth), self.plan.width):
            self._gather(first, count, inverses)

    def _score(self, key: Index, count: Index) -> None:
        """Compute one vector of scores for each head. Lanes beyond `count` get minus infinity."""
        vectors, stride = self.vectors, self.head.key_stride
        is_whole = isinstance(count, int) and count == vectors.lanes
        k = self.head.k + key * stride
        keys = [k + minimum(i, count - 1) * stride for i in range(vectors.lanes)]
        for row in self.fn.loop(0, self.rows):
            sums = [vectors.zero()] * vectors.lanes
            for first, used in self.fn.tiles(Span.whole(self.attention.depth), vectors.lanes, carry=sums):
                q = vectors.load(self.q + row * self.head_stride + first, used)
                sums[:] = [vectors.load(k + first, used).multiply_add(q, x) for k, x in zip(keys, sums, strict=True)]
                if is_whole:
                    self._prefetch_keys(k + first, row)
            scores = vectors.sum_each(sums) * self.attention.factor
            if self.mask:
                scores += vectors.load(self.mask + row * self.mask_stride + key, count)
            if not is_whole:
                scores = vectors.first(count).select(scores, -math.inf)
            (self.scores + row * self.score_stride + key).store(scores)

    def _prefetch_keys(self, k: Pointer, row: Index) -> None:
        """Each row asks for its share of the keys to come, so that memory is busy while all the rows are computed."""
        share = -(-self.vectors.lanes // self.rows)
        ahead = k + (row * share + _KEYS_AHEAD) * self.head.key_stride
        for i in range(share):
            (ahead + i * self.head.key_stride).prefetch(1)

    def _weigh(self, scores: Pointer) -> Value:
        """Turn a row of scores into weights in place, and return one over their sum."""
        lanes = self.vectors.lanes
        tops = [self.vectors.zero().like(-math.inf)]
        for key in self.fn.loop(0, self.keys, lanes, carry=tops):
            tops[0] = running_maximum((scores + key).load(lanes), tops[0])
        top = safe_to_subtract(tops[0].folded(running_maximum).spread(lanes))
        totals = [self.vectors.zero()]
        for key in self.fn.loop(0, self.keys, lanes, carry=totals):
            weights = decay((scores + key).load(lanes) - top)
            (scores + key).store(weights)
            totals[0] += weights
        return self.head.inverse(totals[0].folded(Value.__add__))

    def _gather(self, first: Index, count: int, inverses: Pointer) -> None:
        """Compute `count` columns of each head's result, as the weighted mean of the values."""
        vectors, stride = self.vectors, self.head.key_stride
        columns = vectors.split(count)
        places = [(row, offset, used) for row in range(self.rows) for offset, used in columns]
        sums = [vectors.zero()] * len(places)
        for key in self.fn.loop(0, self.keys, carry=sums):
            v = self.head.v + first + key * stride
            for offset in range(0, count, CACHE_LINE // self.plan.dtype.size):
                (v + _KEYS_AHEAD * stride + offset).prefetch(1)
            values = {offset: vectors.load(v + offset, used) for offset, used in columns}
            weights = [vectors.broadcast(self.scores + row * self.score_stride + key) for row in range(self.rows)]
            for number, (row, offset, _) in enumerate(places):
                sums[number] = values[offset].multiply_add(weights[row], sums[number])
        for (row, offset, used), total in zip(places, sums, strict=True):
            result = total * vectors.broadcast(inverses + row)
            vectors.store(self.out + row * self.head_stride + first + offset, result, used)
