"""Reading and writing one tuning database."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from tilewright.ir.errors import DatabaseError

from .exports import FindingLine, Line, read_export
from .files import connect, explained, kind_of, transaction
from .records import Record, machine_id, timestamp
from .schema import KEY_COLUMNS, RECORD_TABLES
from .tables import TABLES, Table, stored

_IS_KEY = " AND ".join(f"{column} = :{column}" for column in KEY_COLUMNS)
KEY_OF = f"(SELECT key FROM keys WHERE {_IS_KEY})"
"""SQL for the number of the key whose columns are among the named parameters."""

_PAGE_ROWS = 20_000


class Store:
    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path, self._connection = path, connection
        self._columns: dict[str, list[str]] = {}

    @classmethod
    def for_reading(cls, path: Path, missing_ok: bool = False) -> Self:
        """Open a database or an export. Nothing is created, and a missing file reads as an empty one."""
        kind = kind_of(path)
        if kind == "missing" and not missing_ok:
            raise DatabaseError(f"there is no database at {path}; `tilewright tune` creates one")
        with explained(path):
            store = cls(path, connect(path, writable=False) if kind == "sqlite" else connect(None, writable=True))
            if kind == "export":
                with store.writing():
                    for line in read_export(path):
                        store._add_line(line)
        return store

    @classmethod
    def in_memory(cls) -> Self:
        return cls(Path(":memory:"), connect(None, writable=True))

    @classmethod
    def for_writing(cls, path: Path) -> Self:
        if kind_of(path) == "export":
            raise DatabaseError(
                f"{path} is an export, which is only read; "
                f"copy it into a database with `tilewright db merge {path} --db tuning.db`"
            )
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            return cls(path, connect(path, writable=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Everything added inside is stored together, or not at all."""
        with explained(self.path), transaction(self._connection):
            yield

    def select(self, sql: str, parameters: Record | Sequence[Any] = ()) -> list[Record]:
        """All rows at once, so that no lock is held while the caller works on them."""
        with explained(self.path):
            return [dict(row) for row in self._connection.execute(sql, parameters)]

    def scan(self, table: str, condition: str = "1", parameters: Record | None = None) -> Iterator[Record]:
        """A table's records, oldest first. It reads a page at a time, and lets writers in between."""
        sql = f"""SELECT * FROM {table} CROSS JOIN keys USING (key)
            WHERE (created, id) > (:last_created, :last_id) AND ({condition}) ORDER BY created, id LIMIT {_PAGE_ROWS}"""
        last = {"created": "", "id": ""}
        while page := self.select(sql, {**(parameters or {}), "last_created": last["created"], "last_id": last["id"]}):
            last = page[-1]
            yield from page
            if len(page) < _PAGE_ROWS:
                return

    def add(self, table: str, records: Iterable[Record]) -> int:
        """Store the records whose ids are new, and count them."""
        if table not in self._columns:
            names = self.select("SELECT name FROM pragma_table_info(?) WHERE name != 'key'", [table])
            self._columns[table] = [row["name"] for row in names]
        columns = self._columns[table]
        add_key = f"INSERT OR IGNORE INTO keys ({', '.join(KEY_COLUMNS)}) VALUES (:{', :'.join(KEY_COLUMNS)})"
        insert = f"""INSERT INTO {table} (key, {", ".join(columns)}) VALUES ({KEY_OF}, :{", :".join(columns)})
            ON CONFLICT (id) DO NOTHING"""
        added = 0
        with self.writing():
            for record in records:
                self._connection.execute(add_key, record)
                is_new = self._connection.execute(insert, record).rowcount
                if table == "promotions" and not is_new:
                    # An export counts the trials made up to its own time, so copies of a promotion may differ.
                    raise_count = "UPDATE promotions SET trials = :trials WHERE id = :id AND trials < :trials"
                    self._connection.execute(raise_count, record)
                added += is_new
        return added

    def add_machine(self, description: str) -> None:
        with self.writing():
            values = (machine_id(description), description)
            self._connection.execute("INSERT OR IGNORE INTO machines VALUES (?, ?)", values)

    def add_kernel_flops(self, flops: Mapping[str, int]) -> None:
        """Store the operations in one call of users' own kernels, by their specs. The least count is kept."""
        insert = """INSERT INTO kernels VALUES (?, ?)
            ON CONFLICT (workload) DO UPDATE SET flops = min(flops, excluded.flops)"""
        with self.writing():
            self._connection.executemany(insert, flops.items())

    def kernel_flops(self) -> dict[str, int]:
        return {row["workload"]: row["flops"] for row in self.select("SELECT * FROM kernels")}

    def put(self, table: Table, **values: Any) -> None:
        """Store a finding. From now on it is the one that holds for its subject."""
        self._add_rows(table, [table.row({"created": timestamp(datetime.now(UTC)), **values})])

    def findings(self, table: Table, **wanted: Any) -> list[Record]:
        """The latest finding about each subject whose columns have the wanted values, oldest first."""
        condition = " AND ".join(f'"{name}" IS :{name}' for name in wanted) or "1"
        parameters = {name: stored(name, table.subject[name], value) for name, value in wanted.items()}
        return self.findings_where(table, condition, parameters)

    def findings_where(self, table: Table, condition: str, parameters: Record) -> list[Record]:
        """The same for a condition in SQL. A row that someone has damaged counts as none."""
        latest: dict[tuple[Any, ...], Record] = {}
        for row in self.select(f"SELECT * FROM {table.name} WHERE {condition} ORDER BY created, id", parameters):
            if values := table.values(row):
                subject = tuple(row[name] for name in table.subject)
                latest.pop(subject, None)
                latest[subject] = values
        return list(latest.values())

    def merge(self, others: Sequence["Store"]) -> dict[str, int]:
        """Add all that the others hold, and count the new records. The order of merging makes no difference."""
        added = dict.fromkeys(RECORD_TABLES, 0)
        with self.writing():
            for other in others:
                if other.path.samefile(self.path):
                    continue
                for row in other.select("SELECT description FROM machines"):
                    self.add_machine(row["description"])
                self.add_kernel_flops(other.kernel_flops())
                for table in RECORD_TABLES:
                    added[table] += self.add(table, other.scan(table))
                for name, findings in TABLES.items():
                    if count := self._add_rows(findings, other.select(f"SELECT * FROM {name}")):
                        added[name] = added.get(name, 0) + count
        return added

    def _add_rows(self, table: Table, rows: Sequence[Record]) -> int:
        """Store the rows of findings whose ids are new, and count them."""
        columns = ["id", *table.columns]
        names = ", ".join(f'"{name}"' for name in columns)
        insert = f"INSERT INTO {table.name} ({names}) VALUES (:{', :'.join(columns)}) ON CONFLICT (id) DO NOTHING"
        with self.writing():
            return sum(self._connection.execute(insert, row).rowcount for row in rows)

    def _add_line(self, line: Line | FindingLine) -> None:
        if isinstance(line, FindingLine):
            self._add_rows(line.table, [line.table.row(line.values)])
            return
        self.add_machine(line.machine)
        self.add("promotions", [line.promotion])
        self.add("uses", line.use.records(line.promotion))
        if line.flops is not None:
            self.add_kernel_flops({line.promotion["workload"]: line.flops})
