"""Running exports from C programs, natively or under qemu."""

import platform
import subprocess

import numpy as np

from tilewright.compiler.lookup import Choice
from tilewright.compiler.offload import kernel_for
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs

HOST = platform.machine().replace("arm64", "aarch64")


def arm_with_sve(bits):
    """qemu's name for a processor with every feature, and with vectors of this width."""
    return f"max,sve-default-vector-length={bits // 8}"


def run_c(tool, folder, body, names, architecture=HOST, cpu=None):
    """Link a C program with some exports, and run it, under qemu if it is for another processor."""
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    (folder / "main.c").write_text(
        f"#include <stdio.h>\n#include <stdlib.h>\n{includes}int main(void) {{\n{body}\n}}\n"
    )
    compiler = tool("cc" if architecture == HOST else f"{architecture}-linux-gnu-gcc")
    emulator = [tool(f"qemu-{architecture}"), "-cpu", cpu] if cpu else []
    flags = ["-std=c99", "-Wall", "-Werror", "-pthread", *(["-static"] if cpu else [])]
    objects = [f"{name}.o" for name in names]
    subprocess.run([compiler, *flags, "main.c", *objects, "-lm", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([*emulator, "./main"], cwd=folder, check=True, capture_output=True, timeout=200).stdout


def call_from_c(folder, name, inputs, outputs):
    """C that calls an export on arrays with only their elements' alignment, and prints the results' bytes."""
    arrays = [*inputs, *outputs]
    lines = [f"void *x{at} = (char *)malloc({x.nbytes} + 8) + {x.itemsize};" for at, x in enumerate(arrays)]
    for at, x in enumerate(inputs):
        x.tofile(folder / f"{name}.{at}")
        lines.append(f'if (fread(x{at}, {x.nbytes}, 1, fopen("{name}.{at}", "rb")) != 1) return 1;')
    arguments = [f"x{at}" for at in range(len(arrays))]
    lines += [
        f"char *workspace = (char *)malloc({name.upper()}_WORKSPACE_BYTES + 4) + 4;",
        f"if (!{name}_supported() || {name}({', '.join(arguments)}, workspace)) return 2;",
        f"if ({name}({', '.join([*arguments[:-1], 'NULL'])}, workspace) == 0) return 3;",
        *(f"fwrite(x{at}, {x.nbytes}, 1, stdout);" for at, x in list(enumerate(arrays))[len(inputs) :]),
    ]
    return "{\n" + "\n".join(lines) + "\n}\n"


def check_exports(tool, folder, workloads, architecture=HOST, cpu=None):
    """Run the exports of these names on their sample inputs, and compare with the reference."""
    body = ""
    for name, workload in workloads.items():
        inputs, out = sample_inputs(workload), np.empty(workload.output.shape, workload.output.dtype.numpy)
        body += call_from_c(folder, name, [inputs[x.name] for x in workload.inputs if not x.constant], [out])
    printed = run_c(tool, folder, body, workloads, architecture, cpu)
    for workload in workloads.values():
        out = workload.output
        result, printed = np.frombuffer(printed[: out.nbytes], out.dtype.numpy), printed[out.nbytes :]
        assert agrees(result.reshape(out.shape), expectation(workload, sample_inputs(workload))).all(), str(workload)


def check_schedules(tool, folder, scheduled, cpu):
    """`scheduled` pairs keys, all for one architecture, with schedules."""
    workloads = {}
    for number, (key, schedule) in enumerate(scheduled):
        workload = workloads[f"kernel{number}"] = key.workload
        constants = {x.name: sample_inputs(workload)[x.name] for x in workload.inputs if x.constant}
        kernel_for(Choice(key, schedule, "default", folder), constants).export(folder / f"kernel{number}")
    check_exports(tool, folder, workloads, key.setting.target.architecture.name, cpu)
