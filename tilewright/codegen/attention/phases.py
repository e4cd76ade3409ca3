"""An attention is one phase, from the generator that its schedule names."""

from functools import partial

from tilewright.schedules.attention.plan import AttentionPlan

from ..kernel import Phases
from .along_depth import attend_along_depth
from .along_queries import attend_along_queries


def attention_phases(plan: AttentionPlan) -> Phases:
    attend = attend_along_depth if plan.schedule.along == "depth" else attend_along_queries
    return [(partial(attend, plan), plan.threads)]
