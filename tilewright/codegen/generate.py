"""From a family's phases to a whole kernel, which first makes the staged copies that the plan asks for."""

from collections.abc import Sequence

from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Symbol, greatest
from tilewright.schedules.loops.menu import default_plan
from tilewright.schedules.menu import CpuPlan
from tilewright.targets.target import CpuTarget

from .builder import Module
from .kernel import Phases, Signature, kernel_module, scalable_kernel_module
from .loops.nest import loop_phases


def generate(
    plan: CpuPlan,
    phases: Phases,
    operands: Sequence[Operand],
    host: CpuTarget | None = None,
    symbols: Sequence[Symbol] = (),
) -> Module:
    """With a `host`, the code is for that, and runs what it lacks of the plan's target by its portable meaning."""
    signature = Signature(operands, plan.storage, plan.packings(operands), symbols)
    target = host or plan.target
    is_scalable = plan.schedule.is_scalable and target.scalable_bits == plan.target.scalable_bits
    return (scalable_kernel_module if is_scalable else kernel_module)(target, signature, with_staging(plan, phases))


def with_staging(plan: CpuPlan, phases: Phases) -> Phases:
    # Where sizes are open, the schedule does not tell how many threads a call may use, but the phases do.
    threads = max([plan.schedule.threads, *(greatest(count) for _, count in phases)])
    copying: Phases = []
    for stage in plan.storage.stages:
        copying += loop_phases(default_plan(stage.nest, plan.target, threads), stage.copy.name)
    return [*copying, *phases]
