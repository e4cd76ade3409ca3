"""From any plan to its kernel: first the staged copies, then the generator's own phases."""

from collections.abc import Sequence
from functools import partial

from tilewright.ir.operand import Operand
from tilewright.schedules.algorithms.plans import LibraryPlan, TransformedPlan
from tilewright.schedules.attention.plan import AttentionPlan
from tilewright.schedules.blocks import BlockPlan
from tilewright.schedules.contraction.plan import Plan
from tilewright.schedules.loops.menu import LoopMenu
from tilewright.schedules.loops.plan import LoopPlan
from tilewright.targets.target import CpuTarget

from .attention import attend
from .blocks.statements import run_blocks
from .builder import Module
from .contraction.algorithms import transformed_phases
from .contraction.library import call_library
from .contraction.phases import contraction_phases
from .kernel import Phase, kernel_module
from .loops.nest import run_loops


def generate(
    plan: Plan | LoopPlan | AttentionPlan | BlockPlan | TransformedPlan | LibraryPlan,
    operands: Sequence[Operand],
    host: CpuTarget | None = None,
) -> Module:
    """With a `host`, the code is for that, and runs what it lacks of the plan's target by its portable meaning."""
    phases: list[tuple[Phase, int]] = []
    for stage in plan.storage.stages:
        menu = LoopMenu(stage.nest, plan.target, plan.schedule.threads)
        copying = menu.plan(menu.schedule(next(menu.starting_points())))
        phases.append((partial(run_loops, copying, stage.copy.name), copying.schedule.threads))
    if isinstance(plan, Plan):
        phases += contraction_phases(plan)
    elif isinstance(plan, LoopPlan):
        phases.append((partial(run_loops, plan, "out"), plan.schedule.threads))
    elif isinstance(plan, BlockPlan):
        phases.append((partial(run_blocks, plan), plan.schedule.threads))
    elif isinstance(plan, TransformedPlan):
        phases += transformed_phases(plan)
    elif isinstance(plan, LibraryPlan):
        phases.append((partial(call_library, plan), 1))
    else:
        phases.append((partial(attend, plan), plan.schedule.threads))
    return kernel_module(host or plan.target, operands, plan.storage, plan.packings(operands), phases)
