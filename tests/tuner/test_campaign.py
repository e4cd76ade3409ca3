import json
import math
import os
import random
import signal
import sqlite3
import subprocess
import sys
import uuid
from collections import Counter
from pathlib import Path

import planted
import pytest
from helpers import COMMAND, TUNED, cli, cli_json, key_of, python, sql, wait_for

import tilewright as tw
from tilewright.backends.cpu import CpuBackend
from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import space_for
from tilewright.measure import runner as runner_module
from tilewright.measure.measurement import Measurement
from tilewright.measure.results import Failure, Timing
from tilewright.measure.runner import OutOfTimeError, Runner
from tilewright.schedules.contraction.schedule import Schedule
from tilewright.tuner.campaign import expected_saving
from tilewright.tuner.progress import Progress
from tilewright.tuner.standing import Standing


def stored_trials(db):
    try:
        return sql(db, "SELECT id, key, schedule FROM trials") if Path(db).exists() else []
    except sqlite3.OperationalError as error:
        assert "no such table" in str(error)
        return []


@pytest.mark.thorough
def test_planted_faults_are_recorded_never_win_and_never_stop_the_run(tmp_path, monkeypatch, capsys):
    faults = iter(
        [None, planted.skips_a_tile, planted.writes_past_the_end, planted.crashes, planted.hangs, planted.does_nothing]
    )
    compile_, harmed = Runner.compile, {}

    def compile_with_faults(self, key, schedules):
        harmed.update({schedule: next(faults, None) for schedule in schedules if schedule not in harmed})
        artifacts = zip(schedules, compile_(self, key, schedules), strict=True)
        return [planted.plant(key, s, harmed[s]) if harmed[s] else artifact for s, artifact in artifacts]

    monkeypatch.setattr(Runner, "compile", compile_with_faults)
    monkeypatch.setattr(runner_module, "RUN_SECONDS", 3.0)
    db = tmp_path / "t.db"
    (winner,) = tw.tune(planted.SPEC, db=db, trials=10, threads=1, quiet=True)
    assert list(tw.Database(db).trials().status) == ["ok", "wrong", "wrong", "crash", "timeout", "wrong", *["ok"] * 4]
    assert harmed[Schedule(**winner["schedule"])] is None
    assert capsys.readouterr().err.count("warning: matmul") == 5


def script_times(monkeypatch, in_trial, in_race):
    """Measure nothing: a schedule's times come from two functions, one for trials and one for races."""
    schedules = {}

    def compile_(_, key, batch):
        schedules.update({repr(schedule).encode(): schedule for schedule in batch})
        return [Artifact(repr(schedule).encode(), 0, {}) for schedule in batch]

    def timed(time):
        return time if isinstance(time, Failure) else Timing((time,) * 20, (1.0,) * 21)

    def race(_, key, entrants, seconds):
        return [timed(in_race(schedules[entrant.code])) for entrant in entrants]

    monkeypatch.setattr(Runner, "compile", compile_)
    monkeypatch.setattr(Runner, "measure", lambda _, key, a, best: timed(in_trial(schedules[a.code])))
    monkeypatch.setattr(Runner, "race", race)


SPEC = "matmul:60x70x80"
DEFAULT = space_for(key_of(SPEC)).default


@pytest.mark.parametrize(
    ("raced", "is_replaced"), [(1.05, False), (0.999, False), (Failure("wrong", ""), False), (0.9, True)]
)
def test_a_lucky_trial_wins_only_if_the_race_confirms_it(tmp_path, monkeypatch, raced, is_replaced):
    script_times(monkeypatch, lambda s: 1.0 if s == DEFAULT else 0.5, lambda s: 1.0 if s == DEFAULT else raced)
    (winner,) = tw.tune(SPEC, db=tmp_path / "t.db", trials=9, threads=1, quiet=True)
    assert (winner["schedule"] != DEFAULT.knobs()) == is_replaced
    assert winner["gain"] == pytest.approx(1 / 0.9 if is_replaced else 1)
    assert winner["trials"] == 9


def test_gains_are_promoted_during_a_campaign_and_a_cut_off_race_is_run_on_resuming(tmp_path, monkeypatch):
    db, times = tmp_path / "t.db", {}

    def ever_faster(schedule):
        if len(times) == 40:
            raise OutOfTimeError
        return times.setdefault(schedule, 0.99 ** len(times))

    script_times(monkeypatch, ever_faster, times.get)
    (winner,) = tw.tune(SPEC, db=db, trials=100, threads=1, quiet=True)
    assert (winner["trials"], winner["seconds"]) == (40, pytest.approx(0.99**31))
    (winner,) = tw.tune(SPEC, db=db, trials=40, threads=1, quiet=True)
    assert (winner["trials"], winner["seconds"]) == (40, pytest.approx(0.99**39))


def test_a_winner_promoted_during_a_race_survives_as_a_rival(tmp_path, monkeypatch):
    db = tmp_path / "t.db"

    def in_race(schedule):
        if not sql(db, "SELECT 1 FROM promotions WHERE id = 'theirs'"):
            names = ", ".join(row[1] for row in sql(db, "PRAGMA table_info(promotions)")[1:])
            sql(db, f"INSERT INTO promotions SELECT 'theirs', {names} FROM promotions")
            sql(db, "UPDATE promotions SET ratio = 0.1 WHERE id = 'theirs'")
        return 1.0 if schedule == DEFAULT else 0.9

    script_times(monkeypatch, lambda s: 1.0 if s == DEFAULT else 0.9, in_race)
    (winner,) = tw.tune(SPEC, db=db, trials=3, threads=1, quiet=True)
    assert winner["id"] == "theirs"
    assert len(sql(db, "SELECT 1 FROM contenders")) == 2


def test_a_budget_too_short_for_any_winner_says_so(capsys):
    assert tw.tune(SPEC, time=1e-3, quiet=True) == []
    assert "no winner yet" in capsys.readouterr().err


def test_every_workload_has_a_default_before_any_is_searched(tmp_path, monkeypatch):
    script_times(monkeypatch, lambda _: 1e-3, lambda _: 1e-3)
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("m,n,k,count\n60,70,80,1\n61,70,80,500\n62,70,80,2\n")
    tw.tune(shapes, db=tmp_path / "t.db", trials=40, threads=1, quiet=True)
    order = list(tw.Database(tmp_path / "t.db").trials().workload)
    assert len(set(order[:3])) == 3
    assert set(order[3:42]) == {"matmul:61x70x80"}


def test_a_time_limit_bounds_the_workloads_that_are_opened_and_the_next_run_goes_on(tmp_path, monkeypatch, capsys):
    """The clock is the count of spaces that have been built, so the test does not depend on the machine's speed."""
    script_times(monkeypatch, lambda _: 1e-3, lambda _: 1e-3)
    opened, build = [], CpuBackend.space
    monkeypatch.setattr(CpuBackend, "space", lambda self, x, *rest: opened.append(x) or build(self, x, *rest))
    for name in ("tilewright._tune.monotonic", "tilewright.tuner.agenda.monotonic", "time.monotonic"):
        monkeypatch.setattr(name, lambda: len(opened) / 20)
    shapes = tmp_path / "shapes.txt"
    shapes.write_text("".join(f"matmul:{m}x8x8\n" for m in range(1, 1001)))
    first, second = ({row["workload"] for row in tw.tune(shapes, time=2, threads=1)} for _ in range(2))
    assert "matmul:1000x8x8" in first and len(second) == 2 * len(first) >= 20
    assert len(opened) < 100 and len(capsys.readouterr().err.splitlines()) < 100


def test_a_campaign_stops_when_its_patience_has_run_out(monkeypatch):
    script_times(monkeypatch, lambda _: 1e-3, lambda _: 1e-3)
    (winner,) = tw.tune(SPEC, time="1h", patience=5, threads=1, quiet=True)
    assert winner["trials"] == 6


def test_a_workload_that_is_checked_late_is_skipped_and_the_rest_are_tuned(monkeypatch, capsys):
    script_times(monkeypatch, lambda _: 1e-3, lambda _: 1e-3)
    monkeypatch.setattr("tilewright._tune.CHECKING_SHARE", 0)
    winners = tw.tune([SPEC, "matmul:1000000x1000000x1000000"], time="1h", trials=2, threads=1, quiet=True)
    assert [row["workload"] for row in winners] == [SPEC]
    assert capsys.readouterr().err.count("skipped matmul:1000000") == 1


def test_trials_is_a_total_that_the_same_command_resumes(tuned_db):
    before = stored_trials(tuned_db)
    tw.tune(TUNED, db=tuned_db, trials=12, threads=1, quiet=True)
    assert stored_trials(tuned_db) == before
    tw.tune(TUNED[0], db=tuned_db, trials=15, threads=1, strategy="tpe", quiet=True)
    after = stored_trials(tuned_db)
    assert after[:24] == before
    assert len({row[1:] for row in after}) == len(after) == 27


@pytest.mark.thorough
def test_an_exhausted_space_ends_a_campaign_that_has_hours_left(tmp_path):
    result = cli("tune", "matmul:1x1x1", "--time", "8h", "--db", tmp_path / "t.db", "--format", "json")
    assert json.loads(result.stdout)[0]["trials"] == len(list(space_for(key_of("matmul:1x1x1"))))
    assert "all there are" in result.stderr and "GFLOP/s" in result.stderr


def test_a_stale_winner_is_used_reported_and_retimed_first(tuned_db):
    for table in ("trials", "retimings", "promotions"):
        sql(tuned_db, f"UPDATE {table} SET generator_version = 0, schedule = json_remove(schedule, '$.threads_k')")
    assert "stale" in tw.compile(TUNED[0], db=tuned_db, threads=1, strict=True).explain()
    assert tw.Database(tuned_db).best().stale.all()
    (winner,) = tw.tune(TUNED[0], db=tuned_db, trials=14, threads=1, quiet=True)
    assert not winner["stale"]
    assert sql(tuned_db, "SELECT min(trials) FROM promotions WHERE generator_version > 0") == [(12,)]
    assert len({Schedule(**s) for s in tw.Database(tuned_db).trials(TUNED[0]).schedule}) == 14


def test_cold_is_a_mode_of_its_own(tuned_db):
    (winner,) = tw.tune(TUNED[0], db=tuned_db, trials=2, threads=1, cache="cold", quiet=True)
    assert (winner["cache"], winner["trials"]) == ("cold", 2)
    assert Counter(tw.Database(tuned_db).trials(TUNED[0]).cache) == {"hot": 12, "cold": 2}


@pytest.mark.thorough
def test_a_script_needs_no_main_guard_and_its_folder_shadows_nothing(tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise SystemExit('the worker looked in the current folder')")
    assert python("import tilewright as tw; print(len(tw.tune('matmul:4x4x4', trials=2)))", cwd=tmp_path) == "1\n"


@pytest.mark.parametrize(("preempted", "warnings"), [(0.02, 0), (0.5, 1)])
def test_a_busy_machine_gets_one_warning(capsys, preempted, warnings):
    standing = Standing(key_of(SPEC), 1)
    with Progress([standing], 10, math.inf, quiet=True) as progress:
        for _ in range(10):
            progress.measured(standing, Measurement(standing.key, DEFAULT, None, Timing((1.0,), (1.0, 1.0), preempted)))
    assert capsys.readouterr().err.count("too busy") == warnings


def start(*arguments):
    """A campaign, and a function that lists its processes that are still alive."""
    mark = uuid.uuid4().hex
    process = subprocess.Popen(
        [*COMMAND, "tune", *map(str, arguments), "--threads", "1"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"CAMPAIGN_MARK": mark},
    )

    def is_marked(environment):
        try:
            return mark.encode() in environment.read_bytes()
        except OSError:
            return False

    return process, lambda: list(filter(is_marked, Path("/proc").glob("[0-9]*/environ")))


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
@pytest.mark.thorough
def test_a_campaign_killed_at_random_moments_loses_and_repeats_nothing(tmp_path):
    db, rng, seen = tmp_path / "t.db", random.Random(0), []
    arguments = ["matmul:30x50x40", "matmul:20x20x70:bias", "--db", db]
    for _ in range(3):
        process, alive = start(*arguments, "--trials", 500)
        wanted = len(seen) + rng.randint(1, 14)
        wait_for(lambda wanted=wanted: len(stored_trials(db)) >= wanted)
        wait_for(lambda alive=alive: len(alive()) > 1)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, 0.4))
        seen = stored_trials(db)
        process.kill()
        process.communicate()
        wait_for(lambda alive=alive: not alive())
        assert len(tw.Database(db).trials()) >= len(seen)
        assert stored_trials(db)[: len(seen)] == seen
        assert sql(db, "PRAGMA integrity_check") == [("ok",)]
    total = max(Counter(key for _, key, _ in stored_trials(db)).values()) + 1
    assert [row["trials"] for row in cli_json("tune", *arguments, "--threads", 1, "--trials", total)] == [total] * 2
    assert len({row[1:] for row in stored_trials(db)}) == 2 * total


@on_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.thorough
def test_a_signal_ends_a_campaign_cleanly(tmp_path, number):
    process, alive = start("matmul:30x50x40", "--time", "1h", "--db", tmp_path / "t.db")
    wait_for(lambda: len(stored_trials(tmp_path / "t.db")) >= 3)
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert "resumes" in errors and "Traceback" not in errors
    assert not alive()
    assert set(tw.Database(tmp_path / "t.db").trials().status) == {"ok"}


@pytest.mark.thorough
def test_two_campaigns_and_a_reader_share_one_database(tmp_path):
    db = tmp_path / "t.db"
    campaigns = [start("matmul:30x50x40", f"matmul:{m}x20x20", "--trials", 14, "--db", db)[0] for m in (10, 11)]
    wait_for(db.exists)
    counts = []

    def read_until_both_end():
        counts.append(len(tw.Database(db).trials()))
        return all(each.poll() is not None for each in campaigns)

    wait_for(read_until_both_end, 200)
    errors = [each.communicate()[1] for each in campaigns]
    assert [each.returncode for each in campaigns] == [0, 0], errors
    assert counts == sorted(counts)
    assert len({row[1:] for row in stored_trials(db)}) == len(stored_trials(db)) == 3 * 14


def test_the_wait_for_workers_to_start_does_not_cost_the_heaviest_workload_its_turn():
    heaviest, lighter = (
        Standing(
            key_of("matmul:300x256x1000"), count, trials=1, winner_seconds=2e-3, trials_made=1, seconds_spent=spent
        )
        for count, spent in ((600, 3.0), (300, 0.2))
    )
    assert expected_saving(heaviest) > expected_saving(lighter)
