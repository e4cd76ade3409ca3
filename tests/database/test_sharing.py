import itertools
import json
from datetime import date, timedelta

import pytest
from helpers import TUNED, sql

import tilewright as tw


def exported(db, path):
    tw.Database(db).export(path)
    return path.read_text()


def rival(line, path, **changes):
    path.write_text(json.dumps(json.loads(line) | {"replaces": []} | changes) + "\n")
    return path


def test_an_export_is_sorted_and_compiles_the_same_from_a_read_only_folder(tuned_db, tmp_path):
    export = tmp_path / "shipped" / "winners.jsonl"
    lines = exported(tuned_db, export).splitlines()
    assert [json.loads(line)["workload"] for line in lines] == sorted(TUNED)
    export.chmod(0o444), export.parent.chmod(0o555)
    kernels = [tw.compile(TUNED[0], db=db, threads=1, strict=True) for db in (tuned_db, export)]
    assert kernels[0].code_hash == kernels[1].code_hash
    assert list(export.parent.iterdir()) == [export]
    assert tw.Database(export).best().equals(tw.Database(tuned_db).best())
    assert exported(export, tmp_path / "again.jsonl").splitlines() == lines


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_survives_a_windows_editor(tuned_db, tmp_path, encoding):
    export = tmp_path / "winners.jsonl"
    export.write_text("\n" + exported(tuned_db, export) + "\n", encoding, newline="\r\n")
    assert len(tw.Database(export).best()) == 2


def test_merging_is_idempotent_and_the_same_in_any_order(tuned_db, tmp_path):
    line = exported(tuned_db, tmp_path / "own.jsonl").splitlines()[0]
    files = [
        tuned_db,
        rival(line, tmp_path / "b.jsonl", id="b", ratio=1e-6),
        rival(line, tmp_path / "a.jsonl", id="a", ratio=1e-6),
        rival(line, tmp_path / "arm.jsonl", id="c", target="aarch64-cortex-a72"),
    ]
    results = set()
    for index, order in enumerate(itertools.permutations(files)):
        merged = tw.Database(tmp_path / f"{index}.db")
        for file in order:
            merged.merge(file)
        assert not any(merged.merge(*files, merged.path).values())
        results.add(exported(merged.path, tmp_path / "merged.jsonl"))
    assert len(results) == 1
    assert len(merged.trials()) == 24
    assert set(merged.best(TUNED[0]).id) == {"a", "c"}


def test_a_later_promotion_replaces_a_luckier_one_and_rivals_are_retimed(tuned_db, tmp_path):
    line = exported(tuned_db, tmp_path / "own.jsonl").splitlines()[0]
    lucky = rival(line, tmp_path / "lucky.jsonl", id="lucky", ratio=1e-6)
    database = tw.Database(tuned_db)
    database.merge(lucky)
    assert list(database.best(TUNED[0]).id) == ["lucky"]
    (winner,) = tw.tune(TUNED[0], db=tuned_db, trials=12, threads=1, quiet=True)
    assert winner["ratio"] > 1e-6
    database.export(tmp_path / "later.jsonl")
    shipped = tw.Database(tmp_path / "shipped.db")
    shipped.merge(tmp_path / "later.jsonl", lucky)
    assert list(shipped.best(TUNED[0]).id) == [winner["id"]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: line[:50], "line 2"),
        (lambda line: line.replace('"threads": 1', '"threads": "1"'), "line 2.*threads"),
        (lambda line: line.replace('"format": 1', '"format": 7'), "format 7"),
        (lambda line: "[" * 100_000, "line 2"),
    ],
)
def test_a_bad_export_is_named_by_line_and_nothing_is_merged(tuned_db, tmp_path, change, cause):
    first, second = exported(tuned_db, tmp_path / "bad.jsonl").splitlines()
    (tmp_path / "bad.jsonl").write_text(f"{first}\n{change(second)}\n")
    with pytest.raises(tw.Error, match=cause):
        tw.Database(tmp_path / "new.db").merge(tuned_db, tmp_path / "bad.jsonl")
    assert not (tmp_path / "new.db").exists()


def test_nothing_is_written_over_a_database_or_into_an_export(tuned_db, tmp_path):
    with pytest.raises(tw.Error, match="would be overwritten"):
        tw.Database(tuned_db).export(tuned_db)
    exported(tuned_db, tmp_path / "winners.jsonl")
    with pytest.raises(tw.Error, match="is an export"):
        tw.tune(TUNED, db=tmp_path / "winners.jsonl")


def test_filters_narrow_only_when_given(tuned_db):
    sql(tuned_db, "UPDATE trials SET status = 'crash', created = '2020-03-04T12:00:00.000000Z' WHERE rowid = 5")
    trials = tw.Database(tuned_db).trials
    assert len(trials()) == len(trials(operator="matmul", target="host", threads=1, cache="hot")) == 24
    assert len(trials("matmul:9x33x17:relu:bias:const")) == 12
    assert len(trials(status="crash")) == len(trials(until="2020-03-05")) == 1
    assert len(trials(since=date.today() - timedelta(days=2))) == 23
    for nothing in ({"operator": "conv2d"}, {"threads": 2}, {"cache": "cold"}, {"target": "aarch64-cortex-a72"}):
        assert trials(**nothing).empty and "seconds" in trials(**nothing)
    for bad in ({"status": "ok' OR 1 --"}, {"since": "yesterday"}, {"operator": "*"}):
        with pytest.raises(tw.Error):
            trials(**bad)


def test_a_campaign_goes_on_from_a_merged_export(tuned_db, tmp_path):
    line = exported(tuned_db, tmp_path / "own.jsonl").splitlines()[0]
    database = tw.Database(tmp_path / "new.db")
    database.merge(rival(line, tmp_path / "w.jsonl", trials=32))
    tw.tune(TUNED[0], db=database, trials=3, threads=1, quiet=True)
    assert len(database.trials()) == 3


def test_the_log_is_oldest_first_whatever_the_order_of_merging(tuned_db, tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.database.store._PAGE_ROWS", 5)
    later = tw.Database(tmp_path / "later.db")
    tw.tune("matmul:2x2x2", db=later, trials=1, quiet=True)
    later.merge(tuned_db)
    assert len(later.trials()) == 25 and later.trials().created.is_monotonic_increasing


def test_damaged_databases_and_exports_are_not_written_over_either(tuned_db, tmp_path):
    (tmp_path / "cut.db").write_bytes(tuned_db.read_bytes()[:5000])
    exported(tuned_db, tmp_path / "w.jsonl")
    with pytest.raises(tw.Error, match="would be overwritten"):
        tw.Database(tuned_db).export(tmp_path / "cut.db")
    with pytest.raises(tw.Error, match="would be overwritten"):
        tw.compile("matmul:2x2x2", record_misses=tmp_path / "w.jsonl")
