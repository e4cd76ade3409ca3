"""Benchmarks: what a database's schedules achieve beside the installed peers."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tilewright.backends.registry import backend_for, space_for
from tilewright.compiler.lookup import Choice
from tilewright.database.records import key_columns
from tilewright.ir.errors import Error
from tilewright.ir.graph import Graph
from tilewright.ir.sizes import typical
from tilewright.ir.units import gflops
from tilewright.measure.verdict import relative_time
from tilewright.measure.worker import Lost, Worker
from tilewright.schedules.key import Key
from tilewright.targets.target import CpuTarget

from .contest import DEFAULT, OURS, Outcome, contest, fair_environment
from .device_contest import device_contest
from .intervals import Speedup, geometric_mean, least_speedup, median_speedup
from .model_contest import ModelEntry, WholeModel, model_contest

ROUNDS = 21
LIBRARY = "library call"
"""The origin of a result that calls a BLAS. It is not all our own code, so no mean counts it."""


@dataclass(frozen=True)
class Comparison:
    """One workload beside its peers. Times are medians over the rounds."""

    key: Key
    origin: str
    seconds: float
    default_seconds: float
    peers: Mapping[str, float]
    speedup: float | None
    """The median over the rounds of the fastest peer's time over ours."""
    peak_gflops: float | None
    """It is only measured on a CPU."""
    versions: Mapping[str, str]
    speedup_interval: tuple[float, float] | None = None
    disturbance: str | None = None
    """What else used the cores while it was timed, if that was enough to matter."""
    notes: Sequence[str] = ()
    distances: Mapping[str, float] = field(default_factory=dict)

    @property
    def bounded_speedup(self) -> Speedup | None:
        return Speedup(self.speedup, *self.speedup_interval) if self.speedup and self.speedup_interval else None

    @property
    def warnings(self) -> list[str]:
        """Why its figures may mislead."""
        busy = f"the machine is busy, so these figures cannot be trusted: {self.disturbance}"
        reasons = [*self.notes, busy] if self.disturbance else self.notes
        return [f"warning: {self.key.workload}: {reason}" for reason in reasons]

    def gflops(self, seconds: float) -> float:
        return gflops(self.key.workload.flops, seconds)

    def row(self) -> dict[str, Any]:
        return {
            **key_columns(self.key),
            "origin": self.origin,
            "seconds": self.seconds,
            "default_seconds": self.default_seconds,
            "peers": dict(self.peers),
            "speedup": self.speedup,
            "gflops": self.gflops(self.seconds),
            "peak_gflops": self.peak_gflops,
            "versions": dict(self.versions),
            "speedup_interval": list(self.speedup_interval) if self.speedup_interval else None,
            "busy": self.disturbance is not None,
            "distance": self.distances.get(OURS),
            "peer_distances": {name: self.distances[name] for name in self.peers if name in self.distances},
        }


def compare(choices: Sequence[Choice], rounds: int = ROUNDS) -> Iterator[Comparison]:
    """Time each choice, in a child process whose libraries are set up for a fair contest."""
    worker = Worker(fair_environment())
    try:
        for choice in choices:
            key, target = choice.key, choice.key.setting.target
            backend = backend_for(target)
            schedules = {OURS: choice.schedule, DEFAULT: space_for(key).default}
            if schedules[DEFAULT] == choice.schedule:
                del schedules[DEFAULT]
            artifacts = {name: backend.compile(key.workload, schedule, target) for name, schedule in schedules.items()}
            job = contest if isinstance(target, CpuTarget) else device_contest
            worker.submit(120 + _patience(key.workload.flops, rounds), job, key, artifacts, rounds)
            outcome = worker.result()
            if isinstance(outcome, Lost):
                raise Error(f"cannot benchmark {key.workload}: {outcome.detail}")
            yield _summarise(key, LIBRARY if choice.calls_library else choice.origin, outcome)
    finally:
        worker.close()


def compare_model(entry: ModelEntry, graph: Graph, rounds: int) -> Comparison:
    """Time a whole model. The comparison takes its origin from the kernel with the most work."""
    path, choices, setting = entry.path, entry.choices, entry.setting
    if not isinstance(setting.target, CpuTarget):
        raise Error(
            f"a whole model is only compared on a CPU; for its time on {setting.target}, use `tilewright profile`"
        )
    if graph.symbols:
        raise Error(f"{path} is compared at one size; give each of its sizes one value")
    flops = sum(typical(node.sized(node.workload.flops) * graph.runs(node)) for node in graph.steps if node.workload)
    heaviest = choices[max(choices, key=lambda workload: typical(workload.flops))]
    with closing(Worker(fair_environment())) as worker:
        worker.submit(600 + _patience(flops, rounds), model_contest, entry, rounds)
        outcome = worker.result()
    if isinstance(outcome, Lost):
        raise Error(f"cannot benchmark {path}: {outcome.detail}")
    origin = LIBRARY if any(each.calls_library for each in choices.values()) else heaviest.origin
    return _summarise(Key(WholeModel(path, flops), heaviest.key.setting), origin, outcome)


def mean_speedup(comparisons: Sequence[Comparison]) -> Speedup | None:
    speedups = [each.bounded_speedup for each in comparisons if each.bounded_speedup and each.origin != LIBRARY]
    return geometric_mean(speedups) if speedups else None


def peer_versions(comparisons: Sequence[Comparison]) -> dict[str, str]:
    return {name: version for each in comparisons for name, version in each.versions.items()}


def name_of_peers(comparisons: Sequence[Comparison]) -> str:
    """What the speed-ups are over."""
    is_blas = peer_versions(comparisons).keys() <= {"OpenBLAS", "MKL", "BLIS", "AOCL", "cuBLAS"}
    return f"the fastest installed {'BLAS' if is_blas else 'peer'}"


def _patience(flops: int, rounds: int) -> float:
    """The seconds after which the rounds count as hung. A whole round may be as slow as 0.1 GFLOP/s."""
    return rounds * (5 + flops / 1e8)


def _summarise(key: Key, origin: str, outcome: Outcome) -> Comparison:
    ours = outcome.samples[OURS]
    seconds = statistics.median(ours)

    def paired(name: str) -> float:
        """Another contestant's time, at the speed that the machine had when ours took `seconds`."""
        return seconds * relative_time(outcome.samples.get(name, ours), ours)

    peers = {name: paired(name) for name in outcome.versions}
    over_each = [median_speedup(outcome.samples[name], ours) for name in peers]
    speedup = least_speedup(over_each) if peers else None
    return Comparison(
        key=key,
        origin=origin,
        seconds=seconds,
        default_seconds=paired(DEFAULT),
        peers=peers,
        speedup=speedup.value if speedup else None,
        speedup_interval=(speedup.low, speedup.high) if speedup else None,
        peak_gflops=outcome.peak_gflops,
        versions=outcome.versions,
        disturbance=outcome.disturbance,
        notes=outcome.notes,
        distances=outcome.distances,
    )
