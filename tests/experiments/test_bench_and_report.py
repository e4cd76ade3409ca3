import json
import re
from html.parser import HTMLParser

import pytest
from helpers import TUNED, cli, cli_json, key_of, sql

import tilewright as tw
from tilewright.experiments.bench import Comparison, _summarise
from tilewright.experiments.contest import Outcome
from tilewright.experiments.speed_plot import speed_plot
from tilewright.experiments.style import save

HOSTILE = "<script>alert(1)</script>"


@pytest.mark.thorough
def test_bench_checks_and_times_every_peer_on_every_layout(tuned_db, tmp_path):
    specs = [
        *TUNED,
        "matmul:1x9x7",
        "matmul:1x9x7:tb:f64",
        "matmul:9x1x7:ta:bias",
        "matmul:9x1x7",
        "matmul:5x6x7:batch=2:ta:tb:gelu",
    ]
    result = cli(
        "bench",
        *specs,
        "--db",
        tuned_db,
        "--threads",
        1,
        "--rounds",
        3,
        "--format",
        "json",
        "--plot",
        tmp_path / "p.png",
    )
    rows = json.loads(result.stdout)
    assert [row["origin"] for row in rows] == ["tuned"] * 2 + ["default"] * 5
    for row in rows:
        assert "OpenBLAS" in row["peers"] and row["peak_gflops"] > 0
        assert row["speedup"] == pytest.approx(min(row["peers"].values()) / row["seconds"])
        low, high = row["speedup_interval"]
        assert 0 < low <= row["speedup"] <= high
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_bench_prints_a_table_for_two_threads():
    lines = cli("bench", "matmul:96x96x96", "--threads", 2, "--rounds", 2).stdout.splitlines()
    assert "OpenBLAS" in lines[0] and "interval" in lines[0]
    assert re.search(r"x +\d+\.\d\d-\d+\.\d\d", lines[1]) and re.match(r"geometric mean.*interval", lines[2])


def test_speedups_come_from_paired_rounds():
    samples = {"tuned": [1.0, 2.0, 2.0], "OpenBLAS": [1.5, 3.0, 1.0], "MKL": [4.0, 8.0, 8.0]}
    assert _summarise(key_of(TUNED[0]), "tuned", Outcome(samples, 1.0, {"OpenBLAS": "", "MKL": ""})).speedup == 1.5


@pytest.mark.parametrize(("name", "magic"), [("p.svg", b"<?xml"), ("p.PDF", b"%PDF")])
def test_plots_take_the_format_of_their_name(tmp_path, name, magic):
    comparison = Comparison(key_of(TUNED[0]), "tuned", 1e-6, 2e-6, {"MKL": 3e-6}, 3.0, 100.0, {"MKL": "1"}, (2.9, 3.2))
    save(speed_plot([comparison]), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(magic)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.thorough
def test_the_report_is_whole_offline_and_keeps_names_as_text(tuned_db, tmp_path):
    (tmp_path / "shapes.csv").write_text(f"workload,count,name\n{TUNED[0]},777,{HOSTILE}\n")
    tw.tune(tmp_path / "shapes.csv", db=tuned_db, trials=12, threads=1, quiet=True)
    sql(tuned_db, "UPDATE trials SET status = 'crash', ratio = NULL, detail = '<b>boom</b>' WHERE rowid = 7")
    cli("report", "--db", tuned_db, "-o", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert page.tags.count("img") == 6 and "script" not in page.tags
    assert all(link.startswith("data:") for link in page.links)
    for text in (*TUNED, HOSTILE, "777", "<b>boom</b>", "1 crash", "the fastest installed", "Processor"):
        assert text in page.text


@pytest.mark.thorough
def test_a_report_on_another_machines_export_says_what_it_could_not_time(tuned_db, tmp_path):
    sql(tuned_db, "UPDATE keys SET target = 'aarch64-cortex-a72+bf16'")
    tw.Database(tuned_db).export(tmp_path / "winners.jsonl")
    cli("report", "--db", tmp_path / "winners.jsonl", "-o", tmp_path / "r.html")
    text = Page(tmp_path / "r.html").text
    assert "Not timed: the report was made on" in text and "no trials" in text


@pytest.mark.thorough
def test_other_operators_are_timed_against_the_frameworks(library, tmp_path):
    library("torch")
    both = [
        "conv2d:1x16x9x9:filters=32:kernel=3x3:pad=1:nhwc:const:bias:residual:relu",
        "conv2d:1x16x9x9:filters=16:kernel=3x3:stride=2:pad=0x0x1x1:groups=16:const:gelu",
        "softmax:8x40",
        "layernorm:8x40:const",
        "attention:1x2x20x16:bshd:causal",
        "attention:1x2x20x16:mask",
        "matmul:32x32x32:int8:const:bias",
    ]
    others = ["matmul:8x16x32:bf16:tb:const", "matmul:8x16x32:f16:const", "loops:8:x=f32[8]:out=-x[i]"]
    rows = cli_json("bench", *both, *others, "--threads", 1, "--rounds", 2, "--plot", tmp_path / "p.png")
    frameworks = [[name for name in row["peers"] if name != "onednn"] for row in rows]
    assert frameworks == [["PyTorch", "ONNX Runtime"]] * len(both) + [["PyTorch"], ["PyTorch"], []]
