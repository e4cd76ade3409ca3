"""Timing in alternation. A machine's speed drifts, so a time only counts beside one taken next to it."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from .results import CALM, Timing

SAMPLE_SECONDS = 1e-3
ANCHOR_SECONDS = 3e-4

LONG_CALL = 0.03
"""A call of more seconds than this is a sample by itself."""

ROUNDS = 8
TRIAL_SECONDS = 0.08
"""A trial ends after `ROUNDS` calm rounds, or after two rounds and this long."""
CLEAR_LOSS = 1.4
"""A candidate that takes this many times the best one's time is not timed any further."""

MIN_RACE_ROUNDS, MAX_RACE_ROUNDS = 9, 101


class Stopwatch:
    """Takes samples of about `seconds`, each a whole number of `period` calls."""

    def __init__(self, run: Callable[[int], float], seconds: float = SAMPLE_SECONDS, period: int = 1) -> None:
        self._run = run
        calls = 1
        while (elapsed := run(calls)) < seconds / 4:
            calls *= 4
        if elapsed < 4 * seconds:
            elapsed = run(calls)  # The first calls also paid for loading caches and waking threads.
        period = 1 if elapsed / calls > LONG_CALL else period
        self._calls = period * max(1, round(calls * seconds / elapsed / period))
        self._is_brief = elapsed / calls < 4 * seconds

    def sample(self) -> float:
        return self._run(self._calls) / self._calls

    def warm_up(self, always: bool = False) -> None:
        """Win the caches back from another kernel. A long call does that in its first moments."""
        if self._is_brief or always:
            self._run(max(1, self._calls // 4))


class Clock:
    """Times kernels against the anchor."""

    def __init__(self, anchor: Callable[[int], float], on_host: bool = True) -> None:
        self._on_host = on_host
        self._anchor = Stopwatch(anchor, ANCHOR_SECONDS)
        self._best_anchor = math.inf

    def trial(self, candidate: Stopwatch, best_ratio: float) -> Timing:
        start, cpu_start = time.perf_counter(), time.thread_time()
        samples: list[float] = []
        anchors, calm = [self._read_anchor()], 0
        while calm < ROUNDS and (len(samples) < 2 or time.perf_counter() - start < TRIAL_SECONDS):
            samples.append(candidate.sample())
            anchors.append(self._read_anchor())
            calm += max(anchors[-2:]) <= CALM * self._best_anchor
            is_sure = len(samples) > 1 or samples[0] > TRIAL_SECONDS / 4
            if is_sure and min(samples) / max(anchors) > CLEAR_LOSS * best_ratio:
                break
        preempted = 1 - (time.thread_time() - cpu_start) / (time.perf_counter() - start)
        return Timing(tuple(samples), tuple(anchors), max(0.0, preempted) if self._on_host else 0.0)

    def race(self, entrants: Sequence[Stopwatch], seconds: float) -> list[Timing]:
        """Time every entrant once a round, in an order that turns round, so that samples pair up."""
        samples: list[list[float]] = [[] for _ in entrants]
        anchors, deadline = [self._read_anchor()], time.perf_counter() + seconds
        for turn in range(MAX_RACE_ROUNDS):
            if turn >= MIN_RACE_ROUNDS and time.perf_counter() > deadline:
                break
            for index in turning_order(len(entrants), turn):
                entrants[index].warm_up()
                samples[index].append(entrants[index].sample())
            anchors.append(self._read_anchor())
        return [Timing(tuple(each), tuple(anchors)) for each in samples]

    def _read_anchor(self) -> float:
        self._anchor.warm_up()
        seconds = self._anchor.sample()
        # The best is forgotten slowly, in case the machine has settled at a lower speed.
        self._best_anchor = min(self._best_anchor * 1.0001, seconds)
        return seconds


def timed(call: Callable[[], object], idle: Callable[[], object] | None = None) -> Callable[[int], float]:
    """A Python function in the form that a stopwatch takes. It is not charged for what an `idle` call takes."""

    def seconds(function: Callable[[], object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return time.perf_counter() - start

    overhead = statistics.median(seconds(idle, 20) / 20 for _ in range(9)) if idle else 0.0

    def run(calls: int) -> float:
        elapsed = seconds(call, calls)
        return max(elapsed - calls * overhead, elapsed / 4)

    return run


def turning_order(count: int, turn: int) -> list[int]:
    """An order for one round. Over the rounds, everyone takes every place and follows both neighbours."""
    order = [(turn // 2 + index) % count for index in range(count)]
    return order[::-1] if turn % 2 else order
