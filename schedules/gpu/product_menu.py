"""A contraction's menu on a GPU. What would exceed a block's registers or shared memory is never offered."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

from tilewright.ir.contraction import Contraction
from tilewright.ir.errors import UnsupportedError
from tilewright.targets.gpus import ALIGNMENT, GROUP_ROWS, TENSOR_DEPTH, WARP, GpuTarget

from ..knobs import Knobs
from ..layout import ceil_div
from ..menu import Chosen, Hints, Wish
from .estimate import product_costs
from .operands import sources
from .plan import GpuPlan
from .product import GpuSchedule, ProductStep
from .product_plan import MAX_STAGES, exceeded, has_whole_boxes, instructions, layouts, product_plan, product_step
from .warp_groups import SWIZZLES, GroupStep

_TILING = ("instruction", "block_m", "block_n", "warp_groups", "warp_m", "warp_n", "thread_m", "thread_n")
_FEEDING = ("layout_a", "layout_b", "vector", "swizzle", "block_k", "padding", "stages", "group", "split_k")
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

        return {name: partial(choices, name) for name in (*_TILING, *_FEEDING)}

    def schedule(self, chosen: Chosen) -> GpuSchedule:
        return GpuSchedule(**chosen)

    def chosen(self, schedule: GpuSchedule) -> dict[str, Any]:
        return schedule.knobs()

    def plan(self, schedule: GpuSchedule) -> GpuPlan:
        return product_plan(self._contraction, schedule, self._target, self._fast)

    def starting_points(self) -> Iterator[Wish]:
        return (each.knobs() for each in self._best_of(self._tilings())[:_STARTS])

    def older(self, schedule: GpuSchedule) -> GpuSchedule | None:
        if schedule.instruction == "fma":
            return None
        offered = instructions(self._contraction, self._target, self._fast)
        instruction = offered[offered.index(schedule.instruction) + 1]
        return self._best_of([each for each in self._tilings() if each["instruction"] == instruction])[0]

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        return ({**chosen, "split_k": each} for each in (16, 4, 2, 1) if each < chosen["split_k"])

    def _find_choices(self, name: str, before: tuple[tuple[str, Any], ...]) -> list[Any]:
        chosen = dict(before)
        if name in _TILING:
            return list(dict.fromkeys(each[name] for each in self._tilings() if chosen.items() <= each.items()))
        offered = self._offered(name, self._frugal(chosen))
        return [each for each in offered if self._fits(self._frugal(chosen | {name: each}))]

    def _offered(self, name: str, schedule: GpuSchedule) -> Sequence[Any]:
        """A knob's values, given the knobs before it. They may not all fit."""
        step = product_step(self._contraction, schedule)
        depths = (schedule.block_k << power for power in range(4 if schedule.instruction == "mma" else 3))
        offered: dict[str, Sequence[Any]] = {
            "layout_a": layouts(self._contraction, schedule.instruction)[0],
            "layout_b": layouts(self._contraction, schedule.instruction)[1],
            "block_k": [x for x in depths if x < 2 * self._contraction.extent("k") or x == schedule.block_k],
            "group": [x for x in (1, 4, 8, 16) if x == 1 or (x < 2 * step.tiles["m"] and step.tiles["n"] > 1)],
            "split_k": self._splits(schedule),
        }
        if isinstance(step, GroupStep):
            offered |= {"vector": [ALIGNMENT], "swizzle": SWIZZLES, "padding": [0], "stages": range(2, MAX_STAGES + 1)}
        else:
            widest = max(feed.width * feed.size for feed in (step.a, step.b))
            offered |= {
                "vector": [x for x in (4, 8) if max(step.a.size, step.b.size) <= x < widest] + [ALIGNMENT],
                "swizzle": [0],
                "padding": (0, 16, 32),
                "stages": range(2, min(5, max(2, step.tiles["k"] + 1)) + 1),
            }
        return offered[name]

    def _find_tilings(self) -> list[dict[str, Any]]:
        """List the nested tiles of a block, a warp and a thread that fit the device and are not far too large."""
        found = []
        for instruction in instructions(self._contraction, self._target, self._fast):
            least = GROUP_ROWS if instruction == "wgmma" else 32
            most_m, most_n = (max(least, min(256, 2 * self._contraction.extent(role) - 1)) for role in "mn")
            for sizes in _group_tilings() if instruction == "wgmma" else _warp_tilings(instruction):
                tiling: dict[str, Any] = dict(zip(_TILING, (instruction, *sizes), strict=True))
                is_wanted = 16 <= tiling["block_m"] <= most_m and 16 <= tiling["block_n"] <= most_n
                if is_wanted and self._fits(self._frugal(tiling)):
                    found.append(tiling)
        return sorted(found, key=lambda tiling: [*tiling.values()][1:])

    def _frugal(self, chosen: Chosen) -> GpuSchedule:
        """Complete a schedule with the choices that need the fewest registers and the least shared memory.

        Where the instruction allows it, a tile lies as its operand does, since that takes the fewest copies.
        """
        c, instruction = self._contraction, chosen["instruction"]
        pairs = zip(sources(c, "line"), layouts(c, instruction), strict=True)
        a, b = (source.along if source.along in readable else readable[0] for source, readable in pairs)
        swizzle = chosen.get("swizzle", SWIZZLES[0] if instruction == "wgmma" else 0)
        depths = {
            "fma": max(8, ALIGNMENT // self._size),
            "mma": TENSOR_DEPTH // self._size,
            "wgmma": max(swizzle, 2 * TENSOR_DEPTH) // self._size,
        }
        least = {"vector": ALIGNMENT, "block_k": depths[instruction], "padding": 0, "stages": 2, "group": 1}
        knobs: dict[str, Any] = {"layout_a": a, "layout_b": b, "swizzle": swizzle, "split_k": 1, **least, **chosen}
        return GpuSchedule(**knobs)

    def _best_of(self, tilings: Sequence[Chosen]) -> list[GpuSchedule]:
        """The usual schedule of each tiling with its best split of k, in the order of their estimated times."""

        def cycles(schedule: GpuSchedule) -> float:
            return product_costs(product_step(self._contraction, schedule), self._target).total

        def splits(schedule: GpuSchedule) -> Iterator[GpuSchedule]:
            return (replace(schedule, split_k=each) for each in self._splits(schedule))

        return sorted((min(splits(self._usual(each)), key=cycles) for each in tilings), key=cycles)

    def _usual(self, tiling: Chosen) -> GpuSchedule:
        """Add the usual improvements to a tiling.

        Warp groups have a unit to themselves, so they take all its shared memory. Others leave room for a second block.
        """
        schedule = self._frugal(tiling)
        changes: list[Chosen]
        if schedule.instruction == "wgmma":
            changes = [{"swizzle": x, "block_k": x // self._size} for x in SWIZZLES[1:]]
            changes += [{"stages": each} for each in range(3, MAX_STAGES + 1)]
            room = self._target.shared_bytes
        else:
            depth = 2 * schedule.block_k if schedule.block_k < self._contraction.extent("k") else schedule.block_k
            changes = [{"padding": 16}, {"stages": 3}, {"block_k": depth}]
            room = self._target.shared_bytes // 2
        for change in (*changes, {"group": 8}):
            changed = replace(schedule, **change)
            if self._fits(changed) and product_step(self._contraction, changed).shared_bytes <= room:
                schedule = changed
        return schedule

    def _splits(self, schedule: GpuSchedule) -> list[int]:
        step = product_step(self._contraction, replace(schedule, split_k=1))
        most = min(step.trips // 2, ceil_div(8 * self._target.units, step.blocks))
        return [1 << power for power in range(9) if 1 << power <= max(1, most)]

    def _fits(self, schedule: GpuSchedule) -> bool:
        step = product_step(self._contraction, schedule)
        return (isinstance(step, ProductStep) or has_whole_boxes(step)) and not exceeded(step, self._target)


def _warp_tilings(instruction: str) -> Iterator[tuple[int, ...]]:
    """Yield the sizes in `_TILING` for blocks of 2 to 16 warps."""
    is_tensor = instruction == "mma"
    thread_tiles = itertools.product((2, 4, 8), (4, 8, 16) if is_tensor else (2, 4, 8))
    warp_grids = [(down, across) for down in (1, 2, 4, 8) for across in (1, 2, 4, 8) if 2 <= down * across <= 16]
    for (m, n), lanes, (down, across) in itertools.product(thread_tiles, (8,) if is_tensor else (4, 8), warp_grids):
        warp_m, warp_n = m * lanes, n * WARP // lanes
        yield warp_m * down, warp_n * across, 0, warp_m, warp_n, m, n


def _group_tilings() -> Iterator[tuple[int, ...]]:
    """Yield the sizes in `_TILING` for one or two warp groups, each with one or two sets of 64 rows."""
    for groups, rows, columns in itertools.product((1, 2), (GROUP_ROWS, 2 * GROUP_ROWS), (32, 64, 128, 256)):
        yield groups * rows, columns, groups, rows // 4, columns, rows // 32, columns // 4
