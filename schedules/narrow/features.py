"""What the cost model sees of a contraction with narrow weights, beyond what it sees of any contraction."""

from math import log2

from tilewright.ir.dtypes import F32
from tilewright.ir.grouped import GroupedContraction
from tilewright.ir.workload import Workload

from ..contraction.features import contraction_features, traits_of
from ..menu import Features
from .plan import NarrowPlan


def narrow_features(plan: NarrowPlan, cold: bool) -> Features:
    product, schedule, sums = plan.product, plan.schedule, plan.row_registers * plan.vectors
    return contraction_features(plan, cold) | {
        "columns: prefetched": schedule.prefetch_b,
        "steps in a stored word": log2(product.word_steps),
        "unpacking per multiply": product.overhead.for_column * plan.vectors / sums,
        "scaling per multiply": product.overhead.for_sum,
        "widens blocks": product.widens_blocks,
        "totals in memory": bool(product.groups) and not product.widens_blocks and not plan.holds_totals,
        "panel over tile": log2(plan.weight_format.panel / schedule.tile_n),
    }


def narrow_traits(workload: Workload) -> Features:
    form = workload.lower()
    if not isinstance(form, GroupedContraction):
        return traits_of(form) | {"weight bits": 3 * log2(F32.bits / form.b.dtype.bits)}
    own = {"weight bits": 3 * log2(F32.bits / form.groups.bits), "quantised activations": 6.0 * bool(form.block)}
    return traits_of(form.contraction) | own
