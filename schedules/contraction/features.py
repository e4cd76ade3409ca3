"""A contraction's schedule as the cost model sees it.

Sizes are taken over the caches' sizes, and traffic in bytes for each cycle of arithmetic at the peak rate. So
a feature means the same on every shape and machine. Most are logarithms to base 2.
"""

from math import gcd, log, log2, prod

from tilewright.ir.contraction import Contraction
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import operations
from tilewright.ir.indexing import offset
from tilewright.ir.workload import Workload
from tilewright.targets.instructions import TILE_REGISTERS
from tilewright.targets.target import CACHE_LINE

from ..layout import Layout, ceil_div
from ..menu import KNOWN_GAIN, Features
from .estimate import core_cycles, has_scattered_rows, products_per_cycle, staging_cycles
from .lookahead import stretch
from .plan import PanelSource, Plan

_PAGE = 4096
_HAND_OVER = 1500
"""The cycles that it takes to start other threads and wait for them."""
_WAYS = 8
"""The ways of a typical cache. Addresses that lie a cache's size over this apart compete for one set."""

# The bytes that a typical core moves in a cycle.
_PACKING_RATE = 24
_REVISITING_RATE = 32
"""For the results that each later block along k updates."""
_L2_RATE = 40
_BEYOND_L2_RATE = 16


def contraction_features(plan: Plan, cold: bool) -> Features:
    schedule, caches, size = plan.schedule, plan.target.caches, plan.product.dtype.size
    m, n, k = plan.m, plan.n, plan.k
    peak = products_per_cycle(plan.instruction, plan.product, plan.target)
    vector_peak = 2 * plan.target.vector_bits // plan.product.dtype.bits
    at_peak = m.extent * n.extent * k.extent / peak
    cycles = core_cycles(plan.product, plan.instruction, schedule.microkernel, plan.rows, plan.vectors)
    busiest = prod(axis.busiest / axis.extent for axis in (plan.batch, m, n, k))
    registers = TILE_REGISTERS if plan.instruction.on_tiles else plan.target.unit.registers
    height = plan.row_registers if plan.instruction.on_tiles else plan.rows
    sums = height * plan.vectors
    pause = stretch(plan)

    # Between two passes along k, a result waits while everything that the loops inside cover is updated.
    inside = plan.loops[plan.loops.index(k) + 1 :] if k.blocks > 1 else ()
    waiting = size * prod(min(axis.share, axis.extent) if axis in inside else axis.block_size for axis in (m, n))
    result_traffic = k.blocks * size * peak / k.extent
    swept = plan.axes[schedule.sweep]
    rows = _operand(plan, plan.row_source, plan.column_source, peak, cold)
    columns = _operand(plan, plan.column_source, plan.row_source, peak, cold)

    def traffic(name: str) -> float:
        return 2 ** rows[name] + 2 ** columns[name]

    # The bytes that a typical core moves in a cycle turn each kind of traffic into time, which the model refines.
    revisits = (k.blocks - 1) * size * peak / k.extent
    core = cycles / at_peak + traffic("packing traffic") / _PACKING_RATE + revisits / _REVISITING_RATE
    beyond_l2 = traffic("traffic beyond L2") + result_traffic * _misses(waiting, caches.l2)
    bounds = (core, traffic("traffic beyond L1") / _L2_RATE, beyond_l2 / _BEYOND_L2_RATE)
    estimate = sum(bound**3 for bound in bounds) ** (1 / 3)
    staging, group = staging_cycles(plan.product) / at_peak, plan.instruction.group(plan.product.dtype)
    hand_over = _HAND_OVER * (schedule.threads > 1) / (at_peak * plan.batch.extent)
    return {
        "estimated speed": log2(group) - log2((estimate + staging) * busiest + hand_over),
        KNOWN_GAIN: log(peak / vector_peak),
        "products in a word": log2(group),
        "instruction slots": log2(plan.instruction.slots),
        "steps in a stored word": log2(plan.b.home.steps),
        "unpacking per multiply": plan.product.overhead.for_column / height,
        "scaling per multiply": plan.product.overhead.for_sum,
        "integer": not plan.product.dtype.is_real,
        "staging": log2(staging + 0.003),
        "window": plan.product.is_scattered,
        "row addresses": height * has_scattered_rows(plan.product, plan.rows) / 8,
        "bound by the core": core / estimate,
        "bound by L2": bounds[1] / estimate,
        "bound by memory": bounds[2] / estimate,
        "work": log2(at_peak * plan.batch.extent),
        "depth": log2(k.extent),
        "batches": log2(plan.batch.extent),
        "epilogue operations per cycle": log2(operations(plan.product.epilogue) * peak / k.extent + 0.01),
        "result over L2": log2(m.extent * n.extent * size / caches.l2),
        "dot product": plan.vector_axis == "k",
        "transposed result": plan.vector_axis != "k" and not plan.product.is_dense(plan.product.out, plan.vector_axis),
        "paired steps": plan.step == 2 and plan.vector_axis != "k",
        "vector width": log2(schedule.lanes * plan.product.dtype.bits / plan.target.vector_bits),
        "tile aspect": log2(height / plan.vectors),
        "register pressure": sums / registers,
        "free registers": min(plan.free_registers, 3),
        "loads per multiply": (height + plan.vectors) / sums,
        "broadcasts per multiply": 1 / plan.vectors,
        "core efficiency": log2(at_peak / cycles),
        "edge waste": log2(m.tiles * m.tile * n.tiles * n.tile / (m.extent * n.extent)),
        "partial vectors": bool(plan.column_source.axis.extent % plan.column_lanes) / plan.column_source.axis.tiles,
        "unroll": log2(schedule.unroll),
        "loop body": log2(schedule.unroll * sums),
        "leftover steps": k.block_size % (schedule.unroll * plan.step) / k.block_size,
        "multiplies per tile": log2(sums * k.block_size / plan.step),
        "pauses": pause is not None,
        "multiplies per pause": log2(sums * (pause or k.block_size) / plan.step),
        "blocks over L2": log2((m.block_size + n.block_size) * k.block_size * size / caches.l2),
        "waiting results over L2": log2(waiting / caches.l2),
        "result passes": log2(k.blocks),
        "result traffic": log2(result_traffic),
        "result traffic beyond L2": log2(result_traffic * _misses(waiting, caches.l2) + 0.01),
        "result run": log2(min((n.block_size if swept is n or m.block_tiles == 1 else n.tile) * size, _PAGE)),
        "result stride aliasing": log2(gcd(n.extent * size, _PAGE)),
        "sweeps rows": swept is plan.row_source.axis,
        "prefetches results": schedule.prefetch_out,
        "prefetches vectors": schedule.prefetch_steps > 0,
        "prefetch distance": log2(schedule.prefetch_steps + 1),
        "threads": log2(schedule.threads),
        "thread imbalance": log2(busiest * schedule.threads),
        "work per hand-over": min(log2(at_peak * plan.batch.extent * busiest), 20) if schedule.threads > 1 else 20,
        "split k": k.threads > 1,
        **{f"rows: {name}": value for name, value in rows.items()},
        **{f"columns: {name}": value for name, value in columns.items()},
    }


def contraction_traits(workload: Workload) -> Features:
    return traits_of(workload.lower())


def traits_of(contraction: Contraction) -> Features:
    return {role: log2(contraction.extent(role)) for role in contraction.roles} | product_traits(
        contraction.a.dtype,
        a_along_k=offset(contraction.a).coefficient(contraction.k[-1]) <= 1,
        b_along_n=offset(contraction.b).coefficient(contraction.n[-1]) <= 1,
        is_constant=contraction.b.operand.constant,
        taps=prod(axis.extent for axis in contraction.k[:-1]),
    )


def product_traits(
    dtype: DType, a_along_k: bool, b_along_n: bool, is_constant: bool = False, taps: int = 1
) -> Features:
    """The traits other than sizes."""
    return {
        "element": 3 * log2(dtype.size),
        "taps": log2(taps),
        "a along k": 3 * a_along_k,
        "b along n": 3 * (is_constant or b_along_n),
        "constant": 4 * is_constant,
    }


def _operand(plan: Plan, source: PanelSource, other: PanelSource, peak: int, cold: bool) -> Features:
    caches, size, depth, axis = plan.target.caches, plan.product.dtype.size, plan.k.block_size, source.axis
    whole, across = plan.product.nbytes(source.access), min(other.axis.share, other.axis.extent)
    distinct = whole / (axis.extent * plan.k.extent * size)  # Under 1 where windows overlap.
    panel, block = axis.tile * depth * size * distinct**0.5, axis.block_size * depth * size * distinct
    # A source is read again from the start for each block of the other axis whose loop lies around it.
    passes = other.axis.blocks if other.axis in plan.loops[: plan.level(source)] else 1
    once = size * peak / across * distinct
    fetched = passes * once
    # While tiles follow one another along the other axis, this panel is used again at once.
    stays = plan.schedule.sweep != axis.name or axis.block_tiles == 1
    reread = _misses(_crowded(source.layout, panel if stays else block, size, caches.l1), caches.l1)
    crowded = _crowded(source.layout, block, size, caches.l2)
    tile_traffic = size * peak / other.axis.tile
    from_memory = (cold and source is plan.b) or whole > caches.l3
    copies = fetched if source.packs_blocks else 0 if source.packing == "none" or source.prepacked else once
    home, layout = source.home, source.layout
    run = depth if home.is_along else depth * axis.tile if home.padded else axis.block_size
    is_loaded = plan.vector_axis in (axis.name, "k")
    streams = axis.tile if layout.is_along else 1
    return {
        "extent": log2(axis.extent / (plan.column_lanes if source is plan.column_source else 1)),
        "size over L2": log2(whole / caches.l2),
        "from memory": from_memory,
        "read in place": source.packing == "none",
        "packed ahead": source.packing == "ahead",
        "packed at compile time": source.prepacked,
        "packed in a pass": source.packing == "once" and not source.prepacked,
        "packed with transposes": copies > 0 and (source.stored.line_stride == 1) != (layout.line_stride == 1),
        "packing traffic": log2(copies + 0.01),
        "prefetched": source.prefetch,
        "panel over L1": log2(panel / caches.l1),
        "block over L2": log2(block / caches.l2),
        "block over L2, with aliasing": log2(crowded / caches.l2),
        "block tiles": log2(axis.block_tiles),
        "block reuse": log2(ceil_div(plan.tiles_per_block(source), axis.block_tiles)),
        "traffic beyond L1": log2(fetched + tile_traffic * reread),
        "traffic beyond L2": log2(fetched + tile_traffic * _misses(crowded, caches.l2)),
        "block traffic": log2(fetched),
        "unhidden traffic": log2(0.01 + (0 if source.looks_ahead else fetched * _misses(whole, caches.l2))),
        "dense run": log2(min(run * size, 4 * _PAGE)),
        "streams": log2(streams),
        "streams in one set": log2(1 + streams * gcd(layout.line_stride * size, _PAGE) / _PAGE),
        "pages per tile": log2(1 + min(depth, depth * layout.depth_stride * size / _PAGE) * streams),
        "split loads per multiply": (is_loaded and not layout.padded) * plan.instruction.bits / 512 / other.axis.tile,
        "step stride": log2(min(layout.depth_stride * size, _PAGE)),
        "stride aliasing": log2(gcd(max(layout.line_stride, layout.depth_stride) * size, 4 * _PAGE)),
        "threads": log2(axis.threads),
    }


def _crowded(layout: Layout, nbytes: float, size: int, cache: int) -> float:
    """The room that so many bytes take in a cache, when a stride of a power of two confines them to few sets."""
    if layout.padded or layout.is_along:
        return nbytes
    return nbytes * max(1.0, gcd(layout.depth_stride * size, cache // _WAYS) / max(CACHE_LINE, layout.width * size))


def _misses(nbytes: float, cache: int) -> float:
    """The share of reads that miss, when this much is read again and again. It rises smoothly around half the cache."""
    fill = (2 * nbytes / cache) ** 3
    return fill / (1 + fill)
