"""Comparing search strategies: the share of a reference speed that each reaches, by trials and by seconds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, ScalarFormatter

from .style import DEFAULT, INK, PEERS, TUNED, styled

GOAL = 0.99
CHECKPOINTS = (1, 2, 3, 5, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

UNAIDED = "guided, no prior"
COLOURS = {"guided": TUNED, UNAIDED: DEFAULT, "tpe": PEERS["OpenBLAS"], "random": PEERS["BLIS"]}


@dataclass(frozen=True)
class Step:
    trials: int
    seconds: float
    share: float


def mean_curve(runs: Sequence[Sequence[Step]]) -> list[Step]:
    """Geometric means at each checkpoint. A run whose space ran out keeps its last result."""
    mean, longest = statistics.geometric_mean, max(runs, key=len)
    columns = zip(*([*run, *[run[-1]] * (len(longest) - len(run))] for run in runs), strict=True)
    return [
        Step(step.trials, mean(each.seconds for each in column), mean(each.share for each in column))
        for step, column in zip(longest, columns, strict=True)
    ]


def reaching_the_goal(steps: Sequence[Step]) -> Step | None:
    return next((step for step in steps if step.share >= GOAL), None)


def describe_curves(curves: Mapping[str, Sequence[Step]]) -> str:
    lines = []
    for name, steps in curves.items():
        reached = reaching_the_goal(steps)
        when = f"after {reached.trials} trials, {reached.seconds:.1f} s" if reached else "never"
        shares = " ".join(f"{step.trials}:{step.share:.3f}" for step in steps)
        lines.append(f"{name}: reaches {GOAL:.0%} {when}\n  {shares}")
    return "\n".join(lines)


def curves_plot(curves: Mapping[str, Sequence[Step]], title: str, scales: Sequence[str]) -> Figure:
    """One panel for each of `scales`, which are `trials` or `seconds`."""
    with styled():
        figure = Figure(figsize=(9, 3.8))
        panels = figure.subplots(1, len(scales), sharey=True, squeeze=False)[0]
        for axes, scale in zip(panels, scales, strict=True):
            for name, steps in curves.items():
                points = [getattr(step, scale) for step in steps], [step.share for step in steps]
                axes.plot(*points, color=COLOURS[name], marker="o", markersize=3, label=name)
            axes.axhline(GOAL, color=INK, linewidth=0.8, linestyle=":")
            axes.set(xscale="log", xlabel=scale)
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.grid(axis="y")
        panels[0].set_ylabel("speed of the best so far, over the reference")
        figure.suptitle(title, fontsize=10)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(curves))
    return figure
