"""One workload's side-by-side timing: our kernels, every peer and the arithmetic peak, in one process.

Each contestant is checked against the reference first. All get the same number of threads, and take turns in rounds.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilewright.backends.cpu import CpuDevice
from tilewright.backends.protocols import Artifact, Timer
from tilewright.backends.verify import Verifier
from tilewright.backends.verify_routines import RoutineVerifier, verifier_for
from tilewright.codegen.probes import generate_peak, peak_flops
from tilewright.ir.dtypes import F32, DType
from tilewright.ir.errors import Error
from tilewright.ir.matmul import Matmul
from tilewright.ir.operand import Role
from tilewright.ir.routines import Routine
from tilewright.ir.workload import Workload
from tilewright.measure.rig import Rig
from tilewright.measure.timing import Stopwatch, turning_order
from tilewright.schedules.key import Key
from tilewright.targets.host import host_target

from .disturbance import disturbance, read_counters
from .peers.blas import blas_contestants
from .peers.contestant import Contestant
from .peers.dnnl import loading_environment
from .peers.frameworks import ONNX_RUNTIME, TORCH, framework_contestants
from .peers.onednn_peer import onednn_contestants
from .peers.routines import routine_contestants

OURS, DEFAULT, PEAK = "tuned", "default", "peak"
SAMPLE_SECONDS = 4e-3

# Thread pools keep spinning after a call, some for 0.2 s, and would steal a core from the next contestant.
# These settings shorten that to a few milliseconds, which still spans the gaps within a library's own loop.
BRIEF_SPINNING = {"KMP_BLOCKTIME": "3", "OPENBLAS_THREAD_TIMEOUT": "23", "GOMP_SPINCOUNT": "100000"}


@dataclass(frozen=True)
class Outcome:
    samples: Mapping[str, list[float]]
    """The seconds of one call in each round, for each of our kernels and for each peer's fastest way."""
    peak_gflops: float | None
    versions: Mapping[str, str]
    disturbance: str | None = None
    """What else used the cores during the rounds, if that was enough to matter."""
    notes: Sequence[str] = ()
    """Which peers were left out, and why."""
    distances: Mapping[str, float] = field(default_factory=dict)
    """For a model at a lower precision, how far each contestant's results lie from the exact ones."""


def fair_environment() -> dict[str, str]:
    """The variables that a process needs from its start to hold a contest."""
    return {
        **BRIEF_SPINNING,
        **loading_environment(),
        # MKL and AMD's BLAS each bring a copy of one OpenMP runtime, which aborts when it finds another. Each library
        # is bound to its own copy, and only one runs at a time.
        "KMP_DUPLICATE_LIB_OK": "TRUE",
        # PyTorch allocates each result. Memory that went back to the system in between would cost it page faults.
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
        "ORT_DISABLE_TELEMETRY": "1",
    }


def contest(key: Key, ours: Mapping[str, Artifact], rounds: int) -> Outcome:
    device = CpuDevice(host_target())
    rig, notes = Rig(key, device), list[str]()
    peers = list(peers_of(key, rig, notes.append))
    runs = [(peer.name, peer.run) for peer in peers]
    runs += our_contestants(ours, verifier_for(key.workload, device), rig)
    versions = {peer.name: peer.version for peer in peers}
    outcome = run_rounds(runs, versions, peak_type(key.workload), key.setting.threads, rounds)
    return replace(outcome, notes=list(dict.fromkeys(notes)))


def peak_type(workload: Workload) -> DType:
    """The type whose FMA peak a workload is shown beside."""
    result = workload.output.dtype
    return result if result.kind == "float" else F32


def our_contestants(
    ours: Mapping[str, Artifact], verifier: Verifier | RoutineVerifier, rig: Rig
) -> Iterator[tuple[str, Timer]]:
    for name, artifact in ours.items():
        if fault := verifier.check(artifact):
            raise Error(f"the {name} kernel is wrong: {fault}")
        yield name, verifier.device.timer(verifier.device.load(artifact), rig.arguments(artifact, offsets=(0,)))


def run_rounds(
    contestants: Sequence[tuple[str, Callable[[int], float]]],
    versions: Mapping[str, str],
    dtype: DType,
    threads: int,
    rounds: int,
) -> Outcome:
    """Time the contestants on the host, beside its arithmetic peak, and watch for other work on its cores."""
    device = CpuDevice(host_target())
    probe = device.probe(generate_peak(device.target, dtype, threads), threads)
    before = read_counters()
    samples = take_turns([*contestants, (PEAK, probe)], threads, rounds)
    disturbed_by = disturbance(before, read_counters(), threads)
    peak = peak_flops(device.target, dtype, threads) / min(samples.pop(PEAK)) / 1e9
    return Outcome(samples, peak, versions, disturbed_by)


def take_turns(runs: Sequence[tuple[str, Timer]], threads: int, rounds: int) -> dict[str, list[float]]:
    """Each contestant's time in each round. Of several with one name, the fastest counts."""

    def stopwatch(run: Callable[[int], float]) -> Stopwatch:
        _wait_until_quiet(threads)
        run(2)  # A library's first calls start its threads and allocate its buffers.
        return Stopwatch(run, SAMPLE_SECONDS)

    watches = [stopwatch(run) for _, run in runs]
    samples: list[list[float]] = [[] for _ in runs]
    for turn in range(rounds):
        for index in turning_order(len(runs), turn):
            _wait_until_quiet(threads)
            watches[index].warm_up(always=threads > 1)
            samples[index].append(watches[index].sample())

    fastest: dict[str, list[float]] = {}
    for (name, _), times in zip(runs, samples, strict=True):
        fastest[name] = min(fastest.get(name, times), times, key=statistics.median)
    return fastest


def peers_of(key: Key, rig: Rig, note: Callable[[str], None]) -> Iterator[Contestant]:
    workload, threads = key.workload, key.setting.threads
    frameworks = [TORCH, ONNX_RUNTIME]
    if isinstance(workload, Matmul) and workload.dtype.kind == "float" and not workload.weight_dtype:
        yield from blas_contestants(workload, threads, rig)
        # PyTorch would only call one of those. ONNX Runtime packs constant weights once, as we do.
        frameworks = [ONNX_RUNTIME] if workload.const else []
    if isinstance(workload, Routine):
        yield from routine_contestants(workload, threads, rig)
    if any(operand.role is Role.FILL for operand in workload.inputs):  # No peer pads with a given value.
        return
    yield from onednn_contestants(workload, threads, rig, note)
    yield from framework_contestants(key, frameworks, note)


def _wait_until_quiet(threads: int) -> None:
    """Wait until no other thread of this process is using a core."""
    if threads == 1:
        return
    deadline, own = time.perf_counter() + 0.5, str(threading.get_native_id())
    tasks = Path("/proc/self/task")
    if not tasks.exists():
        time.sleep(0.01)
        return
    # This polls rather than sleeps, so that the core stays at its working frequency.
    while time.perf_counter() < deadline:
        with contextlib.suppress(OSError):  # A thread may end while the list is read.
            states = [
                (task / "stat").read_text().rpartition(")")[2].split()[0]
                for task in tasks.iterdir()
                if task.name != own
            ]
            if "R" not in states:
                return
