import itertools
import json
import shutil

from helpers import TUNED, sql

import tilewright as tw

SPEC = TUNED[0]


def tune(db, source=SPEC):
    (winner,) = tw.tune(source, db=db, trials=12, threads=1, quiet=True)
    return winner["count"], winner["name"]


def listed(folder, **columns):
    row = {"m": 24, "n": 40, "k": 32, **columns}
    (path := folder / "shapes.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    return path


def stored(db):
    (winner,) = tw.Database(db).best(SPEC).to_dict("records")
    return winner["count"], winner["name"]


def test_a_campaign_changes_only_what_its_sources_state(tuned_db, tmp_path):
    assert tune(tuned_db) == (1, "")
    assert tune(tuned_db, listed(tmp_path, count=500, name="fc1")) == (500, "fc1")
    assert tune(tuned_db) == tune(tuned_db, listed(tmp_path)) == (500, "fc1")
    assert tune(tuned_db, listed(tmp_path, name="fc2")) == (500, "fc2")
    assert tune(tuned_db, listed(tmp_path, count=1)) == tune(tuned_db, listed(tmp_path, count=1)) == (1, "fc2")
    assert sql(tuned_db, "SELECT count(*) FROM uses") == [(3,)]


def test_the_stored_count_weighs_a_workload_that_is_tuned_by_its_spec(tuned_db, tmp_path, monkeypatch):
    tune(tuned_db, listed(tmp_path, count=500))
    counts = []
    monkeypatch.setattr(
        "tilewright.tuner.campaign.Campaign.run", lambda self: counts.extend(x.count for x in self.standings)
    )
    tw.tune(TUNED, db=tuned_db, threads=1, quiet=True)
    assert counts == [500, 1]


def test_counts_and_names_survive_exports_and_merges_in_any_order(tuned_db, tmp_path):
    files = []
    for number, columns in enumerate([{"count": 9, "name": "old"}, {"count": 500}, {"name": "fc1"}, {}]):
        db = shutil.copy(tuned_db, tmp_path / f"{number}.db")
        tune(db, listed(tmp_path, **columns))
        tw.Database(db).export(export := tmp_path / f"{number}.jsonl")
        assert stored(export) == stored(db)
        assert not any(tw.Database(db).merge(export).values())
        files.append(export if number else db)
    exports = set()
    for number, order in enumerate(itertools.permutations(files)):
        merged = tw.Database(tmp_path / f"merged{number}.db")
        merged.merge(*order)
        merged.export(tmp_path / "merged.jsonl")
        exports.add((tmp_path / "merged.jsonl").read_text())
    (text,) = exports
    assert stored(merged) == stored(tmp_path / "merged.jsonl") == (500, "fc1")
    assert {json.loads(line)["format"] for line in text.splitlines()} == {1}


def test_a_count_that_an_earlier_version_overwrote_is_found_again(tuned_db):
    for row in [("a", 500, "fc1", "2026-01-01T00:00:00.000000Z"), ("b", 1, "", "2026-01-02T00:00:00.000000Z")]:
        sql(tuned_db, "INSERT INTO uses SELECT ? || key, key, ?, ?, ? FROM keys", *row)
    assert stored(tuned_db) == (500, "fc1")
