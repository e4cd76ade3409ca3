"""What tuning did for whole models: their times, their fronts of speed against distance, and each layer's choice."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from tilewright.database import plans, queries
from tilewright.database.records import Record
from tilewright.database.store import Store
from tilewright.database.tables import CASE, MODEL_TIMES

from .bench import Comparison
from .contest import OURS
from .style import DEFAULT, INK, TUNED, colour_of_peer, styled

_EXACT = 1e-4
"""The axis of distances is linear below this, so that it has room for 0."""


@dataclass
class TunedModel:
    result: Record
    """Its row of `model_times`."""
    plans: Sequence[Record]
    """Those that were checked under an error budget."""
    effects: Sequence[Record]
    comparison: Comparison | None = None

    @property
    def title(self) -> str:
        row = self.result
        tolerance = "" if row["tolerance"] is None else f" {row['tolerance']:g}"
        flags = row["flags"].replace("--tolerance", f"--tolerance{tolerance}")
        threads = f"{row['threads']} thread{'s' * (row['threads'] > 1)}"
        return ", ".join(filter(None, [row["name"], row["shapes"], flags, row["target"], threads]))

    @property
    def gain(self) -> float:
        return float(self.result["default_seconds"] / self.result["seconds"]) if self.result["seconds"] > 0 else 1.0

    @property
    def front(self) -> list[Record]:
        return plans.front([plan for plan in self.plans if plan["ratio"] > 0])

    @property
    def choices(self) -> Counter[str]:
        return Counter(map(str, self.result["layers"].values()))

    @property
    def layers(self) -> list[Record]:
        """Each layer's choice, with what the search measured for that choice alone."""
        known = {(row["layer"], row["choice"]): row for row in self.effects}
        shares = {row["layer"]: row["share"] for row in self.effects if row["base"] == "as given"}
        in_order = sorted(self.result["layers"].items(), key=lambda layer: (len(layer[0]), layer[0]))
        return [
            {"name": name, "workload": self.result["parts"].get(name, ""), "choice": choice, "share": shares.get(name)}
            | {column: known.get((name, str(choice)), {}).get(column) for column in ("saving", "error")}
            for name, choice in in_order
        ]


def tuned_models(store: Store, where: queries.Filter) -> list[TunedModel]:
    """If the filter lists workloads, the models are those that have no others."""
    latest = {
        tuple(row[name] for name in CASE if name != "source"): row
        for row in queries.findings(store, MODEL_TIMES, where)
        if where.workloads is None or row["workloads"].keys() <= set(where.workloads)
    }
    return [
        TunedModel(
            row, plans.of_case(store, row) if row["distance"] is not None else [], plans.layer_choices(store, row)
        )
        for row in latest.values()
    ]


def front_plot(model: TunedModel) -> Figure:
    result, front = model.result, model.front
    with styled():
        figure = Figure(figsize=(9, 3.8))
        axes = figure.subplots()
        checked = [(plan["distance"], 1 / plan["ratio"]) for plan in model.plans if plan["ratio"] > 0]
        distances, speeds = zip(*checked, strict=True)
        axes.scatter(distances, speeds, 16, color=DEFAULT, linewidth=0, label="a plan, untuned")
        steps = [plan["distance"] for plan in front], [1 / plan["ratio"] for plan in front]
        axes.step(*steps, where="post", color=TUNED, marker="o", markersize=4, label="the front")
        axes.scatter(result["distance"], model.gain, 130, color=TUNED, marker="*", zorder=4, label="your plan, tuned")
        axes.axvline(result["tolerance"], color=INK, linewidth=0.8, linestyle=":", label="your tolerance")
        if (timed := model.comparison) and OURS in timed.distances:
            for (name, seconds), marker in zip(timed.peers.items(), "sD^v<>PXphHd" * len(timed.peers), strict=False):
                speed = model.gain * timed.seconds / seconds
                axes.scatter(timed.distances[name], speed, 24, color=colour_of_peer(name), marker=marker, label=name)
        axes.set_xscale("symlog", linthresh=_EXACT, linscale=0.3)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.set(xlabel="distance from the exact model", ylabel="speed over the untuned exact model")
        axes.set(xlim=(-_EXACT / 4, 2 * max(result["tolerance"], _EXACT, *distances)), ylim=(0, None))
        axes.grid()
        figure.legend(loc="outside right upper")
    return figure
