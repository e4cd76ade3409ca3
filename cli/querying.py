"""The commands that read, export and merge databases."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import AnySources, Db, Format, OnlyCache, OnlyOperator, OnlyTarget, OnlyThreads, Output, Since, Until


def best(
    sources: AnySources = None,
    db: Db = None,
    operator: OnlyOperator = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    since: Since = None,
    until: Until = None,
    form: Output = Format.table,
) -> None:
    """List the winners."""
    from .._database import make_filter, read_store
    from ..database import queries
    from . import tables
    from .output import print_rows

    where = make_filter(
        sources, operator=operator, target=target, threads=threads, cache=cache, since=since, until=until
    )
    with read_store(db) as store:
        print_rows(queries.best(store, where), form, queries.BEST_COLUMNS, tables.BEST)


def log(
    sources: AnySources = None,
    db: Db = None,
    operator: OnlyOperator = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    status: Annotated[
        str | None, Option(metavar="NAME", help="Only ok, wrong, crash, timeout or compile-error.")
    ] = None,
    since: Since = None,
    until: Until = None,
    form: Output = Format.table,
) -> None:
    """List every trial, oldest first."""
    from .._database import make_filter, read_store
    from ..database import queries
    from . import tables
    from .output import print_rows

    where = make_filter(
        sources, operator=operator, target=target, threads=threads, cache=cache, status=status, since=since, until=until
    )
    with read_store(db) as store:
        print_rows(queries.log(store, where), form, queries.LOG_COLUMNS, tables.LOG)


def report(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE.html", help="The page to write.")],
    sources: AnySources = None,
    db: Db = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
    bench: Annotated[bool, Option(help="Time this machine's winners against the installed BLAS.")] = True,
) -> None:
    """Write one self-contained page about a database."""
    from .._database import make_filter, read_store
    from ..database.files import output_path
    from ..experiments.report import render_report
    from ..ir.text import write_file
    from .output import note

    output = output_path(output)
    where = make_filter(sources, target=target, threads=threads, cache=cache)
    with read_store(db) as store:
        page = render_report(store, where, bench, note)
    write_file(output, page.encode())
    print(output)


def export(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The file to write.")],
    sources: AnySources = None,
    db: Db = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    cache: OnlyCache = None,
) -> None:
    """Write the winners as sorted JSON Lines, which every reading command takes as --db."""
    from .._database import Database
    from .output import note

    count = Database(db).export(output, sources, target=target, threads=threads, cache=cache)
    note(f"wrote {count} winner{'s' * (count != 1)} to {output}")


def merge(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Databases or exports.", show_default=False)],
    db: Db = None,
) -> None:
    """Add other databases or exports to --db. Merging again, or in another order, changes nothing."""
    from .._database import Database
    from .output import note

    database = Database(db)
    added = database.merge(*files)
    note(f"added {added['trials']} trials and {added['promotions']} promotions to {database.path}")
