"""Another algorithm's schedule as the cost model sees it: that of its product, and the gain that it should bring."""

from math import log, log2

from ..contraction.features import contraction_features
from ..contraction.plan import Plan
from ..menu import KNOWN_GAIN, Features
from .plans import LibraryPlan, TransformedPlan


def algorithm_features(plan: Plan | TransformedPlan | LibraryPlan, cold: bool) -> Features:
    if isinstance(plan, Plan):
        return contraction_features(plan, cold)
    return contraction_features(plan.inner, cold) | {"threads": log2(plan.schedule.threads), KNOWN_GAIN: log(plan.gain)}
