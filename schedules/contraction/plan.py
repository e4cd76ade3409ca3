"""The plan: everything that follows from a schedule. Code generation and the cost model both read it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.expr import Expr
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import greatest
from tilewright.ir.weight_format import WeightFormat
from tilewright.targets.instructions import TILE_REGISTERS, Instruction
from tilewright.targets.target import CACHE_LINE, CpuTarget

from ..layout import Layout, PanelPacking, ceil_div, round_up
from ..storage import Packing, Storage
from .grids import Grids
from .outliers import OutlierPacking
from .product import Access, Product
from .schedule import VECTOR_AXES, Schedule


class Axis:
    """An axis is shared among threads and cut into blocks, both in whole tiles. Only its last tile is short."""

    def __init__(self, name: str, extent: int, tile: int, block: int, threads: int, slope: int = 0) -> None:
        """With a `slope` of 1 or -1 the axis is a side of a triangle, whose work grows or shrinks along it."""
        self.name, self.extent, self.tile, self.block, self.threads = name, extent, tile, block, threads
        self.tiles = ceil_div(extent, tile)
        self.share = ceil_div(self.tiles, threads) * tile
        """The most that one thread takes, rounded up to whole tiles."""
        self.busiest: float = min(self.share, extent)
        """The work of the thread that has most, in elements of average cost."""
        self.bounds = _equal_areas(self.tiles, threads, slope) if slope and threads > 1 else None
        """The tiles at which the shares begin and end, if they are not equally long."""
        if self.bounds:
            shares = list(itertools.pairwise(self.bounds))
            self.share = max(stop - start for start, stop in shares) * tile
            heights = [start + stop if slope > 0 else 2 * self.tiles - start - stop for start, stop in shares]
            areas = [(stop - start) * height for (start, stop), height in zip(shares, heights, strict=True)]
            self.busiest = extent * max(areas) / self.tiles**2
        self.blocks = ceil_div(self.share, block)
        """The number of blocks in a share."""
        self.block_tiles = min(block, self.share) // tile
        self.block_size = min(block, self.share, extent)
        """The most elements that a block really has."""


def _equal_areas(tiles: int, threads: int, slope: int) -> list[int]:
    """Cut a triangle into strips of about the same area, none of them empty."""
    bounds = [0]
    for part in range(1, threads + 1):
        ideal = round(tiles * math.sqrt(part / threads))
        bounds.append(min(max(ideal, bounds[-1] + 1), tiles - (threads - part)))
    return bounds if slope > 0 else [tiles - bound for bound in reversed(bounds)]


@dataclass(frozen=True)
class PanelSource:
    """Where the microkernel gets the panels of `a` or `b`: from the operand itself, or from a packed copy."""

    access: Access
    axis: Axis
    packing: str
    stored: Layout
    """The operand as the caller holds it."""
    layout: Layout
    """The operand as the microkernel reads it."""
    prefetch: bool

    @property
    def name(self) -> str:
        return self.access.name

    @property
    def batches(self) -> int:
        """How many different matrices it has. A convolution's weights repeat for each image."""
        return self.access.run("batch") if "batch" in self.access.digits else 1

    @property
    def prepacked(self) -> bool:
        return self.packing == "once" and self.access.constant

    @property
    def workspace(self) -> int:
        """The elements of workspace that it takes. Packing ahead alternates between two buffers."""
        copies = {"none": 0, "block": 1, "ahead": 2, "once": 0 if self.prepacked else 1}[self.packing]
        return copies * self.layout.batch_stride

    @property
    def packs_blocks(self) -> bool:
        return self.packing in ("block", "ahead")

    @property
    def looks_ahead(self) -> bool:
        return self.prefetch or self.packing == "ahead"

    @property
    def home(self) -> Layout:
        """The layout of the memory that each new block comes from."""
        return self.layout if self.packing == "once" else self.stored


@dataclass(frozen=True)
class Scratch:
    """Offsets, in words from the start of the scratch."""

    offsets: Mapping[str, int]
    """The offset of each packed operand, and under the result's name that of the unfinished sums."""
    thread_stride: int
    """From one thread's packed blocks to the next thread's."""
    nbytes: int


def stored_layout(access: Access, axis: str, width: int) -> Layout:
    """An operand where it lies, as panels of so many lines along m or n."""
    return Layout.in_place(width, access.stride("batch"), access.stride(axis), access.stride("k"), access.paired)


def step_of(microkernel: str, lanes: int) -> int:
    """How far along k one round of multiply-accumulates goes. So many lanes hold parts of the same sum."""
    return {"dot": lanes, "pairs-n": 2}.get(microkernel, 1)


def depth_tile(microkernel: str, lanes: int, unroll: int, packs: bool) -> int:
    """What blocks along k are multiples of: an unrolled iteration, and a vector if the kernel packs."""
    return math.lcm(unroll * step_of(microkernel, lanes), lanes if packs else 1)


def tile_sides(product: Product, microkernel: str) -> tuple[str, str]:
    """The axes of a tile's rows and of its columns. A dot product's columns lie densely in the result."""
    is_along_m = product.out.stride("m") == 1 and (product.extents["n"] == 1 or product.out.stride("n") != 1)
    swapped = microkernel == "outer-m" or (microkernel == "dot" and is_along_m)
    return ("n", "m") if swapped else ("m", "n")


def registers_needed(rows: int, vectors: int, instruction: Instruction) -> int:
    """The sums, one side of the tile held whole, and one register that streams the other side."""
    if instruction.steps > 1:  # The columns of all the steps are held, and so is one row of short sums.
        return (rows + instruction.steps + 1) * vectors + 1 + instruction.temporaries
    rows = ceil_div(rows, instruction.rows)
    return rows * vectors + (rows if holds_rows(rows, vectors, instruction) else vectors) + 1 + instruction.temporaries


def register_height(product: Product, instruction: Instruction) -> int:
    """How many rows of a tile one register holds. In a tile register they must be evenly spaced."""
    if not instruction.on_tiles:
        return instruction.rows
    most = instruction.bits // product.dtype.bits
    if product.a.is_even("m"):
        return most
    return max(rows for rows in range(1, most + 1) if product.a.run("m") % rows == 0)


def register_depth(product: Product, instruction: Instruction) -> int:
    """How many words along k an instruction on tile registers should take. They must be neighbours in `a`.

    A last step that is shorter than the others needs padded copies, which cost more than one further step.
    """
    most, run = instruction.bits // product.dtype.bits, product.a.run("k")
    evenly = max(words for words in range(1, most + 1) if run % words == 0)
    return evenly if not product.a.is_even("k") or run // evenly <= ceil_div(run, most) + 1 else most


def free_registers(product: Product, instruction: Instruction, rows: int, vectors: int, target: CpuTarget) -> int:
    """How many are left beside a tile. It is negative if the tile does not fit."""
    if not instruction.on_tiles:
        return target.unit.registers - registers_needed(rows, vectors, instruction)
    down = ceil_div(rows, register_height(product, instruction))
    return TILE_REGISTERS - (down * vectors + down + vectors)


def holds_rows(rows: int, vectors: int, instruction: Instruction) -> bool:
    return instruction.by_lane or rows < vectors


def fits_panels(tile: int, lanes: int, panel: int) -> bool:
    """Whether tiles this wide can be read from such panels: each vector must lie within one panel."""
    are_whole_vectors = tile % lanes == 0 and panel % lanes == 0
    return tile == panel or (are_whole_vectors and (panel % tile == 0 or tile % panel == 0))


def must_pack(product: Product, access: Access, microkernel: str) -> bool:
    """Whether the microkernel loads vectors from this operand along an axis that is not dense.

    A stored triangle is packed too, to fill in the other one. Only a solve never reads beyond it.
    """
    if access.structure and not product.solves:
        return True
    axis = "k" if microkernel == "tiles" and access is product.a else VECTOR_AXES[microkernel]
    if access.paired and axis == "k":  # Two loads hold a vector of each of the two lines.
        return False
    return axis in access.digits and not product.is_dense(access, axis)


class Plan:
    """A tile has `rows` by `vectors` sums. An outer product broadcasts its rows and loads its columns."""

    grids: Grids | None = None
    """Set if some extent is only known at run time. The axes then have the greatest extents, and one thread each."""

    def __init__(self, product: Product, schedule: Schedule, target: CpuTarget) -> None:
        self.product, self.schedule, self.target = product, schedule, target
        self.vector_axis = VECTOR_AXES[schedule.microkernel]
        widths = product.instructions(target)[schedule.instruction]
        self.instruction = widths[schedule.lanes * product.dtype.bits]
        self.line_elements = CACHE_LINE // product.dtype.size
        self.step = step_of(schedule.microkernel, schedule.lanes)

        extents = {name: greatest(extent) for name, extent in product.extents.items()}
        packs = schedule.pack_a != "none" or schedule.pack_b != "none"
        tile_k = depth_tile(schedule.microkernel, schedule.lanes, schedule.unroll, packs)
        tile_k = math.lcm(tile_k, product.depth_unit(schedule.tile_m, schedule.tile_n))
        self.batch = Axis("batch", extents["batch"], 1, 1, schedule.threads_batch)
        self.m = Axis("m", extents["m"], schedule.tile_m, schedule.block_m, schedule.threads_m, product.slope("m"))
        self.n = Axis("n", extents["n"], schedule.tile_n, schedule.block_n, schedule.threads_n, product.slope("n"))
        self.k = Axis("k", extents["k"], tile_k, schedule.block_k, schedule.threads_k)
        self.axes = {axis.name: axis for axis in (self.batch, self.m, self.n, self.k)}

        self.a = self._source(product.a, self.m, schedule.pack_a, schedule.prefetch_a)
        self.b = self._source(product.b, self.n, schedule.pack_b, schedule.prefetch_b)
        self.sources = (self.a, self.b)
        swapped = tile_sides(product, schedule.microkernel)[0] == "n"
        self.row_source, self.column_source = (self.b, self.a) if swapped else (self.a, self.b)
        self.column_lanes = schedule.lanes // self.step
        """How many columns one register of sums covers."""
        self.rows = self.row_source.axis.tile
        self.vectors = self.column_source.axis.tile // self.column_lanes
        self.register_height = register_height(product, self.instruction)
        self.row_registers = ceil_div(self.rows, self.register_height)
        self.free_registers = free_registers(product, self.instruction, self.rows, self.vectors, target)

    @cached_property
    def loops(self) -> tuple[Axis, ...]:
        """The loops over blocks that run more than once, outermost first."""
        return tuple(self.axes[name] for name in self.schedule.order if self.axes[name].blocks > 1)

    def level(self, source: PanelSource) -> int:
        """How many of `loops` lie around the place where a new block of `source` begins."""
        own = [depth for depth, axis in enumerate(self.loops, 1) if axis in (source.axis, self.k)]
        return max(own, default=0)

    def streams(self, source: PanelSource) -> bool:
        """Whether each tile reads another panel of `source`, while the other operand's panel is used again."""
        return self.schedule.sweep == source.axis.name and source.axis.block_tiles > 1

    def tiles_per_block(self, source: PanelSource) -> int:
        """How many tiles are computed from one block of `source` before the next begins."""
        other = self.n if source is self.a else self.m
        whole_share = other in self.loops[self.level(source) :]
        return source.axis.block_tiles * (other.share // other.tile if whole_share else other.block_tiles)

    @property
    def converts_sums(self) -> bool:
        """Whether the result has another type than the sums."""
        return self.product.types.result != self.product.types.sum

    @property
    def keeps_sums_apart(self) -> bool:
        """Whether unfinished sums wait in the scratch. Otherwise they wait in the result itself."""
        return self.k.threads > 1 or (self.converts_sums and self.k.blocks > 1)

    @cached_property
    def summed(self) -> Expr:
        """The value of the epilogue that a tile's registers end with.

        Where they hold whole integer sums, column beside column, they begin with the corrections in place of zeros.
        """
        product = self.product
        is_whole = self.k.blocks == self.k.threads == 1 and not product.accumulates
        lies_as_result = self.schedule.microkernel == "outer-n" and product.is_dense(product.out, "n")
        may_begin = is_whole and lies_as_result and product.changes_type and not product.dtype.is_real
        return product.corrected_sum if may_begin else product.sum

    @cached_property
    def weight_format(self) -> WeightFormat | None:
        """The format of `b`, if that is packed into panels at compile time.

        It is the one that the workload names. A workload that names none gets panels as wide as the tile.
        """
        if not self.product.b.constant or self.schedule.pack_b != "once" or self.vector_axis == "k":
            return None
        return self.product.weight_format or self.product.format_for(self.instruction, self.schedule.tile_n)

    @cached_property
    def scratch(self) -> Scratch:
        offsets: dict[str, int] = {}
        end = 0

        def reserve(name: str, elements: int) -> None:
            nonlocal end
            offsets[name] = end
            end += round_up(elements, self.line_elements)

        if self.keeps_sums_apart:
            reserve(self.product.out.name, self.k.threads * self.result_elements)
        for source in self.sources:
            if source.packing == "once":
                reserve(source.name, source.workspace)
        shared = end
        for source in self.sources:
            if source.packs_blocks:
                reserve(source.name, source.workspace)
        threads = greatest(self.grids.threads) if self.grids else self.schedule.threads
        total = (shared + (end - shared) * threads) * self.product.dtype.size
        return Scratch(offsets, end - shared, total)

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.product.stages, self.scratch.nbytes)

    @property
    def workspace_bytes(self) -> int:
        return self.storage.workspace_bytes

    @property
    def result_elements(self) -> int:
        return math.prod(self.product.extents[axis] for axis in ("batch", "m", "n"))

    @property
    def panels(self) -> dict[str, PanelPacking]:
        """What is packed at compile time, by its home."""
        if self.outlier_packing:
            return {self.b.access.home: self.outlier_packing}
        return {
            source.access.home: PanelPacking(
                (source.batches, source.axis.extent, self.k.extent), source.stored, source.layout
            )
            for source in self.sources
            if source.prepacked
        }

    @property
    def outlier_packing(self) -> OutlierPacking | None:
        """It takes the workload's longest runs, so every instruction with short sums reads the same packed copy."""
        if not self.instruction.short_sums:
            return None
        shape = (self.b.batches, self.n.extent, self.k.extent)
        return OutlierPacking(shape, self.b.stored, self.b.layout, self.product.types.short_sums)

    def packings(self, operands: Sequence[Operand]) -> dict[str, Packing]:
        """The constants that the kernel expects to be given already staged or packed."""
        homes = {access.home for access in self.product.accesses}
        return self.storage.packings([operand for operand in operands if operand.name in homes], self.panels)

    def _source(self, access: Access, axis: Axis, packing: str, prefetch: bool) -> PanelSource:
        if access is self.product.b and self.weight_format:
            panel = self.weight_format.panel
            packed = Layout.across(panel, axis.extent, self.k.extent)
            return PanelSource(access, axis, packing, stored_layout(access, axis.name, panel), packed, prefetch)
        stored = layout = stored_layout(access, axis.name, axis.tile)
        if packing != "none":
            lines, depth = axis.extent, self.k.extent
            if packing != "once":
                lines, depth = axis.block_tiles * axis.tile, self.k.block_size
            # A broadcast operand can lie either way, so it is only transposed where that is free.
            broadcast = self.vector_axis not in (axis.name, "k")
            free = (packing == "once" and access.constant) or access.structure
            is_read_along_k = self.vector_axis == "k" or (broadcast and self.instruction.on_tiles)
            if is_read_along_k or (broadcast and not free and stored.depth_stride == 1):
                layout = Layout.along(axis.tile, lines, depth, self.line_elements)
            else:
                layout = Layout.across(axis.tile, lines, depth)
        return PanelSource(access, axis, packing, stored, layout, prefetch)
