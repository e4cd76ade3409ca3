"""The choices that the search is offered for a contraction, once its instruction is chosen."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.targets.instructions import Instruction
from tilewright.targets.target import CpuTarget

from ..layout import ceil_div, round_up
from ..menu import WHOLE, Chosen, Wish
from .grids import FLOPS_PER_THREAD, factorisations
from .legality import MAX_UNROLL
from .plan import (
    Axis,
    depth_tile,
    fits_panels,
    free_registers,
    must_pack,
    register_depth,
    register_height,
    step_of,
    tile_sides,
)
from .product import Access, Product
from .schedule import ORDERS, VECTOR_AXES, Schedule

_VECTORS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_UNROLLS = (1, 2, 4, 8, 16)
_LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_DEPTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_SHALLOW_DEPTHS = (4, 8, 16, 32)
_GRID_AXES = ("batch", "m", "n", "k")

_SKINNY = 32
"""With no more lines than this on one side, the other operand is streamed rather than reused."""
_MAX_UNROLLED = 224
"""Multiply-accumulates in one loop body. More would fall out of the decoded-instruction cache."""
_MAX_SPLIT_RESULTS = 1 << 16
_MIN_SPLIT_DEPTH = 256


@dataclass(frozen=True)
class ProductMenu:
    name: str
    widths: Mapping[int, Instruction]
    """The instruction of that name in each width, by its bits."""
    product: Product
    target: CpuTarget
    threads: int

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        return {
            "microkernel": lambda chosen: [x for x in self._microkernels(chosen) if self._lanes({"microkernel": x})],
            "lanes": self._lanes,
            "vectors": self._vectors,
            "rows": self._rows,
            "grid": self._grids,
            "unroll": self._unrolls,
            "block_k": self._depths,
            "block_m": lambda chosen: self._blocks(chosen, "m"),
            "block_n": lambda chosen: self._blocks(chosen, "n"),
            "order": self._orders,
            "sweep": self._sweeps,
            "pack_a": lambda chosen: self._packings(chosen, self.product.a, "m"),
            "pack_b": lambda chosen: self._packings(chosen, self.product.b, "n"),
            "prefetch_a": lambda chosen: self._prefetches(chosen, self.product.a, "m"),
            "prefetch_b": lambda chosen: self._prefetches(chosen, self.product.b, "n"),
            "prefetch_out": lambda chosen: (False, True) if self.spills(self.product.out) else (False,),
            "prefetch_steps": self._prefetch_steps,
        }

    def schedule(self, chosen: Chosen) -> Schedule:
        knobs = {name: value for name, value in chosen.items() if name not in ("vectors", "rows", "grid")}
        grid = {f"threads_{axis}": count for axis, count in zip(_GRID_AXES, chosen["grid"], strict=True)}
        return Schedule(tile_m=self.tile(chosen, "m"), tile_n=self.tile(chosen, "n"), **knobs, **grid)

    def chosen(self, schedule: Schedule) -> dict[str, Any]:
        knobs = schedule.knobs()
        rows, columns = self.sides(schedule.microkernel)
        return knobs | {
            "vectors": knobs[f"tile_{columns}"] // _column_lanes(knobs),
            "rows": knobs[f"tile_{rows}"],
            "grid": tuple(knobs[f"threads_{axis}"] for axis in _GRID_AXES),
        }

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        """Pack single blocks, then leave k whole, then shrink the blocks, then read in place."""
        copied = [f"pack_{x.name}" for x in (self.product.a, self.product.b) if not x.constant]
        wish = {**chosen, **{knob: "block" for knob in copied if chosen[knob] != "none"}}
        yield wish
        if chosen["grid"][-1] > 1:
            wish = wish | {"grid": _largest_unsplit}
            yield wish
        for axes, divisor in (("mn", 4), ("mn", WHOLE), ("k", 2), ("k", WHOLE)):
            least = _DEPTHS[0] if axes == "k" else 0
            wish = wish | {f"block_{axis}": max(least, wish[f"block_{axis}"] // divisor) for axis in axes}
            yield wish
        yield {**chosen, "grid": wish["grid"], **dict.fromkeys(copied, "none")}
        yield wish | dict.fromkeys(copied, "none")

    def instruction(self, chosen: Chosen) -> Instruction:
        return self.widths[chosen["lanes"] * self.product.dtype.bits]

    def sides(self, microkernel: str) -> tuple[str, str]:
        return tile_sides(self.product, microkernel)

    def tile(self, chosen: Chosen, axis: str) -> int:
        if axis == "k":
            usual = depth_tile(chosen["microkernel"], chosen["lanes"], chosen["unroll"], packs=True)
            return math.lcm(usual, self.product.depth_unit(self.tile(chosen, "m"), self.tile(chosen, "n")))
        is_row = axis == self.sides(chosen["microkernel"])[0]
        return int(chosen["rows"] if is_row else chosen["vectors"] * _column_lanes(chosen))

    def axis(self, chosen: Chosen, name: str) -> Axis:
        extent, threads = self.product.extents[name], chosen["grid"][_GRID_AXES.index(name)]
        block = chosen.get(f"block_{name}", extent)
        return Axis(name, extent, self.tile(chosen, name), block, threads, self.product.slope(name))

    def spills(self, access: Access) -> bool:
        """Whether an operand is too large to stay in the first-level cache."""
        return self.product.nbytes(access) > self.target.caches.l1

    def has_few_columns(self, tile: Chosen) -> bool:
        """Whether two tiles cover all the columns."""
        column_axis = self.sides(tile["microkernel"])[1]
        return self.product.extents[column_axis] <= 2 * self.tile(tile, column_axis)

    def least_traffic(self, tile: Chosen, grids: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """The thread grid whose busiest thread finishes first, counting its arithmetic and what it reads."""
        extents = self.product.extents

        def cost(grid: tuple[int, ...]) -> float:
            batches, k = ceil_div(extents["batch"], grid[0]), extents["k"] / grid[3]
            m, n = (self.axis({**tile, "grid": grid}, axis).busiest for axis in "mn")
            adding_up = extents["m"] * extents["n"] * grid[3] * (grid[3] > 1)
            handing_over = 100_000 * (math.prod(grid) > 1)
            return batches * (m * n * k + 12 * (m + n) * k + 64 * adding_up) + handing_over

        return min(grids, key=cost)

    def _microkernels(self, _: Chosen) -> list[str]:
        product, a = self.product, self.product.a
        m, n, k = (product.extents[axis] for axis in "mnk")
        instruction = self.widths[max(self.widths)]
        lanes = instruction.bits // product.dtype.bits
        dense = not any(must_pack(product, x, "dot") for x in (a, product.b))
        is_blocked = not product.out.is_even("n")
        is_plain = not (product.is_scattered or is_blocked)
        pairs = a.stride("k") == 1 and (a.is_even("k") or a.run("k") % 2 == 0) and not is_blocked
        if instruction.on_tiles:
            return ["tiles"] if self._suits_tiles(instruction) else []
        if instruction.short_sums:
            return ["outer-n"] if a.is_even("k") or a.run("k") % instruction.steps == 0 else []
        if instruction.rows > 1:
            return ["pairs-n"] if pairs else []
        offered = {
            "outer-n": n > 1 or m == 1 or not is_plain,
            "outer-m": m > 1 and is_plain,
            "pairs-n": pairs and lanes >= 8 and 1 < n < 3 * lanes and min(m, k) >= 4,
            "dot": is_plain and not instruction.by_lane and k >= 4 and (dense or min(m, n) <= 16),
        }
        if self.product.weight_format:  # Its panels are made for vectors that run along n.
            offered |= {"outer-n": True, "outer-m": False, "dot": False}
        return [name for name, is_offered in offered.items() if is_offered]

    def _suits_tiles(self, instruction: Instruction) -> bool:
        """Whether the operands can be cut into registers that are not mostly empty."""
        product, lanes = self.product, instruction.bits // self.product.dtype.bits
        panel = product.weight_format.panel if product.weight_format else lanes
        columns = lanes if product.out.is_even("n") else product.out.run("n")
        is_dense = not product.is_scattered or product.a.stride("k") == 1
        rows = min(product.extents["m"], register_height(product, instruction))
        is_filled = rows >= 2 and min(product.extents["n"], register_depth(product, instruction)) >= 4
        return is_dense and is_filled and not any(size % lanes for size in (panel, columns))

    def _lanes(self, chosen: Chosen) -> list[int]:
        """Narrow vectors only serve short axes, and wide ones only axes that half of them cannot hold."""
        extent = self.product.extents[VECTOR_AXES[chosen["microkernel"]]]
        extent *= 2 if chosen["microkernel"] == "pairs-n" else 1
        widths = sorted(bits // self.product.dtype.bits for bits in self.widths)
        if not self.product.out.is_even("n"):
            widths = [lanes for lanes in widths if self.product.out.run("n") % lanes == 0]
        if weight_format := self.product.weight_format:
            widths = [lanes for lanes in widths if weight_format.panel % lanes == 0]
        useful = [lanes for lanes in widths if lanes == widths[0] or extent > lanes // 2]
        return [lanes for lanes in useful if lanes == useful[-1] or extent <= 8 * lanes]

    def _most_rows(self, chosen: Chosen, vectors: int) -> int:
        instruction = self.instruction(chosen)
        # Interleaving takes registers too: for the two vectors as loaded, and for the shuffles' patterns.
        reserved = 3 if chosen["microkernel"] == "pairs-n" else 0
        height = register_height(self.product, instruction)
        rows = self.target.unit.registers // vectors * height
        while rows and free_registers(self.product, instruction, rows, vectors, self.target) < reserved:
            rows -= height
        return rows

    def _vectors(self, chosen: Chosen) -> list[int]:
        rows, columns = (self.product.extents[axis] for axis in self.sides(chosen["microkernel"]))
        most = ceil_div(columns, _column_lanes(chosen))
        counts = [count for count in _VECTORS if self._most_rows(chosen, count) >= min(rows, 3)]
        if weight_format := self.product.weight_format:
            counts = [x for x in counts if fits_panels(x * _column_lanes(chosen), chosen["lanes"], weight_format.panel)]
        return [count for count in counts if count <= most] or counts[:1]

    def _rows(self, chosen: Chosen) -> Sequence[int]:
        """A tile of under half the registers cannot hide the arithmetic's latency."""
        extent = self.product.extents[self.sides(chosen["microkernel"])[0]]
        most = self._most_rows(chosen, chosen["vectors"])
        if self.instruction(chosen).on_tiles:
            height = register_height(self.product, self.instruction(chosen))
            return sorted({min(rows, extent) for rows in range(height, most + 1, height)})
        most = min(extent, most, 16)
        return range(ceil_div(most, 2), most + 1)

    def _most_threads(self, chosen: Chosen) -> dict[str, int]:
        """Along each axis of the grid."""
        extents = self.product.extents
        splits_k = extents["batch"] * extents["m"] * extents["n"] <= _MAX_SPLIT_RESULTS
        return {
            "batch": extents["batch"],
            **{axis: ceil_div(extents[axis], self.tile(chosen, axis)) for axis in "mn"},
            "k": max(1, extents["k"] // _MIN_SPLIT_DEPTH) if splits_k else 1,
        }

    def _grids_of(self, count: int, limits: Sequence[int]) -> list[tuple[int, ...]]:
        """The grids of exactly so many threads."""
        return factorisations(count, limits)

    def _grids(self, chosen: Chosen) -> list[tuple[int, ...]]:
        limits = tuple(self._most_threads(chosen).values())
        worthwhile = self.product.work // FLOPS_PER_THREAD
        count = max(1, min(self.threads, worthwhile, math.prod(limits)))
        while not (grids := self._grids_of(count, limits)):
            count -= 1
        # Where threads barely pay for themselves, fewer may be faster.
        while count > 1 and worthwhile < 64 * count:
            count //= 2
            grids = self._grids_of(count, limits) + grids
        # Splitting k takes workspace, which a small device may not have.
        return grids if any(grid[-1] == 1 for grid in grids) else [(1, 1, 1, 1), *grids]

    def _unrolls(self, chosen: Chosen) -> list[int]:
        if self.instruction(chosen).on_tiles:
            return [register_depth(self.product, self.instruction(chosen))]
        steps = ceil_div(self.product.extents["k"], step_of(chosen["microkernel"], chosen["lanes"]))
        unit = self.instruction(chosen).steps
        most = max(unit, min(2 * steps - 1, _MAX_UNROLLED // (chosen["rows"] * chosen["vectors"])))
        if not self.product.a.is_even("k"):
            run = self.product.a.run("k") // step_of(chosen["microkernel"], chosen["lanes"])
            return [unroll for unroll in range(unit, min(most, MAX_UNROLL) + 1, unit) if run % unroll == 0]
        least = min(chosen["lanes"], most // 2) if self.instruction(chosen).by_lane else unit
        return [unroll for unroll in _UNROLLS if least <= unroll <= most]

    def _depths(self, chosen: Chosen) -> list[int]:
        k, (a, b) = self.axis(chosen, "k"), (self.product.a, self.product.b)
        depths = {_balanced(k, ceil_div(depth, k.tile)) for depth in _DEPTHS} | {k.share}
        # Shallow blocks let a skinny product read its large operand row after row, as it is stored.
        rows = self.product.extents[self.sides(chosen["microkernel"])[0]]
        must_copy = any(must_pack(self.product, x, chosen["microkernel"]) for x in (a, b))
        in_place = not must_copy and not self._needs_panels(chosen)
        if chosen["microkernel"] != "dot" and rows <= _SKINNY and in_place and (self.spills(a) or self.spills(b)):
            iteration = depth_tile(chosen["microkernel"], chosen["lanes"], chosen["unroll"], packs=False)
            depths |= {d for d in _SHALLOW_DEPTHS if d % iteration == 0 and 2 * d <= k.share - k.tile}
        return sorted(depths)

    def _blocks(self, chosen: Chosen, name: str) -> list[int]:
        axis = self.axis(chosen, name)
        if not any(map(self.spills, self.product.accesses)):
            return [axis.share]
        return sorted({_balanced(axis, tiles) for tiles in _LADDER} | {axis.share})

    def _loops(self, chosen: Chosen) -> str:
        return "".join(name for name in "mnk" if self.axis(chosen, name).blocks > 1)

    def _orders(self, chosen: Chosen) -> list[str]:
        loops = self._loops(chosen)
        distinct: dict[str, str] = {}
        for order in ORDERS:
            distinct.setdefault("".join(name for name in order if name in loops), order)
        return list(distinct.values())

    def _sweeps(self, chosen: Chosen) -> list[str]:
        return [name for name in "mn" if self.axis(chosen, name).block_tiles > 1] or ["m"]

    def _needs_panels(self, chosen: Chosen) -> bool:
        """Whether constant weights can only be read from packed panels."""
        return bool(self.product.weight_format or self.instruction(chosen).short_sums)

    def _has_next_block(self, chosen: Chosen, name: str) -> bool:
        return self.axis(chosen, name).blocks > 1 or self.axis(chosen, "k").blocks > 1

    def _packings(self, chosen: Chosen, access: Access, name: str) -> list[str]:
        if chosen["block_k"] % self.tile(chosen, "k") or not access.is_even(name, "k"):
            return ["none"]
        other = self.axis(chosen, "n" if name == "m" else "m")
        required = must_pack(self.product, access, chosen["microkernel"])
        if access.constant:
            may_stay = not required and not self._needs_panels(chosen) and other.extent <= _SKINNY
            return ["none", "once"] if may_stay else ["once"]
        is_loaded = VECTOR_AXES[chosen["microkernel"]] == name
        pays = other.tiles > 1 and (is_loaded or self.spills(access))
        offered = {
            "none": not required,
            "block": required or pays,
            "ahead": pays and not required and is_loaded and self._has_next_block(chosen, name),
            "once": (required or pays)
            and self.product.extents["batch"] == 1
            and (other.threads > 1 or other.blocks > 1),
        }
        return [packing for packing, is_offered in offered.items() if is_offered]

    def _prefetches(self, chosen: Chosen, access: Access, name: str) -> tuple[bool, ...]:
        is_open = chosen[f"pack_{access.name}"] != "ahead" and self._has_next_block(chosen, name)
        is_open = is_open and access.is_even(name, "k")
        return (False, True) if is_open and self.spills(access) else (False,)

    def _prefetch_steps(self, chosen: Chosen) -> list[int]:
        if self.instruction(chosen).on_tiles or not (self.spills(self.product.a) or self.spills(self.product.b)):
            return [0]
        return [steps for steps in (0, 4, 16) if 2 * steps <= chosen["block_k"]]


def _largest_unsplit(_: Chosen, grids: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The grid with the most threads that does not split k."""
    return max((grid for grid in grids if grid[-1] == 1), key=math.prod)


def _column_lanes(chosen: Chosen) -> int:
    return int(chosen["lanes"]) // step_of(chosen["microkernel"], chosen["lanes"])


def _balanced(axis: Axis, tiles: int) -> int:
    """The size of the fewest equal blocks of at most this many tiles that cover a share."""
    return round_up(ceil_div(axis.share, ceil_div(axis.share, tiles * axis.tile)), axis.tile)
