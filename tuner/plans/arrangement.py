"""The search over exact choices: each layer's layout, fusion, threads, and weights that lose nothing in bf16."""

from tilewright.compiler.precision.plan import Plan
from tilewright.measure.verdict import beats, relative_time

from .costs import Costs
from .options import exact_options
from .pace import Pace
from .workbench import Workbench

LEAST_GAIN = 0.03
"""Another arrangement has other kernels to tune, so it must be clearly faster."""
_RACES = 2


def faster_arrangement_of(bench: Workbench, plan: Plan, pace: Pace) -> tuple[Plan, float, float] | None:
    """A plan that wins two races against this one as a whole model, with its seconds and its time over this one's."""
    if not (options := exact_options(bench.model, plan)):
        return None
    costs, base = Costs(bench, plan), bench.build(plan)
    for option in pace.steps((each for each in options if not costs.rows(each)), share=0.7):
        costs.time(option, base, bench.build({**plan, **option.choices}))
    problem = costs.problem([(option, 0.0) for option in options])
    picks = problem.solve()
    if problem.saving(picks) < LEAST_GAIN or not pace.has_time():
        return None
    rival = bench.build({**plan, **dict(picks)})
    for _ in range(_RACES):
        ours, theirs = bench.race(rival, base)
        ratio = relative_time(ours.samples, theirs.samples)
        if ratio > 1 - LEAST_GAIN or not beats(ours, theirs):
            return None
    return rival.plan, ours.seconds, ratio
