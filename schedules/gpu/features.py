"""A GPU schedule as the cost model sees it."""

from math import gcd, log2

from tilewright.targets.gpus import WARP, GpuTarget

from ..layout import ceil_div, round_up
from ..menu import Features
from .estimate import product_costs
from .fused_attention import AttentionStep
from .loops import LoopStep
from .operands import SharedFeed
from .plan import GpuPlan, register_limit, resident_blocks
from .product import ProductStep
from .warp_groups import BoxFeed, GroupStep

_LOOP_REGISTERS = 32
"""How many registers a thread of a loop nest is assumed to use."""


def gpu_product_features(plan: GpuPlan, cold: bool) -> Features:
    assert isinstance(plan.main, ProductStep | GroupStep)
    return _launch(plan, plan.main.registers, cold) | _product(plan.main, plan.target)


def gpu_loop_features(plan: GpuPlan, cold: bool) -> Features:
    assert isinstance(plan.main, LoopStep)
    return _launch(plan, _LOOP_REGISTERS, cold) | _loops(plan.main)


def gpu_attention_features(plan: GpuPlan, cold: bool) -> Features:
    step = plan.main
    if not isinstance(step, AttentionStep):
        return gpu_product_features(plan, cold)
    s = step.schedule
    return _launch(plan, step.registers, cold) | {
        "register pressure": step.registers / register_limit(step.threads),
        "shared memory": step.shared_bytes / plan.target.shared_bytes,
        "reads for each multiply": log2(1 / s.warp_queries + 1 / s.block_keys),
        "fetches for each multiply": -log2(s.block_queries),
        "work between barriers": log2(s.warp_queries * s.block_keys * step.depth),
        "edge waste": log2(round_up(step.rows, s.block_queries) / step.rows),
        "key waste": log2(round_up(step.attention.keys, s.block_keys) / step.attention.keys),
        "stages": s.stages,
        "split": log2(s.split_keys),
    }


def _launch(plan: GpuPlan, registers: int, cold: bool) -> Features:
    step, target = plan.main, plan.target
    resident = resident_blocks(target, step, registers)
    return {
        "threads in a block": log2(step.threads),
        "occupancy": log2(min(resident, step.blocks / target.units) * step.threads / target.unit_threads),
        "waves": log2(step.blocks / (target.units * resident)),
        "wave waste": log2(round_up(step.blocks, target.units) / step.blocks),
        "operands over L2": log2(sum(each.nbytes for each in step.operands) / target.caches.l2),
        "cold": cold,
    }


def _loops(step: LoopStep) -> Features:
    rows, team = step.rows, step.schedule.team
    return {
        "team": log2(team),
        "terms for each thread": log2(ceil_div(rows.length, team)),
        "team waste": log2(round_up(rows.length, team) / rows.length),
        "coalesced": log2(min(team, WARP) if rows.is_dense_within else max(1, WARP // team)),
        "joins": len(rows.reductions) * log2(team),
        "barriers": len(rows.reductions) * (team > WARP),
        "rows for each team": log2(step.schedule.items),
    }


def _product(step: ProductStep | GroupStep, target: GpuTarget) -> Features:
    s, c = step.schedule, step.contraction
    costs = product_costs(step, target)
    work = c.extent("batch") * c.extent("m") * c.extent("n") * c.extent("k")
    parts = {name: getattr(costs, name) for name in ("arithmetic", "shared", "fetching", "waiting")}
    # A wave is the blocks that run at one time. It covers a patch of tiles, and reads their panels of `a` and `b`.
    down = min(s.group, step.tiles["m"])
    across = min(step.tiles["n"], ceil_div(target.units, down))
    wave = (ceil_div(target.units, across) * s.block_m + across * s.block_n) * c.extent("k") * step.a.size
    return {
        "estimated speed": log2(work / costs.total / target.units / target.lanes),
        "work": log2(work),
        "tensor cores": s.instruction != "fma",
        "warp groups": s.warp_groups,
        **{f"bound by {name}": cycles / sum(parts.values()) for name, cycles in parts.items()},
        "register pressure": step.registers / register_limit(step.threads),
        "shared memory": step.shared_bytes / target.shared_bytes,
        "reads for each multiply": log2(1 / s.thread_m + 1 / s.thread_n),
        "fetches for each multiply": log2(1 / s.block_m + 1 / s.block_n),
        "warp shape": log2(s.warp_m / s.warp_n),
        "edge waste": log2(step.blocks * step.trips * s.block_m * s.block_n * s.block_k / work),
        "work between barriers": log2(s.thread_m * s.thread_n * s.block_k),
        "trips": log2(step.trips),
        "stages": s.stages,
        "split": log2(s.split_k),
        "a wave's panels over L2": log2(wave / target.caches.l2),
        **{f"{name}: {what}": x for name, feed in (("a", step.a), ("b", step.b)) for what, x in _feed(feed).items()},
    }


def _feed(feed: SharedFeed | BoxFeed) -> Features:
    return {
        "bytes in a copy": log2(feed.swizzle if isinstance(feed, BoxFeed) else feed.width * feed.size),
        "dense along k": feed.layout == "k",
        "turned while copied": feed.layout != feed.source.along,
        "bank conflicts": 0 if isinstance(feed, BoxFeed) else log2(gcd(feed.pitch * feed.size, 128) / 16),
    }
