"""A contraction's menu on a GPU. What would exceed a block's registers or shared memory is never offered."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

from tilewright.ir.contraction import Contraction
from tilewright.ir.errors import UnsupportedError
from tilewright.targets.gpus import ALIGNMENT, WARP, GpuTarget

from ..knobs import Knobs
from ..layout import ceil_div
from ..menu import Chosen, Hints, Wish
from .estimate import product_costs
from .plan import GpuPlan
from .product import TENSOR_DEPTH, GpuSchedule, exceeded, instructions, layouts, product_plan, product_step, sources

_TILING = ("instruction", "block_m", "block_n", "warp_m", "warp_n", "thread_m", "thread_n")
_STARTS = 24


class GpuProductMenu:
    """A value is offered if the schedule fits with the knobs after it at their most frugal."""

    family: ClassVar[type[Knobs]] = GpuSchedule
    hints = Hints(most_stays=frozenset({"block_k"}))

    def __init__(self, contraction: Contraction, target: GpuTarget, fast: bool) -> None:
        if contraction.fill:
            raise UnsupportedError(f"{target} pads a convolution only with zeros; run one with fill on a CPU")
        self._contraction, self._target, self._fast = contraction, target, fast
        self._size = min(contraction.a.dtype.size, contraction.b.dtype.size)
        self._choices = cache(self._find_choices)
        self._tilings = cache(self._find_tilings)

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        def choices(name: str, chosen: Chosen) -> Sequence[Any]:
            return self._choices(name, tuple(chosen.items()))

        return {name: partial(choices, name) for name in GpuSchedule.__dataclass_fields__}

    def schedule(self, chosen: Chosen) -> GpuSchedule:
        return GpuSchedule(**chosen)

    def chosen(self, schedule: GpuSchedule) -> dict[str, Any]:
        return schedule.knobs()

    def plan(self, schedule: GpuSchedule) -> GpuPlan:
        return product_plan(self._contraction, schedule, self._target, self._fast)

    def starting_points(self) -> Iterator[Wish]:
        def cycles(schedule: GpuSchedule) -> float:
            return product_costs(product_step(self._contraction, schedule), self._target).total

        def splits(schedule: GpuSchedule) -> Iterator[GpuSchedule]:
            return (replace(schedule, split_k=each) for each in self._splits(schedule))

        usual = (min(splits(self._usual(each)), key=cycles) for each in self._tilings())
        return (each.knobs() for each in sorted(usual, key=cycles)[:_STARTS])

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return ({**chosen, "split_k": each} for each in (16, 4, 2, 1) if each < chosen["split_k"])

    def _find_choices(self, name: str, before: tuple[tuple[str, Any], ...]) -> list[Any]:
        chosen = dict(before)
        if name in _TILING:
            return list(dict.fromkeys(each[name] for each in self._tilings() if chosen.items() <= each.items()))
        schedule = self._frugal(chosen)
        step = product_step(self._contraction, schedule)
        depth = self._contraction.extent("k")
        widest = max(feed.width * feed.size for feed in (step.a, step.b))
        depths = (schedule.block_k << power for power in range(3 if schedule.instruction == "fma" else 4))
        offered: dict[str, Sequence[Any]] = {
            "layout_a": layouts(schedule.instruction, self._contraction.a),
            "layout_b": layouts(schedule.instruction, self._contraction.b),
            "vector": [x for x in (4, 8) if max(step.a.size, step.b.size) <= x < widest] + [ALIGNMENT],
            "block_k": [x for x in depths if x < 2 * depth or x == schedule.block_k],
            "padding": (0, 16, 32),
            "stages": range(2, min(5, max(2, step.tiles["k"] + 1)) + 1),
            "group": [x for x in (1, 4, 8, 16) if x == 1 or (x < 2 * step.tiles["m"] and step.tiles["n"] > 1)],
            "split_k": self._splits(schedule),
        }
        return [each for each in offered[name] if self._fits(self._frugal(chosen | {name: each}))]

    def _find_tilings(self) -> list[dict[str, Any]]:
        """List the nested tiles of a block, a warp and a thread that fit the device and are not far too large."""
        found = []
        most_m, most_n = (max(32, min(256, 2 * self._contraction.extent(role) - 1)) for role in "mn")
        for instruction in instructions(self._contraction, self._fast):
            is_tensor = instruction == "mma"
            thread_tiles = itertools.product((2, 4, 8), (4, 8, 16) if is_tensor else (2, 4, 8))
            lane_rows = (8,) if is_tensor else (4, 8)
            warp_grids = itertools.product((1, 2, 4, 8), repeat=2)
            for (m, n), lanes, (down, across) in itertools.product(thread_tiles, lane_rows, warp_grids):
                warp_m, warp_n = m * lanes, n * WARP // lanes
                block_m, block_n = warp_m * down, warp_n * across
                tiling = dict(zip(_TILING, (instruction, block_m, block_n, warp_m, warp_n, m, n), strict=True))
                is_wanted = 16 <= block_m <= most_m and 16 <= block_n <= most_n and 2 <= down * across <= 16
                if is_wanted and self._fits(self._frugal(tiling)):
                    found.append(tiling)
        return sorted(found, key=lambda tiling: [*tiling.values()][1:])

    def _frugal(self, chosen: Chosen) -> GpuSchedule:
        """Complete a schedule with the choices that need the fewest registers and the least shared memory.

        Where the instruction allows it, a tile lies as its operand does, since that takes the fewest copies.
        """
        c, instruction = self._contraction, chosen["instruction"]
        a, b = (x.along if x.along in layouts(instruction, x.element) else "k" for x in sources(c, "line"))
        least = TENSOR_DEPTH // self._size if instruction == "mma" else max(8, ALIGNMENT // self._size)
        rest: dict[str, Any] = {
            "vector": ALIGNMENT,
            "block_k": least,
            "padding": 0,
            "stages": 2,
            "group": 1,
            "split_k": 1,
        }
        knobs: dict[str, Any] = {"layout_a": a, "layout_b": b, **rest, **chosen}
        return GpuSchedule(**knobs)

    def _usual(self, tiling: Chosen) -> GpuSchedule:
        """Add the usual improvements to a tiling, as long as they leave room for a second block on each unit."""
        schedule = self._frugal(tiling)
        depth = 2 * schedule.block_k if schedule.block_k < self._contraction.extent("k") else schedule.block_k
        for change in ({"padding": 16}, {"stages": 3}, {"block_k": depth}, {"group": 8}):
            changed = GpuSchedule.from_knobs(schedule.knobs() | change)
            step = product_step(self._contraction, changed)
            if self._fits(changed) and 2 * step.shared_bytes <= self._target.shared_bytes:
                schedule = changed
        return schedule

    def _splits(self, schedule: GpuSchedule) -> list[int]:
        step = product_step(self._contraction, replace(schedule, split_k=1))
        most = min(step.trips // 2, ceil_div(8 * self._target.units, step.blocks))
        return [1 << power for power in range(9) if 1 << power <= max(1, most)]

    def _fits(self, schedule: GpuSchedule) -> bool:
        return not exceeded(product_step(self._contraction, schedule), self._target)
