import ctypes
import itertools
import random
import re
import subprocess

import numpy as np
import pytest
from from_c import check_exports, check_schedules, run_c
from helpers import cli, random_matmul, with_tiny_caches

import tilewright as tw
from tilewright.backends.registry import space_for
from tilewright.compiler.c_names import function_name
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.targets.lookup import resolve_target


def test_two_threaded_exports_from_the_command_line_link_into_one_program(tool, tmp_path):
    workloads = {
        "first": parse_spec("matmul:100x200x300:const:bias:gelu"),
        "second": parse_spec("matmul:90x310x200:f64:ta"),
    }
    constants = []
    for name in ("b", "bias"):
        np.save(tmp_path / f"{name}.npy", sample_inputs(workloads["first"])[name])
        constants += ["--constant", f"{name}={tmp_path / name}.npy"]
    cli("compile", workloads["first"], "-o", tmp_path / "first", "--threads", 2, *constants)
    cli("compile", workloads["second"], "-o", tmp_path / "second", "--threads", 3)
    check_exports(tool, tmp_path, workloads)
    symbols = subprocess.run([tool("nm"), "-g", "--defined-only", tmp_path / "first.o"], capture_output=True, text=True)
    assert symbols.stdout.split()[2::3] == ["first", "first_supported"]


@pytest.mark.parametrize(("name", "cpu"), [("aarch64-neoverse-v1", "max"), ("x86_64-haswell", "Haswell")])
@pytest.mark.thorough
def test_random_schedules_for_cross_targets_run_under_emulation(tool, tmp_path, name, cpu):
    rng, target = random.Random(name), with_tiny_caches(resolve_target(name))
    keys = [Key(random_matmul(rng), Setting(target, rng.choice([1, 2, 3]))) for _ in range(14)]
    check_schedules(tool, tmp_path, [(key, space_for(key).sample(rng)) for key in keys], cpu)


@pytest.mark.parametrize(
    ("architecture", "cpu", "supported"),
    [
        ("x86_64", "Nehalem", {"v2": 1, "v3": 0, "v4": 0}),
        ("x86_64", "Haswell", {"v2": 1, "v3": 1, "v4": 0}),
        ("aarch64", "cortex-a72", {"generic": 1, "neoverse-n1": 0, "neoverse-v1": 0}),
        ("aarch64", "cortex-a76", {"generic": 1, "neoverse-n1": 1, "neoverse-v1": 0}),
    ],
)
def test_supported_tells_the_truth_on_older_processors(tool, tmp_path, architecture, cpu, supported):
    names = [f"for_{index}" for index in range(len(supported))]
    for name, processor in zip(names, supported, strict=True):
        tw.compile("matmul:8x8x8", target=f"{architecture}-{processor}").export(tmp_path / name)
    body = "".join(f'printf("%d ", {name}_supported());' for name in names)
    assert list(map(int, run_c(tool, tmp_path, body, names, architecture, cpu).split())) == list(supported.values())


@pytest.mark.parametrize("name", ["my-net", "1st", "int", "a.o", "x(){}", "main", "tilewright_kernel", "tanh"])
def test_a_name_that_c_cannot_take_is_refused_before_anything_is_written(tmp_path, name):
    with pytest.raises(tw.Error, match="C function"):
        tw.compile("matmul:2x2x2").export(tmp_path / "out" / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("form", "file", "text"), [("asm", "k.s", "fmla"), ("llvm", "k.ll", "llvm.fma.nxv4f32")])
def test_a_kernel_can_be_read_as_text(tmp_path, form, file, text):
    cli("compile", "matmul:64x64x64:const", "--target", "aarch64-neoverse-v1", "--emit", form, "-o", tmp_path / "k")
    assert text in (tmp_path / file).read_text()


def test_an_input_with_a_name_that_c_reserves_still_exports(tool, tmp_path):
    workload = parse_spec("loops:5:float=f32[5]:workspace=int8[5]:out=f16(float[i]*f32(workspace[i]))")
    tw.compile(str(workload)).export(tmp_path / "odd")
    check_exports(tool, tmp_path, {"odd": workload})


def test_no_name_of_the_c_libraries_or_their_headers_can_be_taken(tool, tmp_path):
    taken = ["isfinite", "assert", "errno", "NULL", "uint8_t", "INT32_MAX", "size_t", "atexit", "_start", "pthread"]
    for library in ("libc.so.6", "libm.so.6"):
        path = subprocess.check_output([tool("cc"), f"-print-file-name={library}"], text=True).strip()
        listing = subprocess.check_output([tool("nm"), "-D", "--defined-only", path], text=True)
        taken += re.findall(r" [TWi] (\w+)@@", listing)
    assert {"tanh", "tanhf", "expl", "malloc", "printf", "qsort"} <= set(taken)
    for name in taken:
        with pytest.raises(tw.Error, match="C function"):
            function_name(tmp_path / name)
    for name in ("matmul", "matmul_t", "gelu", "softmax", "layer1", "tanh_layer", "model", "kernel", "_net", "Tanh"):
        assert function_name(tmp_path / name) == name


def test_a_call_whose_results_overlap_any_array_is_refused_and_writes_nothing(tool, tmp_path):
    """Each array in turn slides across each other one, from just touching its start to just touching its end."""
    x = np.ones((2, 3), np.float32)
    exports = {
        "kernel": (tw.compile("matmul:2x3x4:residual"), [8, 12, 6], [6]),
        "model": (tw.compile(lambda a, b: (a + b, (a * b).sum(0)), inputs=(x, x)), [6, 6], [6, 3]),
    }
    for name, (compiled, inputs, outputs) in exports.items():
        compiled.export(tmp_path / name, shared=True)
        function = ctypes.CDLL(tmp_path / f"{name}.so")[name]
        lengths = [*inputs, *outputs, -(-compiled.workspace_bytes // 4)]
        spacing = 4 * max(lengths)
        for fixed, moved in itertools.permutations(range(len(lengths)), 2):
            for shift in range(-lengths[moved], lengths[fixed] + 1):
                memory = np.ones(spacing * (len(lengths) + 1), np.float32)
                starts = [spacing * (place + 1) for place in range(len(lengths))]
                starts[moved] = starts[fixed] + shift
                status = function(*(ctypes.c_void_p(memory[start:].ctypes.data) for start in starts))
                shares_a_byte = max(shift, 0) < min(shift + lengths[moved], lengths[fixed])
                if shares_a_byte and max(fixed, moved) >= len(inputs):
                    assert status == -2 and (memory == 1).all()
                else:
                    assert status == 0
                    assert (memory[starts[len(inputs)] :][:6] == (5 if name == "kernel" else 2)).all()
