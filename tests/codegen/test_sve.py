"""SVE under qemu, at each width, and what a kernel does on vectors of another width."""

import re

import pytest
from from_c import arm_with_sve, check_schedules

import tilewright as tw
from tilewright.backends.cpu import CpuBackend
from tilewright.backends.registry import space_for
from tilewright.codegen.machine import emit_assembly
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.targets.catalog import AARCH64, describe, parse_target

V1 = "aarch64-neoverse-v1"


def with_sve(spec, target):
    key = Key(parse_spec(spec), Setting(parse_target(target), 1))
    return key, next(each for each in space_for(key).starting_points() if each.is_scalable)


def copies_that_ran(tool, folder, monkeypatch, scheduled, cpu):
    monkeypatch.setenv("QEMU_LOG", "in_asm")
    monkeypatch.setenv("QEMU_LOG_FILENAME", str(folder / "ran"))
    check_schedules(tool, folder, scheduled, cpu)
    return set(re.findall(r"IN: \w*?(with|without)_sve", (folder / "ran").read_text()))


@pytest.mark.parametrize("bits", [128, 256, 512])
@pytest.mark.thorough
def test_each_type_is_right_at_each_width(tool, tmp_path, monkeypatch, bits):
    specs = "matmul:11x55x43:bias:relu", "matmul:9x39x70:int8:const", "matmul:7x43x37:bf16:tb"
    scheduled = [with_sve(spec, f"{V1}+sve{bits}") for spec in specs]
    assert copies_that_ran(tool, tmp_path, monkeypatch, scheduled, arm_with_sve(bits)) == {"with"}


@pytest.mark.parametrize("cpu", [arm_with_sve(128), arm_with_sve(512), "max,sve=off"])
@pytest.mark.thorough
def test_code_for_one_width_checks_it_and_is_right_without_it(tool, tmp_path, monkeypatch, cpu):
    scheduled = [with_sve(spec, V1) for spec in ("matmul:11x55x43:bias", "matmul:9x39x70:int8:const")]
    assert copies_that_ran(tool, tmp_path, monkeypatch, scheduled, cpu) == {"without"}


def test_edges_are_predicated():
    key, schedule = with_sve("matmul:16x31x64", V1)
    text = emit_assembly([CpuBackend().source(key.workload, schedule, key.setting.target)], key.setting.target)
    assert re.search(r"ld1w\s.*p[1-7]/z", text) and re.search(r"st1w\s.*p[1-7],", text)


def test_it_is_the_default_on_v1_and_a_choice_elsewhere():
    names = V1, f"{V1}+no-sve", "aarch64-neoverse-v2", "aarch64-neoverse-n1", "aarch64-apple-m4"
    keys = [Key(parse_spec("matmul:128x768x768:const"), Setting(parse_target(name), 1)) for name in names]
    assert [space_for(key).default.is_scalable for key in keys] == [True, False, False, False, False]
    offered = ["sve.fma" in space_for(key).menu.knobs["instruction"]({}) for key in keys]
    assert offered == [True, False, True, False, False]
    (older,) = CpuBackend().fallbacks(keys[0].workload, space_for(keys[0]).default, keys[0].setting.target)
    assert older == space_for(keys[1]).default == space_for(keys[0]).read(older.knobs())


def test_a_machine_with_sve_keeps_the_name_under_which_it_was_tuned():
    features = frozenset({"neon", "dotprod", "i8mm", "bf16", "sve"})
    assert describe(AARCH64, "neoverse-v1", features).name == parse_target(f"{V1}+sve256").name == V1
    assert parse_target(f"{V1}+SVE512+no-bf16").name == f"{V1}+no-bf16+sve512"
    with pytest.raises(tw.Error, match="sve128, sve256, sve512"):
        parse_target(f"{V1}+sve384")
