"""The cost model's accuracy on a database, as numbers and as plots."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tilewright.costmodel.accuracy import Accuracy, cross_validate
from tilewright.costmodel.archive import Archive
from tilewright.costmodel.lessons import Lesson
from tilewright.costmodel.prior import shipped_prior
from tilewright.database import queries
from tilewright.database.records import key_columns
from tilewright.database.store import Store

from .style import DEFAULT, INK, TUNED, styled

MAX_TRIALS = 40_000
"""Of a larger database, an equal part of each key's trials is read."""
MAX_KEYS = 1000
SHOWN_FEATURES = 15

FIELDS = ("workload", "target", "threads", "cache", "trials", "top1", "top5", "chance", "in_prior", "counted")


def assess(store: Store, where: queries.Filter) -> Accuracy:
    """The model learns from every key, and is tested on those that the filter picks."""
    tested, counts = (queries.trial_counts(store, each) for each in (where, queries.Filter()))
    fullest = sorted(counts, key=lambda key: (key in tested, counts[key]), reverse=True)[:MAX_KEYS]
    most = MAX_TRIALS
    while sum(min(counts[key], most) for key in fullest) > MAX_TRIALS:
        most = most * 7 // 8
    shelves = Archive(store, with_kernels=True).open(fullest)
    lessons = [
        Lesson.of(shelf.key, times, shelf.space) for shelf in shelves if len(times := shelf.take(store, most)) > 1
    ]
    return cross_validate(shipped_prior(), lessons, {shelf.key for shelf in shelves if shelf.number in tested})


def summary(accuracy: Accuracy) -> dict[str, Any]:
    rows = [
        key_columns(each.key)
        | {"trials": len(each.measured), "top1": each.top(1), "top5": each.top(5)}
        | {"chance": each.chance, "in_prior": each.in_prior, "counted": each.is_counted}
        for each in accuracy.rankings
    ]
    means = {"top1": accuracy.top(1), "top5": accuracy.top(5), "chance": accuracy.chance}
    return means | {"workloads": rows, "importance": dict(accuracy.importance)}


def model_plot(accuracy: Accuracy) -> Figure:
    with styled():
        figure = Figure(figsize=(9, 4.2))
        left, right = figure.subplots(1, 2)
        _predicted_against_measured(left, accuracy)
        names = list(accuracy.importance)[:SHOWN_FEATURES]
        right.barh(names, [accuracy.importance[name] for name in names], color=TUNED)
        right.set(title="The features that the model leans on", xlabel="share of the error added by shuffling it")
        right.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        right.tick_params(axis="y", length=0)
        right.invert_yaxis()
        right.grid(axis="x")
        right.set_visible(bool(names))
    return figure


def _predicted_against_measured(axes: Axes, accuracy: Accuracy) -> None:
    rankings = accuracy.held_out or accuracy.rankings
    measured, predicted = (np.concatenate([getattr(x, name) for x in rankings]) for name in ("measured", "predicted"))
    size, alpha = (4, 0.35) if len(measured) > 1500 else (10, 0.9)
    axes.scatter(measured, predicted, size, color=DEFAULT, alpha=alpha, linewidth=0, rasterized=True, label="a trial")
    picks = [ranking.top(1) for ranking in rankings]
    axes.scatter(picks, np.ones(len(picks)), 16, color=TUNED, linewidth=0, label="ranked first")
    axes.plot([0, 1], [0, 1], color=INK, linewidth=0.8, linestyle=":")
    title = "No workload here counts as held out"
    if accuracy.held_out:
        title = f"Held out: top-1 {accuracy.top(1):.3f}, top-5 {accuracy.top(5):.3f}"
    axes.set(title=title, xlabel="measured speed over the workload's best", ylabel="predicted, likewise")
    axes.set(xlim=(0, 1.03), ylim=(0, 1.03))
    axes.legend(loc="lower right")
