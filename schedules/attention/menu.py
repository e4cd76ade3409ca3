"""The choices that the search is offered for an attention."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from tilewright.ir.attention import Attention
from tilewright.ir.sizes import symbols_in
from tilewright.targets.target import CpuTarget

from ..contraction.plan import registers_needed
from ..knobs import Knobs
from ..layout import ceil_div, round_up
from ..menu import Chosen, Hints, Wish
from ..ranges.menu import Switch, widest_range
from .plan import FLOPS_PER_THREAD, AttentionPlan, AttentionSchedule, effort

FEW_QUERIES = 5
"""Up to so many queries, the default schedule has its vectors along the depth."""
_MOST_ALONG_DEPTH = 16
"""With more queries, that is never faster."""
_BLOCK_LIMITS = (24, 48, 72, 128, 192, 256, 512)

_Choices: TypeAlias = Callable[[Chosen], Sequence[Any]]


@dataclass(frozen=True)
class AttentionMenu:
    family: ClassVar[type[Knobs]] = AttentionSchedule
    hints: ClassVar[Hints] = Hints(least_stays=frozenset({"block_keys"}), most_stays=frozenset({"block_keys"}))

    attention: Attention
    target: CpuTarget
    threads: int

    @property
    def kinds(self) -> int:
        return len(self._directions({}))

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        def either(along_queries: _Choices, along_depth: _Choices = lambda _: [1]) -> _Choices:
            return lambda chosen: (along_depth if chosen["along"] == "depth" else along_queries)(chosen)

        queries, keys, depth = self.attention.queries, self.attention.keys, self.attention.depth
        return {
            "along": self._directions,
            "lanes": either(lambda _: self._lanes(queries), lambda _: self._lanes(depth)),
            "vectors": either(lambda x: self._vectors(x, queries, 4), lambda x: self._vectors(x, depth, 8)),
            "key_rows": either(lambda chosen: self._rows(chosen, keys)),
            "value_rows": either(lambda chosen: self._rows(chosen, depth), self._heads),
            "block_keys": either(self._blocks),
            "unroll": either(lambda _: [unroll for unroll in (1, 2, 4, 8) if unroll <= depth]),
            "split": self._splits,
        }

    def schedule(self, chosen: Chosen) -> AttentionSchedule:
        return AttentionSchedule(**chosen)

    def chosen(self, schedule: AttentionSchedule) -> dict[str, Any]:
        return schedule.knobs()

    def plan(self, schedule: AttentionSchedule) -> AttentionPlan:
        return AttentionPlan(self.attention, schedule, self.target)

    def starting_points(self) -> Iterator[Wish]:
        first, *others = self._starts_along_queries()
        if self.attention.queries <= _MOST_ALONG_DEPTH:
            kinds = (self._start_along_depth(), first)
            yield from kinds if self.attention.queries <= FEW_QUERIES else reversed(kinds)
        else:
            yield first
        yield from others

    def _start_along_depth(self) -> Wish:
        """Let a tile cover a whole group of heads, unless some threads would then have no task."""
        attention = self.attention
        tasks = attention.batch * attention.heads * attention.queries
        heads = [n for n in range(1, 9) if attention.group % n == 0 and (n == 1 or tasks // n >= self.threads)][-1]
        lanes = self._lanes(attention.depth)[-1]
        vectors = [n for n in self._vectors({"lanes": lanes}, attention.depth, 8) if self._fits(lanes, heads, n)]
        return {
            "along": "depth",
            "lanes": lanes,
            "vectors": _evenest(vectors or [1], ceil_div(attention.depth, lanes)),
            "value_rows": heads,
            **dict.fromkeys(("key_rows", "block_keys", "unroll"), 1),
            "split": self.threads,
        }

    def _starts_along_queries(self) -> Iterator[Wish]:
        """Start with the squarest tile, and let a block of scores fill up to a third of the first-level cache."""
        lanes = self._lanes(self.attention.queries)[-1]
        size = self.attention.dtype.wide.size
        vector_counts = (4, 3, 2, 1) if self.target.unit.registers > 16 else (2, 3, 1)
        for vectors in vector_counts:
            yield {
                "along": "queries",
                "lanes": lanes,
                "vectors": vectors,
                "key_rows": lambda _, rows: _evenest(rows, self.attention.keys),
                "value_rows": lambda _, rows: _evenest(rows, self.attention.depth),
                "block_keys": self.target.caches.l1 // (3 * lanes * vectors * size),
                "unroll": 4,
                "split": self.threads,
            }

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        chosen = {**chosen, "along": "queries"}  # Along the depth, the scratch grows with the keys.
        yield {**chosen, "block_keys": 1}
        yield {**chosen, "block_keys": 1, "vectors": 1}
        yield {**chosen, "block_keys": 1, "vectors": 1, "split": 1, "lanes": 1, "key_rows": 1}

    def _directions(self, _: Chosen) -> list[str]:
        return ["queries", "depth"] if self.attention.queries <= _MOST_ALONG_DEPTH else ["queries"]

    def _lanes(self, extent: int) -> list[int]:
        """Offer the two widest vectors that the extent fills more than half of, or else the narrowest."""
        widths = [bits // self.attention.dtype.wide.bits for bits in self.target.widths]
        return [lanes for lanes in widths if lanes == widths[0] or extent > lanes // 2][-2:]

    def _vectors(self, chosen: Chosen, extent: int, most: int) -> range:
        return range(1, min(most, ceil_div(extent, chosen["lanes"])) + 1)

    def _fits(self, lanes: int, rows: int, vectors: int) -> bool:
        dtype = self.attention.dtype.wide
        instruction = self.target.instructions(dtype)["fma"][lanes * dtype.bits]
        return registers_needed(rows, vectors, instruction) <= self.target.unit.registers

    def _tallest(self, chosen: Chosen) -> int:
        return max(rows for rows in range(1, 17) if self._fits(chosen["lanes"], rows, chosen["vectors"]))

    def _rows(self, chosen: Chosen, extent: int) -> range:
        """Offer from the tallest tile that fits in the registers down to half of its height."""
        most = min(extent, self._tallest(chosen))
        return range(ceil_div(most, 2), most + 1)

    def _heads(self, chosen: Chosen) -> list[int]:
        return [rows for rows in range(1, self._tallest(chosen) + 1) if self.attention.group % rows == 0]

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
        if chosen["along"] == "depth":
            tasks = attention.batch * attention.heads // chosen["value_rows"] * attention.queries
            work = effort(attention)
        else:
            tasks = attention.batch * attention.heads * ceil_div(attention.queries, chosen["lanes"] * chosen["vectors"])
            work = attention.flops
        most = max(1, min(self.threads, tasks, work // FLOPS_PER_THREAD))
        has_ample_work = work > 64 * most * FLOPS_PER_THREAD
        return [most] if has_ample_work else sorted({max(1, most // 2), most})


def attention_switch(attention: Attention) -> Switch:
    """The number of queries decides which way the vectors run."""
    symbols = symbols_in(attention.queries)
    return Switch(symbols[0], (FEW_QUERIES, 256)) if symbols else widest_range(attention)


def _evenest(choices: Sequence[int], extent: int) -> int:
    """Choose the height that needs the fewest tiles and, among those, leaves the last tile fullest."""
    return min(choices, key=lambda rows: (ceil_div(extent, rows), rows))
