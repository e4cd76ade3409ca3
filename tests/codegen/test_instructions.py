import itertools
import random
import re

import numpy as np
import pytest
from from_c import arm_with_sve, check_schedules
from helpers import cli, with_tiny_caches

from tilewright.backends import verify
from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.registry import space_for
from tilewright.codegen.machine import emit_assembly
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.targets.catalog import TARGET_NAMES, parse_target
from tilewright.targets.host import host_target

BACKEND = CpuBackend()
UNSIGNED = "uint8:weights=int8"

# A target, a type, one of its instructions there, and what that must assemble to.
CASES = [
    ("x86_64-generic", "f32", "fma", r"mulps\s.*%xmm"),
    ("x86_64-generic", "f16", "widen", r"mulps\s.*%xmm"),
    ("x86_64-generic", "int8", "pmaddwd", r"pmaddwd\s.*%xmm"),
    ("x86_64-v2", "int8", "widen", r"pmulld\s.*%xmm"),
    ("x86_64-znver3", "f32", "fma", r"vfmadd\d+ps\s.*%ymm"),
    ("x86_64-znver3", "bf16", "fma", r"vfmadd\d+ps\s.*%ymm"),
    ("x86_64-znver3", "bf16", "widen", r"vfmadd\d+ps\s.*%ymm"),
    ("x86_64-znver3", "f16", "widen", r"vcvtph2ps\s.*%ymm"),
    ("x86_64-znver3", "int8", "pmaddwd", r"vpmaddwd\s.*%ymm"),
    ("x86_64-znver3", "int8", "pmaddwd.bytes", r"vpmaddwd\s.*%ymm"),
    ("x86_64-skylake-avx512", UNSIGNED, "pmaddwd.bytes", r"vpmaddwd\s.*%zmm"),
    ("x86_64-v2", "int8:short_sums=2", "pmaddubsw.2", r"pmaddubsw\s.*%xmm"),
    ("x86_64-znver3", f"{UNSIGNED}:short_sums=8", "pmaddubsw.4", r"vpmaddubsw\s.*%ymm"),
    ("x86_64-skylake-avx512", f"{UNSIGNED}:short_sums=8", "pmaddubsw.8", r"vpaddw\s.*%zmm"),
    ("x86_64-alderlake", "int8", "vnni", r"\{vex\}\s+vpdpbusd\s.*%ymm"),
    ("x86_64-skylake-avx512", "int8", "pmaddwd", r"vpmaddwd\s.*%zmm"),
    ("x86_64-sapphirerapids", "f32", "fma", r"vfmadd\d+ps\s.*%zmm"),
    ("x86_64-sapphirerapids", "bf16", "dpbf16", r"vdpbf16ps\s.*%zmm"),
    ("x86_64-sapphirerapids", "int8", "vnni", r"vpdpbusd\s.*%zmm"),
    ("x86_64-sapphirerapids", "bf16", "amx", r"tdpbf16ps\s.*%tmm"),
    ("x86_64-sapphirerapids", "int8", "amx", r"tdpbssd\s.*%tmm"),
    ("x86_64-sapphirerapids", UNSIGNED, "amx", r"tdpbusd\s.*%tmm"),
    ("aarch64-neoverse-n1", UNSIGNED, "sdot", r"\ssdot\s+v\d+\.4s"),
    ("aarch64-neoverse-v1", UNSIGNED, "sdot.lane", r"sudot\s+v\d+\.4s.*\.4b\[3\]"),
    ("aarch64-neoverse-v1", UNSIGNED, "smmla", r"usmmla\s+v\d+\.4s"),
    ("aarch64-generic", "int8", "widen", r"mla\s+v\d+\.4s"),
    ("aarch64-generic", "bf16", "widen", r"fmla\s+v\d+\.4s"),
    ("aarch64-neoverse-v1", "f32", "fma", r"fmla\s+v\d+\.4s"),
    ("aarch64-neoverse-v1", "f32", "fma.lane", r"fmla\s+v\d+\.4s.*\.s\[3\]"),
    ("aarch64-neoverse-v1", "f64", "fma.lane", r"fmla\s+v\d+\.2d.*\.d\[1\]"),
    ("aarch64-neoverse-v1", "int8", "sdot", r"sdot\s+v\d+\.4s"),
    ("aarch64-neoverse-v1", "int8", "sdot.lane", r"sdot\s+v\d+\.4s.*\.4b\[3\]"),
    ("aarch64-neoverse-v1", "int8", "smmla", r"smmla\s+v\d+\.4s"),
    ("aarch64-neoverse-v1", "bf16", "bfdot", r"bfdot\s+v\d+\.4s"),
    ("aarch64-neoverse-v1", "bf16", "bfmmla", r"bfmmla\s+v\d+\.4s"),
    ("aarch64-neoverse-v1", "f32", "sve.fma", r"ld1rw\s"),
    ("aarch64-neoverse-v2", "f64", "sve.fma", r"fmla\s+z\d+\.d"),
    ("aarch64-neoverse-v2+sve512", "int8", "sve.sdot", r"\ssdot\s+z\d+\.s"),
    ("aarch64-neoverse-v1", UNSIGNED, "sve.sdot", r"usdot\s+z\d+\.s"),
    ("aarch64-neoverse-v1", "int8", "sve.smmla", r"\ssmmla\s+z\d+\.s"),
    ("aarch64-neoverse-v2", UNSIGNED, "sve.smmla", r"usmmla\s+z\d+\.s"),
    ("aarch64-neoverse-v1", "bf16", "sve.bfdot", r"bfdot\s+z\d+\.s"),
    ("aarch64-neoverse-v2+sve512", "bf16", "sve.bfmmla", r"bfmmla\s+z\d+\.s"),
]
SHAPES = ["matmul:23x37x131:bias:relu", "matmul:14x70x200:tb:const", "conv2d:1x16x6x7:filters=19:kernel=3:pad=1:const"]


def scheduled(name, dtype, instruction):
    """Each shape, with a random schedule that uses the instruction."""
    rng, setting = random.Random(instruction), Setting(with_tiny_caches(parse_target(name)), 2)
    shapes = SHAPES[1:2] if ":" in dtype else SHAPES  # Its other cases cover the same instruction on the other shapes.
    for key in (Key(parse_spec(f"{shape}:{dtype}"), setting) for shape in shapes):
        space = space_for(key)
        if instruction != "amx" or key.workload.operator == "matmul":  # The image has too few channels for it.
            yield key, next(x for x in (space.sample(rng) for _ in range(200)) if x.instruction == instruction)


def assembly(spec, target, instruction=None):
    workload = parse_spec(spec)
    points = BACKEND.space(workload, target, 1).starting_points()
    schedule = next(each for each in points if not instruction or each.instruction == instruction)
    return emit_assembly([BACKEND.source(workload, schedule, target)], target)


def test_the_cases_cover_every_instruction():
    from tilewright.targets.instructions import INSTRUCTIONS

    assert {case[2] for case in CASES} == {instruction.name for instruction in INSTRUCTIONS}


@pytest.mark.parametrize(("name", "dtype", "instruction", "pattern"), CASES)
@pytest.mark.thorough
def test_an_instruction_assembles_and_runs_here_natively_or_by_its_portable_meaning(name, dtype, instruction, pattern):
    assert re.search(pattern, assembly(f"matmul:48x128x128:{dtype}:const", parse_target(name), instruction))
    for key, schedule in scheduled(name, dtype, instruction):
        target = key.setting.target
        artifact = BACKEND.compile(
            key.workload, schedule, target, None if host_target().can_run(target) else host_target()
        )
        assert verify.Verifier(key.workload, CpuDevice(host_target())).check(artifact) is None, (
            f"{key.workload} {schedule}"
        )


@pytest.mark.parametrize("case", [case[:3] for case in CASES if case[0].startswith("aarch64")], ids=str)
@pytest.mark.thorough
def test_an_arm_instruction_runs_as_arm_code(tool, tmp_path, case):
    """The test above has run every shape, so one shape is enough to check the instruction's own meaning."""
    check_schedules(tool, tmp_path, [next(scheduled(*case))], arm_with_sve(parse_target(case[0]).scalable_bits or 128))


@pytest.mark.parametrize("case", [case[:3] for case in CASES if case[1] == "int8"], ids=str)
def test_int8_is_exact_at_its_extremes(monkeypatch, case):
    (key, schedule), *_ = scheduled(*case)
    target = key.setting.target
    artifact = BACKEND.compile(key.workload, schedule, target, None if host_target().can_run(target) else host_target())
    for a, b in itertools.product((-128, 127), repeat=2):
        inputs = {
            "a": np.full((23, 131), a, np.int8),
            "b": np.full((131, 37), b, np.int8),
            "bias": np.full(37, 2**24, "i"),
        }
        monkeypatch.setattr(verify, "sample_inputs", lambda _, inputs=inputs: inputs)
        assert verify.Verifier(key.workload, CpuDevice(host_target())).check(artifact) is None


@pytest.mark.parametrize("spec", ["matmul:240x960x960", "conv2d:1x128x28x28:filters=128:kernel=3:pad=1:nhwc:const"])
@pytest.mark.parametrize(
    ("name", "dtype", "pattern"),
    [
        ("x86_64-generic", "f32", r"mulps\s.*%xmm"),
        ("x86_64-znver3", "f32", r"vfmadd\d+ps\s.*%ymm"),
        ("x86_64-znver3", "int8", r"vpmaddwd\s.*%ymm"),
        ("x86_64-sapphirerapids", "f32", r"vfmadd\d+ps\s.*%zmm"),
        ("x86_64-znver4", "bf16", r"vdpbf16ps\s.*%zmm"),
        ("x86_64-icelake-server", "int8", r"vpdpbusd\s.*%zmm"),
        ("aarch64-neoverse-n1", "int8", r"sdot\s"),
        ("aarch64-neoverse-v2", "f32", r"fmla\s+v\d+\.4s.*\["),
        ("aarch64-neoverse-v2", "bf16", r"bfmmla\s+v"),
        ("aarch64-neoverse-v2", "int8", r"smmla\s+v"),
        ("aarch64-neoverse-v1", "f32", r"fmla\s+z"),
        ("aarch64-neoverse-v1", "bf16", r"bfmmla\s+z"),
        ("aarch64-neoverse-v1", "int8", r"smmla\s+z"),
    ],
)
def test_the_default_inner_loop_uses_the_intended_instruction_and_spills_nothing(spec, name, dtype, pattern):
    text = assembly(f"{spec}:{dtype}", parse_target(name))
    loops = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t\S+\t\1\n", text, re.MULTILINE)]
    inner = max(loops, key=lambda body: len(re.findall(pattern, body)))
    assert len(re.findall(pattern, inner)) >= 32
    # A window's rows each have an address, and on x86 one or two of those may wait on the stack.
    spill = r"%rsp|\[sp" if spec.startswith("matmul") else r"mm\d+.*%rsp|%rsp.*mm\d+|[qz]\d+.*\[sp"
    assert not re.search(spill, inner)


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_every_target_assembles_every_type_from_this_host(name):
    for spec in ("matmul:4x8x8:bf16", "matmul:4x8x8:int8", "softmax:2x20:f16"):
        assert "tilewright_kernel:" in assembly(spec, parse_target(name))


def test_apple_silicon_gets_a_mach_o_object(tmp_path):
    cli("compile", "matmul:8x8x8:int8", "--target", "aarch64-apple-m2", "-o", tmp_path / "k")
    code = (tmp_path / "k.o").read_bytes()
    assert code.startswith(bytes.fromhex("cffaedfe")) and b"hw.optional.arm.FEAT_I8MM" in code
