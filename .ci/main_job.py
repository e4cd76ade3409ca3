"""Tune, query, deploy, benchmark and report with an installed Tilewright, as a user would."""

import json
import subprocess
from pathlib import Path

import numpy as np

import tilewright as tw

SPEC = "matmul:64x192x96:const:bias:relu"


def run(*arguments):
    return subprocess.run(["tilewright", *arguments, "--db", "ci.db"], check=True, stdout=subprocess.PIPE).stdout


assert "site-packages" in tw.__file__, tw.__file__
run("tune", SPEC, "--trials", "16")
(winner,) = json.loads(run("best", "--format", "json"))
assert [trial["status"] for trial in json.loads(run("log", "--format", "json"))] == ["ok"] * 16

rng = np.random.default_rng(0)
a, b, bias = (rng.standard_normal(shape, np.float32) for shape in ((64, 96), (96, 192), (192,)))
kernel = tw.compile(SPEC, constants={"b": b, "bias": bias}, db="ci.db", strict=True)
assert kernel.code_hash == winner["code_hash"]
np.testing.assert_allclose(kernel(a), np.maximum(a.astype(float) @ b + bias, 0), atol=1e-4)

(row,) = json.loads(run("bench", SPEC, "--format", "json", "--plot", "ci.png"))
assert row["origin"] == "tuned" and "OpenBLAS" in row["peers"]
assert Path("ci.png").read_bytes().startswith(b"\x89PNG")
run("report", "-o", "ci.html")
assert SPEC in Path("ci.html").read_text()
print("the main job ran from the installed package")
