"""An attention's schedule as the cost model sees it. Most features are logarithms to base 2."""

from math import gcd, log2

from tilewright.ir.attention import Attention

from ..layout import ALIASING_PERIOD, ceil_div
from ..menu import Features
from .plan import AttentionPlan


def attention_features(plan: AttentionPlan, cold: bool) -> Features:
    attention, schedule = plan.attention, plan.schedule
    caches = plan.target.caches
    size = plan.dtype.size
    token_bytes = attention.depth * (attention.heads if attention.bshd else 1) * size
    # Each of the two products has a tile of some rows, which together must cover an extent.
    tiles = {"scores": (schedule.key_rows, attention.keys), "results": (schedule.value_rows, attention.depth)}
    return {
        "work": log2(attention.flops),
        "depth": log2(attention.depth),
        "causal waste": attention.causal * plan.width / attention.queries,
        "masked": attention.mask is not None,
        "vector width": log2(schedule.lanes * plan.dtype.bits / plan.target.vector_bits),
        "vectors": log2(schedule.vectors),
        "query edge waste": log2(plan.query_blocks * plan.width / attention.queries),
        **{
            f"{name}: register pressure": rows * schedule.vectors / plan.target.unit.registers
            for name, (rows, _) in tiles.items()
        },
        **{f"{name}: loads per multiply": 1 / rows + 1 / schedule.vectors for name, (rows, _) in tiles.items()},
        **{f"{name}: edge waste": log2(ceil_div(n, rows) * rows / n) for name, (rows, n) in tiles.items()},
        "scratch over L1": log2(plan.thread_bytes / caches.l1),
        "scores over L1": log2(schedule.block_keys * plan.width * size / caches.l1),
        "keys in a block": log2(schedule.block_keys),
        "head over L2": log2(2 * attention.keys * attention.depth * size / caches.l2),
        "stride aliasing": log2(gcd(token_bytes, ALIASING_PERIOD)),
        "unroll": log2(schedule.unroll),
        "threads": log2(schedule.threads),
        "thread imbalance": log2(ceil_div(plan.tasks, schedule.split) * schedule.split / plan.tasks),
    }


def attention_traits(attention: Attention) -> Features:
    """Place a workload among others of its family. Workloads with close traits tend to share good schedules."""
    return {"queries": log2(attention.queries), "keys": log2(attention.keys) / 2, "depth": 2 * log2(attention.depth)}
