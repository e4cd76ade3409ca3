"""Finding and opening a database file, and turning SQLite's failures into messages."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import TypeAlias

import platformdirs

from tilewright.ir.errors import DatabaseError

from .schema import APPLICATION_ID, FORMAT, FORMAT_1, LATER_TABLES

PathLike: TypeAlias = str | os.PathLike[str]

BUSY_SECONDS = 300
"""How long to wait for another process to finish with the file."""

LOWEST_SQLITE = (3, 24)
"""The first version with `ON CONFLICT DO NOTHING`, which is the newest feature that we use."""

_SQLITE_MAGIC = b"SQLite format 3\0"
_DAMAGED = "the file is damaged or cut short; restore it from a copy"
_REMEDIES = {
    "SQLITE_FULL": "the disk is full; free some space and run the same command again",
    "SQLITE_IOERR": "the disk refused a read or a write, and may be full; nothing stored earlier is lost",
    "SQLITE_CORRUPT": _DAMAGED,
    "SQLITE_NOTADB": _DAMAGED,
    "SQLITE_READONLY": "the file or its folder is read-only",
    "SQLITE_CANTOPEN": "check the path and its permissions",
    "SQLITE_BUSY": f"another process has held it for over {BUSY_SECONDS} s",
}


def database_path(given: PathLike | None) -> Path:
    chosen = given or os.environ.get("TILEWRIGHT_DB") or platformdirs.user_data_path("tilewright") / "tuning.db"
    if not isinstance(chosen, str | os.PathLike):
        raise DatabaseError(f"a database is given by its path, not as {type(chosen).__name__}")
    return Path(chosen).expanduser()


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        remedy = f": {_REMEDIES[code]}" if code in _REMEDIES else ""
        raise DatabaseError(f"cannot use the database {path} ({error}){remedy}") from None
    except OSError as error:
        raise DatabaseError(f"cannot use the database {path}: {error.strerror}") from None


def kind_of(path: Path) -> str:
    """`missing`, `empty`, `sqlite` or `export`, by the file's content."""
    with explained(path):
        if not path.exists():
            return "missing"
        if not path.is_file():
            raise DatabaseError(f"{path} is not a file; give the name of a tuning database")
        # Closing a file drops every lock that this process holds on it, so SQLite is asked first.
        probe = sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True, timeout=BUSY_SECONDS)
        try:
            if probe.execute("PRAGMA schema_version").fetchone()[0] or probe.execute("PRAGMA page_count").fetchone()[0]:
                return "sqlite"
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname != "SQLITE_NOTADB":
                raise
        finally:
            probe.close()
        if path.stat().st_size == 0:
            return "empty"
        with path.open("rb") as file:
            head = file.read(4096)
    if _SQLITE_MAGIC.startswith(head[: len(_SQLITE_MAGIC)]):
        if len(head) < 4096:
            raise DatabaseError(f"cannot use the database {path}: {_DAMAGED}")
        return "sqlite"
    if head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")[:1] in (b"{", b""):
        return "export"
    raise DatabaseError(f"{path} is not a tuning database or an export of one; it was left as it is")


def connect(path: Path | None, writable: bool) -> sqlite3.Connection:
    """Open a file, or with no path a new database in memory. Only a `writable` file is ever created."""
    _require_sqlite()
    # The rollback journal, unlike a write-ahead log, works in read-only folders and on network file systems.
    # Readers also ask for write access, where they can get it, to roll back what a killed writer left.
    location = f"{path.resolve().as_uri()}?mode={'rwc' if writable else 'rw'}" if path else ":memory:"
    connection = sqlite3.connect(location, uri=True, timeout=BUSY_SECONDS, isolation_level=None)
    try:
        connection.row_factory = sqlite3.Row
        connection.execute("PRAGMA temp_store = MEMORY")
        with transaction(connection, writable):
            if writable and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in FORMAT_1:
                    connection.execute(statement)
            elif path:
                _check(connection, path)
            _migrate(connection, writable)
        connection.execute(f"PRAGMA query_only = {int(not writable)}")
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection, writes: bool = True) -> Iterator[None]:
    """A writer takes its lock at the start, because SQLite may refuse at once to upgrade a read lock."""
    if connection.in_transaction:
        yield
        return
    with connection:
        if writes:
            _begin_writing(connection)
        else:
            connection.execute("BEGIN")
        yield


def _begin_writing(connection: sqlite3.Connection) -> None:
    """Wait for the lock in short spells, between which Python can handle Ctrl-C."""
    spells = BUSY_SECONDS * 5
    connection.execute("PRAGMA busy_timeout = 200")
    try:
        while not connection.in_transaction:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                spells -= 1
                if error.sqlite_errorname != "SQLITE_BUSY" or not spells:
                    raise
    finally:
        connection.execute(f"PRAGMA busy_timeout = {1000 * BUSY_SECONDS}")


def output_path(given: PathLike, may_be_export: bool = False) -> Path:
    """The path of a file to write. One that holds tuning results is refused, even if they are damaged."""
    path = Path(given).expanduser()
    if os.access(path, os.R_OK) and path.is_file():
        with path.open("rb") as file:
            head = file.read(len(_SQLITE_MAGIC))
        if head == _SQLITE_MAGIC or (head.startswith(b'{"format"') and not may_be_export):
            raise DatabaseError(f"{path} holds tuning results, and would be overwritten; write to another file")
    return path


def refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT:
        raise DatabaseError(
            f"{path} has format {version}, and this Tilewright reads formats up to {FORMAT}; upgrade Tilewright"
        )


@cache
def _require_sqlite() -> None:
    lowest = ".".join(map(str, LOWEST_SQLITE))
    remedy = f"use a Python that has SQLite {lowest} or later with its JSON functions"
    if sqlite3.sqlite_version_info < LOWEST_SQLITE:
        raise DatabaseError(f"this Python's SQLite, {sqlite3.sqlite_version}, is too old; {remedy}")
    # Before version 3.38, the JSON functions were a choice of whoever built SQLite.
    with closing(sqlite3.connect(":memory:")) as probe:
        try:
            probe.execute("SELECT * FROM json_each('[]')")
        except sqlite3.OperationalError:
            raise DatabaseError(f"this Python's SQLite was built without JSON; {remedy}") from None


def _migrate(connection: sqlite3.Connection, writable: bool) -> None:
    """Bring a database up to the present format, inside the transaction that found which one it has.

    A reader leaves the file alone: the tables that it lacks are made in memory, for this connection only.
    """
    present = {row["name"] for row in connection.execute("SELECT name FROM sqlite_master")}
    for name, definition in LATER_TABLES.items():
        if name not in present:
            connection.execute(f"CREATE TABLE {'main' if writable else 'temp'}.{name} {definition}")
    if writable and connection.execute("PRAGMA user_version").fetchone()[0] < FORMAT:
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def _check(connection: sqlite3.Connection, path: Path) -> None:
    application, version, pages, page_size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "page_count", "page_size")
    )
    if application != APPLICATION_ID:
        raise DatabaseError(f"{path} is another program's SQLite file, not a tuning database")
    refuse_newer(path, version)
    is_logged = connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal"
    if path.stat().st_size < pages * page_size and not is_logged:
        raise DatabaseError(f"cannot use the database {path}: {_DAMAGED}")
