"""Estimate with llvm-mca whether the inner loops for ARM and AMX are bound by their multiply units.

Each loop is simulated whole, and again with its multiplications alone. The ratio of the two is the share of the time
in which the multiply units are as busy as they can be. Every load is taken to hit the first-level cache.
"""

import re
import subprocess
from typing import Annotated

import typer

from tilewright.backends.cpu import CpuBackend
from tilewright.codegen.machine import emit_assembly
from tilewright.ir.spec import parse_spec
from tilewright.targets.catalog import parse_target
from tilewright.targets.target import CpuTarget

PRODUCT = "matmul:240x960x960:const"
CASES = {
    "aarch64-neoverse-n1": ("f32", "int8"),
    "aarch64-neoverse-v1": ("f32", "bf16", "int8"),
    "aarch64-neoverse-v1+no-sve": ("f32", "bf16", "int8"),
    "aarch64-neoverse-v2": ("f32", "bf16", "int8"),
    "x86_64-sapphirerapids": ("bf16", "int8"),
}
ITERATIONS = 200
_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t\S+\t\1\n", re.MULTILINE)


def inner_loop(target: CpuTarget, dtype: str) -> tuple[str, list[str], list[str]]:
    """The default schedule's instruction, the lines of its inner loop, and those among them that multiply."""
    backend, workload = CpuBackend(), parse_spec(f"{PRODUCT}:{dtype}")
    schedule = backend.space(workload, target, 1).default
    multiplies = re.compile(r"\ttdp|(mla|dot)\tz" if schedule.is_scalable else r"\ttdp|(mla|dot)\tv")
    text = emit_assembly([backend.source(workload, schedule, target)], target)
    lines = max((body for _, body in _LOOP.findall(text)), key=lambda body: len(multiplies.findall(body))).splitlines()
    return schedule.knobs()["instruction"], lines, list(filter(multiplies.search, lines))


def cycles(mca: str, target: CpuTarget, lines: list[str]) -> float:
    command = [mca, f"-mtriple={target.triple}", f"-mcpu={target.cpu}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def main(mca: Annotated[str, typer.Option(help="The program. Use that of LLVM 22.")] = "llvm-mca-22") -> None:
    print("| Target | Type | Instruction | Cycles of the loop | Of its multiplications | Share |\n" + "|---" * 6 + "|")
    for name, dtypes in CASES.items():
        for dtype in dtypes:
            instruction, lines, multiplies = inner_loop(target := parse_target(name), dtype)
            whole, least = cycles(mca, target, lines), cycles(mca, target, multiplies)
            print(f"| `{name}` | {dtype} | `{instruction}` | {whole:.0f} | {least:.0f} | {least / whole:.0%} |")


if __name__ == "__main__":
    typer.run(main)
