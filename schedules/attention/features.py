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
    token_bytes = attention.depth * (attention.key_heads if attention.bshd else 1) * size
    # Each of the two products has a tile of some rows, which together must cover an extent.
    tiles = {"scores": (schedule.key_rows, attention.keys), "results": (schedule.value_rows, attention.depth)}
    if is_along_depth := schedule.along == "depth":
        tiles = {"scores": (1, attention.keys), "results": (schedule.value_rows, attention.group)}
    # Summing across lanes makes one query along the depth cost about as much as two lanes of queries.
    lanes_paid = 2 * attention.queries if is_along_depth else plan.query_blocks * plan.width
    keys_held = attention.keys if is_along_depth else schedule.block_keys
    scores_held = keys_held * (schedule.value_rows if is_along_depth else plan.width)
    return {
        "work": log2(attention.flops),
        "depth": log2(attention.depth),
        "causal waste": (attention.causal and not is_along_depth) * plan.width / attention.queries,
        "masked": attention.mask is not None,
        "vector width": log2(schedule.lanes * plan.dtype.bits / plan.target.vector_bits),
        "vectors": log2(schedule.vectors),
        "query edge waste": log2(lanes_paid / attention.queries),
        **{
            f"{name}: register pressure": rows * schedule.vectors / plan.target.unit.registers
            for name, (rows, _) in tiles.items()
        },
        **{f"{name}: loads per multiply": 1 / rows + 1 / schedule.vectors for name, (rows, _) in tiles.items()},
        **{f"{name}: edge waste": log2(ceil_div(n, rows) * rows / n) for name, (rows, n) in tiles.items()},
        "scratch over L1": log2(plan.thread_bytes / caches.l1),
        "scores over L1": log2(scores_held * size / caches.l1),
        "keys in a block": log2(keys_held),
        "head over L2": log2(2 * attention.keys * attention.depth * size / caches.l2),
        "stride aliasing": log2(gcd(token_bytes, ALIASING_PERIOD)),
        "unroll": log2(schedule.unroll),
        "threads": log2(schedule.threads),
        "thread imbalance": log2(ceil_div(plan.tasks, schedule.split) * schedule.split / plan.tasks),
    }


def attention_traits(attention: Attention) -> Features:
    """Place a workload among others of its family. Workloads with close traits tend to share good schedules."""
    return {"queries": log2(attention.queries), "keys": log2(attention.keys) / 2, "depth": 2 * log2(attention.depth)}
