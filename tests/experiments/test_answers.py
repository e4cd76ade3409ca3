import shutil

import pytest
from helpers import TUNED, cli, cli_json, sql

import tilewright as tw
from tilewright.database.queries import Filter
from tilewright.database.store import Store
from tilewright.experiments.gain_curve import gain_curve
from tilewright.experiments.report import gather_report
from tilewright.experiments.roofline import Point, Roofs
from tilewright.experiments.sections import sections_of
from tilewright.ir.dtypes import F32, INT8
from tilewright.ir.spec import parse_spec


def with_history(db, *promotions):
    """Leaves one workload with trials over the first 100 s of a day, and these promotions as (second, gain)."""
    ((key,),) = sql(db, "SELECT key FROM keys WHERE workload = ?", TUNED[0])
    sql(db, "DELETE FROM promotions WHERE rowid != (SELECT min(rowid) FROM promotions WHERE key = ?)", key)
    moment = "strftime('%Y-%m-%dT%H:%M:%fZ', '2026-03-01', {} || ' seconds')".format
    sql(db, f"UPDATE trials SET created = {moment('(100 * (rowid % 2))')}")
    sql(db, f"UPDATE promotions SET id = '0', created = {moment(0)}, ratio = 1, default_ratio = 1, seconds = 1")
    columns = [row[1] for row in sql(db, "PRAGMA table_info(promotions)")]
    for number, (second, gain) in enumerate(promotions, 1):
        new = {"id": f"'{number}'", "created": moment(second), "replaces": f"'[\"{number - 1}\"]'"}
        new |= {"ratio": 1 / gain, "seconds": 1 / gain, "code_hash": f"'code {number}'"}
        sql(
            db,
            f"INSERT INTO promotions SELECT {', '.join(str(new.get(x, x)) for x in columns)} FROM promotions LIMIT 1",
        )
    return db


@pytest.mark.parametrize(("second", "verdict"), [(20, "No. 0:01:40 of tuning gained 25.0%"), (80, "Probably.")])
def test_a_campaign_should_run_longer_if_its_second_half_gained(tuned_db, second, verdict):
    with Store.for_reading(with_history(tuned_db, (10, 1.1), (second, 1.25))) as store:
        curve = gain_curve(store, sections_of(store, Filter(), {})[0])
        assert curve.gains[-3:] == pytest.approx([1.1, 1.25, 1.25]) and list(curve.seconds[-2:]) == [second, 100]
        text = "\n".join(gather_report(store, Filter(), False, print, since="2026-03-01T00:00:05Z").lines())
    assert verdict in text and "1.25x, which saves 200" in text and "1.25x as fast as before" in text


def test_the_roof_is_that_of_the_kernels_type_or_of_where_its_operands_fit():
    roofs = Roofs({F32: 100, INT8: 400}, {"L2": 80, "L3": 40, "memory": 10}, {"L2": 2**20, "L3": 2**25})

    def roof(spec, gflops, is_cold=False):
        name, share = roofs.above(Point("", parse_spec(spec), gflops, gflops), is_cold)
        return name, round(share, 2)

    assert roof("matmul:512x512x512", 90) == ("f32 arithmetic", 0.9)
    assert roof("matmul:512x512x512:bits=8:group=32:block=32", 200) == ("int8 arithmetic", 0.5)
    assert roof("matmul:1x1024x1024", 10) == ("L3 bandwidth", 0.5)
    assert roof("matmul:1x1024x1024", 4, is_cold=True) == ("memory bandwidth", 0.8)


@pytest.mark.thorough
def test_compare_fails_for_a_slower_or_lost_winner_and_not_for_the_same_code_timed_again(tuned_db, tmp_path):
    tw.Database(tuned_db).export(old := tmp_path / "old.jsonl")
    new = shutil.copy(tuned_db, tmp_path / "new.db")
    sql(new, "UPDATE promotions SET ratio = 1.5 * ratio")
    assert {row["change"] for row in cli_json("compare", old, new)} == {"same"}
    sql(new, "UPDATE promotions SET code_hash = 'other'")
    assert "2 of 2 are slower" in cli("compare", old, "--db", new, status=1).stderr
    assert {row["change"] for row in cli_json("compare", new, old)} == {"faster"}
    cli("compare", old, new, "--threshold", 0.6)

    with_history(tuned_db, (10, 2.0), (20, 1.5))
    assert "lost" in cli("compare", old, tuned_db, status=1).stdout
    cli("compare", tuned_db, "--since", "2026-03-01T00:00:15Z", status=1)
    (row,) = cli_json("compare", "--db", tuned_db, "--since", "2026-03-01T00:00:05Z", "--until", "2026-03-01T00:00:15Z")
    assert (row["change"], row["speedup"]) == ("faster", 2.0)
    assert "an old and a new" in cli("compare", status=2).stderr
