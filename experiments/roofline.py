"""The roofline: speed against arithmetic intensity, under what this machine's cores and memory allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tilewright.backends.cpu import CpuDevice
from tilewright.codegen.probes import generate_peak, generate_stream, peak_flops
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.workload import Workload
from tilewright.measure.timing import Stopwatch
from tilewright.schedules.key import Setting
from tilewright.schedules.layout import round_up
from tilewright.targets.target import CpuTarget

from .style import DEFAULT, INK, TUNED, styled


@dataclass(frozen=True)
class Roofs:
    peak_gflops: float
    """In f32."""
    gigabytes: Mapping[str, float]
    """Read bandwidth a second, from each level."""


@dataclass(frozen=True)
class Point:
    label: str
    workload: Workload
    gflops: float
    default_gflops: float


def measure_roofs(setting: Setting) -> Roofs | None:
    target, threads = setting.target, setting.threads
    if not isinstance(target, CpuTarget):
        return None
    device, caches = CpuDevice(target), target.caches

    def fastest(watch: Stopwatch) -> float:
        return min(watch.sample() for _ in range(15))

    sizes = {
        "L2": caches.l2 // 2,
        "L3": max(3 * caches.l2, caches.l3 // 8 // threads),
        "memory": 4 * caches.l3 // threads,
    }
    gigabytes = {}
    for level, size in sizes.items():
        nbytes = round_up(size, 4096)
        stream = device.probe(generate_stream(target, threads, nbytes), threads, nbytes)
        gigabytes[level] = nbytes * threads / fastest(Stopwatch(stream)) / 1e9
    peak = fastest(Stopwatch(device.probe(generate_peak(target, F32, threads), threads)))
    return Roofs(peak_flops(target, F32, threads) / peak / 1e9, gigabytes)


def roofline_plot(points: Sequence[Point], roofs: Roofs | None) -> Figure:
    """Intensity counts each operand's bytes once, which is the least traffic that any schedule can have."""
    intensities = np.array([point.workload.flops / point.workload.nbytes for point in points])
    tuned, default = (np.array([getattr(point, name) for point in points]) for name in ("gflops", "default_gflops"))
    span = np.geomspace(min(intensities.min() / 2, 0.3), max(intensities.max() * 2, 60), 200)
    with styled():
        figure = Figure(figsize=(9, 4.4))
        axes = figure.subplots()
        axes.vlines(intensities, default, tuned, color=DEFAULT, linewidth=1)
        axes.scatter(intensities, default, 22, color="white", edgecolor=TUNED, linewidth=0.7, label="default", zorder=3)
        axes.scatter(intensities, tuned, 22, color=TUNED, label="tuned", zorder=4)
        if roofs:
            for (level, rate), dashes in zip(roofs.gigabytes.items(), (":", "--", "-"), strict=True):
                ceiling = np.minimum(span * rate, roofs.peak_gflops)
                axes.plot(span, ceiling, dashes, color=INK, linewidth=0.9, label=f"{level}, {rate:.0f} GB/s")
            peak = f"f32 FMA peak, {roofs.peak_gflops:.0f} GFLOP/s"
            axes.annotate(peak, (span[-1], roofs.peak_gflops), (0, 4), textcoords="offset points", ha="right")
        axes.set(xscale="log", yscale="log", xlim=(span[0], span[-1]))
        axes.set(xlabel="operations per byte of operands", ylabel="GFLOP/s")
        axes.set_ylim(default.min() / 2, 1.5 * max(tuned.max(), roofs.peak_gflops if roofs else 0))
        _label(axes, points, intensities, tuned)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.grid()
        axes.legend(loc="lower right")
    return figure


def _label(axes: Axes, points: Sequence[Point], xs: Array, ys: Array) -> None:
    """Number the points, leaving out a number that would cover another."""
    placed: list[Array] = []
    for point, x, y in zip(points, xs, ys, strict=True):
        position = axes.transData.transform((x, y))
        if all(np.abs(position - other).max() > 14 for other in placed):
            placed.append(position)
            axes.annotate(point.label, (x, y), (4, -10), textcoords="offset points", fontsize=8)
