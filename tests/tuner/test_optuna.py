import math

import numpy as np
import optuna
import pytest
from graphs import onnx_model
from helpers import TUNED, cli, fixed_key, fixed_space, sql
from optuna import samplers

import tilewright as tw
from tilewright.costmodel.prior import NO_PRIOR
from tilewright.database.store import Store
from tilewright.tuner.experience import Experience
from tilewright.tuner.parameters import domains_for, nearest_legal, point_of
from tilewright.tuner.search import Search
from tilewright.tuner.strategy import Strategy

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
SPEC = "matmul:200x500x700"


def turn(strategy, spec=SPEC, times=None, trials=8):
    times = {} if times is None else times
    with Store.in_memory() as store:
        search = strategy.search(
            fixed_key(spec), fixed_space(spec), Experience(store, NO_PRIOR), 0, times, times.__contains__
        )
    goal = len(times) + trials
    while len(times) < goal and (batch := search.propose(4)):
        for schedule in batch:
            assert schedule not in times
            times[schedule] = 1 + schedule.unroll / 16
            search.observe(schedule, times[schedule])
    return search, times


@pytest.mark.parametrize(
    "spec", [SPEC, "matmul:3x96x256:bits=4:group=32", "softmax:64x300", "attention:1x4x70x32", "trsm:90x40"]
)
def test_every_point_stands_for_a_legal_schedule_and_a_legal_one_for_itself(spec):
    space = fixed_space(spec)
    domains = domains_for(space, ())
    assert nearest_legal(space, point_of(space.default.knobs(), domains)) == space.default
    for schedule in Search(space, "random", 1, {}, lambda _: False).propose(12):
        assert space.read(schedule.knobs()) == space.nearest(schedule)


@pytest.mark.parametrize("name", ["tpe", "random", "nsgaii", "QMCSampler", "bruteforce"])
def test_a_sampler_sees_the_knobs_and_the_history_and_keeps_its_study(name):
    strategy, default = Strategy(sampler=name), fixed_space(SPEC).default
    search, times = turn(strategy, times={default: 2.0})
    first, asked, *_ = search.study.trials
    assert (first.params, first.value) == (default.knobs(), 2.0) and asked.params.keys() == default.knobs().keys()
    assert turn(strategy, times=times, trials=4)[0] is search and len(times) == 13
    other, times = turn(strategy, "softmax:64x300", trials=4)
    assert other.study.sampler is not search.study.sampler and len(times) == 4


def test_a_grid_may_list_only_some_knobs_and_ends_the_search():
    strategy = Strategy(sampler=samplers.GridSampler({"unroll": [1, 2, 4], "prefetch_out": [False, True]}))
    times = turn(strategy, trials=100)[1]
    assert len({(each.unroll, each.prefetch_out) for each in times}) == len(times) == 6


def test_values_that_the_user_names_are_measured_even_off_the_menu_and_unknown_knobs_are_refused():
    times = turn(Strategy(sampler=samplers.GridSampler({"tile_m": [1, 2, 4]})), "matmul:64x96x128", trials=9)[1]
    assert sorted(each.tile_m for each in times) == [1, 2, 4]
    with pytest.raises(tw.Error, match=r"names 'nope', but the knobs here are .*tile_m"):
        turn(Strategy(sampler=samplers.GridSampler({"nope": [1, 2]})))


def test_a_sampler_that_fails_is_named():
    class Broken(samplers.RandomSampler):
        def sample_independent(self, *_):
            raise ImportError("no cmaes")

    with pytest.raises(tw.Error, match=r"Broken failed.*no cmaes"):
        turn(Strategy(sampler=Broken()))


def test_an_own_cost_model_guides_the_search_and_is_told_the_trials():
    class Model:
        def fit(self, workload, schedules, features, times):
            self.told = workload, schedules, times

        def __call__(self, workload, schedules, features):
            assert "register pressure" in features[0]
            return [1 + 9 * (each["prefetch_steps"] != 16) for each in schedules]

    default = fixed_space(SPEC).default
    _, times = turn(Strategy(cost_model=(model := Model())), times={default: 9.0}, trials=4)
    assert [each.prefetch_steps for each in times].count(16) >= 3
    assert model.told == (SPEC, [default.knobs()], [9.0])
    for wrong in (lambda *_: [1.0], lambda _, x, __: [math.nan] * len(x), lambda: 1, lambda *_: "fast"):
        with pytest.raises(tw.Error, match="the cost model"):
            turn(Strategy(cost_model=wrong))


@pytest.mark.parametrize(
    "options",
    [{"sampler": "best"}, {"sampler": samplers.TPESampler}, {"cost_model": 3}, {"sampler": "tpe", "strategy": "tpe"}],
)
def test_a_wrong_way_to_search_is_refused_before_any_trial(options, tmp_path):
    with pytest.raises(tw.Error, match=next(iter(options))):
        tw.tune("matmul:8x8x8", db=tmp_path / "t.db", **options)
    assert not (tmp_path / "t.db").exists()


@pytest.mark.thorough
def test_a_campaign_uses_the_very_sampler_that_it_is_given(tmp_path):
    class Spy(samplers.TPESampler):
        def after_trial(self, study, trial, state, values):
            self.seen = len(study.trials)

    tw.tune(TUNED[0], db=tmp_path / "t.db", trials=4, threads=1, sampler=(spy := Spy(seed=1)), quiet=True)
    assert spy.seen >= 4 and sql(tmp_path / "t.db", "SELECT DISTINCT strategy FROM trials") == [("Spy",)]


def test_a_stored_study_has_every_trial_and_suits_optunas_tools(tuned_db):
    database = tw.Database(tuned_db)
    study, log = database.study(TUNED[0]), database.trials(TUNED[0])
    assert [each.params for each in study.trials] == list(log["schedule"])
    assert study.best_value == log["seconds"].min()
    assert optuna.importance.get_param_importances(study).keys() <= study.best_params.keys()
    assert optuna.visualization.matplotlib.plot_optimization_history(study).get_ylabel()
    assert tw.compile(TUNED[0], schedule=study.best_params, threads=1).schedule == study.best_params
    with pytest.raises(tw.Error, match="threads=1, cache='hot'"):
        database.study(TUNED[0], threads=7)
    with pytest.raises(tw.Error, match="no trials"):
        database.study("matmul:5x5x5")


@pytest.mark.parametrize("name", [pytest.param("s?.db", marks=pytest.mark.thorough), "s.log"])
def test_studies_are_written_for_the_dashboard_and_never_over_another_file(tuned_db, tmp_path, name):
    from tilewright.tuner.stored_studies import open_storage

    database = tw.Database(tuned_db)
    for _ in range(2):
        assert database.export_studies(tmp_path / name, TUNED) == 2
    summaries = optuna.get_all_study_summaries(open_storage(tmp_path / name))
    assert sum(each.n_trials for each in summaries) == len(database.trials(TUNED))
    with pytest.raises(tw.Error, match="not a storage"):
        database.export_studies(tuned_db)


def test_a_given_schedule_is_compiled_as_it_is_or_refused(tmp_path):
    spec, a = "matmul:24x24x24", np.ones((24, 24), np.float32)
    kernel = tw.compile(spec, schedule={"unroll": np.int64(1)}, strict=True, threads=1)
    assert (kernel.origin, kernel.schedule["unroll"]) == ("given", 1) and (kernel(a, a) == 24).all()
    wrong = [{"tile_m": 999}, {"tile": 4}, {"unroll": "1"}, {"threads_m": 2}, "{", [1], tmp_path / "none.json"]
    for schedule in wrong:
        with pytest.raises(tw.Error, match=r"schedule|knob"):
            tw.compile(spec, schedule=schedule, threads=1)


def test_a_model_takes_schedules_by_their_specs():
    source = onnx_model("net (float[8,16] x, float[16,24] w) => (float[8,24] y) { y = MatMul(x, w) }")
    (row,) = tw.compile(source, schedule={"matmul:8x24x16": {"unroll": 1}}, strict=True).kernels()
    assert (row["origin"], row["schedule"]["unroll"]) == ("given", 1)
    for schedule in ({"unroll": 1}, {"matmul:9x9x9": {}}):
        with pytest.raises(tw.Error, match="model has"):
            tw.compile(source, schedule=schedule)


@pytest.mark.thorough
def test_the_command_line_spells_a_schedule(tmp_path):
    assert "given" in cli("compile", "matmul:8x8x8", "--schedule", '{"unroll": 1}', "-o", tmp_path / "k").stderr
