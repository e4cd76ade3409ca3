import math

import numpy as np
import onnx
import pytest
from helpers import key_of, sql

import tilewright as tw
from tilewright.cli.pairs import read_lengths
from tilewright.compiler.tasks import read_sources
from tilewright.database.store import Store
from tilewright.ir.sizes import OPEN
from tilewright.measure.measurement import this_machine
from tilewright.measure.runner import Runner
from tilewright.tuner.lengths import calls_at
from tilewright.tuner.range_sizes import Probe
from tilewright.tuner.range_task import RangeTask
from tilewright.tuner.switching import best_switches

SPEC = "matmul:1..512x64x32:const"


def searched_rows(spec, lengths=None):
    key = key_of(spec)
    calls = lengths and calls_at(lengths, read_sources(spec))[key.workload]
    return [each.workload for each in RangeTask(key, calls).fixed_keys]


def test_a_few_sizes_are_searched_on_one_format_and_follow_the_lengths():
    spread = searched_rows(SPEC)
    assert (len(spread), spread[0].m, spread[-1].m) == (4, 1, 512)
    assert len({each.weight_format for each in spread} - {None}) == 1
    assert [each.m for each in searched_rows(SPEC, [20] * 50 + [21, 2, 300, 300])] == [20, 300]


def test_an_open_range_is_only_measured_where_that_is_affordable():
    for spec in ("conv2d:1..x64x56x56:filters=64:kernel=3:nhwc:const", "attention:1..x12x1..x64", "softmax:1..x90000"):
        assert all(each.flops <= 10**10 and each.nbytes < 2**28 for each in searched_rows(spec)), spec


def test_switches_lie_where_the_times_cross_and_only_where_they_pay():
    probes = [Probe({"s0": size}, size) for size in (1, 4, 16, 64)]
    for_one, for_few, for_many = [1, math.inf, math.inf, math.inf], [2, 2, 16, 80], [4, 4, 8, 32]
    twin = [each * factor for each, factor in zip(for_many, (1, 1, 0.999, 1.002), strict=True)]
    assert best_switches(probes, list(zip(for_one, for_few, for_many, twin, strict=True))) == [
        (0, 1),
        (1, 8),
        (2, OPEN),
    ]


def test_lengths_decide_between_two_kernels_that_are_not_both_worth_having():
    seconds = [[100, 100.5], [100.5, 100]]
    for calls, winner in (((9, 1), 0), ((1, 9), 1)):
        probes = [Probe({"s0": size}, size, count) for size, count in zip((8, 16), calls, strict=True)]
        assert best_switches(probes, seconds) == [(winner, OPEN)]


@pytest.mark.parametrize(
    ("spec", "lengths", "message"),
    [
        (SPEC, [513], r"513 lies outside the range 1\.\.512"),
        (SPEC, [], "one entry or more"),
        (SPEC, "12", "must be a list"),
        (SPEC, [1.5], "whole number"),
        (SPEC, {"rows": [3]}, "names 'rows'.* are s0"),
        ("softmax:1..9x1..9", [3], "several sizes"),
        ("softmax:1..9x1..9", {"s0": [3], "s1": [3, 4]}, "as many for each"),
        ("matmul:8x8x8", [8], "no source has one"),
    ],
)
def test_bad_lengths_are_refused(tmp_path, spec, lengths, message):
    with pytest.raises(tw.Error, match=message):
        tw.tune(spec, lengths=lengths, db=tmp_path / "t.db")


def test_the_flag_takes_lists_and_files(tmp_path):
    (file := tmp_path / "lengths.txt").write_text("\ufeff9\r\n31, 9\n")
    assert read_lengths(["9,31,9"]) == read_lengths([str(file)]) == [9, 31, 9]
    assert read_lengths([f"sequence={file}", "batch=1,2,1"]) == {"sequence": [9, 31, 9], "batch": [1, 2, 1]}
    for wrong in ("9,-3", "9;31", str(tmp_path)):
        with pytest.raises(tw.Error, match="lengths"):
            read_lengths([wrong])


def test_a_models_lengths_count_the_calls_of_each_workload():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        twice (float[batch, length, 8] x, float[8, 8] w) => (float[batch, length, 8] z) {
            y = MatMul(x, w)
            z = MatMul(y, w)
        }""")
    tally = read_sources(model, {"x": (range(1, 5), range(1, 10), 8)})
    assert list(calls_at({"batch": [2, 1, 2], "length": [3, 6, 5]}, tally).values()) == [{(6,): 4, (10,): 2}]
    assert list(calls_at({"length": [3]}, tally).values()) == [{(3,): 2}]


@pytest.mark.thorough
def test_a_tuned_range_is_found_explained_and_not_tuned_again(tmp_path):
    spec, db = "matmul:3..9x40x8:const", tmp_path / "t.db"
    (winner,) = tw.tune(spec, trials=1, threads=1, db=db, quiet=True, strategy="random")
    weights = np.ones((8, 40), "f")
    kernel = tw.compile(spec, constants={"b": weights}, threads=1, db=db, strict=True)
    assert (winner["workload"], winner["schedule"], winner["code_hash"]) == (spec, kernel.schedule, kernel.code_hash)
    assert "hit, tuned" in kernel.explain() and (kernel(np.ones((7, 8), "f")) == 8).all()
    assert tw.tune(spec, trials=1, threads=1, db=db, quiet=True) == [winner]


@pytest.mark.thorough
def test_a_cover_that_is_wrong_at_one_size_is_recorded_and_never_wins(tmp_path):
    class Swapping(Runner):
        """It gives a kernel that adds where it should multiply, which is right for one column only."""

        def compile(self, key, schedules):
            return super().compile(key_of("loops:4:s0=1..9:x=f32[4,s0]:out=sum(x[i,r],r=s0)"), schedules)

    task, warnings = RangeTask(key_of("loops:4:s0=1..9:x=f32[4,s0]:out=prod(x[i,r],r=s0)")), []
    with Store.for_writing(tmp_path / "t.db") as store, Swapping() as runner:
        store.add_machine(this_machine())
        task.begin(store, runner, warnings.append)
    assert sql(tmp_path / "t.db", "SELECT status FROM trials") == [("wrong",)]
    assert not sql(tmp_path / "t.db", "SELECT * FROM promotions") and "as loops:4:x=f32[4,9]" in warnings[0]


@pytest.mark.parametrize("text", ["9,31\n9\n", 'Tokens\r\n\r\n"9"\r\n"31"\r\n"9"\r\n', "length\n9.0;31.0\n9.0"])
def test_lengths_are_read_as_spreadsheets_save_them(text, tmp_path):
    (tmp_path / "lengths.csv").write_text(text, "utf-8-sig")
    assert read_lengths([str(tmp_path / "lengths.csv")]) == [9, 31, 9]
