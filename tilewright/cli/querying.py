"""The commands that read, export and merge databases."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.ir.errors import Error

from .options import (
    AnySources,
    Db,
    Format,
    OnlyCache,
    OnlyMaxWorkspace,
    OnlyObjective,
    OnlyOperator,
    OnlyTarget,
    OnlyThreads,
    Output,
    Plot,
    Shape,
    Since,
    Until,
)
from .pairs import read_shapes


def best(
    sources: AnySources = None,
    shape: Shape = None,
    db: Db = None,
    operator: OnlyOperator = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    objective: OnlyObjective = None,
    max_workspace: OnlyMaxWorkspace = None,
    since: Since = None,
    until: Until = None,
    form: Output = Format.table,
) -> None:
    """List the winners."""
    from tilewright._database import make_filter, read_store
    from tilewright.compiler.staleness import is_stale
    from tilewright.database import queries

    from . import tables
    from .output import print_rows

    where = make_filter(
        sources,
        read_shapes(shape),
        operator=operator,
        target=target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        since=since,
        until=until,
    )
    with read_store(db) as store:
        print_rows(queries.best(store, where, is_stale), form, queries.BEST_COLUMNS, tables.BEST)


def log(
    sources: AnySources = None,
    shape: Shape = None,
    db: Db = None,
    operator: OnlyOperator = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    objective: OnlyObjective = None,
    max_workspace: OnlyMaxWorkspace = None,
    status: Annotated[
        str | None, Option(metavar="NAME", help="Only ok, wrong, crash, timeout or compile-error.")
    ] = None,
    since: Since = None,
    until: Until = None,
    form: Output = Format.table,
) -> None:
    """List every trial, oldest first."""
    from tilewright._database import make_filter, read_store
    from tilewright.database import queries

    from . import tables
    from .output import print_rows

    where = make_filter(
        sources,
        read_shapes(shape),
        operator=operator,
        target=target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        status=status,
        since=since,
        until=until,
    )
    with read_store(db) as store:
        print_rows(queries.log(store, where), form, queries.LOG_COLUMNS, tables.LOG)


def model(
    sources: AnySources = None,
    shape: Shape = None,
    plot: Plot = None,
    db: Db = None,
    operator: OnlyOperator = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    form: Output = Format.table,
) -> None:
    """Show how well the cost model ranks a database's trials, with whole workloads held out."""
    from tilewright._database import make_filter, read_store
    from tilewright.costmodel.accuracy import MIN_TRIALS
    from tilewright.experiments.model_report import FIELDS, SHOWN_FEATURES, assess, model_plot, summary
    from tilewright.experiments.style import plot_format, save

    from . import tables
    from .output import note, print_rows, print_table

    if plot:
        plot_format(plot)
    where = make_filter(sources, read_shapes(shape), operator=operator, target=target, threads=threads, cache=cache)
    with read_store(db) as store:
        accuracy = assess(store, where)
    if not accuracy.rankings:
        raise Error(f"no workload asked for has {MIN_TRIALS} timed trials in {store.path}; run `tilewright tune` first")
    found = summary(accuracy)
    if form is Format.json:
        print(json.dumps(found, indent=2))
    else:
        print_rows(found["workloads"], form, FIELDS, tables.MODEL)
    if form is Format.table:
        if accuracy.held_out:
            print(
                "held out, as geometric means: top-1 {top1:.3f}, top-5 {top5:.3f}, chance {chance:.3f}".format(**found)
            )
        if shares := list(accuracy.importance.items())[:SHOWN_FEATURES]:
            print()
            print_table([{"feature": name, "share": share} for name, share in shares], tables.IMPORTANCE)
    if plot:
        save(model_plot(accuracy), plot)
        note(f"wrote {plot}")


def export(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The file to write.")],
    sources: AnySources = None,
    shape: Shape = None,
    db: Db = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    objective: OnlyObjective = None,
    max_workspace: OnlyMaxWorkspace = None,
) -> None:
    """Write the winners as sorted JSON Lines, which every reading command takes as --db."""
    from tilewright._database import Database

    from .output import note

    count = Database(db).export(
        output,
        sources,
        shapes=read_shapes(shape),
        target=target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
    )
    note(f"wrote {count} winner{'s' * (count != 1)} to {output}")


def studies(
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="An SQLite file, or a journal if it ends in .log.")
    ],
    sources: AnySources = None,
    shape: Shape = None,
    db: Db = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
) -> None:
    """Write the trials as optuna studies, one for each key, in a storage that optuna-dashboard opens."""
    from tilewright._database import Database

    from .output import note

    filters = {"shapes": read_shapes(shape), "target": target, "threads": threads, "cache": cache}
    count = Database(db).export_studies(output, sources, **filters)
    note(f"wrote {count} stud{'y' if count == 1 else 'ies'}; to see them, run `optuna-dashboard {output}`")


def merge(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Databases or exports.", show_default=False)],
    db: Db = None,
) -> None:
    """Add other databases or exports to --db. Merging again, or in another order, changes nothing."""
    from tilewright._database import Database

    from .output import note

    database = Database(db)
    added = database.merge(*files)
    note(f"added {added['trials']} trials and {added['promotions']} promotions to {database.path}")
