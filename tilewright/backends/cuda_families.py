"""The families of kernels for NVIDIA's GPUs. The plan of each is a list of steps, which one generator emits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tilewright.codegen.builder import Module
from tilewright.codegen.gpu.generate import generate
from tilewright.ir.attention import Attention
from tilewright.ir.contraction import Contraction
from tilewright.ir.nest import Nest
from tilewright.ir.operand import Operand
from tilewright.schedules.attention.features import attention_traits
from tilewright.schedules.contraction.features import contraction_traits
from tilewright.schedules.gpu.attention import GpuAttentionMenu
from tilewright.schedules.gpu.features import gpu_loop_features, gpu_product_features
from tilewright.schedules.gpu.loops import GpuLoopMenu, GpuLoopSchedule
from tilewright.schedules.gpu.plan import GpuPlan
from tilewright.schedules.gpu.product import GpuSchedule
from tilewright.schedules.gpu.product_menu import GpuProductMenu
from tilewright.schedules.loops.features import loop_traits

from .family import Family

Emit: TypeAlias = Callable[[Sequence[Operand], Sequence[str]], Module]
"""From a kernel's operands, and a function name for each of its steps, to its code."""
GpuFamily: TypeAlias = Family[Emit]


def _steps(plan: GpuPlan) -> Emit:
    return partial(generate, plan)


CONTRACTIONS = GpuFamily(
    form=Contraction,
    schedule=GpuSchedule,
    menu=lambda workload, target, _: GpuProductMenu(workload.lower(), target, workload.fast),
    features=gpu_product_features,
    traits=contraction_traits,
    generate=_steps,
)
LOOPS = GpuFamily(
    form=Nest,
    schedule=GpuLoopSchedule,
    menu=lambda workload, target, _: GpuLoopMenu(workload.lower(), target),
    features=gpu_loop_features,
    traits=loop_traits,
    generate=_steps,
)
ATTENTION = GpuFamily(
    form=Attention,
    schedule=GpuSchedule,
    menu=lambda workload, target, _: GpuAttentionMenu(workload, target),
    features=gpu_product_features,
    traits=attention_traits,
    generate=_steps,
)

FAMILIES = (CONTRACTIONS, LOOPS, ATTENTION)
