"""A schedule as the cost model sees it: named physical quantities, read from its plan."""

import math

from ..schedules.estimate import core_cycles
from ..schedules.layout import ceil_div
from ..schedules.plan import Plan, Source, registers_needed
from ..schedules.schedule import PACKINGS


def features(plan: Plan) -> dict[str, float]:
    schedule, caches, size = plan.schedule, plan.target.caches, plan.contraction.dtype.size
    m, n, k = plan.m, plan.n, plan.k
    multiplies = m.extent * n.extent * k.extent
    at_peak = multiplies / (2 * plan.target.vector_bits // plan.contraction.dtype.bits)
    cycles = core_cycles(plan.contraction, schedule.microkernel, schedule.lanes, plan.rows, plan.vectors)
    busiest = math.prod(min(axis.share, axis.extent) / axis.extent for axis in plan.axes.values())
    innermost = plan.loops[-1] if plan.loops else None
    return {
        "dot product": plan.vector_axis == "k",
        "vectors along m": plan.vector_axis == "m",
        "paired steps": schedule.microkernel == "pairs-n",
        "vector width": schedule.lanes * plan.contraction.dtype.bits / plan.target.vector_bits,
        "tile rows": plan.rows,
        "tile vectors": plan.vectors,
        "register pressure": registers_needed(plan.rows, plan.vectors, plan.instruction) / plan.target.unit.registers,
        "loads per multiply": (plan.rows + plan.vectors) / (plan.rows * plan.vectors),
        "core efficiency": at_peak / cycles,
        "edge waste": m.tiles * m.tile * n.tiles * n.tile / (m.extent * n.extent),
        "unroll": schedule.unroll,
        "loop body": schedule.unroll * plan.rows * plan.vectors,
        "block depth": math.log2(k.block_size),
        "blocks over L2": math.log2((m.block_size + n.block_size) * k.block_size * size / caches.l2),
        "result block over L2": math.log2(m.block_size * n.block_size * size / caches.l2),
        "result passes": math.log2(k.blocks),
        "k innermost": innermost is k,
        "sweeps rows": schedule.sweep == plan.row_source.axis.name,
        "prefetches results": schedule.prefetch_out,
        "prefetch distance": schedule.prefetch_steps,
        "busiest thread's share": busiest,
        "split k": k.threads,
        **_operand(plan, plan.row_source, plan.column_source, "rows"),
        **_operand(plan, plan.column_source, plan.row_source, "columns"),
    }


def _operand(plan: Plan, source: Source, other: Source, role: str) -> dict[str, float]:
    caches, size, depth = plan.target.caches, plan.contraction.dtype.size, plan.k.block_size
    # A source is read again from the start for each block of the other axis whose loop lies around it.
    passes = other.axis.blocks if other.axis in plan.loops[: plan.level(source)] else 1
    traffic = passes / min(other.axis.share, other.axis.extent)
    stride = max(source.layout.line_stride, source.layout.depth_stride) * size
    quantities = {
        **{f"packing {name}": source.packing == name for name in PACKINGS},
        "panel over L1": math.log2(source.axis.tile * depth * size / caches.l1),
        "block over L2": math.log2(source.axis.block_size * depth * size / caches.l2),
        "block tiles": math.log2(source.axis.block_tiles),
        "block reuse": math.log2(ceil_div(plan.tiles_per_block(source), source.axis.block_tiles)),
        "traffic per multiply": math.log2(traffic),
        "unhidden traffic": 0.0 if source.looks_ahead else traffic,
        "copies per multiply": traffic if source.packs_blocks else 0.0,
        "stride aliasing": math.log2(math.gcd(stride, 1 << 16)),
        "looks ahead": source.looks_ahead,
        "threads": source.axis.threads,
    }
    return {f"{role}: {name}": value for name, value in quantities.items()}
