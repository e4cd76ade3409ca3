"""A whole model's side-by-side timing: with its stored schedules, with the defaults, and in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path
from typing import ClassVar

import numpy as np

from tilewright.backends.registry import space_for
from tilewright.compiler.lookup import Choice
from tilewright.compiler.model import Model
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

AGREEMENT = 1e-4
"""Of each result's largest value, in f32."""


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
    """All are called from Python. ONNX Runtime writes into bound buffers, and is not charged for an idle call."""
    flags = (any(getattr(each, name, False) for each in choices) for name in ("fast", "blas"))
    graph = Allowance(*flags).graph(optimise(open_model(path).graph(shapes)))
    defaults = {
        workload: replace(choice, schedule=space_for(choice.key).default) for workload, choice in choices.items()
    }
    ours, plain = (Model(Program(graph, each, setting), path) for each in (choices, defaults))
    inputs = example_inputs(graph)
    arrays = list(inputs.values())
    runs, versions = [(OURS, timed(lambda: ours(*arrays))), (DEFAULT, timed(lambda: plain(*arrays)))], {}
    if path.lower().endswith(".onnx") and util.find_spec("onnxruntime"):
        from .peers import ort_peer

        session, results = ort_peer.session(Path(path), setting.threads), ours(*arrays)
        for name, own, theirs in zip(
            graph.outputs, results if isinstance(results, tuple) else [results], session.run(None, inputs), strict=True
        ):
            allowed = max(AGREEMENT, 16 * graph.outputs[name].dtype.epsilon) * np.abs(
                theirs[np.isfinite(theirs)].astype(float)
            ).max(initial=0)
            if not np.allclose(own.astype(float), theirs.astype(float), rtol=0, atol=allowed, equal_nan=True):
                raise Error(f"its output {name} differs from that of {ort_peer.NAME} by over {allowed:.3g}")
        runs.append((ort_peer.NAME, timed(ort_peer.bound(session, inputs).run, ort_peer.idle(setting.threads))))
        versions[ort_peer.NAME] = ort_peer.VERSION
    return run_rounds(runs, versions, F32, setting.threads, rounds)
