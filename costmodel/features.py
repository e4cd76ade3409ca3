"""A schedule as the cost model sees it: named physical quantities, read from its plan. Most are logarithms."""

from collections import Counter
from functools import singledispatch
from math import gcd, log, log2, prod
from typing import Any

from tilewright.ir.attention import Attention
from tilewright.ir.contraction import Contraction
from tilewright.ir.custom import Custom
from tilewright.ir.indexing import offset
from tilewright.ir.nest import Nest
from tilewright.schedules.algorithms.plans import LibraryPlan, TransformedPlan
from tilewright.schedules.attention.plan import AttentionPlan
from tilewright.schedules.contraction.plan import Plan
from tilewright.schedules.gpu.plan import GpuPlan
from tilewright.schedules.layout import ceil_div
from tilewright.schedules.loops.estimate import loop_costs
from tilewright.schedules.loops.form import form_of
from tilewright.schedules.loops.plan import LoopPlan

from .contraction_features import ALGORITHM_GAIN, contraction_features
from .gpu_features import gpu_features


@singledispatch
def features(plan: Any, cold: bool) -> dict[str, float]:
    """`cold` says that the weights come from memory on every call. A plug-in's plan describes itself."""
    return dict(plan.features())


features.register(Plan, contraction_features)
features.register(GpuPlan, gpu_features)


@features.register
def _(plan: TransformedPlan | LibraryPlan, cold: bool) -> dict[str, float]:
    described = contraction_features(plan.inner, cold)
    return described | {"threads": log2(plan.schedule.threads), ALGORITHM_GAIN: log(plan.gain)}


@features.register
def _(plan: LoopPlan, cold: bool) -> dict[str, float]:
    costs, schedule, form, caches = loop_costs(plan), plan.schedule, plan.form, plan.target.caches
    last, results = form.axes[-1], form.result.operand
    nbytes = results.nbytes + sum(operand.nbytes for operand in form.nest.operands)
    strides = [(x.stride(plan.row_axis) or 1) * x.operand.dtype.size for x in (form.result, *form.addresses.values())]
    run = min(form.extents[last], schedule.block * plan.tile[last] or form.extents[last])
    return {
        "estimated speed": log2(form.nest.operations / costs.total),
        "core efficiency": log2(form.nest.operations / costs.core / plan.target.vector_bits),
        "work": log2(form.nest.operations),
        "operations per byte": log2(form.nest.operations / nbytes),
        "operands over L1": log2(nbytes / caches.l1),
        "operands over L2": log2(nbytes / caches.l2),
        "bound by arithmetic": costs.arithmetic / costs.core,
        "bound by latency": costs.waiting / costs.core,
        "bound by loop overhead": costs.overhead / costs.core,
        "bound by memory": costs.memory / (costs.memory + costs.core),
        **{
            f"{way} loads": costs.loads[way] / costs.core
            for way in ("single", "dense", "strided", "transposed", "gathered")
        },
        "register pressure": costs.registers / plan.target.unit.registers,
        "vector width": log2(schedule.lanes * results.dtype.bits / plan.target.vector_bits),
        "vectors along reductions": plan.vector_axis is None,
        "vectors": log2(schedule.vectors),
        "rows": log2(schedule.rows),
        "row distance": schedule.row_axis,
        "row stride aliasing": log2(1 + (schedule.rows - 1) * max(gcd(stride, 4096) for stride in strides) / 4096),
        "edge waste": log2(prod(plan.tiles(axis) * plan.tile[axis] / form.extents[axis] for axis in form.axes)),
        "dense run": log2(min(run * results.dtype.size, 16384)),
        "prefetches": schedule.prefetch,
        "blocked": schedule.block > 0,
        "terms written out": log2(
            1 + sum(prod(form.extents[x] for x in plan.loops(node)[1]) for node in form.reductions)
        ),
        "reductions": min(len(form.reductions), 3),
        "borders": any(address.guards for address in form.addresses.values()),
        "threads": log2(schedule.threads),
        "thread imbalance": log2(costs.busiest * schedule.threads),
        "threads share rows": schedule.split > 1 and schedule.split_axis < len(form.axes) - 1,
    }


@features.register
def _(plan: AttentionPlan, cold: bool) -> dict[str, float]:
    attention, schedule, caches, size = plan.attention, plan.schedule, plan.target.caches, plan.dtype.size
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
        "stride aliasing": log2(gcd(attention.depth * (attention.heads if attention.bshd else 1) * size, 4096)),
        "unroll": log2(schedule.unroll),
        "threads": log2(schedule.threads),
        "thread imbalance": log2(ceil_div(plan.tasks, schedule.split) * schedule.split / plan.tasks),
    }


@singledispatch
def traits(lowered: object) -> dict[str, float]:
    """What makes two workloads want the same schedule, scaled so that 1 is like doubling a size."""
    raise NotImplementedError(type(lowered))


@traits.register
def _(lowered: Contraction) -> dict[str, float]:
    dtype, is_constant = lowered.a.dtype, lowered.b.operand.constant
    return {
        **{role: log2(lowered.extent(role)) for role in lowered.roles},
        "element": 3 * log2(dtype.size),
        "taps": log2(prod(axis.extent for axis in lowered.k[:-1])),
        "a along k": 3 * (offset(lowered.a).coefficient(lowered.k[-1]) <= 1),
        "b along n": 3 * (is_constant or offset(lowered.b).coefficient(lowered.n[-1]) <= 1),
        "constant": 4 * is_constant,
    }


@traits.register
def _(lowered: Nest) -> dict[str, float]:
    form = form_of(lowered)
    strides = Counter(min(2, abs(2 if each is None else each)) for each in form.strides(lowered.value, form.axes[-1]))
    return {
        "results": log2(form.result.operand.size) / 2,
        "row": log2(min(form.extents[form.axes[-1]], 1024)),
        "operations": 2 * log2(lowered.operations / form.result.operand.size),
        "axes": len(form.axes),
        "strided": 4 * bool(strides[2]),
        "row reductions": 3 * sum(form.axes[-1] not in node.axes for node in form.reductions),
    }


@traits.register
def _(lowered: Attention) -> dict[str, float]:
    return {"queries": log2(lowered.queries), "keys": log2(lowered.keys) / 2, "depth": 2 * log2(lowered.depth)}


@traits.register
def _(lowered: Custom) -> dict[str, float]:
    return {f"{x.name} {axis}": log2(size) for x in lowered.operands for axis, size in enumerate(x.shape)}
