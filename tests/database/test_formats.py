"""Format 2: its migration from format 1, and the tables of findings. Declaring a table gives it these tests."""

import gzip
import itertools
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from helpers import sql

import tilewright as tw
from tilewright.database import files
from tilewright.database.store import Store
from tilewright.database.tables import TABLES

each_table = pytest.mark.parametrize("table", [x for x in TABLES.values() if x.is_exported], ids=lambda x: x.name)


def example(columns, number):
    values = {str: f"it's {number}", int: number, float: number / 4, dict: {"b": [number], "a": 0.1}, list: [number]}
    return {name: values[(get_args(declared) or [declared])[0]] for name, declared in columns.items()}


def store_finding(db, table, subject, finding):
    with Store.for_writing(db) as store:
        store.put(table, **example(table.subject, subject), **example(table.finding, finding))


def found(db, table, **wanted):
    with Store.for_reading(db) as store:
        return [{name: row[name] for name in table.finding} for row in store.findings(table, **wanted)]


def contents(db):
    tables = sql(db, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return {name: rows for (name,) in tables if (rows := sql(db, f"SELECT * FROM {name}"))}


@pytest.fixture
def old(tmp_path):
    """A database of format 1, with a user's own kernel and a race against a BLAS."""
    db = Path(shutil.copy(Path(__file__).parent / "format-1.db", tmp_path))
    sql(db, "CREATE TABLE kernels (workload TEXT PRIMARY KEY, flops INTEGER NOT NULL)")
    sql(db, "INSERT INTO kernels VALUES ('kernel:mine', 42)")
    sql(db, "UPDATE promotions SET model = 'blas library=0000000000000001 beta=0 scattered=0' WHERE rowid = 1")
    return db


def test_reading_format_1_leaves_the_file_alone(old, tmp_path):
    before = old.read_bytes()
    assert all(found(old, table) == [] for table in TABLES.values())
    assert tw.Database(old).export(tmp_path / "out.jsonl") == 2
    assert old.read_bytes() == before


def test_the_files_of_release_0_1_0_open_whole_before_and_after_migration(tmp_path):
    """That release tuned two specs and a traced function for x86_64-v3, and exported its winners."""
    db, export = tmp_path / "release-0.1.0.db", tmp_path / "release-0.1.0.jsonl"
    for path in (db, export):
        path.write_bytes(gzip.decompress(Path(__file__).with_name(f"{path.name}.gz").read_bytes()))
    trials, weights = sql(db, "SELECT count(*) FROM trials")[0][0], np.ones((32, 24), "f")

    def function(x):
        return np.maximum(x @ weights, 0) * 2 + np.sin(x).sum()

    def check(path):
        tw.Database(path).export(tmp_path / "again.jsonl")
        released, again = (each.read_text().splitlines() for each in (export, tmp_path / "again.jsonl"))
        assert all(json.loads(x).items() <= json.loads(y).items() for x, y in zip(released, again, strict=True))
        options = {"db": path, "target": "x86_64-v3", "threads": 1, "strict": True}
        assert tw.compile(function, inputs=np.ones((4, 32), "f"), **options).kernels()[0]["origin"] == "tuned"

    db.chmod(0o444)
    check(export)
    check(db)
    assert sql(db, "PRAGMA user_version") == [(1,)]
    db.chmod(0o644)
    assert not any(tw.Database(db).merge(export).values())
    check(db)
    assert sql(db, "PRAGMA user_version") == [(2,)] and len(tw.Database(db).trials()) == trials


def test_writers_migrate_format_1_whole_and_once(old, tmp_path):
    before = contents(old)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: tw.Database(old).merge(), range(4)))
    assert sql(old, "PRAGMA user_version") == [(2,)]
    assert contents(old) == before
    tw.Database(tmp_path / "new.db").merge(old)
    names = "SELECT name FROM sqlite_master ORDER BY name"
    assert sql(old, names) == sql(tmp_path / "new.db", names)
    assert sql(tmp_path / "new.db", "SELECT * FROM kernels") == [("kernel:mine", 42)]
    assert len(sql(tmp_path / "new.db", "SELECT * FROM overrides")) == 1


def test_a_migration_that_fails_changes_nothing(old, monkeypatch):
    before = old.read_bytes()
    monkeypatch.setitem(files.LATER_TABLES, "last", "(not SQL")
    with pytest.raises(sqlite3.OperationalError):
        files.connect(old, writable=True)
    assert old.read_bytes() == before


@each_table
def test_the_latest_finding_holds_through_exports_and_any_order_of_merging(table, tmp_path):
    first, second, export = (tmp_path / name for name in ("first.db", "second.db", "second.jsonl"))
    store_finding(first, table, subject=1, finding=10)
    store_finding(first, table, subject=2, finding=20)
    store_finding(second, table, subject=1, finding=11)
    tw.Database(second).export(export)
    exports = set()
    for number, order in enumerate(itertools.permutations([first, second, export])):
        merged = tw.Database(tmp_path / f"{number}.db")
        assert sum(merged.merge(each).get(table.name, 0) for each in order) == 3
        assert found(merged.path, table, **example(table.subject, 1)) == [example(table.finding, 11)]
        merged.export(tmp_path / "merged.jsonl")
        exports.add((tmp_path / "merged.jsonl").read_text())
    assert len(exports) == 1
    assert found(tmp_path / "merged.jsonl", table) == [example(table.finding, 20), example(table.finding, 11)]


@each_table
def test_a_damaged_finding_is_named_in_an_export_and_ignored_in_a_database(table, tmp_path):
    db, export = tmp_path / "tuning.db", tmp_path / "export.jsonl"
    store_finding(db, table, subject=1, finding=10)
    tw.Database(db).export(export)
    line, column = json.loads(export.read_text()), next(iter(table.finding))
    for change, cause in (({column: True}, f"line 1.*{column} cannot be"), ({"table": "photos"}, "no table.*photos")):
        export.write_text(json.dumps(line | change))
        with pytest.raises(tw.Error, match=cause):
            found(export, table)
    sql(db, f"UPDATE {table.name} SET \"{column}\" = x'ff'")
    assert found(db, table) == []
