"""The search under an error budget: which layers to round, and how."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import numpy as np

from tilewright.compiler.precision.plan import Plan, spell
from tilewright.database.plans import fastest_within
from tilewright.database.records import Record
from tilewright.ir.units import show_seconds

from .costs import Costs
from .evidence import Evidence
from .options import Option, rounding_options
from .pace import Pace
from .solver import Problem
from .workbench import Build, Workbench

_ATTEMPTS = 6
_AIM = 0.97
"""The share of the tolerance that is aimed for, since distances do not add up exactly."""
_CLOSE_ENOUGH = 0.9
_HARMLESS = 0.1
"""An option whose whole distance is this share of the tolerance or less needs no ranking of its layers."""
_LEAST_SAVING = 0.02
_OTHER_BUDGETS = (0.7, 0.35, 0.5, 0.85, 0.2, 0.1)
"""The rest of the front is solved for these shares of the fastest plan's error."""


@dataclass(frozen=True, eq=False)
class RoundingSearch:
    bench: Workbench
    exact: Build
    """The model as it is given, with the default schedules."""
    evidence: Evidence
    tolerance: float
    pace: Pace
    tell: Callable[[str], None]

    def run(self) -> None:
        """Every step is stored, and the next run skips it. The user's own tolerance is served before the others."""
        self._check(self.exact.plan, "exact")
        costs = Costs(self.bench, self.exact.plan)
        options = rounding_options(self.bench.model, self.bench.calibration is not None)
        timed = [(option, self._time(costs, option)) for option in self.pace.steps(options, share=0.4)]
        self._rank_layers(costs, timed)
        problem = costs.problem(timed)
        self._meet_the_tolerance(problem)
        loosest = problem.error(problem.solve())
        for budget in self.pace.steps([math.inf, *(share * loosest for share in _OTHER_BUDGETS)], share=0.6):
            self._check({**self.exact.plan, **dict(problem.solve(budget))}, "for other tolerances")

    def _time(self, costs: Costs, option: Option) -> float:
        """Time each layer in a model that has the whole option, and give that model's distance."""
        plan, build = {**self.exact.plan, **option.choices}, None
        if not costs.rows(option):
            costs.time(option, self.exact, build := self._untuned(plan))
        return float(self._check(plan, option.name, build)["distance"])

    def _rank_layers(self, costs: Costs, timed: list[tuple[Option, float]]) -> None:
        """Measure each layer's own error, first under the options that save the most."""
        savings = {x.name: sum(max(row["saving"], 0) for row in costs.rows(x).values()) for x, _ in timed}
        harmful = [x for x, whole in timed if whole > _HARMLESS * self.tolerance and savings[x.name] > _LEAST_SAVING]
        until = self.pace.after(0.5)
        for place, option in enumerate(sorted(harmful, key=lambda option: -savings[option.name])):
            left, share = until - monotonic(), 0.5 if place + 1 < len(harmful) else 1
            if left > 2 * self.pace.step_seconds:
                costs.measure_errors(option, self.evidence.samples, monotonic() + share * left)

    def _meet_the_tolerance(self, problem: Problem) -> None:
        """Solve, measure the true distance, and correct the budget by how far the predicted one was off."""
        budget, too_small, too_large = _AIM * self.tolerance, 0.0, math.inf
        fastest = problem.solve()
        for _ in self.pace.steps(range(_ATTEMPTS), share=0.7):
            picks = problem.solve(budget)
            measured = self._check({**self.exact.plan, **dict(picks)}, "a mixture")["distance"]
            predicted = problem.error(picks)
            if measured > self.tolerance:
                too_large = predicted
            elif measured >= _CLOSE_ENOUGH * self.tolerance or picks == fastest or not measured:
                return
            else:
                too_small = budget
            budget = predicted * _AIM * self.tolerance / measured
            if not too_small < budget < too_large:
                budget = float(np.mean([too_small, min(too_large, 2 * too_small)]))

    def _check(self, plan: Plan, label: str, build: Build | None = None) -> Record:
        """The plan's stored row. If it has none, it is timed and run on the samples as a whole model."""
        plans = self.bench.plans()
        if known := [row for row in plans if row["layers"] == spell(plan)]:
            return known[0]
        build = self.exact if plan == self.exact.plan else build or self._untuned(plan)
        distances = self.evidence.distances(build.model)
        seconds, ratio = self.bench.relative_time(build, self.exact)
        row = self.bench.keep(plan, seconds=seconds, ratio=ratio, **distances.columns)
        is_best = fastest_within([*plans, row], self.tolerance) is row
        remark = ", the fastest so far within the tolerance" if is_best else ""
        self.tell(f"{label}: {show_seconds(seconds)}, {1 / ratio:.2f}x at a distance of {row['distance']:.3g}{remark}")
        return row

    def _untuned(self, plan: Plan) -> Build:
        return self.bench.untuned(self.bench.build(plan))
