import random
from dataclasses import replace

import pytest
from helpers import fixed_key, random_matmul, seeds

from tilewright.backends.registry import space_for
from tilewright.compiler.lookup import look_up
from tilewright.compiler.misses import refuse_miss
from tilewright.compiler.nearness import gap_between
from tilewright.database.store import Store
from tilewright.ir.errors import MissError
from tilewright.ir.routines import Gemm
from tilewright.measure.measurement import prediction
from tilewright.schedules.key import Key

CONV = "conv2d:1x32x14x14:filters=64:kernel=3x3:pad=1"
PRODUCT = "matmul:96x256x512"


@pytest.fixture
def store():
    with Store.in_memory() as store:
        yield store


def win(store, key, schedule=None, ratio=1.0):
    key = fixed_key(key) if isinstance(key, str) else key
    record = prediction(key, schedule or space_for(key).default, 0, [])
    store.add("promotions", [record | {"ratio": ratio, "seconds": ratio}])


def default_of(spec, **changes):
    return replace(space_for(fixed_key(spec)).default, **changes)


@pytest.mark.parametrize(
    ("stored", "wanted", "differences"),
    [
        (
            f"{CONV}:bias",
            f"{CONV}:nhwc:const:bias:relu",
            "const: yes here, no there; epilogue: bias:relu here, bias there; layout: nhwc here, nchw there",
        ),
        (f"{CONV}:layout=nchw8c", CONV, "layout: nchw here, nchw8c there"),
        (f"{PRODUCT}:ta", f"{PRODUCT}:tb", "ta: no here, yes there; tb: yes here, no there"),
        (f"{PRODUCT}:epilogue=tanh(sum)", PRODUCT, "epilogue: none here, tanh(sum) there"),
        (f"{PRODUCT}:const", f"{PRODUCT}:const:format=64xf32", "weight format: 64xf32 here, none there"),
        (PRODUCT, f"{PRODUCT}:fast", "fast: yes here, no there"),
        ("attention:1x2x32x16", "attention:1x2x32x16:bshd", "bshd: yes here, no there"),
    ],
)
def test_a_near_winner_is_borrowed_with_its_differences_and_strict_refuses_it(store, stored, wanted, differences):
    win(store, stored)
    choice = look_up(store, fixed_key(wanted))
    assert choice.origin == "borrowed" and f"{stored} ({differences})" in choice.explanation
    with pytest.raises(MissError) as refusal:
        refuse_miss(choice)
    assert differences in str(refusal.value)


@pytest.mark.parametrize("other", [":f64", ":batch=3", "0", ":fast", ":blas"])
def test_other_arithmetic_is_never_borrowed(store, other):
    win(store, PRODUCT + other)
    choice = look_up(store, fixed_key(PRODUCT))
    assert choice.origin == "default" and "nearest" not in choice.explanation


def test_a_near_winner_for_other_threads_is_named_but_not_used(store):
    win(store, fixed_key(f"{PRODUCT}:bias", threads=4))
    choice = look_up(store, fixed_key(PRODUCT))
    assert choice.origin == "default" and "bias there; threads: 1 here, 4 there" in choice.explanation


def test_each_nearer_record_takes_the_place_of_the_last(store):
    wanted = f"{PRODUCT}:const:bias"
    for options, ratio in [
        (":ta", 1),
        (":tb", 1),
        (":bias", 1),
        (":const:bias", None),
        (":const:relu", 1),
        (":const", 1),
    ]:
        win(store, PRODUCT + options, ratio=ratio)
        assert look_up(store, fixed_key(wanted)).record["workload"] == PRODUCT + options
    win(store, wanted, ratio=9.0)
    assert look_up(store, fixed_key(wanted)).origin == "tuned"


def test_constant_weights_keep_the_winners_sizes_and_are_packed_once(store):
    spec = "matmul:120x250x512"  # Its default has the same blocks with and without constant weights.
    winner = default_of(spec, unroll=2, block_k=128)
    win(store, spec, winner)
    choice = look_up(store, fixed_key(f"{spec}:const"))
    assert (choice.schedule.unroll, choice.schedule.block_k, choice.schedule.pack_b) == (2, 128, "once")
    assert winner.pack_b != "once" and "pack_b" in choice.explanation


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [(CONV, f"{CONV}:nhwc"), ("matmul:1x512x512", "matmul:1x512x512:tb"), (f"{PRODUCT}:const", PRODUCT)],
)
def test_what_was_tuned_for_another_way_of_reading_memory_is_left_behind(store, stored, wanted):
    space, rng = space_for(fixed_key(stored)), random.Random(0)
    samples = (space.sample(rng) for _ in range(100))
    win(store, stored, next(each for each in samples if each.pack_b != space.default.pack_b or each.order != "mkn"))
    choice = look_up(store, fixed_key(wanted))
    assert choice.schedule == default_of(wanted) and "gives the default schedule" in choice.explanation


@seeds(30)
def test_any_winner_gives_a_legal_schedule_for_any_near_workload(store, seed):
    rng = random.Random(seed)
    if seed % 2:
        stored = random_matmul(rng)
        wanted = replace(stored, ta=rng.random() < 0.3, tb=rng.random() < 0.5, blas=rng.random() < 0.2)
    else:
        stored = fixed_key(f"conv2d:1x16x9x9:filters=16:kernel=3x3:groups={rng.choice([1, 16])}").workload
        stored, wanted = (replace(stored, layout=rng.choice(["nchw", "nhwc", "nchw8c"])) for _ in range(2))
    wanted = replace(wanted, const=rng.random() < 0.7, residual=True).allowing(rng.random() < 0.3, False)
    setting = fixed_key(PRODUCT, threads=rng.choice([1, 4])).setting
    win(store, Key(stored, setting), space_for(Key(stored, setting)).sample(rng))
    choice = look_up(store, Key(wanted, setting))
    assert choice.origin == "borrowed"
    assert space_for(choice.key).read(choice.schedule.knobs()) == choice.schedule


def test_a_models_kernel_with_a_shared_format_hits_on_a_winner_that_packs_its_own_weights(store):
    win(store, f"{PRODUCT}:const")
    key = fixed_key(f"{PRODUCT}:const:format=64xf32")
    choice = look_up(store, key, model="digest")
    assert (choice.origin, choice.key) == ("tuned", fixed_key(f"{PRODUCT}:const"))
    assert look_up(store, key).origin == "borrowed"
    win(store, key)
    assert look_up(store, key, model="digest").key == key


def test_a_look_up_takes_no_more_steps_in_a_large_database(store):
    def steps():
        counted = []
        store._connection.set_progress_handler(lambda: counted.append(1), 1)
        assert look_up(store, fixed_key(f"{PRODUCT}:const")).origin == "borrowed"
        return len(counted)

    win(store, PRODUCT)
    (record,), counts = store.select("SELECT * FROM winners"), []
    for numbers in (range(10, 310), range(310, 3000)):
        store._connection.set_progress_handler(None, 1)
        store.add("promotions", (record | {"id": str(n), "workload": f"{PRODUCT}{n}"} for n in numbers))
        counts.append(steps())
    assert counts[1] < counts[0] + 50


def test_a_routine_with_other_strides_keeps_the_loops_and_a_transposed_one_does_not():
    wanted = Gemm(m=8, n=9, k=10, tb=True, leading=(20, 20, 20))
    assert gap_between(wanted.bare, wanted).keeps_the_loops
    assert not gap_between(replace(wanted, tb=False), wanted).keeps_the_loops


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        ("matmul:128x256x512:const", "matmul:127x256x512:const:bias"),
        ("matmul:128x256x512:const:format=16xf32", "matmul:400x256x512:const"),
        ("conv2d:2x32x14x14:filters=64:kernel=3x3:pad=1", "conv2d:2x32x15x15:filters=64:kernel=3x3:pad=1"),
        ("loops:128x40:x=f32[40,128]:out=x[j,i]", "loops:99x40:x=f32[40,99]:out=x[j,i]"),
        ("loops:s0x40:s0=1..512:x=f32[40,s0]:out=x[j,i]", "loops:99x40:x=f32[40,99]:out=x[j,i]"),
        ("attention:1x2x128x16", "attention:1x2x127x16"),
        ("matmul:1..512x256x512:const", "matmul:1..x256x512:const"),
        ("softmax:128x64", "softmax:1..512x64"),
    ],
)
def test_other_sizes_are_borrowed_from(store, stored, wanted):
    win(store, stored)
    choice = look_up(store, fixed_key(wanted))
    assert choice.origin == "borrowed" and f"{fixed_key(stored).workload} (sizes: " in choice.explanation
    space_for(choice.key).plan(choice.schedule)


def test_the_nearest_size_lends_its_schedule(store):
    for rows, unroll in ((64, 1), (128, 2), (256, 8)):
        win(store, f"matmul:{rows}x256x512:const", default_of(f"matmul:{rows}x256x512:const", unroll=unroll))
    unrolls = [look_up(store, fixed_key(f"matmul:{rows}x256x512:const")).schedule.unroll for rows in (70, 127, 300)]
    assert unrolls == [1, 2, 8]
    assert look_up(store, fixed_key("matmul:8x256x512:const")).origin == "default"
    cover = look_up(store, fixed_key("matmul:1..100x256x512:const")).schedule
    assert cover.pieces[-1].schedule.unroll == 1 and cover.pieces[0].up_to == 1


def test_a_tuned_range_lends_the_piece_that_serves_the_size(store):
    key = fixed_key("matmul:1..512x256x512:const")
    default = space_for(key).default
    many = default.pieces[-1]
    few = replace(many, up_to=40, schedule=replace(many.schedule, unroll=1))
    win(store, key, replace(default, pieces=(few, many)))
    unrolls = [look_up(store, fixed_key(f"matmul:{rows}x256x512:const")).schedule.unroll for rows in (40, 41)]
    assert unrolls == [1, many.schedule.unroll]


def test_only_a_target_with_the_same_registers_is_borrowed_from(store):
    win(store, PRODUCT, default_of(PRODUCT, unroll=2))
    related = look_up(store, fixed_key(PRODUCT, target="x86_64-haswell"))
    assert related.schedule.unroll == 2 and "target: x86_64-haswell here, x86_64-znver3 there" in related.explanation
    assert look_up(store, fixed_key(PRODUCT, target="x86_64-znver4")).origin == "default"


@pytest.mark.parametrize("stored_size", [28, 30])
def test_a_winner_without_fast_does_not_displace_winograds_algorithm(store, stored_size):
    spec = "conv2d:1x128x{0}x{0}:filters=128:kernel=3:pad=1:nhwc:const"
    win(store, spec.format(stored_size))
    choice = look_up(store, fixed_key(spec.format(28) + ":fast"))
    assert choice.is_miss and "winograd" in choice.schedule.algorithm
    assert "fast: yes here, no there" in choice.explanation
