"""The commands that list and tune workloads."""

from typing import Annotated

from typer import Option

from .options import (
    Blas,
    Cache,
    Constant,
    Db,
    Fallback,
    Fast,
    Format,
    Function,
    MaxWorkspace,
    Objective,
    Output,
    Precision,
    Samples,
    Shape,
    Sources,
    Target,
    Threads,
    Tolerance,
)
from .pairs import load_constants, read_lengths, read_shapes, split_samples


def tasks(
    sources: Sources,
    constant: Constant = None,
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
    """List the workloads in some sources, and how often each occurs.

    It takes the flags that it shares with tune, so that a script can pass both the same. Most change nothing here.
    """
    from tilewright.compiler.driver import Compiler
    from tilewright.compiler.tasks import read_sources

    from . import tables
    from .output import note, print_rows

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
    tally = read_sources(
        sources,
        read_shapes(shape),
        constants=load_constants(constant),
        allowance=compiler.allowance,
        passes=lambda graph: compiler.precision.optimise(compiler.plannable(graph)).graph,
        reading=compiler.reading,
    )
    rows = [{"workload": str(each), "count": count, "name": tally.name(each)} for each, count in tally.counts.items()]
    print_rows(rows, form, ("workload", "count", "name"), tables.TASKS)
    for message in tally.notes():
        note(message)


def tune(
    sources: Sources,
    trials: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The total for each workload, stored ones included. 0 stores the cost model's pick, "
            "for any target. [default: 128 without --time]",
        ),
    ] = None,
    time: Annotated[str | None, Option(metavar="8h", help="This run's wall time, as in 90s, 20m or 8h.")] = None,
    strategy: Annotated[str, Option(metavar="guided|tpe|random", help="How to search.")] = "guided",
    patience: Annotated[
        int | None, Option(metavar="N", help="Leave a workload once N trials in a row have gained nothing.")
    ] = None,
    sampler: Annotated[
        str | None,
        Option(metavar="NAME|FILE.py:NAME", help="Search with an optuna sampler, such as cmaes, gp or nsgaii."),
    ] = None,
    cost_model: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Guide the search by this function, in place of our model.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The search's random seed.")] = 0,
    constant: Constant = None,
    shape: Shape = None,
    lengths: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]9,31|FILE",
            help="The sizes that calls of a range really have, as a list or a text file of numbers. "
            "Give it once for each name if there are several ranges.",
        ),
    ] = None,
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
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Send the trials to this scheduler's workers.")
    ] = None,
    quiet: Annotated[bool, Option("--quiet", help="Show warnings, but no progress.")] = False,
    form: Output = Format.table,
) -> None:
    """Run a tuning campaign, or resume one, and list its winners."""
    from tilewright._tune import tune as run
    from tilewright.database.queries import BEST_COLUMNS

    from . import tables
    from .output import print_rows

    sources, samples = split_samples(sources, samples)
    winners = run(
        sources,
        shapes=read_shapes(shape),
        constants=load_constants(constant),
        lengths=read_lengths(lengths),
        db=db,
        trials=trials,
        time=time,
        strategy=strategy,
        patience=patience,
        sampler=sampler,
        cost_model=cost_model,
        seed=seed,
        target=target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        cluster=cluster,
        quiet=quiet,
        fast=fast,
        blas=blas,
        precision=precision,
        samples=samples,
        tolerance=tolerance,
        fallback=fallback,
        function=function,
    )
    print_rows(winners, form, BEST_COLUMNS, tables.BEST)
