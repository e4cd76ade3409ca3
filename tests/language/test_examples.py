"""The values in `inputs=` are those on which a user's own kernel is verified and timed."""

import ctypes
import json
import runpy

import numpy as np
import pytest
from helpers import ROOT, sql

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.registry import backend_for, device_for, space_for
from tilewright.database.queries import Filter
from tilewright.database.store import Store
from tilewright.experiments import report, sections
from tilewright.experiments.model_report import assess, summary
from tilewright.measure import jobs
from tilewright.measure.rig import Rig
from tilewright.measure.runner import Runner
from tilewright.schedules.key import Key, Setting

SETTING = Setting.resolve(threads=1)
X = np.random.default_rng(0).standard_normal(300).astype(np.float32)
ORDER = np.random.default_rng(0).permutation(300)


@tl.kernel(grid=lambda: 1, reference=lambda x, order: x[np.argsort(order)])
def scatter(x, order, out):
    """It is only right if `order` is a permutation."""
    at = tl.arange(0, x.size)
    tl.store(out + tl.load(order + at), tl.load(x + at))


@tl.kernel(grid=lambda: 1, reference=lambda x, order: x[order])
def short_gather(x, order, out):
    """It is only right for indices below 256."""
    at = tl.arange(0, x.size)
    tl.store(out + at, tl.load(x + tl.load(order + at) % 256))


def compiled(key):
    return backend_for(SETTING.target).compile(key.workload, space_for(key).default, SETTING.target)


@pytest.mark.parametrize(
    ("kernel", "x", "order", "is_right"),
    [
        (scatter, X, ORDER, True),
        (scatter, np.repeat(X, 2)[::2].astype(">f4"), ORDER.astype(np.int16), True),
        (scatter, np.ones(300), ORDER, True),
        (short_gather, X, ORDER % 256, True),
        (short_gather, X, ORDER, False),
        (short_gather, np.ones(300), ORDER, False),
    ],
)
def test_a_kernel_is_verified_on_its_examples_and_placeholders_hide_no_fault(kernel, x, order, is_right):
    key = Key(kernel.workload((x, order)), SETTING)
    jobs.prepare(key)
    assert (jobs.verify(key, compiled(key)) is None) == is_right


def test_every_timed_call_reads_the_examples():
    key = Key(scatter.workload((X, ORDER)), SETTING)
    rig = Rig(key, device_for(SETTING.target))
    for row in rig.arguments(compiled(key)):
        assert [ctypes.string_at(int(at), x.nbytes) for at, x in zip(row, (X, ORDER), strict=False)] == [
            X.tobytes(),
            ORDER.tobytes(),
        ]


def test_a_runner_notices_other_examples_under_the_same_key():
    small, large = (Key(short_gather.workload((X, order)), SETTING) for order in (ORDER % 256, ORDER))
    with Runner() as runner:
        assert runner.measure(small, compiled(small)).seconds > 0
        assert runner.measure(large, compiled(large)).status == "wrong"


@pytest.mark.thorough
def test_a_kernel_is_in_the_report_and_the_models_table_with_or_without_its_source(tmp_path):
    softmax, x = runpy.run_path(str(ROOT / "examples/kernels.py"))["softmax"], X.reshape(10, 30)
    db, export, said = tmp_path / "t.db", tmp_path / "t.jsonl", []
    (winner,) = tw.tune(softmax, inputs=(x,), db=db, threads=1, quiet=True)
    workload = softmax.workload((x,))
    with Store.for_reading(db) as store:
        (row,) = summary(assess(store, Filter()))["workloads"]
        assert (row["workload"], row["trials"], row["counted"]) == (winner["workload"], winner["trials"], False)
        page = report.gather_report(store, Filter(), True, said.append).page()
        assert "its times are from tuning" in page and "<h3>Roofline" in page and "Not timed" not in page
        (section,) = sections.sections_of(store, Filter(), {str(workload): workload})
        sections.time_against_peers(store, section, said.append)
        assert section.comparisons[0].peak_gflops and "timing 1 workloads" in said[0]
    tw.Database(db).export(export)
    tw.Database(tmp_path / "merged.db").merge(export)
    flops = min(workload.flops, workload.definition.program(winner["schedule"]).flops)
    assert json.loads(export.read_text())["flops"] == flops > 0
    assert sql(tmp_path / "merged.db", "SELECT * FROM kernels") == [(str(workload), flops)]


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_a_shape_takes_a_type(dtype, tmp_path):
    add, x = f"{ROOT / 'examples/kernels.py'}:add", np.arange(20, dtype=dtype)
    options = {"shapes": {"x": f"20:{dtype}", "y": f"20:{dtype}"}, "db": tmp_path / "t.db", "threads": 1}
    np.testing.assert_array_equal(tw.compile(add, **options)(x, x), x + x, strict=True)
