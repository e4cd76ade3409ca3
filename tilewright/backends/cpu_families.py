"""The families of kernels for CPUs. docs/extending.md says how to add one."""

from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilewright.codegen.attention.phases import attention_phases
from tilewright.codegen.blocks.statements import block_phases
from tilewright.codegen.contraction.algorithms import algorithm_phases
from tilewright.codegen.contraction.phases import contraction_phases
from tilewright.codegen.contraction.updates import update_phases
from tilewright.codegen.cover import cover_phases
from tilewright.codegen.kernel import Phases
from tilewright.codegen.loops.nest import loop_phases
from tilewright.codegen.narrow.nest import narrow_phases
from tilewright.codegen.scatter import scatter_phases
from tilewright.codegen.sort import sort_phases
from tilewright.ir.attention import Attention
from tilewright.ir.contraction import Contraction
from tilewright.ir.custom import Custom
from tilewright.ir.grouped import GroupedContraction
from tilewright.ir.nest import Nest
from tilewright.ir.scatter import Scatter
from tilewright.ir.sort import Argsort
from tilewright.ir.update import Update
from tilewright.schedules.algorithms.features import algorithm_features
from tilewright.schedules.algorithms.menu import AlgorithmMenu, has_other_algorithms, image_by_image, one_image
from tilewright.schedules.algorithms.plans import AlgorithmSchedule
from tilewright.schedules.attention.features import attention_features, attention_traits
from tilewright.schedules.attention.menu import AttentionMenu, attention_switch
from tilewright.schedules.attention.plan import AttentionSchedule, stretched_attention
from tilewright.schedules.blocks import BlockMenu
from tilewright.schedules.choices import Choices
from tilewright.schedules.contraction.features import contraction_features, contraction_traits
from tilewright.schedules.contraction.menu import ContractionMenu
from tilewright.schedules.contraction.schedule import Schedule
from tilewright.schedules.contraction.stretch import contraction_switch, stretched_plan
from tilewright.schedules.loops.features import loop_features, loop_traits
from tilewright.schedules.loops.menu import LoopMenu, loop_switch, stretched_loops
from tilewright.schedules.loops.plan import LoopSchedule
from tilewright.schedules.loops.windows import WindowMenu, WindowSchedule, is_byte_window, stretched_window
from tilewright.schedules.narrow.features import narrow_features, narrow_traits
from tilewright.schedules.narrow.menu import NarrowMenu
from tilewright.schedules.narrow.plan import narrow_switch, stretched_narrow_plan
from tilewright.schedules.ranges.cover import Cover
from tilewright.schedules.ranges.menu import CoverMenu
from tilewright.schedules.scatter import ScatterMenu, ScatterPlan, ScatterSchedule, scatter_features
from tilewright.schedules.sort import SortMenu, SortSchedule, sort_features, stretched_sort
from tilewright.schedules.space import own_features
from tilewright.schedules.updates.features import update_features, update_traits
from tilewright.schedules.updates.menu import UpdateMenu

from .family import Family

CpuFamily: TypeAlias = Family[Phases]

ALGORITHMS = CpuFamily(
    form=Contraction,
    suits=has_other_algorithms,
    schedule=AlgorithmSchedule,
    menu=AlgorithmMenu,
    features=algorithm_features,
    traits=contraction_traits,
    generate=algorithm_phases,
    stretch=image_by_image,
    switch=one_image,
)
GROUPED_WEIGHTS = CpuFamily(
    form=GroupedContraction,
    schedule=Schedule,
    menu=NarrowMenu,
    features=narrow_features,
    traits=narrow_traits,
    generate=narrow_phases,
    stretch=stretched_narrow_plan,
    switch=narrow_switch,
)
HALF_WEIGHTS = replace(GROUPED_WEIGHTS, form=Contraction, suits=lambda workload: workload.lower().has_half_weights)
CONTRACTIONS = CpuFamily(
    form=Contraction,
    schedule=Schedule,
    menu=lambda workload, target, threads: ContractionMenu(workload.lower(), target, threads),
    features=contraction_features,
    traits=contraction_traits,
    generate=contraction_phases,
    stretch=stretched_plan,
    switch=contraction_switch,
)
ROUTINES = CpuFamily(
    form=Update,
    schedule=Schedule,
    menu=UpdateMenu,
    features=update_features,
    traits=update_traits,
    generate=update_phases,
)
SCATTERS = CpuFamily(
    form=Nest,
    suits=lambda workload: isinstance(workload, Scatter),
    schedule=ScatterSchedule,
    menu=ScatterMenu,
    features=scatter_features,
    generate=scatter_phases,
    stretch=lambda workload, schedule, target, _: ScatterPlan(workload, schedule, target),
)
SORTS = CpuFamily(
    form=Argsort,
    schedule=SortSchedule,
    menu=SortMenu,
    features=sort_features,
    generate=sort_phases,
    stretch=stretched_sort,
)
LOOPS = CpuFamily(
    form=Nest,
    schedule=LoopSchedule,
    menu=lambda workload, target, threads: LoopMenu(workload.lower(), target, threads),
    features=loop_features,
    traits=loop_traits,
    generate=loop_phases,
    stretch=lambda workload, *rest: stretched_loops(workload.lower(), *rest),
    switch=loop_switch,
)
BYTE_WINDOWS = replace(LOOPS, suits=is_byte_window, schedule=WindowSchedule, menu=WindowMenu, stretch=stretched_window)
ATTENTION = CpuFamily(
    form=Attention,
    schedule=AttentionSchedule,
    menu=AttentionMenu,
    features=attention_features,
    traits=attention_traits,
    generate=attention_phases,
    stretch=stretched_attention,
    switch=attention_switch,
)
OWN_KERNELS = CpuFamily(form=Custom, schedule=Choices, menu=BlockMenu, features=own_features, generate=block_phases)

_FIXED = (
    ALGORITHMS,
    GROUPED_WEIGHTS,
    HALF_WEIGHTS,
    CONTRACTIONS,
    ROUTINES,
    SCATTERS,
    SORTS,
    BYTE_WINDOWS,
    LOOPS,
    ATTENTION,
    OWN_KERNELS,
)


def _covering(family: CpuFamily) -> CpuFamily:
    """The family that serves ranges of sizes with a few of this one's kernels."""
    assert family.stretch
    menu = partial(CoverMenu, space=family.space, schedule=family.schedule, stretch=family.stretch)
    return CpuFamily(
        form=family.form,
        suits=lambda workload: bool(workload.symbols) and family.suits(workload),
        schedule=Cover,
        menu=lambda workload, target, threads: menu(workload, target, threads, switch=family.switch(workload)),
        features=lambda plan, cold: {},
        traits=lambda workload: family.traits(workload.typical),
        generate=partial(cover_phases, family.generate),
    )


FAMILIES = (*(_covering(family) for family in _FIXED if family.stretch), *_FIXED)
