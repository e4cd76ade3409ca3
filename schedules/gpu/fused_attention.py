"""Attention on a GPU as one kernel on the tensor cores, with no workspace unless its keys are split.

A block takes some *rows*, which are the queries of all the heads that share one head of keys. It walks the keys a tile
at a time. Each warp keeps its rows' greatest score so far, the sum of their weights and their results in registers.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from tilewright.ir.attention import Attention
from tilewright.ir.dtypes import BF16, F16, F32
from tilewright.ir.errors import ScheduleError
from tilewright.ir.expr import Expr, apply, axis, reduce, where
from tilewright.ir.indexing import load
from tilewright.ir.operand import Operand, Role
from tilewright.targets.gpus import ALIGNMENT, GPUS, WARP, GpuTarget

from ..choices import ChoiceMenu
from ..knobs import Knobs
from ..layout import ceil_div, round_up
from ..menu import Chosen, Wish
from ..space import Space
from .loops import Rows, default_step
from .operands import GlobalOperand, SharedFeed
from .plan import MAX_BLOCKS, GpuPlan, register_limit
from .product import GpuSchedule
from .staged_attention import StagedAttentionMenu

_CHOICES = {
    "warp_queries": (16, 32),
    "block_queries": (16, 32, 64, 128),
    "block_keys": (16, 32, 64, 128),
    "stages": (2, 3),
    "split_keys": (1, 2, 4, 8, 16, 32, 64, 128),
}
_TERMS = {BF16: 3, F16: 2, F32: 2}
"""How many numbers of the tensor cores' type add up to an f32, but for its last two bits."""
_LEAST_SHARE = 128
_MOST_COLUMNS = 128
"""With more results in a row than this, a warp that multiplies terms spills its registers."""
_OTHER_REGISTERS = 56
"""What a thread is assumed to need for its fragments, counters and pointers."""
_TERM_REGISTERS = 48
"""What it is assumed to need besides, if it multiplies terms."""


@dataclass(frozen=True)
class FusedAttentionSchedule(Knobs):
    warp_queries: int
    block_queries: int
    block_keys: int
    stages: int
    """How many tiles of keys and of values shared memory holds."""
    split_keys: int = 1
    """So many blocks share a row's keys, and a second launch joins their results."""

    def __str__(self) -> str:
        queries = f"{self.block_queries} queries in a block and {self.warp_queries} in a warp"
        split = f", keys split {self.split_keys}" if self.split_keys > 1 else ""
        return f"fused, {queries}, {self.block_keys} keys a step, {self.stages} stages{split}"


class AttentionElements:
    """An attention's axes, and the element of each operand that they pick."""

    def __init__(self, attention: Attention) -> None:
        self._attention = a = attention
        self.batch = axis("batch", a.batch), axis("head", a.key_heads)
        self.row = axis("query", a.queries), axis("member", a.group)
        self.key, self.depth = axis("key", a.keys), axis("depth", a.depth)
        head = self.batch[1] * a.group + self.row[1]
        self.q, self.out = (self._of_token(each, head, self.row[0]) for each in (a.inputs[0], a.output))
        self.k, self.v = (self._of_token(each, self.batch[1], self.key) for each in a.inputs[1:3])
        self.masks = [self._of_pair(each, head) for each in a.inputs if each.role is Role.MASK]
        self.past = load(a.inputs[-1], self.batch[0]) if a.past else None

    def _of_token(self, operand: Operand, head: Expr, token: Expr) -> Expr:
        return load(operand, self.batch[0], *((token, head) if self._attention.bshd else (head, token)), self.depth)

    def _of_pair(self, operand: Operand, head: Expr) -> Expr:
        """The element for a query and a key, broadcast along the axes that the operand lacks."""
        indices = (self.batch[0], head, self.row[0], self.key)[-len(operand.shape) :]
        return load(operand, *(x if size > 1 else 0 for x, size in zip(indices, operand.shape, strict=True)))


@dataclass(frozen=True)
class AttentionStep:
    attention: Attention
    schedule: FusedAttentionSchedule

    @cached_property
    def elements(self) -> AttentionElements:
        return AttentionElements(self.attention)

    @property
    def rows(self) -> int:
        return self.attention.queries * self.attention.group

    @property
    def depth(self) -> int:
        """A head's depth in shared memory, where zeros fill it up to whole fragments."""
        return round_up(self.attention.depth, 16)

    @property
    def parts(self) -> int:
        """How many blocks share a deep head's results. Each of them computes all the scores."""
        return ceil_div(self.depth, _MOST_COLUMNS if self.terms > 1 else 2 * _MOST_COLUMNS)

    @property
    def columns(self) -> int:
        """How many results of each row one block has."""
        return round_up(ceil_div(self.depth, self.parts), 16)

    @property
    def terms(self) -> int:
        """Into how many terms an f32 is split for the tensor cores. Under `fast` it is only rounded."""
        return 1 if self.attention.fast else _TERMS[self.attention.dtype]

    @cached_property
    def q(self) -> SharedFeed:
        e = self.elements
        return self._feed(GlobalOperand(e.q, e.batch, e.row, (e.depth,)), self.schedule.block_queries)

    @cached_property
    def k(self) -> SharedFeed:
        e = self.elements
        return self._feed(GlobalOperand(e.k, e.batch, (e.key,), (e.depth,)), self.schedule.block_keys)

    @cached_property
    def v(self) -> SharedFeed:
        e = self.elements
        return replace(self.k, source=GlobalOperand(e.v, e.batch, (e.key,), (e.depth,)), depth=self.columns)

    @property
    def threads(self) -> int:
        return WARP * self.schedule.block_queries // self.schedule.warp_queries

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, self.schedule.block_queries)

    @property
    def blocks(self) -> int:
        return self.attention.batch * self.attention.key_heads * self.row_tiles * self.parts * self.schedule.split_keys

    @property
    def shared_bytes(self) -> int:
        return self.q.nbytes + self.schedule.stages * (self.k.nbytes + self.v.nbytes)

    @property
    def registers(self) -> int:
        """An estimate of a thread's registers: its results, and its scores or the terms of their weights."""
        s = self.schedule
        score_bytes = max(4, self.terms * self.attention.dtype.size) + 2 + 2 * bool(self.attention.mask)
        held = s.warp_queries * (4 * self.columns + score_bytes * s.block_keys) // (4 * WARP)
        return held + _OTHER_REGISTERS + _TERM_REGISTERS * (self.terms > 1)

    @property
    def longest_count(self) -> int:
        return self.blocks

    @property
    def reads(self) -> list[Expr]:
        e = self.elements
        return [e.q, e.k, e.v, *e.masks]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.attention.operands, *self.scratch)

    @cached_property
    def scratch(self) -> tuple[Operand, ...]:
        """If the keys are split: each share's results before they are divided, and its rows' peaks and totals."""
        a, shares = self.attention, self.schedule.split_keys
        rows = shares, a.batch, a.key_heads, a.queries, a.group
        shapes = {"shares": (*rows, a.depth), "peaks": rows, "totals": rows}
        return tuple(Operand(name, shape, F32) for name, shape in shapes.items()) if shares > 1 else ()

    def of_share(self, share: Expr) -> tuple[Expr, Expr, Expr]:
        """The element of each scratch array."""
        e, (results, peaks, totals) = self.elements, self.scratch
        row = share, *e.batch, *e.row
        return load(results, *row, e.depth), load(peaks, *row), load(totals, *row)

    @property
    def joining(self) -> Rows:
        """The shares, each weighted by how its peak stands to the highest. Without a mask, scores are powers of two."""
        e, share, other = self.elements, *(axis(name, self.schedule.split_keys) for name in ("share", "other"))
        (result, peak, total), highest = self.of_share(share), reduce("max", self.of_share(other)[1], other)
        weight = where(peak <= -math.inf, 0, apply("exp", (peak - highest) * (1 if e.masks else math.log(2))))
        value = reduce("sum", weight * result, share) / reduce("sum", weight * total, share)
        return Rows((*e.batch, *e.row, e.depth), value, e.out)

    def fits(self, target: GpuTarget) -> bool:
        is_held = self.shared_bytes <= target.shared_bytes and self.registers <= register_limit(self.threads)
        return is_held and self.threads >= WARP and self.blocks <= MAX_BLOCKS

    def _feed(self, source: GlobalOperand, lines: int) -> SharedFeed:
        return SharedFeed(source, "k", lines, self.depth, padding=16, vector=ALIGNMENT, written_out=4)


def is_fusable(attention: Attention) -> bool:
    """Whether the tensor cores take its type, and its most frugal schedule fits every GPU."""
    least = FusedAttentionSchedule(**{name: values[0] for name, values in _CHOICES.items()})
    return attention.dtype in _TERMS and all(map(AttentionStep(attention, least).fits, GPUS))


class FusedAttentionMenu:
    """It offers the fused kernel alone, but still plans the three steps for a schedule that asks for them."""

    family: ClassVar[type[Knobs]] = FusedAttentionSchedule

    def __init__(self, attention: Attention, target: GpuTarget) -> None:
        self._attention, self._target = attention, target
        self.knobs = ChoiceMenu("attention", _CHOICES, self._is_offered).knobs

    def schedule(self, chosen: Chosen) -> FusedAttentionSchedule:
        return FusedAttentionSchedule(**chosen)

    def chosen(self, schedule: Knobs) -> dict[str, Any]:
        return schedule.knobs() if isinstance(schedule, FusedAttentionSchedule) else dict(next(self.starting_points()))

    def read(self, knobs: Mapping[str, Any]) -> Knobs:
        return (GpuSchedule if "instruction" in knobs else FusedAttentionSchedule).from_knobs(knobs)

    def plan(self, schedule: FusedAttentionSchedule | GpuSchedule) -> GpuPlan:
        if isinstance(schedule, GpuSchedule):
            return self._staged.plan(schedule)
        if any(value not in _CHOICES[name] for name, value in schedule.knobs().items()):
            raise ScheduleError("its tiles or stages are out of range")
        if not (step := AttentionStep(self._attention, schedule)).fits(self._target):
            raise ScheduleError("it needs too many registers or bytes of shared memory, or less than a warp")
        joining = [default_step(step.joining, self._target)] if step.scratch else []
        return GpuPlan(self._target, (step, *joining), step, step.scratch)

    def starting_points(self) -> Iterator[Wish]:
        def merit(chosen: Chosen) -> tuple[float, ...]:
            """First nothing spills, and every unit gets a block and room for a second. Then tiles are large."""
            step = AttentionStep(self._attention, self.schedule(chosen))
            warps = step.blocks * step.threads // WARP
            busy = min(1, warps / (4 * self._target.units)) * min(1, step.blocks / self._target.units)
            is_small = 2 * step.shared_bytes <= self._target.shared_bytes
            tile = chosen["block_queries"] * min(64, chosen["block_keys"])
            has_spare_registers = step.registers + 16 <= register_limit(step.threads)
            details = chosen["warp_queries"], chosen["block_keys"], -chosen["stages"]
            return has_spare_registers, round(math.log2(busy)), -chosen["split_keys"], is_small, tile, *details

        every = (dict(zip(_CHOICES, each, strict=True)) for each in itertools.product(*_CHOICES.values()))
        return iter(sorted(filter(self._is_offered, every), key=merit, reverse=True))

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return iter([{**chosen, "split_keys": 1}])

    def older(self, schedule: Knobs) -> Knobs | None:
        return self._staged.older(schedule) if isinstance(schedule, GpuSchedule) else Space(self._staged).default

    @cached_property
    def _staged(self) -> StagedAttentionMenu:
        return StagedAttentionMenu(self._attention, self._target)

    def _is_offered(self, chosen: Chosen) -> bool:
        step = AttentionStep(self._attention, self.schedule(chosen))
        sizes = {"block_queries": step.rows, "block_keys": self._attention.keys}
        if step.scratch:  # A share has a few tiles of keys, and there are only as many as fill the GPU.
            is_long = self._attention.keys >= _LEAST_SHARE * chosen["split_keys"]
            if not is_long or step.blocks > 8 * self._target.units:
                return False
        return all(chosen[name] < max(32, 2 * size) for name, size in sizes.items()) and step.fits(self._target)
