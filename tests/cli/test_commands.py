import contextlib
import csv
import io
import os
import pty
import subprocess

import pytest
from helpers import COMMAND, TUNED, cli, cli_json


def test_best_and_log_in_every_format(tuned_db):
    best, log = cli_json("best", "--db", tuned_db), cli_json("log", TUNED[0], "--db", tuned_db, "--status", "ok")
    assert {"workload", "target", "threads", "schedule", "seconds", "trials"} <= best[0].keys()
    assert {"workload", "schedule", "status", "seconds"} <= log[0].keys()
    assert (len(best), len(log)) == (2, 12)
    rows = list(csv.DictReader(io.StringIO(cli("best", "--db", tuned_db, "--format", "csv").stdout)))
    assert [float(row["seconds"]) for row in rows] == [row["seconds"] for row in best]
    assert len(cli("log", "--db", tuned_db).stdout.splitlines()) == 25
    assert cli_json("best", "--db", tuned_db, "--threads", 5) == []


def test_export_and_merge(tuned_db, tmp_path):
    cli("db", "export", "--db", tuned_db, "-o", tmp_path / "w.jsonl")
    cli("db", "merge", tmp_path / "w.jsonl")
    assert cli_json("best") == cli_json("best", "--db", tuned_db)


def test_names_stay_text_in_csv_and_on_the_terminal(tmp_path):
    (tmp_path / "s.csv").write_text("m,n,k,name\n1,2,3,=1+1\n4,5,6,a\x1b[2Jb\n")
    assert cli("tasks", tmp_path / "s.csv", "--format", "csv").stdout.splitlines()[1] == "matmul:1x2x3,1,'=1+1"
    assert "\x1b" not in cli("tasks", tmp_path / "s.csv").stdout


def test_what_cannot_be_tuned_is_listed_as_skipped(tmp_path):
    result = cli("tune", "matmul:4x4x4", "matmul:500000x500000x4", "--trials", 1)
    assert "skipped (1x): measuring matmul:500000x500000x4" in result.stderr
    assert len(result.stdout.splitlines()) == 2


def test_targets_begin_with_this_machine():
    rows = cli_json("targets")
    assert [row["host"] for row in rows] == [True] + [False] * (len(rows) - 1)
    assert "aarch64-neoverse-v1" in {row["target"] for row in rows}


@pytest.mark.thorough
def test_a_terminal_gets_a_live_table():
    terminal, child = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    with subprocess.Popen(
        [*COMMAND, "tune", "matmul:20x20x20", "--trials", "6"], stdout=child, stderr=child, env=environment
    ):
        os.close(child)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(terminal, 4096):
                shown += chunk
    os.close(terminal)
    assert b"\x1b[?25l" in shown and b"1 workload on" in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tasks matmul:1x2", "expected 3 sizes"),
        ("tasks matmull:1x2x3", "unknown operator"),
        ("tasks suite:big", "the suites are"),
        ("tasks missing.csv", "No such file"),
        ("tune matmul:4x4x4 --strategy magic", "guided, tpe, random"),
        ("tune matmul:4x4x4 --time soon", "cannot read the time"),
        ("tune matmul:4x4x4 --trials -1", "trials must be"),
        ("tune matmul:900000x900000x900000", "GiB of memory"),
        ("best --db nowhere.db", "no database"),
        ("bench matmul:4x4x4 --plot p.gif", ".png, .svg or .pdf"),
        ("compile matmul:4x4x4 -o k --strict", "no tuned schedule"),
        ("compile matmul:4x4x4:const -o k --constant b=w.npy", "No such file"),
        ("compile matmul:4x4x4 -o k --target z80", "unknown target"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(tmp_path, arguments, cause):
    result = cli(*arguments.split(), status=2, cwd=tmp_path)
    (message,) = result.stderr.splitlines()
    assert cause in message
    assert not result.stdout and not list(tmp_path.iterdir())
