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
from tilewright.ir.dtypes import F32
from tilewright.ir.errors import Error
from tilewright.ir.interpreter import example_inputs
from tilewright.ir.operand import Operand
from tilewright.ir.workload import Workload
from tilewright.measure.timing import timed
from tilewright.schedules.key import Setting

from .contest import DEFAULT, OURS, Outcome, run_rounds
from .peers.contestant import is_near
from .peers.frameworks import ONNX_RUNTIME, OPENVINO, installed_frameworks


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
    flags = (any(getattr(each, name, False) for each in choices) for name in ("fast", "blas"))
    graph = Allowance(*flags).graph(optimise(open_model(path).graph(shapes)))
    defaults = {
        workload: replace(choice, schedule=space_for(choice.key).default) for workload, choice in choices.items()
    }
    ours, plain = (model_for(Program(graph, each, setting), path) for each in (choices, defaults))
    inputs = example_inputs(graph)
    arrays = list(inputs.values())
    runs = [(OURS, timed(lambda: ours(*arrays))), (DEFAULT, timed(lambda: plain(*arrays)))]
    results = ours(*arrays)
    results = results if isinstance(results, tuple) else (results,)

    versions: dict[str, str] = {}
    failures, disagreements = [], []
    for peer in installed_frameworks([ONNX_RUNTIME, OPENVINO] if path.lower().endswith(".onnx") else []):
        try:
            whole = peer.whole_model(Path(path), inputs, setting.threads)
        except Exception as error:  # The peers' errors share no narrower class.
            failures.append(f"{peer.NAME} cannot run it, and is left out: {' '.join(str(error).split())[-200:]}")
            continue
        pairs = zip(graph.outputs.items(), results, whole.results, strict=True)
        if wrong := [name for (name, tensor), own, theirs in pairs if not is_near(own, theirs, tensor.dtype)]:
            disagreements.append(f"its output {wrong[0]} differs from that of {peer.NAME}")
            continue
        runs.append((peer.NAME, timed(whole.run, peer.idle(setting.threads))))
        versions[peer.NAME] = peer.VERSION
    # A model has no reference but its peers. If one agrees with us, then another that differs is the one at fault.
    if disagreements and not versions:
        raise Error("; ".join(disagreements))
    notes = [*failures, *(f"{each}, which is left out" for each in disagreements)]
    return replace(run_rounds(runs, versions, F32, setting.threads, rounds), notes=notes)
