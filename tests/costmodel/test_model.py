import lzma
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from helpers import fixed_key

from tilewright.backends.registry import space_for
from tilewright.costmodel.accuracy import Ranking, cross_validate
from tilewright.costmodel.belief import Belief, Points
from tilewright.costmodel.features import distance
from tilewright.costmodel.importance import knob_importance
from tilewright.costmodel.lessons import Lesson
from tilewright.costmodel.model import CostModel
from tilewright.costmodel.prior import FOLDER, NO_PRIOR, Prior, Survey, shipped_prior
from tilewright.frontends.suites import SUITES, suite
from tilewright.schedules.contraction.schedule import Schedule


def invented_time(schedule):
    return 1 + 0.3 * schedule.prefetch_out + 0.1 * abs(math.log2(schedule.unroll / 2))


def invented_times(key, count=40, time_of=invented_time):
    rng, space = random.Random(str(key.workload)), space_for(key)
    return {each: time_of(each) for each in (space.sample(rng) for _ in range(count))}


def invented_lessons(count, target="x86_64-znver3", **options):
    keys = [fixed_key(f"matmul:{101 + 37 * i}x{503 - 11 * i}x701", target=target) for i in range(count)]
    return [Lesson.of(key, invented_times(key, **options)) for key in keys]


def agreement(model, lesson):
    return np.corrcoef(model.predict(lesson.table).scores, lesson.scores)[0, 1]


def test_features_are_physical():
    def described(spec, **knobs):
        schedule = replace(Schedule("outer-n", 8, 6, 16, 60, 16, 128), **knobs)
        return space_for(fixed_key(spec, threads=2)).features(schedule, cold=False)

    plain = described("matmul:120x1024x512")
    assert plain["register pressure"] == 12 / 16 and plain["loads per multiply"] == 8 / 12
    assert 2 ** plain["columns: panel over L1"] == 16 * 128 * 4 / 32768
    assert plain["edge waste"] == plain["thread imbalance"] == 0
    assert 2 ** described("matmul:7x1024x512")["edge waste"] == pytest.approx(12 / 7)
    assert 2 ** described("matmul:18x1024x512", threads_m=2)["thread imbalance"] == pytest.approx(4 / 3)
    assert plain["columns: stride aliasing"] > described("matmul:120x1040x512")["columns: stride aliasing"]
    assert (
        plain["columns: packing traffic"] < described("matmul:120x1024x512", pack_b="block")["columns: packing traffic"]
    )


def test_the_prior_is_small_plain_and_holds_no_suite_shape():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) <= 2_000_000
    assert lzma.decompress((FOLDER / "measurements.jsonl.xz").read_bytes()).startswith(b'{"workload"')
    measured = {survey.key.workload.bare for survey in shipped_prior().surveys}
    assert len(measured) > 200
    assert not measured & {workload.bare for name in SUITES for workload in suite(name)}


def test_the_shipped_networks_fit_the_shipped_measurements_under_todays_features():
    """If this fails after a change to the features, run `python -m tilewright.experiments.survey fit`."""
    prior, agreements = shipped_prior(), []
    for survey in prior.surveys[::6]:
        lesson = Lesson.of(survey.key, survey.times())
        assert list(prior.networks[lesson.table.family].names) == list(lesson.table.names)
        if lesson.scores.std() > 0.05:
            agreements.append(agreement(CostModel(prior, lesson.table.family, survey.key), lesson))
    assert np.median(agreements) > 0.9


@pytest.mark.thorough
def test_a_prior_is_fitted_saved_and_loaded(tmp_path):
    keys = [lesson.key for lesson in invented_lessons(9)]
    Prior.fit([Survey.of(key, "x86_64-znver3", invented_times(key)) for key in keys[1:]]).save(tmp_path)
    prior = Prior.load(tmp_path)
    assert {survey.key for survey in prior.surveys} == set(keys[1:])
    assert agreement(CostModel(prior, "Schedule", keys[0]), invented_lessons(1)[0]) > 0.8


def test_own_measurements_outweigh_the_prior_and_sooner_on_another_processor():
    def after(count, processor):
        unseen, *lessons = invented_lessons(1 + count)
        prior = replace(shipped_prior(), surveys=[replace(shipped_prior().surveys[0], processor=processor)])
        return agreement(CostModel(prior, "Schedule", unseen.key, lessons), unseen)

    assert after(0, "x86_64-znver3") < after(2, "x86_64-znver3") < after(2, "aarch64-generic")
    assert after(12, "aarch64-generic") > 0.9


def test_a_trial_moves_the_belief_about_its_like_and_a_batch_spreads_out():
    places = np.array([[0.0], [0.01], [5.0], [5.01], [-5.0]])
    points = Points(places, np.zeros(5), np.full(5, 0.1))
    scores = Belief(points[np.array([0, 2])], np.array([1.0, 1.2])).scores(points)
    assert scores[1] > scores[4] > scores[3]
    chosen = Belief(points[np.array([], int)], np.array([])).choose(points, 3, optimism=1)
    assert sorted(round(places[index, 0]) for index in chosen) == [-5, 0, 5]


def test_similarity_follows_sizes_layouts_and_machines():
    key = fixed_key("matmul:128x768x768")
    others = [
        fixed_key(f"matmul:{spec}") for spec in ("128x768x768:bias", "160x768x768", "128x768x768:tb", "1x768x768")
    ]
    gaps = [distance(key, other) for other in others]
    assert gaps == sorted(set(gaps)) and gaps[0] == 0
    assert distance(key, fixed_key("matmul:128x768x768", target="aarch64-generic")) > gaps[2]


def test_top_k_is_the_best_speed_among_those_ranked_first_and_ties_do_not_help():
    measured = np.array([1.0, 0.9, 0.5, 0.7])
    assert [Ranking(None, measured, np.array([0.1, 0.8, 0.9, 1.0]), False).top(k) for k in (1, 3, 5)] == [0.7, 0.9, 1]
    assert Ranking(None, measured, np.ones(4), False).top(1) == 0.5


def test_cross_validation_finds_what_carries_over_and_leaks_nothing_that_does_not():
    accuracy = cross_validate(NO_PRIOR, invented_lessons(8))
    assert accuracy.top(1) > 0.97 > accuracy.chance
    assert next(iter(accuracy.importance)) == "prefetches results"
    noise = invented_lessons(8, time_of=lambda schedule: 1 + random.Random(repr(schedule)).random())
    twins = [replace(x, key=replace(x.key, workload=replace(x.key.workload, bias=True))) for x in noise]
    assert cross_validate(NO_PRIOR, [*noise, noise[0], *twins]).top(1) < 0.85


def test_workloads_of_the_prior_are_not_counted_as_held_out():
    survey = shipped_prior().surveys[0]
    accuracy = cross_validate(shipped_prior(), [Lesson.of(survey.key, survey.times())])
    assert len(accuracy.rankings) == 1 and accuracy.top(1) is None


def test_importance_finds_the_knobs_that_matter():
    times = invented_times(fixed_key("matmul:200x500x700"), 200)
    shares = knob_importance([each.knobs() for each in times], list(times.values()))
    assert set(sorted(shares, key=shares.get)[-2:]) == {"prefetch_out", "unroll"}
