"""Building a model under any plan, and measuring the result."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter

from tilewright.backends.registry import device_for, space_for
from tilewright.compiler.lookup import look_up
from tilewright.compiler.model import Model
from tilewright.compiler.offload import model_for
from tilewright.compiler.precision.arranging import steps_of
from tilewright.compiler.precision.calibration import Calibration
from tilewright.compiler.precision.distance import as_tuple
from tilewright.compiler.precision.plan import Plan, spell
from tilewright.compiler.precision.plannable import Plannable
from tilewright.compiler.program import Program, keys_of
from tilewright.database.records import Record
from tilewright.database.store import Store
from tilewright.database.tables import PLANS
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Graph, Node
from tilewright.measure.results import Timing
from tilewright.measure.timing import Clock, Stopwatch, timed
from tilewright.measure.verdict import relative_time

RACE_SECONDS = 0.6
_TURNS = 5
_TURN_SECONDS = 0.02


@dataclass(frozen=True, eq=False)
class Build:
    plan: Plan
    program: Program

    @cached_property
    def model(self) -> Model:
        return model_for(self.program, "the model")

    def runs_like(self, other: "Build") -> bool:
        """Whether both are the same kernels with the same schedules."""
        ours, theirs = (
            [
                (step.workload, each.program.choices[step.workload].schedule)
                for step in each.program.steps
                if step.workload
            ]
            for each in (self, other)
        )
        return ours == theirs


@dataclass(frozen=True, eq=False)
class Workbench:
    model: Plannable
    store: Store
    is_cache_given: bool
    calibration: Calibration | None
    inputs: Sequence[Array]
    """What models are timed on."""
    name: str
    case: Record
    """The columns under which all findings are stored."""

    def plans(self) -> list[Record]:
        return self.store.findings(PLANS, **self.case)

    def keep(self, plan: Plan, **finding: float) -> Record:
        row = {**self.case, "layers": spell(plan), "name": self.name, **finding}
        self.store.put(PLANS, **row)
        return row

    def build(self, plan: Plan) -> Build:
        """The model as `compile` would give it with this plan."""
        return Build(plan, self.program(self.model.graph(plan, self.calibration)))

    def program(self, graph: Graph) -> Program:
        keys = keys_of(graph, self.model.setting, self.is_cache_given)
        return Program(
            graph, {x: look_up(self.store, key, graph.digest) for x, key in keys.items()}, self.model.setting
        )

    def untuned(self, build: Build) -> Build:
        program = build.program
        defaults = {x: replace(each, schedule=space_for(each.key).default) for x, each in program.choices.items()}
        plain = Build(build.plan, Program(program.graph, defaults, program.setting))
        return build if plain.runs_like(build) else plain

    def race(self, *builds: Build, seconds: float = RACE_SECONDS) -> list[Timing]:
        return self._clock.race([Stopwatch(timed(partial(x.model, *self.inputs))) for x in builds], seconds)

    def relative_time(self, build: Build, base: Build) -> tuple[float, float]:
        """Its seconds, and its time over the base's."""
        ours, theirs = self.race(build, base)
        return ours.seconds, 1.0 if build.runs_like(base) else relative_time(ours.samples, theirs.samples)

    def layer_times(self, base: Build, other: Build) -> tuple[float, Mapping[str, tuple[float, float]]]:
        """The base's seconds. And for each layer, its share of those, and the share that it saves in the other."""
        turns = list(kernel_times([base.model, other.model], self.inputs))
        totals = [sum(ours[str(step.workload)] for step in base.program.steps) for ours, _ in turns]
        before, after = self._steps(base), self._steps(other)

        def measured(name: str) -> tuple[float, float]:
            shares, savings = [], []
            for (ours, theirs), total in zip(turns, totals, strict=True):
                shares.append(sum(ours[str(step.workload)] for step in before[name]) / total)
                savings.append(shares[-1] - sum(theirs[str(step.workload)] for step in after[name]) / total)
            return statistics.median(shares), statistics.median(savings)

        return statistics.median(totals), {name: measured(name) for name in before if name in after}

    def _steps(self, build: Build) -> dict[str, list[Node]]:
        """Each layer's step, and its epilogue's if that is apart."""
        graph = build.program.graph
        reader = {each: step for step in reversed(graph.steps) for each in step.inputs}
        return {
            name: [step, reader[step]] if build.plan[name].unfused and step in reader else [step]
            for name, step in steps_of(self.model.network, graph).items()
        }

    @cached_property
    def _clock(self) -> Clock:
        setting = self.model.setting
        return Clock(device_for(setting.target).anchor(setting.threads))


def kernel_times(models: Sequence[Model], inputs: Sequence[Array]) -> Iterator[list[dict[str, float]]]:
    """For each of some turns, the seconds of one call of each kernel within each model, by its spec."""
    start = perf_counter()
    models[0](*inputs)
    rounds = min(max(round(_TURN_SECONDS / (perf_counter() - start)), 1), 30)
    for _ in range(_TURNS):
        profiles = (model.profile(*inputs, rounds=rounds) for model in models)
        yield [{row["workload"]: max(row["seconds"] / row["count"], 1e-9) for row in rows} for rows in profiles]


def run(model: Model, inputs: Sequence[Array]) -> tuple[Array, ...]:
    return as_tuple(model(*inputs))
