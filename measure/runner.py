"""The local runner: it compiles on every core at once, then times with nothing else running."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from types import TracebackType
from typing import Any, Self

from tilewright.backends.protocols import Artifact
from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error
from tilewright.ir.loops import Loops
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.targets.limits import require_memory, usable_cores

from . import jobs
from .results import Failure, Timing
from .rig import cold_bytes
from .timing import MIN_RACE_ROUNDS
from .worker import Lost, Worker

MAX_WORKERS = 8
JOBS_PER_WORKER = 400
"""A worker is replaced after this many jobs, since LLVM never gives all its memory back."""
ATTEMPTS = 3
"""How often a job is begun if its worker keeps being killed from outside."""

COMPILE_SECONDS = 60.0
RUN_SECONDS = 5.0
"""A candidate's deadline is this, plus several calls at a speed far below that of any working kernel."""


class OutOfTimeError(Exception):
    """The runner's deadline passed. The jobs in progress were abandoned, and count for nothing."""


def check_memory(key: Key) -> None:
    """Measuring holds the operands several times over: as given, packed, fenced, and in float64."""
    workload = key.workload
    values = max(
        sum(operand.size for operand in workload.operands), workload.nest.points if isinstance(workload, Loops) else 0
    )
    require_memory(
        4 * workload.nbytes + 16 * values + 32 * workload.output.size + cold_bytes(key), f"measuring {workload}"
    )


class Runner:
    def __init__(self, deadline: float = math.inf) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self.deadline = deadline
        self._workers: dict[int, Worker] = {}
        self._prepared: tuple[Worker, Key, str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for worker in self._workers.values():
            worker.close()

    def compile(self, key: Key, schedules: Sequence[Knobs]) -> list[Artifact | Failure]:
        results: dict[int, Artifact | Failure] = {}
        waiting, attempts = deque(range(len(schedules))), Counter[int]()
        busy: dict[int, int] = {}
        while waiting or busy:
            for slot in range(min(usable_cores(), MAX_WORKERS)):
                if waiting and slot not in busy:
                    busy[slot] = index = waiting.popleft()
                    self._worker(slot).submit(COMPILE_SECONDS, jobs.compile_candidate, _lean(key), schedules[index])
            slot = self._first_to_finish(list(busy))
            index, result = busy.pop(slot), self._workers[slot].result()
            if _was_killed(result):
                attempts[index] += 1
                _limit_attempts(attempts[index], result)
                waiting.append(index)
            elif isinstance(result, Lost):
                results[index] = Failure("timeout" if result.cause == "timeout" else "compile-error", result.detail)
            else:
                results[index] = result
        return [results[index] for index in range(len(schedules))]

    def measure(self, key: Key, artifact: Artifact, best_ratio: float = math.inf) -> Timing | Failure:
        """Verify a candidate and time it. One far slower than `best_ratio` is timed only briefly."""
        result: Timing | Failure = self._run(key, _run_seconds(key), jobs.try_candidate, artifact, best_ratio)
        return result

    def race(
        self, key: Key, artifacts: Sequence[Artifact], seconds: float, afresh: bool = True
    ) -> list[Timing | Failure]:
        """Verify kernels again and time them side by side. `afresh`, that is in a new process with new buffers."""
        if afresh:
            self._discard_timer()
        failures = [self._run(key, _run_seconds(key), jobs.verify, artifact) for artifact in artifacts]

        def together(entrants: Sequence[Artifact], duration: float) -> Any:
            limit = duration + _run_seconds(key) * len(entrants) * MIN_RACE_ROUNDS / 3
            return self._run(key, limit, jobs.race, entrants, duration)

        for _ in range(ATTEMPTS):
            sound = {index: artifact for index, artifact in enumerate(artifacts) if not failures[index]}
            outcome: Any = together(list(sound.values()), seconds) if sound else []
            if not isinstance(outcome, Failure):
                timings = iter(outcome)
                return [failure or next(timings) for failure in failures]
            # Only an entrant that also fails on its own is to blame.
            for index, artifact in sound.items():
                alone = together([artifact], 0)
                failures[index] = alone if isinstance(alone, Failure) else None
        raise Error(f"cannot time the finalists of {key.workload} side by side: {outcome.detail}")

    def race_schedules(
        self, key: Key, schedules: Sequence[Knobs], seconds: float, compiled: Mapping[Knobs, Artifact]
    ) -> list[tuple[Artifact | None, Timing | Failure]]:
        """Compile those that are not `compiled` yet, and race all that compile."""
        missing = [schedule for schedule in schedules if schedule not in compiled]
        known = {**compiled, **dict(zip(missing, self.compile(key, missing), strict=True))}
        built = [known[schedule] for schedule in schedules]
        outcomes = iter(self.race(key, [each for each in built if isinstance(each, Artifact)], seconds))
        return [(each, next(outcomes)) if isinstance(each, Artifact) else (None, each) for each in built]

    def _run(self, key: Key, seconds: float, job: Callable[..., Any], *arguments: Any) -> Any:
        """Run a job in the worker that times, which is made ready for `key` first."""
        attempts = 0
        while True:
            worker = self._worker(0)
            result: Any = None if self._prepared == (worker, key, _examples_digest(key)) else self._prepare(worker, key)
            if result is None:
                worker.submit(seconds, job, _lean(key), *arguments)
                self._first_to_finish([0])
                result = worker.result()
            if not _was_killed(result):
                break
            attempts += 1
            _limit_attempts(attempts, result)
        if isinstance(result, Lost):
            result = Failure("timeout" if result.cause == "timeout" else "crash", result.detail)
        if isinstance(result, Failure):
            self._discard_timer()  # A faulty kernel may have written anywhere in it.
        return result

    def _prepare(self, worker: Worker, key: Key) -> Lost | None:
        worker.submit(COMPILE_SECONDS + _run_seconds(key), jobs.prepare, key)
        self._first_to_finish([0])
        lost: Lost | None = worker.result()
        if lost and not _was_killed(lost):
            raise Error(f"cannot set up the measurement of {key.workload}: {lost.detail}")
        self._prepared = worker, key, _examples_digest(key)
        return lost

    def _discard_timer(self) -> None:
        if 0 in self._workers:
            self._workers.pop(0).close()

    def _worker(self, slot: int) -> Worker:
        worker = self._workers.get(slot)
        if worker is None or not worker.is_alive or worker.jobs >= JOBS_PER_WORKER:
            if worker:
                worker.close()
            worker = self._workers[slot] = Worker()
        return worker

    def _first_to_finish(self, slots: Sequence[int]) -> int:
        """The slot of a worker whose job has ended or is overdue."""
        soonest = min(slots, key=lambda slot: self._workers[slot].deadline)
        until = min(self._workers[soonest].deadline, self.deadline)
        ready = wait([self._workers[slot].connection for slot in slots], max(0.0, until - time.monotonic()))
        if not ready and until == self.deadline:
            raise OutOfTimeError
        return next((slot for slot in slots if self._workers[slot].connection in ready), soonest)


def _lean(key: Key) -> Key:
    """A kernel's examples may be large, so they are only sent with the job that prepares the buffers."""
    return Key(key.workload.without_examples(), key.setting) if isinstance(key.workload, Custom) else key


def _examples_digest(key: Key) -> str:
    return key.workload.examples_digest if isinstance(key.workload, Custom) else ""


def _run_seconds(key: Key) -> float:
    return RUN_SECONDS + key.workload.flops / 2e8 + (key.workload.nbytes + cold_bytes(key)) / 2e7


def _was_killed(result: object) -> bool:
    return isinstance(result, Lost) and result.cause == "killed"


def _limit_attempts(attempts: int, lost: Lost) -> None:
    if attempts >= ATTEMPTS:
        raise Error(f"worker processes keep being ended from outside ({lost.detail}); is memory running out?")
