"""Rehearsals of `make gpu-check`, on the stand-in driver and with packages missing as on a bare GPU machine."""

import re
import runpy
import subprocess
import sys
from contextlib import closing

import pytest
from emulated_gpu import stand_in_environment
from helpers import ROOT

import tilewright as tw
from tilewright.cli.gpu_check.report import Report
from tilewright.cli.gpu_check.session import Session
from tilewright.database.store import Store

NEVER_THERE = ["sqlalchemy", "alembic", "distributed", "torch"]
ONLY_IN_THE_KIT = ["optuna", "colorlog", "platformdirs", "webencodings"]


@pytest.fixture
def driver(tmp_path, tool, library):
    tool("cc"), library("cuda.bindings")
    return stand_in_environment(tmp_path)


def rehearse(folder, environment, absent, *flags):
    """Gives the exit status, the report, and the rest of each of its rows by the section and the check."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    environment = environment | {"PYTHONPATH": f"{folder}:{environment['PYTHONPATH']}"}
    command = [sys.executable, "-P", "-m", "tilewright.cli.gpu_check", folder / "out", *flags]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert not result.stderr
    report = (folder / "out/report.md").read_text()
    sections = (section.partition("\n") for section in report.split("\n## "))
    rows = {
        (title, name): rest for title, _, body in sections for name, rest in re.findall(r"\| `(.*?)` \| (.*)", body)
    }
    return result.returncode, report, rows


@pytest.mark.thorough
def test_the_check_goes_on_past_a_fault_and_past_missing_packages(driver, tmp_path):
    flags = ["--verify", "softmax:3x5", "--verify", "layernorm:2x6", "--shape", "matmul:8x8x8:bias"]
    planted = driver | {"STAND_IN_FAULTS": "softmax:3x5"}
    status, report, rows = rehearse(tmp_path, planted, NEVER_THERE + ONLY_IN_THE_KIT, *flags)
    assert status == 1 and "has not finished" not in report
    for schedules in ("Default", "Random"):
        assert re.match("FAILED.*ILLEGAL_ADDRESS", rows[f"{schedules} schedules against the reference", "softmax:3x5"])
        assert rows[f"{schedules} schedules against the reference", "layernorm:2x6"].startswith("passed")
    assert "The schedule was {" in report
    assert rows["Default schedules against cuBLAS", "timer"].startswith("passed")
    assert re.match(r"passed.*\d\.\d\dx.*cuBLAS 13", rows["Default schedules against cuBLAS", "matmul:8x8x8:bias"])
    assert re.match("FAILED.*ModuleNotFound", rows["Tuned schedules against cuBLAS", "tune matmul:8x8x8:bias"])


@pytest.mark.thorough
def test_with_the_kit_every_check_passes_and_the_trials_can_teach_the_cost_model(driver, tmp_path):
    from tilewright.costmodel.archive import Archive

    flags = ["--verify", "softmax:3x5", "--shape", "matmul:16x16x16", "--trials", "3"]
    status, report, rows = rehearse(tmp_path, driver, NEVER_THERE, *flags)
    assert status == 0, report
    need_a_real_gpu = ["PyTorch's tensors", "a fused layer through torch.compile", "attention through torch.compile"]
    assert [name for (_, name), rest in rows.items() if not rest.startswith("passed")] == need_a_real_gpu
    assert "cuBLAS 13" in rows["Tuned schedules against cuBLAS", "matmul:16x16x16"]
    assert list(tw.Database(tmp_path / "out/tuning.db").trials()["target"]) == ["cuda-sm_90"] * 3
    with Store.for_reading(tmp_path / "out/tuning.db") as store:
        assert [len(shelf.take(store, 3)) for shelf in Archive(store).shelves()] == [3]


@pytest.mark.thorough
def test_a_crash_or_a_hang_costs_one_check_and_the_report_is_always_current(driver, tmp_path, monkeypatch):
    for name, value in (driver | {"STAND_IN_CRASHES": "softmax:2x2", "STAND_IN_HANGS": "softmax:3x3"}).items():
        monkeypatch.setenv(name, value)
    report = Report(tmp_path / "report.md")
    with closing(Session(report, 1000, show=lambda line: None)) as session:
        for size, limit, outcome in [(2, 100, "FAILED.*crash"), (4, 100, "passed"), (3, 2, "FAILED.*timeout")]:
            session.run(f"size {size}", limit, "kernels.verify", "cuda-sm_90", f"softmax:{size}x{size}", 0)
            assert re.search(f"has not finished(?s:.*)`size {size}` . {outcome}", report.path.read_text())
        assert session.run("after", 100, "machine.gpu", None).finding.value == "cuda-sm_90"


def test_a_section_that_is_out_of_time_leaves_the_next_its_share(tmp_path):
    with closing(Session(Report(tmp_path / "report.md"), 1000, show=lambda line: None)) as session:
        session.begin("First", until=0)
        assert session.run("late", 100, "machine.packages").finding.status == "not run"
        session.begin("Second", until=1)
        assert "llvmlite" in session.run("in time", 100, "machine.packages").finding.summary


def test_each_dependency_is_either_in_the_kit_or_expected_on_the_machine():
    kit = runpy.run_path(str(ROOT / "benchmarks/gpu_kit.py"))
    assert set(kit["CARRIED"]) <= kit["dependencies"]().keys() <= {*kit["CARRIED"], *kit["EXPECTED"]}
