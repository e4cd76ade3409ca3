import platform
import random
import subprocess

import numpy as np
import pytest
from helpers import cli, random_matmul, with_tiny_caches

import tilewright as tw
from tilewright.backends.cpu import CpuBackend
from tilewright.compiler.kernel import Kernel
from tilewright.compiler.lookup import Choice
from tilewright.ir.reference import reference, sample_inputs, tolerance
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.targets.host import resolve_target

HOST = platform.machine().replace("arm64", "aarch64")


def run_c(tool, folder, body, names, architecture=HOST, cpu=None):
    """Link a C program with some exports, and run it, under qemu if it is for another processor."""
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    (folder / "main.c").write_text(
        f"#include <stdio.h>\n#include <stdlib.h>\n{includes}int main(void) {{\n{body}\n}}\n"
    )
    compiler = tool("cc" if architecture == HOST else f"{architecture}-linux-gnu-gcc")
    emulator = [tool(f"qemu-{architecture}"), "-cpu", cpu] if cpu else []
    flags = ["-std=c99", "-Wall", "-Werror", "-pthread", *(["-static"] if cpu else [])]
    subprocess.run([compiler, *flags, "main.c", *(f"{name}.o" for name in names), "-o", "main"], cwd=folder, check=True)
    return subprocess.run([*emulator, "./main"], cwd=folder, check=True, capture_output=True, timeout=200).stdout


def call_from_c(folder, name, workload):
    """C that calls an export on arrays with only their elements' alignment, and prints the result's bytes."""
    element, inputs = "float" if workload.dtype.size == 4 else "double", sample_inputs(workload)
    passed = [operand for operand in workload.inputs if not operand.constant]
    lines = [f"{element} *{x.name} = ({element} *)malloc({x.nbytes} + 8) + 1;" for x in (*passed, workload.output)]
    for x in passed:
        inputs[x.name].tofile(folder / f"{name}.{x.name}")
        lines.append(f'if (fread({x.name}, {x.nbytes}, 1, fopen("{name}.{x.name}", "rb")) != 1) return 1;')
    arguments = ", ".join(x.name for x in passed)
    lines += [
        f"char *workspace = (char *)malloc({name.upper()}_WORKSPACE_BYTES + 4) + 4;",
        f"if (!{name}_supported() || {name}({arguments}, out, workspace)) return 2;",
        f"if ({name}({arguments}, NULL, workspace) == 0) return 3;",
        f"fwrite(out, {workload.output.nbytes}, 1, stdout);",
    ]
    return "{\n" + "\n".join(lines) + "\n}\n"


def check_results(printed, workloads):
    for workload in workloads:
        inputs, size = sample_inputs(workload), workload.output.nbytes
        result = np.frombuffer(printed[:size], workload.dtype.numpy).reshape(workload.output.shape)
        assert (np.abs(result - reference(workload, inputs)) <= tolerance(workload, inputs)).all(), workload
        printed = printed[size:]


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
    body = "".join(call_from_c(tmp_path, name, workload) for name, workload in workloads.items())
    check_results(run_c(tool, tmp_path, body, workloads), workloads.values())
    symbols = subprocess.run([tool("nm"), "-g", "--defined-only", tmp_path / "first.o"], capture_output=True, text=True)
    assert symbols.stdout.split()[2::3] == ["first", "first_supported"]


@pytest.mark.parametrize(("name", "cpu"), [("aarch64-neoverse-v1", "max"), ("x86_64-haswell", "Haswell")])
def test_random_schedules_for_cross_targets_run_under_emulation(tool, tmp_path, name, cpu):
    rng, target, workloads = random.Random(name), with_tiny_caches(resolve_target(name)), {}
    for index in range(14):
        workload = workloads[f"kernel{index}"] = random_matmul(rng)
        setting = Setting(target, rng.choice([1, 2, 3]))
        schedule = CpuBackend().space(workload, target, setting.threads).sample(rng)
        constants = {x.name: sample_inputs(workload)[x.name] for x in workload.inputs if x.constant}
        Kernel(Choice(Key(workload, setting), schedule, "default", tmp_path), constants).export(
            tmp_path / f"kernel{index}"
        )
    body = "".join(call_from_c(tmp_path, name, workload) for name, workload in workloads.items())
    check_results(run_c(tool, tmp_path, body, workloads, target.architecture.name, cpu), workloads.values())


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


@pytest.mark.parametrize("name", ["my-net", "1st", "int", "a.o", "x(){}", "main", "tilewright_kernel"])
def test_a_name_that_c_cannot_take_is_refused_before_anything_is_written(tmp_path, name):
    with pytest.raises(tw.Error, match="C function"):
        tw.compile("matmul:2x2x2").export(tmp_path / "out" / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("form", "file", "text"), [("asm", "k.s", "fmla"), ("llvm", "k.ll", "llvm.fmuladd.v4f32")])
def test_a_kernel_can_be_read_as_text(tmp_path, form, file, text):
    cli("compile", "matmul:64x64x64:const", "--target", "aarch64-neoverse-v1", "--emit", form, "-o", tmp_path / "k")
    assert text in (tmp_path / file).read_text()
