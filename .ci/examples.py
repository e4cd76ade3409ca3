"""Runs the examples of the pages that are named in a scratch folder, with every budget cut to two trials.

A command that needs a GPU, a cluster or a plug-in is only parsed. `make`, `pip` and `sudo` are left out, and
so is the download of a model, since a tiny one stands in for it.
"""

import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import typer

import tilewright as tw
from tilewright.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
ELSEWHERE = re.compile(r"scheduler|worker|--cluster|opencl|(tune|bench) .*cuda")
MODEL = """<ir_version: 10, opset_import: ["": 17]>
    model (int64[batch, tokens] input_ids) => (float[batch, tokens, 2] y) <float[2, 2] table = {1, 2, 3, 4}> {
        rows = Gather(table, input_ids)
        y = MatMul(rows, table)
    }"""
MAIN = """#include "layer.h"
static float a[128 * 768], out[128 * 768];
static char workspace[LAYER_WORKSPACE_BYTES + 1];
int main(void) { return layer(a, out, workspace); }
"""


def provide_files():
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    Path("mkl.log").write_text("MKL_VERBOSE SGEMM(N,N,24,16,32,0x1,0x2,24,0x3,32,0x4,0x5,24) 9.1us CNR:OFF NThr:1\n")
    Path("main.c").write_text(MAIN)
    Path("fit.py").write_text("import numpy as np\nprint((np.ones((20, 30)) @ np.ones((30, 25))).sum())\n")
    Path("samples").mkdir()
    for number, ids in enumerate(np.random.default_rng(0).integers(0, 2, (4, 1, 128))):
        np.savez(f"samples/{number}.npz", input_ids=ids)
    np.save("w.npy", np.ones((768, 768), np.float32))
    np.save("bias.npy", np.ones(768, np.float32))
    shutil.copytree(ROOT / "examples", "examples")
    tw.tune("matmul:16x16x24", db="tuning.db", trials=8, threads=1, quiet=True)
    tw.Database("tuning.db").export("server.jsonl")
    shutil.copy("tuning.db", "laptop.db")


def shell(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if ELSEWHERE.search(line) and words[0] == "tilewright":
            typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])
        elif words[0] not in ("make", "pip", "sudo") and "examples/text/minilm.py" not in words:
            words = ["suite:softmax" if each == "suite:paper" else each for each in words]
            shorter = {"tune": ["--trials", "2"] * ("--trials" not in words), "bench": ["--rounds", "1"]}
            shorter["report"] = ["--no-bench"]
            subprocess.run(words + shorter.get(words[1], []), check=True, stdout=subprocess.DEVNULL)


def python(block, path):
    """From a file, since a kernel needs its source."""
    path.write_text(re.sub(r"(tw\.tune\(.*?)(, (time|trials)=[^,)]*)?\)$", r"\1, trials=2)", block, flags=re.MULTILINE))
    subprocess.run([sys.executable, path], check=True, stdout=subprocess.DEVNULL)


def sql(block):
    with closing(sqlite3.connect("tuning.db")) as connection:
        assert connection.execute(block).fetchall()


pages = [Path(name).resolve() for name in sys.argv[1:]]
assert pages, "name the pages to run"
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ |= {"TILEWRIGHT_DB": "default.db", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    provide_files()
    for page in pages:
        for language, block in re.findall(
            r"^```(sh|python|sql)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
        ):
            print(f"{page.name}: {block.splitlines()[0]}", flush=True)
            {"sh": shell, "sql": sql, "python": lambda block: python(block, Path("example.py"))}[language](block)
print("every example ran")
