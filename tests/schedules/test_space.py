import itertools
import random
from dataclasses import replace

import pytest
from helpers import random_matmul, seeds, with_tiny_caches

import tilewright as tw
from tilewright.ir.spec import parse_spec
from tilewright.schedules.contraction.menu import ContractionMenu
from tilewright.schedules.contraction.schedule import Schedule
from tilewright.schedules.goal import Goal
from tilewright.schedules.space import Space
from tilewright.targets.catalog import TARGET_NAMES, parse_target
from tilewright.targets.target import Caches

ZEN3 = parse_target("x86_64-znver3")


def space(spec, target=ZEN3, threads=1):
    return Space(ContractionMenu(parse_spec(spec).lower(), target, threads))


@pytest.mark.parametrize("seed", range(6))
def test_every_point_is_legal_and_has_coordinates(seed):
    rng = random.Random(seed)
    for _ in range(25):
        target = parse_target(rng.choice(TARGET_NAMES))
        threads = rng.choice([1, 2, 3, 7, 64])
        points = space(str(random_matmul(rng)), rng.choice([target, with_tiny_caches(target)]), threads)
        sampled = [points.sample(rng) for _ in range(10)]
        for schedule in [*sampled, *points.starting_points(), *points.neighbours(sampled[0])[::3]]:
            assert points.plan(schedule).schedule.threads <= threads
            assert points.decode(points.encode(schedule)) == schedule


def test_walking_a_space_gives_each_point_once():
    points = space("matmul:5x9x7")
    walked = list(points)
    rng = random.Random(0)
    assert len(walked) == len(set(walked))
    assert {points.sample(rng) for _ in range(500)} <= set(walked)


def test_the_space_offers_every_kind_of_choice():
    rng = random.Random(0)
    spaces = [
        space(spec, threads=2) for spec in ("matmul:200x300x2048", "matmul:8x999x999:tb:batch=2", "matmul:30x20x9000")
    ]
    sampled = [each.sample(rng) for each in spaces for _ in range(300)]
    seen = {knob: {getattr(schedule, knob) for schedule in sampled} for knob in sampled[0].knobs()}
    assert [knob for knob, values in seen.items() if len(values) == 1] == ["instruction"]  # AVX2 has one for f32.
    assert seen["microkernel"] == {"outer-n", "outer-m", "pairs-n", "dot"}
    assert seen["pack_b"] == {"none", "block", "ahead", "once"}


def test_the_default_follows_the_caches():
    small, large = (replace(ZEN3, caches=Caches(32 << 10, l2 << 10, 32 << 20)) for l2 in (256, 2048))
    blocks = [space("matmul:4096x4096x4096:const", target).default for target in (small, large)]
    assert blocks[0].block_m < blocks[1].block_m
    assert all(b.block_m * b.block_k * 4 <= t.caches.l2 for b, t in zip(blocks, (small, large), strict=True))


def test_columns_that_each_call_packs_are_not_packed_again_for_every_few_rows():
    default = space("matmul:1024x1024x1024", ZEN3).default
    assert default.block_m >= 1024 and default.block_n * default.block_k * 4 <= ZEN3.caches.l2 // 2


def test_few_rows_read_no_more_aliased_lines_at_once_than_the_cache_has_ways_and_threads_split_the_sum():
    default = space("matmul:4x2048x2048", ZEN3, threads=2).default
    assert (default.block_k, default.pack_b, default.threads_k) == (8, "none", 2)


def test_defaults_suit_extreme_shapes():
    assert space("matmul:2048x1x512").default.microkernel == "dot"
    assert space("matmul:4x8x903168", threads=2).default.threads_k == 2
    assert space("matmul:8x8x8", threads=2).default.threads == 1
    assert space("matmul:128x768x768:const").default.pack_b == "once"


def test_a_huge_shape_has_a_space_at_once():
    assert len(list(itertools.islice(space("matmul:2000000x2000000x2000000", threads=192), 5))) == 5


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"tile_m": 30, "block_m": 30}, "registers"),
        ({"lanes": 16}, "width"),
        ({"tile_n": 12, "block_n": 12}, "whole vectors"),
        ({"block_k": 7}, "whole tiles"),
        ({"pack_b": "none"}, "must be packed"),
        ({"pack_b": "ahead"}, "side by side"),
        ({"threads_batch": 2}, "no work"),
        ({"tile_m": 0}, "positive"),
        ({"order": "x"}, "loop order"),
    ],
)
def test_an_illegal_schedule_names_the_rule(change, rule):
    legal = Schedule("outer-n", 8, 6, 16, 60, 16, 128, pack_b="block")
    points = space("matmul:200x200x200:tb")
    points.plan(legal)
    with pytest.raises(tw.Error, match=rule):
        points.plan(replace(legal, **change))


def test_knobs_that_a_stored_schedule_lacks_take_their_defaults():
    knobs = {"microkernel": "dot", "lanes": 4, "tile_m": 1, "tile_n": 1, "block_m": 1, "block_n": 1, "block_k": 4}
    assert Schedule.from_knobs(knobs).unroll == 1
    for bad in (knobs | {"lanes": "4"}, knobs | {"from_the_future": 1}, {"lanes": 4}):
        with pytest.raises(tw.Error):
            Schedule.from_knobs(bad)


@seeds(1)
def test_nothing_that_a_capped_space_gives_exceeds_its_cap(seed):
    rng = random.Random(seed + 1)
    for _ in range(12):
        whole = space(str(random_matmul(rng)), with_tiny_caches(ZEN3), rng.choice([1, 2, 6]))
        cap = rng.choice([0, 3000, 50_000])
        capped = whole.within(Goal("latency", cap))
        sampled = [capped.sample(rng) for _ in range(8)]
        others = [capped.default, capped.nearest(whole.sample(rng)), *itertools.islice(capped, 3)]
        for schedule in [*sampled, *others, *capped.neighbours(sampled[0])[::4]]:
            assert whole.plan(schedule).workspace_bytes <= cap
            assert capped.decode(capped.encode(schedule)) == schedule


def test_a_cap_keeps_as_much_of_a_schedule_as_fits():
    whole = space("matmul:512x2048x2048")
    needed = whole.plan(whole.default).workspace_bytes
    assert whole.within(Goal("latency", needed)).default == whole.default
    assert 0 < whole.plan(whole.within(Goal("latency", needed - 1)).default).workspace_bytes < needed
    assert whole.plan(whole.within(Goal("memory")).default).workspace_bytes == 0
    with pytest.raises(tw.Error, match="bytes of workspace"):
        whole.within(Goal("memory")).plan(whole.default)


def test_a_schedule_carries_over_to_another_shape_and_machine():
    rng, here = random.Random(0), space("matmul:100x300x500")
    for _ in range(30):
        foreign = space(str(random_matmul(rng)), parse_target(rng.choice(TARGET_NAMES)), 4).sample(rng)
        nearest = here.nearest(foreign)
        assert here.nearest(nearest) == nearest
        here.plan(nearest)
