"""Measuring what each choice does to a model: the time that it saves, what converting for it costs, and its error.

Each figure is stored as soon as it is known, so a search goes on where it was stopped.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

import numpy as np

from tilewright.compiler.offload import model_for
from tilewright.compiler.pipeline import optimise
from tilewright.compiler.precision.distance import distance
from tilewright.compiler.precision.dynamic import codes_by_row
from tilewright.compiler.precision.layers import Layer
from tilewright.compiler.precision.lowering import lower
from tilewright.compiler.precision.plan import USUAL_LAYOUT, Form, LayerChoice, Plan
from tilewright.database.records import Record
from tilewright.database.tables import LAYER_CHOICES
from tilewright.frontends.ops.elementwise import convert, scalar
from tilewright.frontends.ops.movement import transpose
from tilewright.frontends.ops.quantisation import quantise
from tilewright.ir.dtypes import BF16, BOOL, F32, UINT8, Array
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.interpreter import example_inputs
from tilewright.ir.sizes import typical

from .conversions import NARROW_DATA, conversions_among
from .evidence import FARTHEST
from .options import Option
from .solver import Effect, Pick, Problem
from .workbench import Build, Workbench, run

_MOST_SAMPLES = 8
"""More would hardly change how the layers' errors compare."""
_LEAST_GAIN = 0.02
"""A pick is charged this share of its layer's time, so that noise alone changes no layer."""


@dataclass(frozen=True, eq=False)
class Costs:
    """What is known of the changes to one `base` plan."""

    bench: Workbench
    base: Plan

    def rows(self, option: Option) -> dict[Pick, Record]:
        """It is empty until the option has been timed."""
        stored = {
            (x["layer"], x["base"], x["choice"]): x for x in self.bench.store.findings(LAYER_CHOICES, **self.bench.case)
        }
        subjects = {
            (name, choice): (name, str(self.base[name]), str(choice)) for name, choice in option.choices.items()
        }
        is_whole = all(each in stored for each in subjects.values())
        return {pick: stored[subject] for pick, subject in subjects.items()} if is_whole else {}

    def time(self, option: Option, base: Build, changed: Build) -> None:
        """`changed` is the model with the whole option. A layer whose step cannot be found in it saves nothing."""
        seconds, times = (1.0, {}) if changed.runs_like(base) else self.bench.layer_times(base, changed)
        layers = [each for each in self.bench.model.network.layers.values() if each.name in option.choices]
        middle = sorted(layers, key=_elements)[len(layers) // 2]
        rate = self._converting_seconds(middle, option.choices[middle.name]) / _elements(middle) / seconds
        with self.bench.store.writing():
            for layer in layers:
                share, saving = times.get(layer.name, (0.0, 0.0))
                finding = {"share": share, "saving": saving, "conversion": rate * _elements(layer), "error": None}
                subject = {"layer": layer.name, "base": str(self.base[layer.name])}
                self.bench.store.put(
                    LAYER_CHOICES, **self.bench.case, **subject, choice=str(option.choices[layer.name]), **finding
                )

    def measure_errors(self, option: Option, samples: Sequence[Sequence[Array]], until: float) -> None:
        """Lower one layer at a time, and see how far the model's results move. Short of time, fewer samples serve."""
        if not (waiting := {name: row for (name, _), row in self.rows(option).items() if row["error"] is None}):
            return
        network, calibration = self.bench.model.network, self.bench.calibration
        names = np.array([layer.name for layer in network.layers.values()])
        codings = calibration.codings(network) if calibration else {}
        graph = lower(network, {**self.base, **option.choices}, codings, Tensor.input(names.shape, BOOL))
        model = model_for(self.bench.program(optimise(graph)), "the model")

        start = monotonic()
        exact = [run(model, [*samples[0], names == ""])]
        affordable = (until - start) / (monotonic() - start) / (len(waiting) + 1)
        samples = samples[: int(min(max(affordable, 1), _MOST_SAMPLES))]
        exact += [run(model, [*inputs, names == ""]) for inputs in samples[1:]]
        for name, row in waiting.items():
            if monotonic() > until:
                return
            results = (run(model, [*inputs, names == name]) for inputs in samples)
            error = min(statistics.fmean(map(distance, results, exact)), FARTHEST)
            self.bench.store.put(LAYER_CHOICES, **{x: row[x] for x in row if x != "created"} | {"error": error})

    def problem(self, distances: Sequence[tuple[Option, float]]) -> Problem:
        """Each option comes with the distance that all of it gives. Layers whose errors are not known share that."""
        effects, converting = {}, {}
        for option, whole in distances:
            rows = self.rows(option)
            for pick, row in rows.items():
                error = whole / math.sqrt(len(rows)) if row["error"] is None else row["error"]
                effects[pick] = Effect(row["saving"] - _LEAST_GAIN * row["share"] - 1e-6, error)
                converting[pick] = row["conversion"]
        return Problem(effects, conversions_among(self.bench.model.network, converting))

    def _converting_seconds(self, layer: Layer, choice: LayerChoice) -> float:
        """What it takes to give a layer its data as a choice wants it, in a model that does nothing else."""
        data, base = Tensor.input(tuple(map(typical, layer.data.shape)), F32), self.base[layer.name]
        if choice.layout != USUAL_LAYOUT:
            converted = transpose(data)
        elif choice.form is base.form or choice.form not in NARROW_DATA:
            return 0.0
        elif choice.form is Form.BF16:
            converted = convert(data, BF16)
        elif choice.form is Form.INT8_STATIC:
            converted = quantise(data, Tensor.constant(np.full(data.shape[1], 0.1, np.float32)), scalar(128, UINT8))
        else:
            converted = codes_by_row(data)
        graph = optimise(Graph({"data": data}, {"converted": converted}))
        model = model_for(self.bench.program(graph), "a conversion")
        return sum(row["seconds"] for row in model.profile(*example_inputs(graph).values()))


def _elements(layer: Layer) -> int:
    return max(typical(layer.data.node.size), 1)
