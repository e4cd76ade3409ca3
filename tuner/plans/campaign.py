"""A model's part in a campaign: finding its plan before its kernels are tuned, and timing the result afterwards."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import monotonic

from tilewright.compiler.precision.calibration import Calibration, calibrate
from tilewright.compiler.precision.plan import LayerChoice, Plan, spell
from tilewright.compiler.precision.plannable import Plannable
from tilewright.compiler.precision.request import Precision
from tilewright.compiler.precision.stored import UNDER_A_BUDGET, circumstances, plans_under_a_budget, read_plan
from tilewright.database.plans import fastest_within
from tilewright.database.store import Store
from tilewright.database.tables import MODEL_TIMES, PLANS
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.interpreter import example_inputs
from tilewright.ir.units import show_seconds
from tilewright.measure.verdict import beats, relative_time

from ..refine import refine, store_override
from .arrangement import faster_arrangement_of
from .evidence import Evidence, for_calibration
from .pace import Pace
from .rounding import RoundingSearch
from .workbench import RACE_SECONDS, Build, Workbench

_LAST_RACE_SECONDS = 6.0
"""It has rounds enough to show a loss of a percent or two."""
_HELD_OUT = ", a third held out"
"""It marks the scales that a search made from some of the samples, since `precision=` makes others from all."""


@dataclass(frozen=True, eq=False)
class ModelCampaign:
    name: str
    model: Plannable
    asked: Precision
    store: Store
    is_cache_given: bool
    tell: Callable[[str], None]

    @property
    def has_a_budget(self) -> bool:
        """Without samples, a tolerance only says which stored plan to tune."""
        return self.asked.tolerance is not None and bool(self.asked.samples)

    @property
    def is_timed(self) -> bool:
        """No made-up size can stand for a range."""
        return bool(self.asked.samples) or not self.model.given.symbols

    def search(self, until: float) -> None:
        pace = Pace(until)
        if self.has_a_budget:
            assert self.asked.tolerance is not None
            self._take_up_old_samples()
            RoundingSearch(self._bench, self._untuned, self._evidence, self.asked.tolerance, pace, self._say).run()
        can_judge = self.has_a_budget or (self.asked.tolerance is None and not self.model.given.has_varying_sizes)
        if can_judge and pace.has_time():
            try:
                self._arrange(pace)
            except OperandError as error:
                self._say(f"its layers are not timed in place, since made-up inputs do not suit it: {error}")
        if self.has_a_budget:
            self._note_the_plan()

    def finish(self, until: float) -> None:
        """Try other schedules in place, and make sure that the model is no slower than with the default ones."""
        plan = self._plan()
        program = self._bench.build(plan).program
        keys = {workload: choice.key for workload, choice in program.choices.items()}
        if not program.graph.has_varying_sizes:
            spare = 0.7 * (until - monotonic()) - RACE_SECONDS
            self._say(refine(program.graph, keys, program.setting, self.store, monotonic() + spare, self._bench.inputs))
        if monotonic() + RACE_SECONDS < until:
            try:
                self._time_the_result(self._bench.build(plan), until)
            except OperandError:  # `refine` has said that made-up inputs do not suit the model.
                return

    def _take_up_old_samples(self) -> None:
        """The plans from the latest samples hold. If ours were used before those, they become the latest again."""
        own, latest = self._bench.plans(), plans_under_a_budget(self.store, self.model)
        if own and latest[0]["source"] != own[0]["source"]:
            self.store.put(PLANS, **{name: value for name, value in own[0].items() if name != "created"})

    def _note_the_plan(self) -> None:
        """Until a new plan has been timed with its tuned kernels, the report shows it with the default ones."""
        row = fastest_within(self._bench.plans(), self.asked.tolerance or 0)
        noted = [each["layers"] for each in self.store.findings(MODEL_TIMES, **self._bench.case)]
        if row and [row["layers"]] != noted:
            self._note(self._bench.build(self._plan()), row["seconds"], 1 / row["ratio"], row["distance"])

    def _arrange(self, pace: Pace) -> None:
        plan, plans = self._plan(), self._bench.plans()
        is_arranged = any(choice != LayerChoice(choice.form, choice.fast) for choice in plan.values())
        if is_arranged or (plans and not self.has_a_budget):
            return
        if found := faster_arrangement_of(self._bench, plan, pace):
            faster, seconds, ratio = found
            changes = sum(faster[name] != plan[name] for name in plan)
            self._say(f"{1 / ratio:.2f}x with another arrangement of {changes} of its layers")
            figures: dict[str, float] = {"distance": 0.0, "worst": 0.0, "samples": 0}
            if self.has_a_budget:
                ratio *= next(row["ratio"] for row in plans if row["layers"] == spell(plan))
                figures = self._evidence.distances(self._bench.untuned(self._bench.build(faster)).model).columns
            self._bench.keep(faster, seconds=seconds, ratio=ratio, **figures)

    def _time_the_result(self, tuned: Build, until: float) -> None:
        bench, tolerance = self._bench, self.asked.tolerance
        plain = bench.untuned(tuned)
        entrants = list(dict.fromkeys([tuned, plain, plain if plain.runs_like(self._untuned) else self._untuned]))
        spare = min(_LAST_RACE_SECONDS, (until - monotonic()) / 2) if len(entrants) > 1 else 0
        timings = dict(zip(entrants, bench.race(*entrants, seconds=spare), strict=True))
        # A tuned kernel may use another algorithm than the default, and so round differently.
        distance = self._evidence.distances(tuned.model).bound if self.has_a_budget else None
        is_too_far = distance is not None and tolerance is not None and distance > tolerance
        if tuned is not plain and (is_too_far or beats(timings[plain], timings[tuned])):
            reason = "take it beyond the tolerance" if is_too_far else "make it slower"
            self._say(f"its tuned kernels {reason}, so it keeps the default ones")
            for workload, choice in plain.program.choices.items():
                if choice.schedule != tuned.program.choices[workload].schedule:
                    store_override(self.store, choice, timings[plain], plain.program.graph.digest)
            tuned, distance = plain, self._evidence.distances(plain.model).bound if self.has_a_budget else None
        seconds, gain = timings[tuned].seconds, relative_time(timings[entrants[-1]].samples, timings[tuned].samples)
        self._note(tuned, seconds, gain, distance)
        within = "" if distance is None else f", at a distance of {distance:.3g}"
        self._say(f"{show_seconds(seconds)}, {gain:.2f}x the untuned model{within}")

    def _note(self, build: Build, seconds: float, gain: float, distance: float | None) -> None:
        self.store.put(
            MODEL_TIMES,
            **self._bench.case,
            name=self._bench.name,
            tolerance=self.asked.tolerance,
            layers=spell(build.plan),
            parts={part.name: str(part) for part in self.model.network.parts},
            workloads=dict(Counter(str(step.workload) for step in build.program.steps)),
            seconds=seconds,
            default_seconds=seconds * gain,
            distance=distance,
        )

    def _plan(self) -> Plan:
        """The one that `compile` would take now."""
        if self.has_a_budget and (row := fastest_within(self._bench.plans(), self.asked.tolerance or 0)):
            return read_plan(row, self.model)
        return self.asked.decide(self.model).plan or self.model.as_given

    def _say(self, message: str) -> None:
        self.tell(f"{self.name}: {message}")

    @cached_property
    def _bench(self) -> Workbench:
        model, asked = self.model, self.asked
        if self.has_a_budget:
            source = asked.source_for(model) + _HELD_OUT
            calibration = self._calibration(source)
        else:
            calibration = asked.decide(model).calibration
            source = calibration.source if calibration else ""
        request = asked.flag if asked.tolerance is None else UNDER_A_BUDGET
        case = {"model": model.digest, **circumstances(model, request), "source": source}
        inputs = self._samples[0] if self._samples else list(example_inputs(model.given).values())
        return Workbench(model, self.store, self.is_cache_given, calibration, inputs, Path(self.name).name, case)

    def _calibration(self, source: str) -> Calibration | None:
        calibration = Calibration.stored(self.store, self.model.digest, source)
        if not calibration and (samples := for_calibration(self.asked.samples)):
            calibration = calibrate(self.model.network, samples, source)
            calibration.store(self.store, self.model.digest)
        return calibration

    @cached_property
    def _samples(self) -> Sequence[Sequence[Array]]:
        return [list(sample.inputs_of(self.model.given).values()) for sample in self.asked.samples]

    @cached_property
    def _untuned(self) -> Build:
        """What a user who never tuned would run: the exact model, or that at the precision which they name."""
        plan = self.asked.by_the_rules(self.store, self.model).plan or self.model.as_given
        return self._bench.untuned(self._bench.build(plan))

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self._samples, self._untuned.model)
