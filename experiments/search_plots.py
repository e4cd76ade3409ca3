"""Plots of how a search went: its convergence, and the knobs that mattered."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tilewright.schedules.layout import ceil_div

from .style import DEFAULT, INK, TUNED, styled

_COLUMNS = 3


def convergence_plot(curves: Mapping[str, tuple[Sequence[float], float]]) -> Figure:
    """For each workload, each trial's speed over the default's (NaN if it failed), and the winner's."""
    rows, columns = ceil_div(len(curves), _COLUMNS), min(len(curves), _COLUMNS)
    with styled():
        figure = Figure(figsize=(9, 0.9 + (1.7 if columns > 1 else 2.6) * rows))
        grid = figure.subplots(rows, columns, squeeze=False).flatten()
        for axes, (label, (speeds, confirmed)) in zip(grid, curves.items(), strict=False):
            trials = np.arange(1, len(speeds) + 1)
            axes.scatter(trials, speeds, 7, color=DEFAULT, linewidth=0, label="a trial", rasterized=len(speeds) > 500)
            axes.step(trials, np.fmax.accumulate(speeds), where="post", color=TUNED, label="best so far")
            axes.axhline(confirmed, color=INK, linewidth=0.8, linestyle="--", label="the winner, re-timed")
            axes.set_ylim(0.5, 1.08 * max(1.0, confirmed, float(np.nanmax(speeds))))
            axes.set_title(label, fontsize=8)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.grid(axis="y")
        for axes in grid[len(curves) :]:
            axes.set_visible(False)
        figure.supxlabel("trials", fontsize=9)
        figure.supylabel("speed over the default's", fontsize=9)
        figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return figure


def knobs_plot(importances: Sequence[Mapping[str, float]]) -> Figure:
    """Bars for each knob's mean share over the workloads, and a dot for each workload."""
    shares = {knob: [each.get(knob, 0.0) for each in importances] for each in importances for knob in each}
    knobs = sorted((knob for knob in shares if max(shares[knob]) > 0), key=lambda knob: -sum(shares[knob]))
    with styled():
        figure = Figure(figsize=(9, 0.9 + 0.2 * len(knobs)))
        axes = figure.subplots()
        axes.barh(knobs, [np.mean(shares[knob]) for knob in knobs], color=DEFAULT, label="mean")
        dots = [(share, row) for row, knob in enumerate(knobs) for share in shares[knob]]
        xs, ys = np.transpose(dots)
        axes.scatter(xs, ys, s=7, color=TUNED, alpha=0.6, linewidth=0, label="one workload", zorder=3)
        axes.set(ylim=(len(knobs) - 0.5, -0.5), xlabel="share of the variation in speed")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
        axes.legend(loc="lower right")
    return figure
