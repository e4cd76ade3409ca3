"""What the cost model sees of a contraction with narrow weights."""

from math import log2

from tilewright.ir.dtypes import F32
from tilewright.ir.grouped import GroupedContraction
from tilewright.ir.workload import Workload

from ..contraction.features import contraction_features, traits_of
from ..menu import Features
from .plan import NarrowPlan


def narrow_features(plan: NarrowPlan, cold: bool) -> Features:
    """They have the names of any contraction's, since they share its model. Here the microkernel may prefetch."""
    features = contraction_features(plan, cold) | {"columns: prefetched": plan.schedule.prefetch_b}
    waits_in_memory = plan.product.groups and not plan.product.widens_blocks and not plan.holds_totals
    return features | {"scaling per multiply": features["scaling per multiply"] * (2 if waits_in_memory else 1)}


def narrow_traits(workload: Workload) -> Features:
    form = workload.lower()
    if not isinstance(form, GroupedContraction):
        return traits_of(form) | {"weight bits": 3 * log2(F32.bits / form.b.dtype.bits)}
    own = {"weight bits": 3 * log2(F32.bits / form.groups.bits), "quantised activations": 6.0 * bool(form.block)}
    return traits_of(form.contraction) | own
