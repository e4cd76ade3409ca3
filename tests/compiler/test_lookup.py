import pytest
from helpers import TUNED, cli_json, python, sql

import tilewright as tw

SPEC = TUNED[0]


def test_the_code_compiled_in_a_new_process_is_the_code_that_was_measured(tuned_db):
    ((measured, schedule),) = sql(tuned_db, "SELECT code_hash, schedule FROM winners WHERE workload = ?", SPEC)
    assert sql(tuned_db, "SELECT code_hash FROM log WHERE workload = ? AND schedule = ?", SPEC, schedule) == [
        (measured,)
    ]
    script = f"import tilewright as tw; print(tw.compile({SPEC!r}, db={str(tuned_db)!r}, threads=1).code_hash)"
    assert python(script).strip() == measured


def test_a_hit_is_explained(tuned_db):
    kernel = tw.compile(SPEC, db=tuned_db, threads=1, strict=True)
    assert (kernel.origin, kernel.schedule) == ("tuned", tw.Database(tuned_db).best(SPEC).schedule[0])
    assert "hit" in kernel.explain() and "miss" not in kernel.explain() and "stale" not in kernel.explain()


@pytest.mark.parametrize(
    ("spec", "options", "origin", "reason"),
    [
        ("matmul:24x40x330", {"threads": 1}, "default", "it is not in"),
        ("matmul:24x40x33", {"threads": 1}, "borrowed", "it is not in .*sizes: 24x40x33 here, 24x40x32 there"),
        (f"{SPEC}:tb", {"threads": 1}, "borrowed", "it is not in .*tb: yes here, no there"),
        (SPEC, {"threads": 3}, "default", "only for .* threads=1"),
        (SPEC, {"threads": 1, "target": "aarch64-cortex-a72"}, "default", "only for"),
        (SPEC, {"threads": 1, "cache": "cold"}, "borrowed", "cache=hot"),
        (f"{SPEC}:bias:gelu", {"threads": 1}, "borrowed", "it is not in"),
    ],
)
def test_a_miss_is_explained_and_strict_refuses_it(tuned_db, spec, options, origin, reason):
    kernel = tw.compile(spec, db=tuned_db, **options)
    assert kernel.origin == origin
    assert "miss" in kernel.explain()
    with pytest.raises(tw.Error, match=f"{reason}.*tilewright tune {spec}"):
        tw.compile(spec, db=tuned_db, strict=True, **options)


def test_compiling_creates_no_database(tmp_path):
    assert "no database" in tw.compile(SPEC, db=tmp_path / "none.db").explain()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("edit", ["json_set(schedule, '$.lanes', 3)", "'[1]'", "'__import__(\"os\")'"])
def test_a_stored_schedule_that_is_not_legal_is_never_compiled(tuned_db, edit):
    sql(tuned_db, f"UPDATE promotions SET schedule = {edit}")
    kernel = tw.compile(SPEC, db=tuned_db, threads=1)
    assert kernel.origin == "default"
    assert "cannot be used" in kernel.explain()


def test_recorded_misses_are_a_source_to_tune(tuned_db, tmp_path):
    for spec in ("matmul:3x4x5", SPEC, "matmul:3x4x5"):
        tw.compile(spec, db=tuned_db, threads=1, record_misses=tmp_path / "misses.txt")
    assert [(row["workload"], row["count"]) for row in cli_json("tasks", tmp_path / "misses.txt")] == [
        ("matmul:3x4x5", 2)
    ]


def test_tuning_recorded_misses_turns_them_into_hits(tmp_path):
    misses = tmp_path / "misses.txt"
    misses.write_text("matmul:2x2x2")
    for threads in (1, 3):
        tw.compile("matmul:3x4x5", threads=threads, record_misses=misses)
    assert len(tw.tune(misses, trials=1, quiet=True)) == 3
    assert [tw.compile("matmul:3x4x5", threads=threads).origin for threads in (1, 3)] == ["tuned"] * 2
