"""What a caller asks of a model's precision, and the graph that serves it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

from tilewright.database.files import PathLike, database_path
from tilewright.database.plans import fastest_within
from tilewright.database.records import Record
from tilewright.database.store import Store
from tilewright.database.tables import SCALES
from tilewright.ir.arguments import one_of
from tilewright.ir.errors import Error, MissError, quote
from tilewright.ir.graph import Graph

from .calibration import Calibration, calibrate
from .layers import Network
from .plan import Form, Plan
from .plannable import Plannable
from .rules import PRECISIONS, plan_for
from .samples import Sample, SampleError, digest_of, read_samples
from .stored import faster_arrangement, is_borrowed, plans_under_a_budget, read_plan


class Decision(NamedTuple):
    plan: Plan | None = None
    """With none, every layer is as it is given."""
    calibration: Calibration | None = None
    headings: Sequence[str] = ()
    """Lines that say where the plan came from."""


class Lowered(NamedTuple):
    graph: Graph
    notes: Sequence[str]
    """Lines that say how each layer runs."""
    decision: Decision


@dataclass(frozen=True, eq=False)
class Precision:
    name: str | None = None
    """With neither a name nor a tolerance, a model computes what it is given to compute."""
    samples: Sequence[Sample] = ()
    db: PathLike | None = None
    """Where plans are looked for, and static scales if there are no samples."""
    tolerance: float | None = None
    measured: dict[str, Calibration] = field(default_factory=dict)
    """What the samples have given so far, by the model's digest. It serves that model's graphs for other sizes too."""
    _sources: dict[str, str] = field(default_factory=dict)
    """The samples' digest, by that of each model that they were found to fit."""

    @staticmethod
    def of(name: str | None, samples: object, db: PathLike | None, tolerance: float | None = None) -> "Precision":
        if tolerance is not None:
            if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
                raise Error(f"tolerance must be a relative distance from 0 up, such as 0.05, not {quote(tolerance)}")
            if name is not None:
                raise Error("a tolerance lets the search choose each layer's precision; give it or precision, not both")
            tolerance = float(tolerance)
        name = None if name is None else one_of("precision", name, PRECISIONS)
        return Precision(name, read_samples(samples), db, tolerance)

    @property
    def flag(self) -> str:
        """How a stored plan spells the precision that its search began from."""
        return f"--precision {self.name}" if self.name else ""

    def examples_for(self, source: object, inputs: object) -> object:
        """Code is traced on example inputs. If the caller gives none, the first sample serves."""
        return self.samples[0].example if inputs is None and self.samples and callable(source) else inputs

    def refuse_without_model(self) -> None:
        if self.name not in (None, "f32") or self.samples or self.tolerance is not None:
            raise Error(
                "precision, samples and tolerance apply to models; a spec names its own types, as in matmul:8x8x8:int8"
            )

    def refuse_idle_samples(self) -> None:
        if self.samples and self.name is None and self.tolerance is None:
            raise SampleError("samples give the scales of a lower precision; also ask for one, such as int8")

    def optimise(self, model: Plannable, strict: bool = False) -> Lowered:
        """Give each layer its choice, and run the passes."""
        plan, calibration, headings = decision = self.decide(model, strict)
        notes = [*headings, *(describe(model.network, plan) if plan else ())]
        return Lowered(model.graph(plan, calibration), notes, decision)

    def decide(self, model: Plannable, strict: bool = False) -> Decision:
        with Store.for_reading(database_path(self.db), missing_ok=True) as store:
            if self.tolerance is None:
                return self._arranged(store, model, self.by_the_rules(store, model))
            self.source_for(model)
            plans = plans_under_a_budget(store, model)
            if row := fastest_within(plans, self.tolerance):
                return self._under_the_budget(store, model, row)
            absence = f"{store.path} has no plan of this model for {model.setting.target} within {self.tolerance:g}"
            if strict and model.network.layers:
                raise MissError(f"strict: {absence}; tune it with --samples and --tolerance {self.tolerance:g}")
            return self._arranged(store, model, Decision(headings=[f"  tolerance: exact, since {absence}"]))

    def by_the_rules(self, store: Store, model: Plannable) -> Decision:
        """What the model is before any search: as it is given, or at the precision that is named."""
        source = self.source_for(model)
        if self.name is None:
            return Decision()
        network, target = model.network, model.setting.target
        plan, calibration = plan_for(network, self.name, target, is_calibrated=True), None
        is_static = any(choice.form is Form.INT8_STATIC for choice in plan.values())
        if is_static and not (calibration := self._calibration(store, model, source)):
            plan = plan_for(network, self.name, target, is_calibrated=False)
        remark = f", calibrated on {calibration.samples} samples" if calibration else ""
        return Decision(plan, calibration, [f"  precision: {self.name}{remark}"])

    def store_scales(self) -> None:
        for digest, calibration in self.measured.items():
            with Store.for_writing(database_path(self.db)) as store:
                calibration.store(store, digest)

    def source_for(self, model: Plannable) -> str:
        """The digest of the samples. They must fit the first of a model's graphs, and then serve its other sizes."""
        if self.samples and model.digest not in self._sources:
            self._sources[model.digest] = digest_of(self.samples, model.given)
        return self._sources[model.digest] if self.samples else ""

    def _calibration(self, store: Store, model: Plannable, source: str) -> Calibration | None:
        if not self.samples:
            has_any = store.select(f"SELECT 1 FROM {SCALES.name} LIMIT 1")
            return Calibration.stored(store, model.digest) if has_any else None
        if model.digest not in self.measured:
            self.measured[model.digest] = calibrate(model.network, self.samples, source)
        return self.measured[model.digest]

    def _arranged(self, store: Store, model: Plannable, usual: Decision) -> Decision:
        if row := faster_arrangement(store, model, self.flag, usual.calibration.source if usual.calibration else ""):
            return Decision(read_plan(row, model), usual.calibration, [*usual.headings, _origin(store, row)])
        return usual

    def _under_the_budget(self, store: Store, model: Plannable, row: Record) -> Decision:
        plan, calibration = read_plan(row, model), Calibration.stored(store, model.digest, row["source"])
        if not calibration and any(choice.form is Form.INT8_STATIC for choice in plan.values()):
            raise Error(f"{store.path} has a plan of this model but not its scales; tune it again with its samples")
        borrowed = f", for {row['shapes']} with threads={row['threads']}" if is_borrowed(row, model) else ""
        headings = [
            f"  tolerance: {self.tolerance:g}; the plan's distance is {row['distance']:.3g}, "
            f"and that of the worst of {row['samples']} samples {row['worst']:.3g}",
            _origin(store, row) + borrowed,
        ]
        return Decision(plan, calibration, headings)


def _origin(store: Store, row: Record) -> str:
    return f"  plan:      {row['ratio']:.2f} of the untuned time, found in {store.path} on {row['created'][:10]}"


def describe(network: Network, plan: Plan) -> list[str]:
    lines = []
    for part in network.parts:
        given = part.node.inputs[0].dtype if part.node.inputs else part.node.dtype
        lines.append(f"    {part.name + ':':<9} {str(plan[part.name]).replace(Form.GIVEN, given.name):<13} {part}")
    return lines
