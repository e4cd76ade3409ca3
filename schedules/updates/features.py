"""An update as the cost model sees it: as its real product, so that all it knows of contractions applies."""

from math import log, log2

from tilewright.ir.routines import Routine

from ..contraction.estimate import diagonal_waste
from ..contraction.features import contraction_features, product_traits
from ..menu import KNOWN_GAIN, Features
from .plan import UpdatePlan
from .product import update_product


def update_features(plan: UpdatePlan, cold: bool) -> Features:
    waste = diagonal_waste(plan.product, plan.m.tile, plan.n.tile)
    return contraction_features(plan, cold) | {KNOWN_GAIN: -log(waste)}


def update_traits(routine: Routine) -> Features:
    update = routine.lower()
    product = update_product(update)
    sizes = {axis: log2(extent) for axis, extent in product.extents.items()}
    return sizes | product_traits(product.dtype, a_along_k=not update.a.transposed, b_along_n=not update.b.transposed)
