"""Verifying kernels in a child process, where a crash, a hang or a fault on the GPU costs only that process."""

import json
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from tilewright.ir.errors import DeviceError
from tilewright.ir.sizes import typical
from tilewright.ir.workload import Workload
from tilewright.schedules.knobs import Knobs
from tilewright.targets.target import Target

from .registry import backend_for, device_for
from .verify import Verifier

Kernel: TypeAlias = tuple[Workload, Knobs, Target]

_PATIENCE = 120
"""The seconds that a child may take, besides those of its references."""
_REFERENCE_FLOPS = 2e8
_MARK = "verdict "


def faults_of(kernels: Sequence[Kernel]) -> list[str | None]:
    """Say what is wrong with each kernel, if anything."""
    faults: list[str | None] = []
    while rest := kernels[len(faults) :]:
        faults += _from_one_child(rest)
    return faults


def _from_one_child(kernels: Sequence[Kernel]) -> list[str | None]:
    """The verdicts up to the kernel that ends the child, if one does."""
    seconds = _PATIENCE + sum(workload.typical.flops for workload, _, _ in kernels) / _REFERENCE_FLOPS
    # -P keeps the user's own modules off the path, so a package that was found there is named again.
    start = f"import sys; sys.path += sys.argv[1:]; from {__name__} import serve; serve()"
    command = [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2])]
    try:
        child = subprocess.run(command, input=pickle.dumps(kernels), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        printed, ending = error.stdout or b"", "it did not finish"
    else:
        printed, last_words = child.stdout, child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ending = last_words or f"it ended its process with status {child.returncode}"
    lines = printed.decode(errors="replace").splitlines()
    verdicts = [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]
    return [*verdicts, ending][: len(kernels)]


def serve() -> None:
    for workload, schedule, target in pickle.load(sys.stdin.buffer):
        artifact = backend_for(target).compile(workload, schedule, target)
        sizes = {each.name: typical(each.size) for each in workload.symbols}
        try:
            fault = Verifier(workload.at(sizes) if sizes else workload, device_for(target)).check(artifact.at(sizes))
        except DeviceError as error:
            sys.exit(str(error))  # After a fault, nothing more runs in this process's context.
        print(f"\n{_MARK}{json.dumps(fault)}", flush=True)
