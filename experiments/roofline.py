"""The roofline: speed against arithmetic intensity, under what this machine's cores and memory allow."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tilewright.backends.cpu import CpuDevice
from tilewright.backends.protocols import Timer
from tilewright.codegen.probes import generate_peak, generate_stream, peak_flops
from tilewright.ir.contraction import Contraction
from tilewright.ir.dtypes import F32, INT8, OPERATOR_DTYPES, Array, DType
from tilewright.ir.grouped import GroupedMatmul
from tilewright.ir.workload import Fused, Workload
from tilewright.measure.timing import Stopwatch
from tilewright.schedules.key import Setting
from tilewright.schedules.layout import round_up
from tilewright.targets.target import CpuTarget

from .contest import peak_type
from .style import DEFAULT, INK, TUNED, styled

_COLOURS = (TUNED, "#d55e00", "#009e73", "#7b52ab", "#e69f00")
"""For the element types, in the order of their table."""


class Roof(NamedTuple):
    name: str
    share: float
    """Of the speed that it allows. Winograd's and Strassen's algorithms can pass 1, since they save operations."""


@dataclass(frozen=True)
class Roofs:
    peak_gflops: Mapping[DType, float]
    """The arithmetic peak for each type of operand."""
    gigabytes: Mapping[str, float]
    """How many can be read in a second from each level of memory."""
    capacities: Mapping[str, float] = field(default_factory=dict)
    """The bytes that each cache holds, the nearest first."""

    def above(self, point: "Point", is_cold: bool) -> Roof:
        """The lower of the arithmetic peak, and the speed at which the operands can come from where they fit."""
        nbytes = point.workload.nbytes
        level = next((x for x, size in self.capacities.items() if nbytes <= size and not is_cold), "memory")
        limits = {
            f"{point.dtype} arithmetic": self.peak_gflops[point.dtype],
            f"{level} bandwidth": self.gigabytes[level] * point.workload.flops / nbytes,
        }
        name = min(limits, key=limits.__getitem__)
        return Roof(name, point.gflops / limits[name])


@dataclass(frozen=True)
class Point:
    label: str
    workload: Workload
    gflops: float
    default_gflops: float

    @property
    def dtype(self) -> DType:
        """The type whose roof it lies under. Only a contraction multiplies narrow operands without widening them."""
        if isinstance(self.workload, GroupedMatmul):
            return INT8 if self.workload.block else F32
        is_contraction = isinstance(self.workload, Fused) and isinstance(self.workload.lower(), Contraction)
        return self.workload.inputs[0].dtype if is_contraction else peak_type(self.workload)


def measure_roofs(setting: Setting) -> Roofs | None:
    """The peaks of f32 and f64 are measured. Those of narrow types are derived from that of f32."""
    target, threads = setting.target, setting.threads
    if not isinstance(target, CpuTarget):
        return None
    device, caches = CpuDevice(target), target.caches

    def least_seconds(probe: Timer) -> float:
        watch = Stopwatch(probe)
        return min(watch.sample() for _ in range(15))

    bytes_per_thread = {
        "L2": caches.l2 // 2,
        "L3": max(3 * caches.l2, caches.l3 // 8 // threads),
        "memory": 4 * caches.l3 // threads,
    }
    gigabytes = {}
    for level, size in bytes_per_thread.items():
        nbytes = round_up(size, 4096)
        stream = device.probe(generate_stream(target, threads, nbytes), threads, nbytes)
        gigabytes[level] = nbytes * threads / least_seconds(stream) / 1e9

    peaks = {}
    for dtype in (each for each in OPERATOR_DTYPES.values() if each.kind == "float"):
        probe = device.probe(generate_peak(target, dtype, threads), threads)
        peaks[dtype] = peak_flops(target, dtype, threads) / least_seconds(probe) / 1e9
    narrow = [dtype for dtype in OPERATOR_DTYPES.values() if dtype not in peaks]
    peaks |= {dtype: peaks[F32] * rate_over_f32(target, dtype) for dtype in narrow}
    return Roofs(peaks, gigabytes, {"L2": caches.l2 * threads, "L3": caches.l3})


def rate_over_f32(target: CpuTarget, dtype: DType) -> float:
    """How many products the target's best instruction for a narrow type sums in the time of one f32 product."""
    return max(
        instruction.group(dtype) * instruction.rows * bits / target.vector_bits / instruction.slots
        for by_width in target.instructions(dtype).values()
        for bits, instruction in by_width.items()
    )


def roofline_plot(points: Sequence[Point], roofs: Roofs | None) -> Figure:
    """Intensity counts each operand's bytes once, which is the least traffic that any schedule can have."""
    intensities = np.array([point.workload.flops / point.workload.nbytes for point in points])
    tuned = np.array([point.gflops for point in points])
    default = np.array([point.default_gflops for point in points])
    types = [point.dtype for point in points]
    shown_types = [dtype for dtype in OPERATOR_DTYPES.values() if dtype in types]
    colours = dict(zip(shown_types, itertools.cycle(_COLOURS)))
    peaks = {dtype: roofs.peak_gflops[dtype] for dtype in shown_types} if roofs else {}
    span = np.geomspace(min(intensities.min() / 2, 0.3), max(intensities.max() * 2, 60), 200)
    with styled():
        figure = Figure(figsize=(9, 4.4))
        axes = figure.subplots()
        inks = [colours[dtype] for dtype in types]
        axes.vlines(intensities, default, tuned, color=DEFAULT, linewidth=1)
        axes.scatter(intensities, default, 22, color="white", edgecolor=inks, linewidth=0.7, label="default", zorder=3)
        axes.scatter(intensities, tuned, 22, color=inks, label="tuned", zorder=4)
        if roofs:
            _draw_roofs(axes, span, peaks, roofs.gigabytes, colours)
        axes.set(xscale="log", yscale="log", xlim=(span[0], span[-1]))
        axes.set(xlabel="operations per byte of operands", ylabel="GFLOP/s")
        axes.set_ylim(default.min() / 2, 1.5 * max([tuned.max(), *peaks.values()]))
        _label(axes, points, intensities, tuned)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.grid()
        axes.legend(loc="lower right")
    return figure


def _draw_roofs(
    axes: Axes, span: Array, peaks: Mapping[DType, float], gigabytes: Mapping[str, float], colours: Mapping[DType, str]
) -> None:
    """A level roof for each type, in the colour of its points, and a sloping one for each level of memory."""
    for dtype, peak in peaks.items():
        # A derived roof is broken, which also lets a measured one show through where the two are equal.
        line, remark = ("-", "") if dtype.kind == "float" else ("-.", " (derived)")
        label, ridge = f"{dtype} peak, {peak:.0f} GFLOP/s{remark}", peak / max(gigabytes.values())
        axes.plot([ridge, span[-1]], [peak, peak], line, color=colours[dtype], label=label)
    for (level, rate), dashes in zip(gigabytes.items(), (":", "--", "-"), strict=True):
        ends = np.array([span[0], max(peaks.values()) / rate])
        axes.plot(ends, ends * rate, dashes, color=INK, linewidth=0.9, label=f"{level}, {rate:.0f} GB/s")


def _label(axes: Axes, points: Sequence[Point], xs: Array, ys: Array) -> None:
    """Number the points, leaving out a number that would cover another."""
    placed: list[Array] = []
    for point, x, y in zip(points, xs, ys, strict=True):
        position = axes.transData.transform((x, y))
        if all(np.abs(position - other).max() > 14 for other in placed):
            placed.append(position)
            axes.annotate(point.label, (x, y), (4, -10), textcoords="offset points", fontsize=8)
