"""What a caller asks of a model's precision, and the graph that serves it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.database.files import PathLike, database_path
from tilewright.database.store import Store
from tilewright.database.tables import SCALES
from tilewright.ir.arguments import one_of
from tilewright.ir.errors import Error
from tilewright.ir.graph import Graph
from tilewright.targets.target import Target

from ..pipeline import FUSING, optimise
from .calibration import Calibration, calibrate, model_digest
from .layers import Network
from .lowering import lower
from .plan import PRECISIONS, Form, Plan, plan_for
from .samples import Sample, SampleError, read_samples


class Lowered(NamedTuple):
    graph: Graph
    notes: Sequence[str] = ()
    """Lines that say how each layer runs."""


@dataclass(frozen=True, eq=False)
class Precision:
    name: str | None = None
    """Without one, a model runs as it is given."""
    samples: Sequence[Sample] = ()
    db: PathLike | None = None
    """Where static scales are looked for, if there are no samples."""
    measured: dict[str, Calibration] = field(default_factory=dict)
    """What the samples have given so far, by the model's digest. It serves that model's graphs for other sizes too."""

    @staticmethod
    def of(name: str | None, samples: object, db: PathLike | None) -> "Precision":
        return Precision(None if name is None else one_of("precision", name, PRECISIONS), read_samples(samples), db)

    def examples_for(self, source: object, inputs: object) -> object:
        """Code is traced on example inputs. If the caller gives none, the first sample serves."""
        return self.samples[0].example if inputs is None and self.samples and callable(source) else inputs

    def refuse_without_model(self) -> None:
        if self.name not in (None, "f32") or self.samples:
            raise Error("precision and samples apply to models; a spec names its own types, as in matmul:8x8x8:int8")

    def optimise(self, graph: Graph, target: Target) -> Lowered:
        """Lower the layers, and run the passes."""
        lowered, notes = self.lower(graph, target)
        return Lowered(optimise(lowered), notes)

    def lower(self, graph: Graph, target: Target) -> Lowered:
        if self.name is None:
            if self.samples:
                raise SampleError("samples give the scales of a lower precision; also ask for one, such as int8")
            return Lowered(graph)
        network = Network(optimise(graph, FUSING))
        plan, calibration = plan_for(network, self.name, target, is_calibrated=True), None
        if Form.INT8_STATIC not in plan.values():
            self._check_samples(graph)
        elif not (calibration := self._calibration(graph, network)):
            plan = plan_for(network, self.name, target, is_calibrated=False)
        lowered = lower(network, plan, calibration.codings(network) if calibration else {})
        heading = f"{self.name}, calibrated on {calibration.samples} samples" if calibration else self.name
        return Lowered(lowered, describe(heading, network, plan))

    def store_scales(self) -> None:
        for digest, calibration in self.measured.items():
            with Store.for_writing(database_path(self.db)) as store:
                calibration.store(store, digest)

    def _check_samples(self, graph: Graph) -> None:
        for sample in self.samples:
            sample.inputs_of(graph)

    def _calibration(self, graph: Graph, network: Network) -> Calibration | None:
        if not self.samples:
            with Store.for_reading(database_path(self.db), missing_ok=True) as store:
                has_any = store.select(f"SELECT 1 FROM {SCALES.name} LIMIT 1")
                return Calibration.stored(store, model_digest(graph, network)) if has_any else None
        digest = model_digest(graph, network)
        if digest not in self.measured:
            self._check_samples(graph)
            self.measured[digest] = calibrate(network, self.samples)
        return self.measured[digest]


def describe(heading: str, network: Network, plan: Plan) -> list[str]:
    lines = [f"  precision: {heading}"]
    for part in network.parts:
        form = plan[part.name]
        given = part.node.inputs[0].dtype if part.node.inputs else part.node.dtype
        lines.append(f"    {part.name + ':':<9} {given.name if form is Form.GIVEN else form:<13} {part}")
    return lines
