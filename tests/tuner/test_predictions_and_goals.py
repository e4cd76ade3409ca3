import json

import numpy as np
import pytest
from helpers import TUNED, cli, cli_json, key_of, sql

import tilewright as tw
from tilewright.backends.registry import space_for
from tilewright.costmodel.prior import shipped_prior
from tilewright.database.store import Store
from tilewright.ir.units import parse_bytes
from tilewright.schedules.contraction.schedule import Schedule
from tilewright.tuner.experience import Experience

LARGE = "matmul:96x512x256:tb"


@pytest.mark.thorough
def test_no_trials_stores_a_prediction_that_is_used_and_marked(tmp_path):
    db = tmp_path / "t.db"
    (row,) = cli_json("tune", LARGE, "--trials", 0, "--threads", 1, "--db", db)
    assert (row["origin"], row["seconds"], row["trials"]) == ("predicted", None, 0)
    assert cli_json("log", "--db", db) == [] and "(predicted)" in cli("best", "--db", db).stdout
    kernel = tw.compile(LARGE, db=db, threads=1)
    assert (kernel.origin, kernel.schedule) == ("predicted", row["schedule"])
    assert "never measured" in kernel.explain()
    assert (kernel(np.ones((96, 256), "f"), np.ones((512, 256), "f")) == 256).all()
    with pytest.raises(tw.Error, match="only a prediction"):
        tw.compile(LARGE, db=db, threads=1, strict=True)
    assert tw.tune(LARGE, db=db, trials=0, threads=1, quiet=True) == [row]


@pytest.mark.thorough
def test_a_target_that_is_not_at_hand_gets_predictions_that_export(tmp_path):
    db, options = tmp_path / "t.db", {"target": "aarch64-cortex-a72+i8mm", "threads": 4}
    assert len(tw.tune([LARGE, "matmul:1x999x77"], db=db, trials=0, quiet=True, **options)) == 2
    tw.Database(db).export(tmp_path / "w.jsonl")
    assert tw.compile(LARGE, db=tmp_path / "w.jsonl", **options).origin == "predicted"
    cli("report", "--db", db, "-o", tmp_path / "r.html")
    assert ">predicted<" in (tmp_path / "r.html").read_text()


def test_a_prediction_is_never_preferred_to_a_measurement(tuned_db, tmp_path):
    other, relative = tmp_path / "other.db", f"{TUNED[0]}:relu"
    measured = tw.Database(tuned_db).best(TUNED[0]).id[0]
    assert tw.tune(TUNED[0], db=tuned_db, trials=0, threads=1, quiet=True)[0]["id"] == measured
    tw.tune([TUNED[0], relative], db=other, trials=0, threads=1, quiet=True)
    tw.Database(tuned_db).merge(other)
    assert tw.Database(tuned_db).best(TUNED[0]).id[0] == measured
    assert [tw.compile(spec, db=tuned_db, threads=1).origin for spec in (TUNED[0], relative)] == ["tuned", "borrowed"]
    assert tw.tune(relative, db=other, trials=2, threads=1, quiet=True)[0]["origin"] == "tuned"


@pytest.mark.thorough
def test_each_goal_has_its_own_winner_within_its_limit(tmp_path):
    db, common = tmp_path / "t.db", {"threads": 1}
    goals = [{}, {"max_workspace": "20K"}, {"objective": "memory"}]
    winners = [tw.tune(LARGE, db=db, trials=6, quiet=True, **common, **goal)[0] for goal in goals]
    assert [(row["objective"], row["max_workspace"]) for row in winners] == [
        ("latency", None),
        ("latency", 20480),
        ("memory", None),
    ]
    assert winners[1]["workspace_bytes"] <= 20480 and winners[2]["workspace_bytes"] == 0
    assert all(row["trials"] >= 6 for row in winners)
    tw.Database(db).export(tmp_path / "w.jsonl")
    for goal, winner in zip(goals, winners, strict=True):
        kernel = tw.compile(LARGE, db=tmp_path / "w.jsonl", strict=True, **common, **goal)
        assert (kernel.schedule, kernel.workspace_bytes) == (winner["schedule"], winner["workspace_bytes"])
    assert [row["id"] for row in cli_json("best", "--db", db, "--objective", "memory")] == [winners[2]["id"]]
    assert [row["id"] for row in cli_json("best", "--db", db, "--max-workspace", "20K")] == [winners[1]["id"]]
    assert {row["workspace_bytes"] for row in cli_json("log", "--db", db, "--max-workspace", 0)} == {0}


def test_a_winner_is_borrowed_from_another_goal_only_if_it_fits_and_has_met_the_default(tuned_db):
    spec, options = TUNED[0], {"db": tuned_db, "threads": 1}
    sql(tuned_db, "UPDATE promotions SET schedule = json_set(schedule, '$.pack_b', 'block', '$.block_k', 32)")
    assert tw.compile(spec, max_workspace="1M", **options).origin == "borrowed"
    kernel = tw.compile(spec, max_workspace=0, **options)
    assert (kernel.origin, kernel.workspace_bytes) == ("default", 0)
    tw.tune(LARGE, trials=1, objective="memory", quiet=True, **options)
    assert [tw.compile(LARGE, max_workspace=cap, **options).origin for cap in (None, 0)] == ["default", "borrowed"]


@pytest.mark.thorough
def test_trials_under_a_tighter_goal_do_not_use_up_a_looser_ones_budget(tmp_path):
    options = {"db": tmp_path / "t.db", "trials": 3, "threads": 1, "quiet": True}
    assert [tw.tune(LARGE, **options, **goal)[0]["trials"] for goal in ({"max_workspace": 0}, {})] == [3, 3]
    assert len(tw.Database(tmp_path / "t.db").trials()) == 6


def test_a_recorded_miss_keeps_its_goal(tmp_path):
    options = {"threads": 1, "objective": "memory", "max_workspace": 64}
    tw.compile("matmul:3x4x5", record_misses=tmp_path / "misses.txt", **options)
    tw.tune(tmp_path / "misses.txt", trials=1, quiet=True)
    assert tw.compile("matmul:3x4x5", **options).origin == "tuned"


def test_sizes_are_read_as_people_write_them():
    assert [parse_bytes("x", each) for each in (0, "512", "64k", "2 MiB", "1GB", "7B")] == [
        0,
        512,
        65536,
        2 << 20,
        10**9,
        7,
    ]
    for bad in (-1, 1.5, True, "", "lots", "1T", "9" * 30):
        with pytest.raises(tw.Error, match="number of bytes"):
            parse_bytes("x", bad)


def test_a_new_shape_starts_from_the_winner_of_a_similar_one(tuned_db):
    key = key_of("matmul:26x40x32")
    with Store.for_reading(tuned_db) as store:
        advice = Experience(store, shipped_prior()).advise(key, space_for(key))
    assert list(advice.winners) == [Schedule(**tw.Database(tuned_db).best(TUNED[0]).schedule[0])]
    assert advice.model.rows == 24 and advice.hints


def test_a_campaign_earns_the_stored_trials_that_it_learns_from(tuned_db):
    key = key_of("matmul:26x40x32")
    sql(tuned_db, "UPDATE trials SET schedule = '[', ratio = 'text' WHERE rowid = 1")
    with Store.for_reading(tuned_db) as store:
        experience = Experience(store, shipped_prior(), rows=1)
        assert experience.advise(key, space_for(key)).model.rows == 11
        for _ in range(4):
            experience.earn()
        assert experience.advise(key, space_for(key)).model.rows == 23


@pytest.mark.thorough
def test_the_model_command_gives_held_out_accuracy_and_a_plot(tuned_db, tmp_path):
    found = json.loads(cli("model", "--db", tuned_db, "--format", "json", "--plot", tmp_path / "m.png").stdout)
    assert sorted(row["workload"] for row in found["workloads"]) == sorted(TUNED)
    assert 0 < found["top1"] <= found["top5"] <= 1
    assert sum(found["importance"].values()) == pytest.approx(1)
    assert (tmp_path / "m.png").read_bytes().startswith(b"\x89PNG")
    assert "top-5" in cli("model", "--db", tuned_db).stdout
    assert "tilewright tune" in cli("model", "matmul:5x5x5", "--db", tuned_db, status=2).stderr
