"""The README's plot: our speed over the fastest peer, for each of its rows. `run.py` must have timed them."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from run import FOLDER, README_ROWS

from tilewright.experiments.intervals import Speedup, geometric_mean
from tilewright.experiments.style import DEFAULT, INK, TUNED, save, styled

TITLES = {
    "paper": "17 products from networks",
    "products": "6 other products",
    "layers": "6 layers with constant weights",
    "skinny": "9 skinny products",
    "minilm-128": "MiniLM, 128 tokens",
    "resnet50-model": "ResNet-50",
}
BAR = 0.36


def speedup(name: str, threads: int) -> Speedup:
    results = json.loads((FOLDER / f"{name}-{threads}.json").read_text())
    return geometric_mean([Speedup(each["speedup"], *each["speedup_interval"]) for each in results])


def main() -> None:
    rows = np.arange(len(README_ROWS))
    with styled():
        figure = Figure(figsize=(6.4, 3.2))
        axes = figure.subplots()
        for threads, colour, label in ((1, TUNED, "1 thread"), (2, DEFAULT, "2 threads")):
            found = [speedup(row.name, threads) for row in README_ROWS]
            errors = [[x.value - x.low for x in found], [x.high - x.value for x in found]]
            places = rows + (threads - 1.5) * BAR
            axes.barh(places, [x.value for x in found], BAR, xerr=errors, color=colour, ecolor=INK, label=label)
        axes.axvline(1, color=INK, linewidth=1, linestyle=":")
        axes.set_yticks(rows, [TITLES[row.name] for row in README_ROWS])
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="Speed over the fastest peer in f32, with 95% intervals")
        axes.tick_params(axis="y", length=0)
        figure.legend(loc="outside lower center", ncols=2)
    save(figure, Path(__file__).parents[1] / "docs/peers.png")


if __name__ == "__main__":
    main()
