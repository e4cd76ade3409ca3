"""Verifying kernels in a child process, where a crash, a hang or a fault on the GPU costs only that process."""

import json
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from tilewright.ir.attention import Attention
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
_REFERENCE_FLOPS = 1e9
_MOST_TOKENS = 1024
_READY, _VERDICT = "ready to run", "verdict "


@dataclass(frozen=True)
class Verdict:
    fault: str | None
    """What went wrong, if anything did."""
    has_run: bool = True
    """If it has not, the fault lies with the check, as when there is no memory for it, and not with the kernel."""


def verdicts_on(kernels: Sequence[Kernel]) -> list[Verdict]:
    affordable = [(_affordable(workload), schedule, target) for workload, schedule, target in kernels]
    verdicts: list[Verdict] = []
    while rest := affordable[len(verdicts) :]:
        verdicts += _from_one_child(rest)
    return verdicts


def _affordable(workload: Workload) -> Workload:
    """The reference for attention grows with the square of the length, so a large one is checked on a part of it."""
    if not isinstance(workload, Attention) or workload.symbols:
        return workload
    batch, heads = min(workload.batch, 2), min(workload.heads, 2 * workload.group)
    sizes = batch, heads, min(workload.queries, _MOST_TOKENS), min(workload.keys, _MOST_TOKENS)
    mask = workload.mask and tuple(map(min, workload.mask, sizes))
    return replace(workload, batch=batch, heads=heads, queries=sizes[2], keys=sizes[3], mask=mask)


def _from_one_child(kernels: Sequence[Kernel]) -> list[Verdict]:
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
    verdicts = [Verdict(json.loads(line.removeprefix(_VERDICT))) for line in lines if line.startswith(_VERDICT)]
    return [*verdicts, Verdict(ending, has_run=lines.count(_READY) > len(verdicts))][: len(kernels)]


def serve() -> None:
    for workload, schedule, target in pickle.load(sys.stdin.buffer):
        sizes = {each.name: typical(each.size) for each in workload.symbols}
        artifact = backend_for(target).compile(workload, schedule, target).at(sizes)
        verifier = Verifier(workload.at(sizes) if sizes else workload, device := device_for(target))
        device.allocate(workload.typical.nbytes + artifact.workspace_bytes)  # It raises if the check would not fit.
        print(f"\n{_READY}", flush=True)
        try:
            fault = verifier.check(artifact)
        except DeviceError as error:
            sys.exit(str(error))  # After a fault, nothing more runs in this process's context.
        print(f"\n{_VERDICT}{json.dumps(fault)}", flush=True)
