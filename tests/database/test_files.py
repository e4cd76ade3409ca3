import os
import resource
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
from helpers import TUNED, cli, sql

import tilewright as tw
from tilewright.database import files
from tilewright.database.store import Store

HERE = Path(__file__).parent


def cut_to(size):
    return lambda db: os.truncate(db, size if size > 0 else db.stat().st_size + size)


def foreign(db):
    db.unlink()
    sql(db, "CREATE TABLE photos (name)")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_to(10), "cut short"),
        (cut_to(100), "cut short"),
        (cut_to(8192), "cut short"),
        (cut_to(-100), "cut short"),
        (lambda db: db.write_text("dear diary\n" * 999), "not a tuning database"),
        (lambda db: db.write_text("x"), "not a tuning database"),
        (foreign, "another program"),
        (lambda db: sql(db, "PRAGMA user_version = 99"), "format 99.*upgrade"),
    ],
)
def test_an_unusable_file_gets_a_clear_error_and_is_left_as_it_was(tuned_db, damage, cause):
    damage(tuned_db)
    before = tuned_db.read_bytes()
    for use in (
        lambda: tw.tune(TUNED, db=tuned_db, trials=13),
        lambda: tw.compile(TUNED[0], db=tuned_db),
        lambda: tw.Database(tuned_db).best(),
    ):
        with pytest.raises(tw.Error, match=cause):
            use()
    assert tuned_db.read_bytes() == before
    assert list(tuned_db.parent.iterdir()) == [tuned_db]


@pytest.mark.thorough
def test_a_full_disk_ends_a_campaign_with_all_earlier_trials_kept(tuned_db, monkeypatch):
    # Under the limit, Python would leave truncated bytecode files that break every later import of their modules.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    before = sql(tuned_db, "SELECT * FROM trials")

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (tuned_db.stat().st_size,) * 2)

    result = cli(
        "tune", TUNED[0], "--threads", 1, "--trials", 500, "--db", tuned_db, status=2, preexec_fn=limit_file_size
    )
    assert "full" in result.stderr.splitlines()[-1]
    assert sql(tuned_db, "SELECT * FROM trials")[: len(before)] == before
    assert sql(tuned_db, "PRAGMA integrity_check") == [("ok",)]


def test_a_merge_that_runs_out_of_room_changes_nothing(tuned_db, tmp_path):
    with Store.for_writing(tmp_path / "small.db") as store, Store.for_reading(tuned_db) as other:
        before = store.path.read_bytes()
        store.select("PRAGMA max_page_count = 1")
        with pytest.raises(tw.Error, match="disk is full"):
            store.merge([other])
    assert store.path.read_bytes() == before


def test_a_reader_recovers_from_a_writer_killed_in_mid_transaction(tuned_db, tmp_path):
    writer = sqlite3.connect(tuned_db)
    writer.execute("PRAGMA cache_size = 1")
    writer.execute("UPDATE trials SET detail = zeroblob(50000), status = 'wrong'")
    for suffix in ("", "-journal"):
        shutil.copy(f"{tuned_db}{suffix}", tmp_path / f"killed.db{suffix}")
    writer.close()
    assert set(tw.Database(tmp_path / "killed.db").trials().status) == {"ok"}


def test_odd_paths_stay_paths(tuned_db, tmp_path):
    odd = tmp_path / "new folder" / "a?mode=ro#%41 'ü.db"
    tw.Database(odd).merge(tuned_db)
    assert list(odd.parent.iterdir()) == [odd]
    assert len(tw.Database(odd).best()) == 2


def test_format_1_opens_whole(tmp_path):
    fixture = shutil.copy(HERE / "format-1.db", tmp_path)
    database, export = tw.Database(fixture), tw.Database(HERE / "format-1.jsonl")
    assert len(database.trials()) == 24
    assert list(database.best().id) == list(export.best().id)
    for winner in database.best().itertuples():
        for db in (fixture, export.path):
            kernel = tw.compile(winner.workload, db=db, target=winner.target, threads=winner.threads, strict=True)
            assert kernel.schedule.items() >= winner.schedule.items()
    added = tw.Database(tmp_path / "new.db").merge(fixture)
    assert added == {table: sql(fixture, f"SELECT count(*) FROM {table}")[0][0] for table in added}
    assert all(added.values())


def test_an_old_sqlite_is_named_as_the_cause(tuned_db, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 23, 1))
    files._require_sqlite.cache_clear()
    with pytest.raises(tw.Error, match=r"too old.*3\.24"):
        tw.Database(tuned_db).best()
