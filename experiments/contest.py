"""One workload's side-by-side timing: our kernels, every peer and the arithmetic peak, in one process.

All get the same number of threads, and take turns in rounds of turning order. Each is checked against the
reference first. A BLAS also gets our buffers, and is called from our native loop.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.backends.cpu import CpuDevice
from tilewright.backends.protocols import Artifact, Timer
from tilewright.backends.verify import Verifier
from tilewright.codegen.probes import generate_peak, peak_flops
from tilewright.ir.dtypes import F32, F64, DType
from tilewright.ir.errors import Error
from tilewright.ir.matmul import Matmul
from tilewright.ir.reference import agrees, expectation, sample_inputs
from tilewright.measure.rig import Rig
from tilewright.measure.timing import Stopwatch, turning_order
from tilewright.runtime.buffers import address_of, aligned_copy
from tilewright.runtime.timer import NativeTimer
from tilewright.schedules.key import Key
from tilewright.targets.host import host_target

from .peers.blas import peer_kernels
from .peers.frameworks import Contestant, framework_contestants

OURS, DEFAULT, PEAK = "tuned", "default", "peak"
SAMPLE_SECONDS = 4e-3

# Thread pools keep spinning after a call, some for 0.2 s, and would steal a core from the next contestant.
# These settings shorten that to a few milliseconds, which still spans the gaps within a library's own loop.
BRIEF_SPINNING = {"KMP_BLOCKTIME": "3", "OPENBLAS_THREAD_TIMEOUT": "23", "GOMP_SPINCOUNT": "100000"}
# PyTorch allocates each result. Memory that went back to the system in between would cost it page faults.
FAIR_ENVIRONMENT = BRIEF_SPINNING | dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(1 << 30))


@dataclass(frozen=True)
class Outcome:
    samples: Mapping[str, list[float]]
    """Seconds a call in each round, for each of our kernels and each library's faster routine."""
    peak_gflops: float | None
    versions: Mapping[str, str]


def contest(key: Key, ours: Mapping[str, Artifact], rounds: int) -> Outcome:
    workload, threads = key.workload, key.setting.threads
    device = CpuDevice(host_target())
    rig = Rig(key, device)
    is_blas = isinstance(workload, Matmul) and workload.dtype.kind == "float"
    peers = list(_blas_contestants(key, rig) if is_blas else framework_contestants(key))
    if is_blas and workload.inputs[1].constant:
        peers += framework_contestants(key, only=".ort_peer")  # It packs its weights once, as we do.
    runs, dtype = [(peer.name, peer.run) for peer in peers], F64 if workload.output.dtype == F64 else F32
    runs += our_contestants(ours, Verifier(workload, device), rig)
    return run_rounds(runs, {peer.name: peer.version for peer in peers}, dtype, threads, rounds)


def our_contestants(ours: Mapping[str, Artifact], verifier: Verifier, rig: Rig) -> Iterator[tuple[str, Timer]]:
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
    """On the host, beside its arithmetic peak."""
    device = CpuDevice(host_target())
    probe = device.probe(generate_peak(device.target, dtype, threads), threads)
    samples = take_turns([*contestants, (PEAK, probe)], threads, rounds)
    peak = peak_flops(device.target, dtype, threads) / min(samples.pop(PEAK)) / 1e9
    return Outcome(samples, peak, versions)


def take_turns(runs: Sequence[tuple[str, Timer]], threads: int, rounds: int) -> dict[str, list[float]]:
    """Of contestants with one name, the fastest counts."""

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


def _blas_contestants(key: Key, rig: Rig) -> Iterator[Contestant]:
    workload = key.workload
    assert isinstance(workload, Matmul)
    inputs = {name: aligned_copy(array) for name, array in sample_inputs(workload).items()}
    expected = expectation(workload, inputs)
    out = aligned_copy(expected.value.astype(workload.dtype.numpy))
    for name, version, kernel in peer_kernels(workload, key.setting.threads):
        out[...] = np.nan
        NativeTimer(kernel, [[address_of(array) for array in (*inputs.values(), out, out)]])(1)
        if not agrees(out, expected).all():
            raise Error(f"{name} {version} gives a wrong result")
        yield Contestant(name, version, NativeTimer(kernel, rig.arguments(None, offsets=(0,))))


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
