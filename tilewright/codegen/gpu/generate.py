"""From a GPU plan to its kernel: a function for each step. Each takes the operands in order, then the workspace."""

from collections.abc import Sequence

from llvmlite import ir

from tilewright.ir.expr import loads
from tilewright.ir.indexing import guards, offset
from tilewright.ir.operand import Operand
from tilewright.schedules.gpu.loops import LoopStep
from tilewright.schedules.gpu.plan import GpuPlan, LaunchStep
from tilewright.schedules.gpu.product import ProductStep
from tilewright.targets.gpus import GpuTarget

from ..builder import Module
from ..values import I8, Pointer
from .contraction import run_product
from .loops import run_rows
from .thread import Thread

VERSION = 2
"""Raise this whenever a stored schedule would compile to other code."""
ANCHOR_THREADS = 256

_NARROW = 2**30
"""Indices up to this fit in 32 bits, with room to spare for the tiles that overhang an edge."""


def generate(plan: GpuPlan, operands: Sequence[Operand], names: Sequence[str]) -> Module:
    module = Module(plan.target.core)
    packings = plan.packings(operands)
    for name, step in zip(names, plan.steps, strict=True):
        thread = Thread(module, name, len(operands) + 1, step.threads, _is_wide(step))
        *arrays, workspace = (Pointer(argument, I8) for argument in thread.fn.arguments)
        for operand, array in zip(operands, arrays, strict=True):
            if packing := packings.get(operand.name):
                for part, at in zip(packing.parts, packing.offsets, strict=True):
                    thread.homes[part.copy.name] = array + at
            else:
                thread.homes[operand.name] = array
        thread.homes |= {each.name: workspace + at for each, at in zip(plan.scratch, plan.offsets, strict=False)}
        if isinstance(step, ProductStep):
            run_product(thread, step)
        else:
            assert isinstance(step, LoopStep)
            run_rows(thread, step)
        thread.fn.ret()
    return module


def generate_anchor(target: GpuTarget, name: str) -> Module:
    """Generate chains of multiply-adds on one f32 for each thread. Their time depends only on the GPU's clock."""
    thread = Thread(Module(target.core), name, 1, ANCHOR_THREADS)
    own = Pointer(thread.fn.arguments[0], ir.FloatType()) + (thread.block * ANCHOR_THREADS + thread.number)
    start = thread.read(own, 1)
    sums = [start + float(number) for number in range(8)]
    for _ in thread.fn.loop(thread.index(0), 512, carry=sums):
        sums[:] = [each.multiply_add(start, each) for each in sums]
    own.store(sum(sums[1:], sums[0]) * 0.0, aligned=True)
    thread.fn.ret()
    return thread.fn.module


def _is_wide(step: LaunchStep) -> bool:
    """Whether a step needs indices of 64 bits. One that is read from memory has no bound, so it always does."""
    if isinstance(step, LoopStep):
        elements = loads(step.rows.value)
        points = max(step.rows.count, step.rows.length)
    else:
        assert isinstance(step, ProductStep)
        elements = [step.a.source.element, step.b.source.element]
        points = 0
    forms = [form for each in elements for form in (offset(each), *(index for index, _ in guards(each)))]
    ends = [abs(end) for form in forms for end in form.bounds]
    return max(points, *ends, *(each.size for each in step.operands)) > _NARROW
