"""The commands that say what tuning bought, and what has changed."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tilewright.ir.errors import Error

from .options import (
    AnySources,
    Db,
    Format,
    OnlyCache,
    OnlyMaxWorkspace,
    OnlyObjective,
    OnlyTarget,
    OnlyThreads,
    Output,
    Samples,
    Shape,
)
from .pairs import read_shapes, split_samples

ChangesSince = Annotated[
    str | None, Option("--since", metavar="DATE", help="Compare with the winners as they were then.")
]


def report(
    sources: AnySources = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE.html", help="Write a page with plots, in place of text.")
    ] = None,
    shape: Shape = None,
    db: Db = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    objective: OnlyObjective = None,
    max_workspace: OnlyMaxWorkspace = None,
    samples: Samples = None,
    since: ChangesSince = None,
    bench: Annotated[bool, Option(help="Time this machine's winners against the installed peers.")] = True,
) -> None:
    """Say what tuning saved, whether to go on, and what has changed: as text, or as one self-contained page."""
    from tilewright._bench import ModelsAtHand
    from tilewright._database import filter_for, read_store
    from tilewright.compiler.tasks import read_sources
    from tilewright.database.files import output_path
    from tilewright.database.queries import Filter
    from tilewright.experiments.report import gather_report
    from tilewright.ir.files import write_file

    from .output import note, printable

    output = output and output_path(output)
    filters: dict[str, Any] = {
        "target": target,
        "threads": threads,
        "cache": cache,
        "objective": objective,
        "max_workspace": max_workspace,
    }
    sources, samples = split_samples(sources or [], samples)
    models = ModelsAtHand(sources, read_shapes(shape), samples, db, note)
    workloads = list(read_sources(sources, models.shapes, models.example).counts) if sources else []
    with read_store(db) as store:
        where = filter_for([*workloads, *models.planned_workloads(store)], **filters) if sources else Filter(**filters)
        gathered = gather_report(store, where, bench, note, workloads, models.compare, since)
        if output:
            write_file(output, gathered.page().encode())
        print(output or "\n".join(map(printable, gathered.lines())).rstrip())


def plans(db: Db = None, target: OnlyTarget = None, threads: OnlyThreads = None, form: Output = Format.table) -> None:
    """List the plans that were found for whole models, with their speeds and distances."""
    from tilewright._database import read_store
    from tilewright.database.plans import PLAN_COLUMNS, listed
    from tilewright.database.queries import Filter

    from . import tables
    from .output import print_rows

    with read_store(db) as store:
        print_rows(listed(store, Filter(target=target, threads=threads)), form, PLAN_COLUMNS, tables.PLANS)


def compare(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[OLD [NEW]]", help="Databases or exports. NEW is by default --db.", show_default=False),
    ] = None,
    db: Db = None,
    since: ChangesSince = None,
    until: Annotated[str | None, Option(metavar="DATE", help="Take the new winners as they were then.")] = None,
    threshold: Annotated[float, Option(metavar="0.1", min=0, help="A smaller share of the time is no change.")] = 0.1,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    form: Output = Format.table,
) -> None:
    """Compare two databases, or two dates of one. The exit status is 1 if a winner is slower or has been lost."""
    from tilewright._database import read_store
    from tilewright.database import changes, queries

    from . import tables
    from .output import note, print_rows

    files = files or []
    if len(files) + (db is not None) > 2 or not (files or since):
        raise Error("compare takes an old and a new database, or one with --since DATE")
    where, new_file = queries.Filter(target=target, threads=threads), files[1] if len(files) > 1 else db
    if since and len(files) == 1 and db is None:
        new_file = files[0]
    with read_store(files[0] if files else db) as store:
        old = changes.results(store, where, since)
    with read_store(new_file) as store:
        new = changes.results(store, where, until and queries.end_of(until))
    rows = changes.changes(old, new, threshold)
    print_rows(rows, form, changes.CHANGE_COLUMNS, tables.CHANGES)
    if regressions := sum(row["change"] in changes.REGRESSIONS for row in rows):
        note(f"{regressions} of {len(rows)} are slower by over {threshold:.0%}, or lost")
        raise typer.Exit(1)
