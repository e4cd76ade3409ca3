import os

import pytest

import tilewright as tw
from tilewright.targets.catalog import TARGET_NAMES, X86_64, describe, parse_target
from tilewright.targets.host import host_target, read_caches
from tilewright.targets.limits import usable_cores, usable_memory
from tilewright.targets.lookup import resolve_target
from tilewright.targets.target import Caches


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("name", "unit", "bits", "registers"),
    [
        ("x86_64-generic", "SSE", 128, 16),
        ("x86_64-znver3", "AVX2", 256, 16),
        ("x86_64-icelake-server", "AVX-512", 512, 32),
        ("aarch64-neoverse-v1", "NEON", 128, 32),
    ],
)
def test_vectors_come_from_the_target(name, unit, bits, registers):
    target = parse_target(name)
    assert (target.unit.name, target.vector_bits, target.unit.registers) == (unit, bits, registers)


def test_names_are_canonical():
    assert [parse_target(name).name for name in TARGET_NAMES] == list(TARGET_NAMES)
    assert resolve_target(host_target().name) is host_target()


def test_a_virtual_machine_that_hides_features_is_another_target():
    target = describe(X86_64, "znver4", parse_target("x86_64-znver3").features)
    assert target.name.startswith("x86_64-znver4+no-avx512f")
    assert target.vector_bits == 256
    assert parse_target(target.name) == target


def test_an_unknown_processor_works_from_its_features():
    target = describe(X86_64, "not-yet-made", frozenset({"sse2", "avx", "avx2", "fma", "exotic"}))
    assert (target.name, target.unit.name) == ("x86_64-generic+avx+fma+avx2", "AVX2")


@pytest.mark.parametrize("name", ["x86_64-z80", "cuda-sm_9", "x86_64-v3+neon", "x86_64-v3+no-sse2"])
def test_an_unknown_target_is_refused(name):
    with pytest.raises(tw.Error, match="unknown"):
        resolve_target(name)


def test_missing_cache_levels_fall_back(tmp_path):
    for index, values in enumerate([("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "0K")]):
        write(tmp_path / f"index{index}", dict(zip(("level", "type", "size"), values, strict=True)))
    assert read_caches(tmp_path, Caches(1, 2, 3)) == Caches(48 * 1024, 2, 3)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "850000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            8,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            64,
        ),
    ],
)
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    write(tmp_path, files)
    assert usable_cores(tmp_path) == cores


def test_memory_follows_the_control_group(tmp_path):
    write(tmp_path, {"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/memory.max": "1048576"})
    assert usable_memory(tmp_path) == 1 << 20
