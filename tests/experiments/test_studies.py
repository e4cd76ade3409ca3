import itertools
import json
import random

import pytest
from helpers import fixed_key, sql
from typer.testing import CliRunner

from tilewright.backends.registry import space_for
from tilewright.costmodel.prior import Prior
from tilewright.experiments import live_study, studies, survey
from tilewright.experiments.curves import COLOURS
from tilewright.experiments.replay import replay
from tilewright.ir.spec import parse_spec


def run(app, *arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.thorough
def test_a_replay_stays_within_its_recording_and_ends_at_its_best():
    key, rng = fixed_key("matmul:200x500x700"), random.Random(0)
    recorded = {space_for(key).sample(rng): 1 + rng.random() for _ in range(24)}
    for name in COLOURS:
        shares = [step.share for step in replay(key, recorded, name, 0, 24)]
        assert shares == sorted(shares) and shares[0] < shares[-1] == 1


@pytest.mark.thorough
def test_the_studies_run_and_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(live_study, "TRIALS", dict.fromkeys(COLOURS, 3))
    for name, value in (("SHORT_TRIALS", 2), ("SHORT_SEEDS", 1), ("RACES", 1)):
        monkeypatch.setattr(live_study, name, value)
    printed = run(studies.app, "live", tmp_path, "matmul:12x40x20")
    (result,) = json.loads((tmp_path / "live.json").read_text()).values()
    assert result["trials"] == 12 and 0.1 < result["default"] < 2
    assert run(studies.app, "live", tmp_path, "matmul:12x40x20") == printed
    run(studies.app, "record", tmp_path / "random.db", "matmul:12x40x20", "--trials", 5)
    assert sql(tmp_path / "random.db", "SELECT count(*) FROM trials") == [(5,)]
    assert "tpe: reaches" in run(studies.app, "replay", tmp_path / "random.db", tmp_path / "r.png", "--seeds", 2)
    assert (tmp_path / "live.png").exists() and (tmp_path / "r.png").exists()


@pytest.mark.thorough
def test_the_prior_is_regenerated_from_a_survey_or_a_database(tmp_path, monkeypatch, tuned_db):
    monkeypatch.setattr(survey, "spread", lambda *_: itertools.repeat(parse_spec("matmul:12x40x20"), 1))
    monkeypatch.setattr(survey, "GUIDED", 6)
    run(survey.app, "compile", tmp_path / "batches")
    run(survey.app, "measure", tmp_path / "batches")
    (line,) = (json.loads(each.read_text()) for each in (tmp_path / "batches").iterdir())
    for _ in range(2):
        printed = run(survey.app, "fit", tmp_path / "batches", "--prior", tmp_path / "prior")
        assert f"{len(line['trials'])} trials of 1 keys" in printed
    assert "of 3 keys" in run(survey.app, "fit", tuned_db, "--prior", tmp_path / "prior")
    assert list(Prior.load(tmp_path / "prior").networks) == ["Schedule"]
