"""The families of kernels for NVIDIA's GPUs. The plan of each is a list of steps, which one generator emits."""

from typing import TypeAlias

from tilewright.ir.attention import Attention
from tilewright.ir.contraction import Contraction
from tilewright.ir.custom import Custom
from tilewright.ir.nest import Nest
from tilewright.schedules.attention.features import attention_traits
from tilewright.schedules.choices import Choices
from tilewright.schedules.contraction.features import contraction_traits
from tilewright.schedules.gpu.blocks import GpuBlockMenu
from tilewright.schedules.gpu.features import gpu_attention_features, gpu_loop_features, gpu_product_features
from tilewright.schedules.gpu.fused_attention import FusedAttentionMenu, FusedAttentionSchedule, is_fusable
from tilewright.schedules.gpu.loops import GpuLoopMenu, GpuLoopSchedule
from tilewright.schedules.gpu.plan import GpuPlan
from tilewright.schedules.gpu.product import GpuSchedule
from tilewright.schedules.gpu.product_menu import GpuProductMenu
from tilewright.schedules.gpu.staged_attention import StagedAttentionMenu
from tilewright.schedules.loops.features import loop_traits
from tilewright.schedules.space import own_features

from .family import Family

GpuFamily: TypeAlias = Family[GpuPlan]


def _steps(plan: GpuPlan) -> GpuPlan:
    return plan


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
    suits=lambda workload: is_fusable(workload.lower()),
    schedule=FusedAttentionSchedule,
    menu=lambda workload, target, _: FusedAttentionMenu(workload, target),
    features=gpu_attention_features,
    traits=attention_traits,
    generate=_steps,
)
STAGED_ATTENTION = GpuFamily(
    form=Attention,
    schedule=GpuSchedule,
    menu=lambda workload, target, _: StagedAttentionMenu(workload, target),
    features=gpu_product_features,
    traits=attention_traits,
    generate=_steps,
)
OWN_KERNELS = GpuFamily(
    form=Custom,
    schedule=Choices,
    menu=lambda workload, target, _: GpuBlockMenu(workload, target),
    features=own_features,
    generate=lambda plan: plan.launches,
)

FAMILIES = (CONTRACTIONS, LOOPS, ATTENTION, STAGED_ATTENTION, OWN_KERNELS)
