"""The command that times stored schedules against other libraries."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from .options import (
    Blas,
    Cache,
    Db,
    Fast,
    Format,
    MaxWorkspace,
    Objective,
    Output,
    Plot,
    Shape,
    Sources,
    Target,
    Threads,
)
from .output import Columns, note, print_rows, show_factor
from .pairs import read_shapes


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
    form: Output = Format.table,
) -> None:
    """Time the stored schedules against the installed peers: BLAS libraries, cuBLAS, PyTorch and ONNX Runtime."""
    from tilewright._bench import run_bench
    from tilewright._compile import Compiler
    from tilewright.experiments.bench import mean_speedup, name_of_peers, peer_versions

    if plot:
        from tilewright.experiments.style import plot_format

        plot_format(plot)
    compiler = Compiler.of(db, target, threads, cache, objective, max_workspace, fast=fast, blas=blas)
    comparisons = run_bench(sources, read_shapes(shape), compiler, rounds, note)
    rows, peers = [each.row() for each in comparisons], list(peer_versions(comparisons))
    if form is Format.csv:
        rows = [row | {f"{name}_seconds": row["peers"].get(name) for name in peers} for row in rows]
    print_rows(rows, form, list(rows[0]), bench_columns(peers))
    if mean := mean_speedup(comparisons):
        summary = f"geometric mean: {mean:.3f}x {name_of_peers(comparisons)} on {comparisons[0].key.setting}"
        (print if form is Format.table else note)(summary)
    elif not peers:
        note("no installed peer computes these workloads; MKL, BLIS, PyTorch and ONNX Runtime are used if present")
    if plot:
        from tilewright.experiments.speed_plot import speed_plot
        from tilewright.experiments.style import save

        save(speed_plot(comparisons), plot)
        note(f"wrote {plot}")


def bench_columns(peers: Sequence[str]) -> Columns:
    from tilewright.ir.units import show_seconds

    from .tables import show_rate

    def peer(name: str) -> Columns:
        return {f">{name}": lambda row: show_rate(row, row["peers"].get(name))}

    return {
        "workload": lambda row: row["workload"],
        "schedule": lambda row: row["origin"],
        ">time": lambda row: show_seconds(row["seconds"]),
        ">GFLOP/s": lambda row: show_rate(row, row["seconds"]),
        ">default": lambda row: show_rate(row, row["default_seconds"]),
        **{heading: cell for name in peers for heading, cell in peer(name).items()},
        ">peak": lambda row: f"{row['peak_gflops']:.1f}" if row["peak_gflops"] else "-",
        ">speedup": lambda row: show_factor(row["speedup"]),
    }
