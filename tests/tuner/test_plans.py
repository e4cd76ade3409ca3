"""The search of a whole model. Errors are real, and times are scripted, so that no test depends on the machine."""

import ctypes
import itertools
import math
import random

import numpy as np
import pytest
from helpers import cli, cli_json, sql
from lowered import convolutions, distance, forms_in, images, normal, perceptron
from scipy.optimize import milp

import tilewright as tw
from tilewright.compiler.precision.plan import Form, LayerChoice
from tilewright.database.queries import Filter
from tilewright.database.store import Store
from tilewright.experiments.report import gather_report
from tilewright.measure.results import Timing
from tilewright.tuner.plans import campaign
from tilewright.tuner.plans.costs import Costs
from tilewright.tuner.plans.evidence import Distances, for_calibration
from tilewright.tuner.plans.solver import Conversion, Effect, Problem
from tilewright.tuner.plans.workbench import Workbench

STATIC, BF16 = LayerChoice(Form.INT8_STATIC), LayerChoice(Form.BF16)
SAMPLES = [{"x": normal(16, 64, seed=seed)} for seed in range(12)]
STURDY = normal(64, 64) / 8
DELICATE = np.where(np.eye(64) > 0, 1, normal(64, 64, seed=1) / 150).astype("f")
"""Most of its weights lie within half a step of zero in int8."""


def two_layers(x):
    return np.tanh(x @ DELICATE) @ STURDY


def layer_seconds(choice):
    seconds = {Form.GIVEN: 1.0, Form.INT8_STATIC: 0.25}.get(choice.form, 1.5)
    return seconds * (0.5 if choice.layout == "nchw" else 1)


@pytest.fixture
def scripted(monkeypatch):
    """Only static int8 and the layout nchw are faster than a layer as it is given. It lists the plans that race."""
    raced = []

    def race(_, *builds, seconds=0):
        raced.extend(build.plan for build in builds)
        return [Timing((sum(map(layer_seconds, x.plan.values())),) * 20, (1.0,) * 21) for x in builds]

    def layer_times(_, base, other):
        total = sum(map(layer_seconds, base.plan.values()))
        shares = [{name: layer_seconds(x) / total for name, x in each.plan.items()} for each in (base, other)]
        return total, {name: (share, share - shares[1][name]) for name, share in shares[0].items()}

    monkeypatch.setattr(Workbench, "race", race)
    monkeypatch.setattr(Workbench, "layer_times", layer_times)
    monkeypatch.setattr(Costs, "_converting_seconds", lambda *_: 0.0)
    monkeypatch.setattr(campaign, "refine", lambda *_: "not refined")
    return raced


def test_the_solver_finds_the_best_mixture_that_trying_all_finds():
    rng = random.Random(0)
    for _ in range(8):
        layers = [[(f"layer{n}", choice) for choice in (STATIC, BF16)] for n in range(5)]
        effects = {pick: Effect(rng.uniform(-0.02, 0.15), rng.random()) for picks in layers for pick in picks}
        conversions = [Conversion(rng.uniform(0, 0.1), [([b[0]], [a[0]])]) for a, b in itertools.pairwise(layers)]
        problem, budget = Problem(effects, conversions), rng.uniform(0.3, 1.2)
        mixtures = ([pick for pick in x if pick] for x in itertools.product(*([None, *picks] for picks in layers)))
        best = max(problem.saving(each) for each in mixtures if problem.error(each) <= budget)
        found = problem.solve(budget)
        assert problem.error(found) <= budget * 1.000001 and problem.saving(found) >= 0.997 * best


def test_what_the_solver_prints_from_c_stays_out_of_standard_output(monkeypatch, capfd):
    def talkative(*arguments, **options):
        ctypes.CDLL(None).puts(b"a debugging line")
        return milp(*arguments, **options)

    monkeypatch.setattr("tilewright.tuner.plans.solver.milp", talkative)
    assert Problem({("layer", BF16): Effect(0.1, 0.1)}, []).solve(1.0) == [("layer", BF16)]
    ctypes.CDLL(None).puts(b"rows")
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "rows\n"


def test_a_third_of_the_samples_is_held_out_in_step_with_no_cycle():
    assert [len(for_calibration(range(count))) for count in (1, 2, 3, 30)] == [0, 1, 2, 19]
    for cycle in (2, 3, 4):
        assert {number % cycle for number in for_calibration(range(16))} == set(range(cycle))


def test_the_stored_distance_holds_for_new_inputs():
    rng = np.random.default_rng(0)
    held = [Distances(list(rng.normal(1, 0.2, 12))).bound > rng.normal(1, 0.2, 8).mean() for _ in range(400)]
    assert 0.93 < np.mean(held) < 1
    assert Distances([0.1, math.inf]).columns["worst"] == 1e9


@pytest.mark.thorough
def test_a_budget_spares_the_delicate_layer_keeps_the_front_and_resumes(scripted, tmp_path):
    options = {"db": tmp_path / "t.db", "threads": 1}
    tw.tune(two_layers, samples=SAMPLES, tolerance=0.02, trials=1, quiet=True, **options)

    def compiled(tolerance, **more):
        return tw.compile(two_layers, inputs=SAMPLES[0], tolerance=tolerance, **options | more)

    model, new = compiled(0.02, strict=True), [normal(16, 64, seed=seed) for seed in range(50, 58)]
    assert forms_in(model.explain()) == ["f32", "int8 static"] and "the worst of 12 samples" in model.explain()
    assert 0.003 < np.mean([distance(model(x), two_layers(x)) for x in new]) < 0.02
    assert forms_in(compiled(0.5).explain()) == ["int8 static"] * 2
    assert distance(compiled(1e-7)(new[0]), two_layers(new[0])) < 1e-5

    plans = tw.Database(options["db"]).plans()
    assert list(plans[plans.on_front].speedup.round(1)) == [1.0, 1.6, 4.0]
    tw.Database(options["db"]).export(export := tmp_path / "t.jsonl")
    assert np.array_equal(compiled(0.02, db=export, strict=True)(new[0]), model(new[0]))

    scripted.clear()
    tw.tune(two_layers, samples=SAMPLES, tolerance=0.02, trials=1, quiet=True, **options)
    assert len(scripted) <= 3 and len(tw.Database(options["db"]).plans()) == len(plans)

    with Store.for_reading(options["db"]) as store:
        report = gather_report(store, Filter(), False, print)
        assert "Layers: 1 as given; 1 int8 static." in "\n".join(report.lines())
        assert "Each plan&#39;s speed" in report.page().replace("'", "&#39;")
    assert sum(row["on_front"] for row in cli_json("plans", "--db", options["db"])) == 3

    with pytest.raises(tw.Error, match="no tuned schedule"):
        compiled(0.5, strict=True)
    tw.tune(two_layers, inputs=SAMPLES[0], tolerance=0.5, trials=1, quiet=True, **options)
    assert compiled(0.5, strict=True)


@pytest.mark.thorough
def test_the_plans_from_the_latest_samples_serve_a_whole_range(scripted, tmp_path):
    options = {"shapes": {"rows": range(5, 40)}, "db": tmp_path / "t.db", "threads": 1, "tolerance": 0.1}
    for count in (3, 4, 3):
        samples = [normal(rows, 40) for rows in (30, 7, 16, 39)[:count]]
        tw.tune(perceptron(), samples=samples, trials=0, quiet=True, **options)
        explanation = tw.compile(perceptron(), **options).explain()
        assert f"worst of {count} samples" in explanation and forms_in(explanation) == ["int8 static"] * 2
    with Store.for_reading(options["db"]) as store:  # No kernel was timed, and the report still has the plan.
        text = "\n".join(gather_report(store, Filter(), False, print).lines())
    assert "Layers: 2 int8 static." in text and "at one size" in text


@pytest.mark.thorough
def test_with_no_tolerance_a_faster_layout_is_kept_and_changes_no_result(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright._tune.LEAST_TO_ARRANGE", {"trials": 1, "seconds": 0})
    options, (x,) = {"db": tmp_path / "t.db", "threads": 1}, images(1)
    before = tw.compile(convolutions(), **options)(**x)
    tw.tune(convolutions(), trials=1, quiet=True, **options)
    model = tw.compile(convolutions(), strict=True, **options)
    assert model.explain().count("f32, nchw") == 4 and distance(model(**x), before) < 1e-5


@pytest.mark.thorough
def test_tuned_kernels_that_slow_the_model_down_give_way_to_the_defaults(tmp_path, monkeypatch):
    def race(_, *builds, seconds=0):
        return [Timing((1.2 if place == 0 else 1.0,) * 20, (1.0,) * 21) for place, _ in enumerate(builds)]

    def product(x):
        return x @ STURDY

    options = {"db": tmp_path / "t.db", "threads": 1, "inputs": SAMPLES[0]}
    default = tw.compile(product, **options).kernels()[0]["schedule"]
    monkeypatch.setattr(Workbench, "race", race)
    monkeypatch.setattr(campaign, "refine", lambda *_: "not refined")
    tw.tune(product, trials=1, quiet=True, **options)
    sql(
        options["db"],
        "UPDATE promotions SET schedule = json_set(schedule, '$.unroll', ?)",
        1 + (default["unroll"] == 1),
    )
    assert tw.compile(product, **options).kernels()[0]["schedule"] != default
    tw.tune(product, trials=1, quiet=True, **options)
    assert tw.compile(product, strict=True, **options).kernels()[0]["schedule"] == default


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (two_layers, {"samples": [SAMPLES[0], {"x": normal(16, 65)}]}, "sample 1 does not fit: x"),
        (two_layers, {"samples": SAMPLES, "tolerance": -1}, "tolerance must be"),
        (two_layers, {"samples": SAMPLES, "precision": "int8"}, "not both"),
        (two_layers, {"inputs": SAMPLES[0]}, "give samples"),
        (lambda x: (x @ STURDY).argmax(1), {"samples": SAMPLES}, "float results"),
        ("matmul:8x8x8", {}, "apply to models"),
    ],
)
def test_a_budget_that_cannot_be_used_is_refused_before_anything_is_stored(source, options, message, tmp_path):
    with pytest.raises(tw.Error, match=message):
        tw.tune(source, db=tmp_path / "t.db", **{"tolerance": 0.05} | options)
    assert not (tmp_path / "t.db").exists()


def test_with_no_plan_a_tolerance_gives_the_exact_model_or_strict_refuses():
    model = tw.compile(two_layers, inputs=SAMPLES[0], tolerance=0.05)
    assert "tolerance: exact" in model.explain() and distance(model(**SAMPLES[0]), two_layers(**SAMPLES[0])) < 1e-5
    with pytest.raises(tw.Error, match="has no plan of this model"):
        tw.compile(two_layers, inputs=SAMPLES[0], tolerance=0.05, strict=True)


@pytest.mark.thorough
def test_a_real_search_from_the_command_line_is_benchmarked_and_reported(tmp_path, library):
    library("onnx").save(convolutions(), net := tmp_path / "net.onnx")
    samples = [tmp_path / f"{number}.npz" for number in range(4)]
    for path, sample in zip(samples, images(4), strict=True):
        np.savez(path, **sample)
    common = ("--threads", 1, "--db", tmp_path / "t.db", "--samples", *samples)
    assert "the untuned model, at a distance" in cli("tune", net, "--tolerance", 0.2, "--trials", 1, *common).stderr
    (row,) = cli_json("bench", net, "--precision", "int8", "--rounds", 2, *common)
    assert 1e-4 < row["distance"] < 0.1 and 1e-4 < row["peer_distances"]["ONNX Runtime (dynamic)"] < 0.2
    assert row["peer_distances"]["ONNX Runtime (qdq)"] > 1e-4
    text = cli("report", net, *common).stdout
    assert "What did the error budget buy?" in text and "with ONNX Runtime:" in text and "of the roof of" in text
