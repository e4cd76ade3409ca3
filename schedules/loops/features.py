"""A loop nest's schedule as the cost model sees it. Most features are logarithms to base 2."""

from math import gcd, log2, prod

from tilewright.ir.workload import Workload

from ..layout import ALIASING_PERIOD
from ..menu import Features
from .estimate import loop_costs
from .form import form_of
from .plan import LoopPlan


def loop_features(plan: LoopPlan, cold: bool) -> Features:
    schedule, form = plan.schedule, plan.form
    costs = loop_costs(plan)
    caches = plan.target.caches
    results = form.result.operand
    nbytes = results.nbytes + sum(operand.nbytes for operand in form.nest.operands)
    addresses = (form.result, *form.addresses.values())
    row_strides = [(address.stride(plan.row_axis) or 1) * address.operand.dtype.size for address in addresses]
    aliasing = max(gcd(stride, ALIASING_PERIOD) for stride in row_strides)
    last = form.axes[-1]
    run = form.extents[last]
    if schedule.block:
        run = min(run, schedule.block * plan.tile[last])
    terms = sum(prod(form.extents[axis] for axis in plan.loops(node).unrolled) for node in form.reductions)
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
        "row stride aliasing": log2(1 + (schedule.rows - 1) * aliasing / ALIASING_PERIOD),
        "edge waste": log2(prod(plan.tiles(axis) * plan.tile[axis] / form.extents[axis] for axis in form.axes)),
        "dense run": log2(min(run * results.dtype.size, 16384)),
        "prefetches": schedule.prefetch,
        "blocked": schedule.block > 0,
        "terms written out": log2(1 + terms),
        "reductions": min(len(form.reductions), 3),
        "borders": any(address.guards for address in form.addresses.values()),
        "threads": log2(schedule.threads),
        "thread imbalance": log2(costs.busiest * schedule.threads),
        "threads share rows": schedule.split > 1 and schedule.split_axis < len(form.axes) - 1,
    }


def loop_traits(workload: Workload) -> Features:
    """Place a workload among others of its family. A trait's factor says how much a difference in it matters."""
    nest = workload.lower()
    form = form_of(nest)
    strides = form.strides(nest.value, form.axes[-1])
    is_strided = any(stride is None or abs(stride) > 1 for stride in strides)
    return {
        "results": log2(form.result.operand.size) / 2,
        "row": log2(min(form.extents[form.axes[-1]], 1024)),
        "operations": 2 * log2(nest.operations / form.result.operand.size),
        "axes": len(form.axes),
        "strided": 4 * is_strided,
        "row reductions": 3 * sum(form.axes[-1] not in node.axes for node in form.reductions),
    }
