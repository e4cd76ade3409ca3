"""The plot of a benchmark: GFLOP/s for the default, the tuned kernel and each peer, under the peak."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from .bench import Comparison, mean_speedup, name_of_peers, peer_versions
from .contest import peak_type
from .style import DEFAULT, INK, TUNED, colour_of_peer, label_of, styled


def speed_plot(comparisons: Sequence[Comparison]) -> Figure:
    """One group of bars for each workload, down the page, so that any number of long names fits."""
    versions = peer_versions(comparisons)
    series = {
        "Tilewright, tuned": (TUNED, [each.seconds if each.origin != "default" else np.nan for each in comparisons]),
        "Tilewright, default": (DEFAULT, [each.default_seconds for each in comparisons]),
        **{
            f"{name} {versions[name]}": (colour_of_peer(name), [each.peers.get(name, np.nan) for each in comparisons])
            for name in versions
        },
    }
    series = {label: entry for label, entry in series.items() if not np.isnan(entry[1]).all()}
    rows, thickness = np.arange(len(comparisons)), 0.8 / len(series)
    peaks = _peaks(comparisons)
    with styled():
        figure = Figure(figsize=(9, 1.7 + len(rows) * (0.1 + 0.085 * len(series))))
        axes = figure.subplots()
        bars = []
        for index, (label, (colour, times)) in enumerate(series.items()):
            rates = [each.gflops(seconds) for each, seconds in zip(comparisons, times, strict=True)]
            bars.append(axes.barh(rows - 0.4 + (index + 0.5) * thickness, rates, thickness, color=colour, label=label))
        peak = axes.vlines(peaks, rows - 0.5, rows + 0.5, color=INK, linewidth=1, linestyle=":", label="FMA peak")
        axes.set_yticks(rows, [label_of(each.key.workload) for each in comparisons])
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="GFLOP/s (longer is faster)")
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")

        operators = dict.fromkeys(each.key.workload.operator for each in comparisons)
        title = f"{', '.join(operators)} on {comparisons[0].key.setting}"
        if mean := mean_speedup(comparisons):
            title += f"\n{mean.value:.2f}x {name_of_peers(comparisons)} (geometric mean; interval {mean.interval})"
            margin = axes.secondary_yaxis("right")
            margin.set_yticks(rows, [_speedup_label(each) for each in comparisons])
            margin.tick_params(length=0)
            margin.spines["right"].set_visible(False)
        if any(each.disturbance for each in comparisons):
            title += "\nThe machine was busy, so the marked figures cannot be trusted"
        axes.set_title(title)
        figure.legend(handles=[*bars, *[peak] * any(peaks)], loc="outside lower center", ncols=3)
    return figure


def _peaks(comparisons: Sequence[Comparison]) -> list[float]:
    """For each workload, the best peak that the whole run saw in its type. A lower one only shows a slow moment."""
    types = [peak_type(each.key.workload) for each in comparisons]
    best = dict.fromkeys(types, 0.0)
    for dtype, each in zip(types, comparisons, strict=True):
        best[dtype] = max(best[dtype], each.peak_gflops or 0)
    return [best[dtype] for dtype in types]


def _speedup_label(comparison: Comparison) -> str:
    speedup = comparison.bounded_speedup
    label = f"{speedup.value:.2f}x  ({speedup.interval})" if speedup else ""
    return f"{label}  busy" if comparison.disturbance else label
