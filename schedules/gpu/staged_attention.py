"""Attention on a GPU as three steps, with the scores in the workspace. The schedule is the first product's.

It takes what the fused kernel does not: f64, and heads too deep for shared memory.
"""

import math
from dataclasses import replace
from functools import cached_property

from tilewright.ir.attention import Attention
from tilewright.ir.contraction import SUM, Contraction
from tilewright.ir.expr import Expr, axis, symbol, where
from tilewright.ir.indexing import load
from tilewright.ir.operand import Operand, Role
from tilewright.ir.rows import softmax
from tilewright.targets.gpus import GpuTarget

from ..space import Space
from .loops import Rows, default_step
from .plan import GpuPlan
from .product import GpuSchedule
from .product_menu import GpuProductMenu


class StagedAttentionMenu(GpuProductMenu):
    def __init__(self, attention: Attention, target: GpuTarget) -> None:
        sizes = attention.batch, attention.key_heads, attention.queries, attention.keys, attention.depth
        batch, key_head, query, key, depth = map(axis, ("batch", "head", "query", "key", "depth"), sizes)
        heads = (key_head, axis("member", attention.group)) if attention.group > 1 else (key_head,)
        head = key_head * attention.group + heads[-1] if attention.group > 1 else key_head
        q, k, v = attention.inputs[:3]
        masks = [each for each in attention.inputs if each.role is Role.MASK]
        dtype = attention.dtype.wide
        scores = Operand("scores", (attention.batch, attention.heads, attention.queries, attention.keys), dtype)
        weights = replace(scores, name="weights")
        self._scratch = (scores, weights)

        def of_token(operand: Operand, token: Expr) -> Expr:
            own = key_head if token is key else head
            return load(operand, batch, *((token, own) if attention.bshd else (own, token)), depth)

        def of_pair(operand: Operand, column: Expr = key) -> Expr:
            """Load the element for a query and a key, broadcasting along the axes that the operand lacks."""
            indices = (batch, head, query, column)[-len(operand.shape) :]
            return load(operand, *(x if size > 1 else 0 for x, size in zip(indices, operand.shape, strict=True)))

        def score(column: Expr) -> Expr:
            value = sum((of_pair(each, column) for each in masks), of_pair(scores, column) * attention.factor)
            last = query + load(attention.inputs[-1], batch) if attention.past else query
            return where(column <= last, value, -math.inf) if attention.hides_the_future else value

        def product(n: Expr, along: Expr, *loads: Expr) -> Contraction:
            a, b, out = loads
            return Contraction((batch, *heads), (query,), (n,), (along,), a, b, out, symbol(SUM, dtype))

        scoring = product(key, depth, of_token(q, query), of_token(k, key), of_pair(scores))
        super().__init__(scoring, target, fast=False)
        row = softmax(score, key, axis("r", key.extent))
        self._softmax = Rows((batch, *heads, query, key), row, of_pair(weights))
        self._mixing = product(depth, key, of_pair(weights), of_token(v, key), of_token(attention.output, query))

    def plan(self, schedule: GpuSchedule) -> GpuPlan:
        first, last = super().plan(schedule), self._last
        steps = (*first.steps, default_step(self._softmax, self._target), *last.steps)
        return GpuPlan(self._target, steps, first.main, (*self._scratch, *first.scratch, *last.scratch))

    @cached_property
    def _last(self) -> GpuPlan:
        menu = GpuProductMenu(self._mixing, self._target, False)
        default = Space(menu).default
        assert isinstance(default, GpuSchedule)
        return menu.plan(default)
