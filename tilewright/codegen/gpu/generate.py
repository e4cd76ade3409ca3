"""From a GPU plan to its kernel.

Each step is a function, which takes the operands in order, then the workspace, then any tensor maps.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir

from tilewright.ir.indexing import guards, offset
from tilewright.ir.operand import Operand
from tilewright.schedules.gpu.blocks import BlockStep
from tilewright.schedules.gpu.fused_attention import AttentionStep
from tilewright.schedules.gpu.loops import LoopStep
from tilewright.schedules.gpu.plan import GpuPlan, LaunchStep
from tilewright.schedules.gpu.product import ProductStep
from tilewright.schedules.gpu.warp_groups import GroupStep
from tilewright.targets.gpus import GpuTarget

from ..builder import Module
from .attention import run_attention
from .blocks import run_blocks
from .contraction import run_product
from .loops import run_rows
from .thread import Thread
from .warp_groups import run_groups

VERSION = 3
"""Raise this whenever a stored schedule would compile to other code."""
ANCHOR_THREADS = 256

_NARROW = 2**30
"""Indices up to this fit in 32 bits, with room to spare for the tiles that overhang an edge."""

_EMITTERS: Mapping[type, Callable[[Thread, Any], None]] = {
    ProductStep: run_product,
    GroupStep: run_groups,
    LoopStep: run_rows,
    AttentionStep: run_attention,
    BlockStep: run_blocks,
}


def generate(plan: GpuPlan, operands: Sequence[Operand], names: Sequence[str]) -> Module:
    module = Module(plan.target.exact_core if isinstance(plan.main, GroupStep) else plan.target.core)
    packings = plan.packings(operands)
    for name, step in zip(names, plan.steps, strict=True):
        tensor_maps = 2 if isinstance(step, GroupStep) else 0
        thread = Thread(module, name, len(operands) + 1, step.threads, _is_wide(step), tensor_maps)
        if not isinstance(step, BlockStep):
            thread.promise_no_sharing()
        *arrays, workspace = thread.arrays
        for operand, array in zip(operands, arrays, strict=True):
            if packing := packings.get(operand.name):
                for part, at in zip(packing.parts, packing.offsets, strict=True):
                    thread.homes[part.copy.name] = array + at
            else:
                thread.homes[operand.name] = array
        thread.homes |= {each.name: workspace + at for each, at in zip(plan.scratch, plan.offsets, strict=False)}
        _EMITTERS[type(step)](thread, step)
        thread.fn.ret()
    return module


def generate_anchor(target: GpuTarget, name: str) -> Module:
    """Generate chains of multiply-adds on one f32 for each thread. Their time depends only on the GPU's clock."""
    thread = Thread(Module(target.core), name, 1, ANCHOR_THREADS)
    thread.promise_no_sharing()
    own = thread.arrays[0].to(ir.FloatType()) + (thread.block * ANCHOR_THREADS + thread.number)
    start = thread.read(own, 1)
    sums = [start + float(number) for number in range(8)]
    for _ in thread.fn.loop(thread.index(0), 512, carry=sums):
        sums[:] = [each.multiply_add(start, each) for each in sums]
    own.store(sum(sums[1:], sums[0]) * 0.0, aligned=True)
    thread.fn.ret()
    return thread.fn.module


def _is_wide(step: LaunchStep) -> bool:
    """Whether a step needs indices of 64 bits. One that is read from memory has no bound, so it always does."""
    forms = [form for each in step.reads for form in (offset(each), *(index for index, _ in guards(each)))]
    ends = [abs(end) for form in forms for end in form.bounds]
    return max(step.longest_count, *ends, *(each.size for each in step.operands)) > _NARROW
