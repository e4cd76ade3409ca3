"""The choices that the search is offered for an attention."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.ir.attention import Attention
from tilewright.targets.target import CpuTarget

from ..contraction.plan import registers_needed
from ..knobs import Knobs
from ..layout import ceil_div, round_up
from ..menu import Chosen, Hints, Wish
from .plan import AttentionPlan, AttentionSchedule

_FLOPS_PER_THREAD = 1 << 17
"""With less work than this, a thread costs more to start than it saves."""
_BLOCK_LIMITS = (24, 48, 72, 128, 192, 256, 512)


@dataclass(frozen=True)
class AttentionMenu:
    family: ClassVar[type[Knobs]] = AttentionSchedule
    hints: ClassVar[Hints] = Hints(least_stays=frozenset({"block_keys"}), most_stays=frozenset({"block_keys"}))

    attention: Attention
    target: CpuTarget
    threads: int

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        return {
            "lanes": self._lanes,
            "vectors": lambda chosen: range(1, min(4, ceil_div(self.attention.queries, chosen["lanes"])) + 1),
            "key_rows": lambda chosen: self._rows(chosen, self.attention.keys),
            "value_rows": lambda chosen: self._rows(chosen, self.attention.depth),
            "block_keys": self._blocks,
            "unroll": lambda _: [unroll for unroll in (1, 2, 4, 8) if unroll <= self.attention.depth],
            "split": self._splits,
        }

    def schedule(self, chosen: Chosen) -> AttentionSchedule:
        return AttentionSchedule(**chosen)

    def chosen(self, schedule: AttentionSchedule) -> dict[str, Any]:
        return schedule.knobs()

    def plan(self, schedule: AttentionSchedule) -> AttentionPlan:
        return AttentionPlan(self.attention, schedule, self.target)

    def starting_points(self) -> Iterator[Wish]:
        """Start with the squarest tile, and let a block of scores fill up to a third of the first-level cache."""
        lanes = self._lanes({})[-1]
        size = self.attention.dtype.wide.size
        vector_counts = (4, 3, 2, 1) if self.target.unit.registers > 16 else (2, 3, 1)
        for vectors in vector_counts:
            yield {
                "lanes": lanes,
                "vectors": vectors,
                "key_rows": lambda _, rows: _evenest(rows, self.attention.keys),
                "value_rows": lambda _, rows: _evenest(rows, self.attention.depth),
                "block_keys": self.target.caches.l1 // (3 * lanes * vectors * size),
                "unroll": 4,
                "split": self.threads,
            }

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        yield {**chosen, "block_keys": 1}
        yield {**chosen, "block_keys": 1, "vectors": 1}
        yield {**chosen, "block_keys": 1, "vectors": 1, "split": 1, "lanes": 1, "key_rows": 1}

    def _lanes(self, _: Chosen) -> list[int]:
        """Offer the two widest vectors that the queries fill more than half of, or else the narrowest."""
        widths = [bits // self.attention.dtype.wide.bits for bits in self.target.widths]
        return [lanes for lanes in widths if lanes == widths[0] or self.attention.queries > lanes // 2][-2:]

    def _rows(self, chosen: Chosen, extent: int) -> range:
        """Offer from the tallest tile that fits in the registers down to half of its height."""
        dtype = self.attention.dtype.wide
        instruction = self.target.instructions(dtype)["fma"][chosen["lanes"] * dtype.bits]
        fitting = (
            n for n in range(1, 17) if registers_needed(n, chosen["vectors"], instruction) <= self.target.unit.registers
        )
        most = min(extent, max(fitting))
        return range(ceil_div(most, 2), most + 1)

    def _blocks(self, chosen: Chosen) -> list[int]:
        """For each limit, offer the size that cuts the keys into nearly equal blocks of whole tiles."""
        keys = self.attention.keys
        rows = chosen["key_rows"]
        step = math.lcm(rows, chosen["lanes"]) if self.attention.mask else rows
        block_counts = (ceil_div(keys, limit) for limit in _BLOCK_LIMITS)
        sizes = (round_up(ceil_div(keys, count), step) for count in block_counts)
        return sorted({min(size, round_up(keys, rows)) for size in sizes})

    def _splits(self, chosen: Chosen) -> list[int]:
        attention = self.attention
        tasks = attention.batch * attention.heads * ceil_div(attention.queries, chosen["lanes"] * chosen["vectors"])
        most = max(1, min(self.threads, tasks, attention.flops // _FLOPS_PER_THREAD))
        has_ample_work = attention.flops > 64 * most * _FLOPS_PER_THREAD
        return [most] if has_ample_work else sorted({max(1, most // 2), most})


def _evenest(choices: Sequence[int], extent: int) -> int:
    """Choose the height that needs the fewest tiles and, among those, leaves the last tile fullest."""
    return min(choices, key=lambda rows: (ceil_div(extent, rows), rows))
