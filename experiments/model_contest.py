"""A whole model's side-by-side timing: with its stored schedules, with the defaults, and in its peers."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

from tilewright.backends.registry import space_for
from tilewright.compiler.lookup import Choice
from tilewright.compiler.offload import model_for
from tilewright.compiler.precision.distance import as_tuple, distance
from tilewright.compiler.precision.plannable import Plannable
from tilewright.compiler.precision.request import Decision, Precision
from tilewright.compiler.precision.running import untuned_model
from tilewright.compiler.program import Program
from tilewright.frontends.models import PLAIN, Reading, open_model
from tilewright.ir.allowance import Allowance
from tilewright.ir.contracting import Contracting
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.errors import Error
from tilewright.ir.graph import Graph
from tilewright.ir.grouped import GroupedMatmul
from tilewright.ir.interpreter import example_inputs
from tilewright.ir.operand import Operand
from tilewright.ir.workload import Workload
from tilewright.measure.timing import timed
from tilewright.schedules.key import Setting

from .contest import DEFAULT, OURS, Outcome, run_rounds
from .peers.contestant import is_near
from .peers.models import FORMS, ModelPeers, PeerModel

ROUNDINGS = 16
"""How many roundings to a narrow type may separate our result from a peer's."""
QUANTISED_DISTANCE = 0.25
"""Where a file quantises its activations, one code that rounds the other way spreads through all later layers. Two
right runtimes then differ by about as much as either does from the float model."""
MOST_SAMPLES = 8
"""Distances are averaged over so many."""


@dataclass(frozen=True)
class WholeModel(Workload):
    """What stands for a model in tables and plots."""

    operator: ClassVar[str] = "model"

    path: str
    operations: int

    def __str__(self) -> str:
        return self.path

    inputs = property(lambda self: ())
    output = property(lambda self: Operand("out", (1,), F32))
    flops = property(lambda self: self.operations)

    def lower(self) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class ModelEntry:
    """All that another process needs in order to build a model as the compiler did."""

    path: str
    shapes: Mapping[str, Sequence[int]]
    setting: Setting
    allowance: Allowance
    precision: Precision
    decision: Decision
    choices: Mapping[Workload, Choice]
    reading: Reading = PLAIN


def model_contest(entry: ModelEntry, rounds: int) -> Outcome:
    """All are called from Python. Each peer writes into bound buffers, and is not charged for an idle call."""
    setting, asked, notes = entry.setting, entry.precision, list[str]()
    model = Plannable(open_model(entry.path, reading=entry.reading).specialise(entry.shapes), setting, entry.allowance)
    graph = model.graph(entry.decision.plan, entry.decision.calibration)
    defaults = {x: replace(choice, schedule=space_for(choice.key).default) for x, choice in entry.choices.items()}
    tuned, untuned = (model_for(Program(graph, each, setting), entry.path) for each in (entry.choices, defaults))
    samples = [sample.inputs_of(model.given) for sample in asked.samples]
    inputs = samples[0] if samples else example_inputs(graph)
    arrays, entrants = list(inputs.values()), ModelPeers(Path(entry.path), inputs, setting.threads, notes.append)

    distances: dict[str, float] = {}
    if asked.name is None and asked.tolerance is None:
        peers = agreeing(entrants.as_given(), graph, inputs, as_tuple(tuned(*arrays)), notes.append)
    else:
        forms = FORMS[asked.name] if asked.name else list(dict.fromkeys(x for each in FORMS.values() for x in each))
        with TemporaryDirectory() as folder:
            peers = list(entrants.lowered(forms, samples, Path(folder)))
        computers = {OURS: lambda x: as_tuple(tuned(*x.values()))} | {x.contestant.name: x.compute for x in peers}
        distances = mean_distances(computers, untuned_model(model.given), samples[-MOST_SAMPLES:] or [inputs])
        if asked.tolerance is not None:
            far = [each.contestant.name for each in peers if distances[each.contestant.name] > asked.tolerance]
            notes += [f"{name} is left out, since its distance is {distances[name]:.3g}" for name in far]
            peers = [each for each in peers if each.contestant.name not in far]

    runs = [(OURS, timed(lambda: tuned(*arrays))), (DEFAULT, timed(lambda: untuned(*arrays)))]
    runs += [(peer.contestant.name, peer.contestant.run) for peer in peers]
    versions = {peer.contestant.name: peer.contestant.version for peer in peers}
    return replace(run_rounds(runs, versions, F32, setting.threads, rounds), notes=notes, distances=distances)


def mean_distances(
    computers: Mapping[str, Callable[[Mapping[str, Array]], Sequence[Array]]],
    exact: Callable[..., Array | Sequence[Array]],
    samples: Sequence[Mapping[str, Array]],
) -> dict[str, float]:
    wanted = [as_tuple(exact(*sample.values())) for sample in samples]
    return {name: statistics.fmean(map(distance, map(compute, samples), wanted)) for name, compute in computers.items()}


def agreeing(
    peers: Iterable[PeerModel],
    graph: Graph,
    inputs: Mapping[str, Array],
    ours: Sequence[Array],
    note: Callable[[str], None],
) -> list[PeerModel]:
    """The peers whose results agree with ours."""
    is_quantised = any(_rounds_activations(step.workload) for step in graph.steps if step.workload)
    kept, disagreements = [], []
    for peer in peers:
        wrong = [
            name
            for (name, output), own, theirs in zip(graph.outputs.items(), ours, peer.compute(inputs), strict=True)
            if not is_near(own, theirs, output.dtype, ROUNDINGS)
            if not (is_quantised and own.shape == theirs.shape and _float_distance(own, theirs) <= QUANTISED_DISTANCE)
        ]
        if wrong:
            disagreements.append(f"its output {wrong[0]} differs from that of {peer.contestant.name}")
        else:
            kept.append(peer)
    # A model has no reference but its peers. If one agrees with us, then another that differs is the one at fault.
    if disagreements and not kept:
        raise Error("; ".join(disagreements))
    for each in disagreements:
        note(f"{each}, which is left out")
    return kept


def _float_distance(ours: Array, theirs: Array) -> float:
    return distance([ours.astype(float)], [theirs.astype(float)])


def _rounds_activations(workload: Workload) -> bool:
    if isinstance(workload, GroupedMatmul):
        return bool(workload.block)
    return isinstance(workload, Contracting) and not workload.dtype.is_real and workload.dtype.size == 1
