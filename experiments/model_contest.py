"""A whole model's side-by-side timing: with its stored schedules, with the defaults, and in its peers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from tilewright.backends.registry import space_for
from tilewright.compiler.lookup import Choice
from tilewright.compiler.offload import model_for
from tilewright.compiler.pipeline import optimise
from tilewright.compiler.program import Program
from tilewright.frontends.models import open_model
from tilewright.ir.allowance import Allowance
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.errors import Error
from tilewright.ir.graph import Graph
from tilewright.ir.interpreter import example_inputs
from tilewright.ir.operand import Operand
from tilewright.ir.workload import Workload
from tilewright.measure.timing import timed
from tilewright.schedules.key import Setting

from .contest import DEFAULT, OURS, Outcome, run_rounds
from .peers.contestant import Contestant, is_near
from .peers.frameworks import ONNX_RUNTIME, OPENVINO, installed_frameworks

ROUNDINGS = 16
"""How many roundings to a narrow type may separate our result from a peer's."""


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


def model_contest(
    path: str, shapes: Mapping[str, Sequence[int]], choices: Mapping[Workload, Choice], setting: Setting, rounds: int
) -> Outcome:
    """All are called from Python. Each peer writes into bound buffers, and is not charged for an idle call."""
    # The graph is read again in this process, and must be allowed what the chosen kernels were allowed.
    allowance = Allowance(*(any(getattr(each, flag, False) for each in choices) for flag in ("fast", "blas")))
    graph = allowance.graph(optimise(open_model(path).graph(shapes)))
    defaults = {
        workload: replace(choice, schedule=space_for(choice.key).default) for workload, choice in choices.items()
    }
    tuned, untuned = (model_for(Program(graph, each, setting), path) for each in (choices, defaults))
    inputs = example_inputs(graph)
    arrays = list(inputs.values())
    results = tuned(*arrays)
    by_name = dict(zip(graph.outputs, results if isinstance(results, tuple) else [results], strict=True))

    peers, notes = _onnx_peers(Path(path), graph, inputs, by_name, setting.threads)
    runs = [(OURS, timed(lambda: tuned(*arrays))), (DEFAULT, timed(lambda: untuned(*arrays)))]
    runs += [(peer.name, peer.run) for peer in peers]
    versions = {peer.name: peer.version for peer in peers}
    return replace(run_rounds(runs, versions, F32, setting.threads, rounds), notes=notes)


def _onnx_peers(
    path: Path, graph: Graph, inputs: Mapping[str, Array], ours: Mapping[str, Array], threads: int
) -> tuple[list[Contestant], list[str]]:
    """The peers whose results agree with ours, and why the others are left out."""
    peers, failures, disagreements = [], [], []
    for peer in installed_frameworks([ONNX_RUNTIME, OPENVINO] if path.suffix.lower() == ".onnx" else []):
        try:
            whole = peer.whole_model(path, inputs, threads)
        except Exception as error:  # The peers' errors share no narrower class.
            reason = " ".join(str(error).split())[-200:]
            failures.append(f"{peer.NAME} cannot run it, and is left out: {reason}")
            continue
        theirs = dict(zip(ours, whole.results, strict=True))
        wrong = [name for name in ours if not is_near(ours[name], theirs[name], graph.outputs[name].dtype, ROUNDINGS)]
        if wrong:
            disagreements.append(f"its output {wrong[0]} differs from that of {peer.NAME}")
        else:
            peers.append(Contestant(peer.NAME, peer.VERSION, timed(whole.run, peer.idle(threads))))
    # A model has no reference but its peers. If one agrees with us, then another that differs is the one at fault.
    if disagreements and not peers:
        raise Error("; ".join(disagreements))
    return peers, [*failures, *(f"{each}, which is left out" for each in disagreements)]
