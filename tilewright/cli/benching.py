"""The command that times stored schedules against other libraries."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from tilewright.ir.units import show_seconds

from .options import (
    Blas,
    Cache,
    Db,
    Fallback,
    Fast,
    Format,
    Function,
    MaxWorkspace,
    Objective,
    Output,
    Plot,
    Precision,
    Samples,
    Shape,
    Sources,
    Target,
    Threads,
    Tolerance,
)
from .output import Columns, Row, note, print_rows, print_table, show_factor
from .pairs import read_shapes, split_samples


def bench(
    sources: Sources,
    plot: Plot = None,
    rounds: Annotated[int, Option(metavar="N", min=1, max=1000, help="How often each contestant is timed.")] = 21,
    shape: Shape = None,
    db: Db = None,
    target: Target = None,
    threads: Threads = None,
    cache: Cache = None,
    objective: Objective = None,
    max_workspace: MaxWorkspace = None,
    fast: Fast = False,
    blas: Blas = False,
    precision: Precision = None,
    samples: Samples = None,
    tolerance: Tolerance = None,
    fallback: Fallback = False,
    function: Function = None,
    form: Output = Format.table,
) -> None:
    """Time the stored schedules against the installed peers.

    These are oneDNN, OpenBLAS, MKL, AMD's AOCL, BLIS, libxsmm, cuBLAS, PyTorch, ONNX Runtime and OpenVINO.
    """
    from tilewright._bench import run_bench
    from tilewright.compiler.driver import Compiler
    from tilewright.experiments.bench import mean_speedup, name_of_peers, peer_versions

    if plot:
        from tilewright.experiments.style import plot_format

        plot_format(plot)
    sources, samples = split_samples(sources, samples)
    compiler = Compiler.of(
        db,
        target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        fast=fast,
        blas=blas,
        precision=precision,
        samples=samples,
        tolerance=tolerance,
    ).given(fallback=fallback, function=function)
    comparisons = run_bench(sources, read_shapes(shape), compiler, rounds, note)
    rows, peers = [each.row() for each in comparisons], list(peer_versions(comparisons))
    if form is Format.csv:
        rows = [row | _spreadsheet_cells(row, peers) for row in rows]
    if form is Format.table and (precision or tolerance is not None):
        for row in (each for each in rows if each["distance"] is not None):
            print_table(_contestants(row), {row["workload"]: lambda x: x["name"], **_CONTESTANTS})
        rows = [row for row in rows if row["distance"] is None]
    if rows:
        print_rows(rows, form, list(rows[0]), bench_columns(peers))
    if mean := mean_speedup(comparisons):
        over = f"{name_of_peers(comparisons)} on {comparisons[0].key.setting}"
        summary = f"geometric mean: {mean.value:.3f}x {over} (interval {mean.interval})"
        (print if form is Format.table else note)(summary)
    elif not peers:
        note("no installed peer computes these workloads; `tilewright bench --help` lists those that it uses")
    if plot:
        from tilewright.experiments.speed_plot import speed_plot
        from tilewright.experiments.style import save

        save(speed_plot(comparisons), plot)
        note(f"wrote {plot}")


_CONTESTANTS: Columns = {
    ">time": lambda row: show_seconds(row["seconds"]),
    ">our speedup": lambda row: show_factor(row["speedup"]),
    ">distance": lambda row: f"{row['distance']:.3g}",
}


def _contestants(row: Row) -> list[Row]:
    """A model at a lower precision has too many peers for one line, and each has a distance as well as a time."""
    times = {"Tilewright": row["seconds"], **dict(sorted(row["peers"].items(), key=lambda peer: peer[1]))}
    distances = {"Tilewright": row["distance"], **row["peer_distances"]}
    return [
        {"name": name, "seconds": seconds, "speedup": seconds / row["seconds"], "distance": distances[name]}
        for name, seconds in times.items()
    ]


def _spreadsheet_cells(row: Row, peers: Sequence[str]) -> dict[str, float | None]:
    """The numbers that a row holds in a mapping or a list, each in a cell of its own."""
    low, high = row["speedup_interval"] or (None, None)
    times = {f"{name}_seconds": row["peers"].get(name) for name in peers}
    return times | {"speedup_low": low, "speedup_high": high}


def bench_columns(peers: Sequence[str]) -> Columns:
    from tilewright.experiments.intervals import Speedup

    from .tables import show_rate

    def peer(name: str) -> Columns:
        return {f">{name}": lambda row: show_rate(row, row["peers"].get(name))}

    def interval(row: Row) -> str:
        return Speedup(row["speedup"], *row["speedup_interval"]).interval if row["speedup"] else "-"

    return {
        "workload": lambda row: row["workload"],
        "schedule": lambda row: row["origin"],
        ">time": lambda row: show_seconds(row["seconds"]),
        ">GFLOP/s": lambda row: show_rate(row, row["seconds"]),
        ">default": lambda row: show_rate(row, row["default_seconds"]),
        **{heading: cell for name in peers for heading, cell in peer(name).items()},
        ">peak": lambda row: f"{row['peak_gflops']:.1f}" if row["peak_gflops"] else "-",
        ">speedup": lambda row: show_factor(row["speedup"]),
        ">interval": interval,
        "": lambda row: "busy" if row["busy"] else "",
    }
