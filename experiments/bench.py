"""Benchmarks: what a database's schedules achieve beside the installed peers."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..backends.registry import backend_for, space_for
from ..compiler.lookup import Choice
from ..database.records import key_columns
from ..ir.errors import Error
from ..ir.units import gflops
from ..measure.verdict import relative_time
from ..measure.worker import Lost, Worker
from ..schedules.key import Key
from .contest import FAIR_ENVIRONMENT, Outcome, contest

ROUNDS = 21
_OURS, _DEFAULT = "tuned", "default"


@dataclass(frozen=True)
class Comparison:
    """Times are medians over the rounds."""

    key: Key
    origin: str
    seconds: float
    default_seconds: float
    peers: Mapping[str, float]
    speedup: float | None
    """Over the peer against which it is least: the median over the rounds of its time over ours."""
    peak_gflops: float
    versions: Mapping[str, str]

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
        }


def compare(choices: Sequence[Choice], rounds: int = ROUNDS) -> Iterator[Comparison]:
    """Time each choice, in a child process whose libraries are set up for a fair contest."""
    worker = Worker(FAIR_ENVIRONMENT)
    try:
        for choice in choices:
            key, target = choice.key, choice.key.setting.target
            backend = backend_for(target)
            schedules = {
                _OURS: choice.schedule,
                _DEFAULT: space_for(key).default,
            }
            if schedules[_DEFAULT] == choice.schedule:
                del schedules[_DEFAULT]
            artifacts = {name: backend.compile(key.workload, schedule, target) for name, schedule in schedules.items()}
            worker.submit(120 + rounds * (5 + key.workload.flops / 1e8), contest, key, artifacts, rounds)
            outcome = worker.result()
            if isinstance(outcome, Lost):
                raise Error(f"cannot benchmark {key.workload}: {outcome.detail}")
            yield _summarise(choice, outcome)
    finally:
        worker.close()


def mean_speedup(comparisons: Sequence[Comparison]) -> float | None:
    speedups = [each.speedup for each in comparisons if each.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def peer_versions(comparisons: Sequence[Comparison]) -> dict[str, str]:
    return {name: version for each in comparisons for name, version in each.versions.items()}


def rivals(comparisons: Sequence[Comparison]) -> str:
    """What the speed-ups are over."""
    is_blas = peer_versions(comparisons).keys() <= {"OpenBLAS", "MKL", "BLIS"}
    return f"the fastest installed {'BLAS' if is_blas else 'peer'}"


def _summarise(choice: Choice, outcome: Outcome) -> Comparison:
    ours = outcome.samples[_OURS]
    seconds = statistics.median(ours)

    def paired(name: str) -> float:
        """Another contestant's time, at the speed that the machine had when ours took `seconds`."""
        return seconds * relative_time(outcome.samples.get(name, ours), ours)

    peers = {name: paired(name) for name in outcome.versions}
    speedup = min(peers.values()) / seconds if peers else None
    return Comparison(
        choice.key, choice.origin, seconds, paired(_DEFAULT), peers, speedup, outcome.peak_gflops, outcome.versions
    )
