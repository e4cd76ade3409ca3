"""A user of torch.compile is told what the tuning database had for their graph."""

import os
import warnings

import pytest
from eager import close, compiled, nn, torch
from helpers import python

import tilewright as tw

NETWORK = "nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()).eval()"
IMAGES = (2, 3, 16, 16)


def reports(run, *inputs):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in inputs:
            run(x)
    return [str(each.message) for each in caught if "Tilewright" in str(each.message)]


def test_misses_are_reported_once_and_only_if_there_is_a_database(tuned_db, tmp_path, capsys):
    layer, x = nn.Sequential(nn.Linear(17, 33), nn.ReLU()), torch.ones(9, 17)
    assert not reports(compiled(layer, db=tmp_path / "absent.db"), x[:5])
    assert not reports(compiled(layer, db=tuned_db), x)
    run = torch.compile(layer, backend="tilewright", dynamic=True, options={"db": tuned_db, "threads": 1})
    (report,) = reports(run, x[:5], x[:5], x[:6])
    assert "1 of this graph's 1 kernels" in report and "matmul:2..x33x17" in report and "explain" in report
    assert not capsys.readouterr().err
    reports(compiled(layer, db=tuned_db, explain=True), x)
    assert "hit, tuned in" in capsys.readouterr().err


@pytest.mark.thorough
def test_what_is_tuned_from_a_programs_onednn_log_is_used_when_that_program_is_compiled(tmp_path, capsys):
    program = f"import torch\nfrom torch import nn\nwith torch.no_grad(): {NETWORK}(torch.ones{IMAGES})"
    log, db = tmp_path / "calls.log", tmp_path / "tuning.db"
    log.write_text(python(program, env=os.environ | {"ONEDNN_VERBOSE": "1"}))
    tw.tune(log, db=db, trials=2, threads=1, quiet=True)

    network, x = eval(NETWORK), torch.randn(IMAGES)
    run = compiled(network, db=db, explain=True)
    (report,) = reports(run, x, x)
    close(run(x), network(x))
    assert "2 of them borrow" in report and "relu" in report
    kernels = capsys.readouterr().err.split(" x ")
    convolutions = [each for each in kernels if each.startswith("conv2d")]
    assert len(convolutions) == 2 and all("borrowed from conv2d" in each for each in convolutions)
