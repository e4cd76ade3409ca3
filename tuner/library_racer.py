"""The process in which kernels race one library. `library_race` starts it, and reads a line for each result."""

import ctypes
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from tilewright.backends.protocols import Artifact
from tilewright.blas.binding import PREFER
from tilewright.blas.counts import COUNTS_VARIABLE
from tilewright.blas.launch import preloadable
from tilewright.blas.libraries import interposable, serving_library
from tilewright.blas.races import MARGIN, Conditions, compile_kernel, exact_row, fingerprint_of, stored_races, wins
from tilewright.blas.replay import Replay
from tilewright.blas.table import counters_of
from tilewright.compiler.lookup import look_up
from tilewright.database.records import goal_columns, to_json
from tilewright.database.store import Store
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import Error
from tilewright.ir.routines import Routine
from tilewright.measure.measurement import Measurement, this_machine
from tilewright.measure.timing import LONG_CALL, Stopwatch, turning_order
from tilewright.measure.verdict import relative_time
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.tuner.library_race import MAX_ROUNDS, MIN_ROUNDS, RACE_SECONDS, Entrant

SAMPLE_SECONDS = 7e-4
_SAMPLES_IN_A_ROUND = 3
_OVERTIME = 5
_RACES_IN_A_LIBRARY = 8


@dataclass(frozen=True)
class _Heat:
    entrant: Entrant
    workload: Routine
    conditions: Conditions
    schedule: Knobs
    kernel: Artifact


class _Racer:
    def __init__(self, library: Path, store: Store, deadline: float) -> None:
        self._name, self._store, self._deadline = library.name, store, deadline
        self._library, self._fingerprint = _load(library), fingerprint_of(library)
        self._has_met_all = False

    def run(self, entrants: Sequence[Entrant]) -> Iterator[str]:
        """However late it is, the heaviest call is raced."""
        heats, raced = self._heats(entrants), 0
        while batch := list(islice(heats, min(raced + 1, _RACES_IN_A_LIBRARY))):
            yield from self._run_batch(batch)
            raced += len(batch)
            if time.monotonic() > self._deadline:
                if next(heats, None) and not self._has_met_all:
                    yield f"warning: there was no time to race every call against {self._name}; tune again to go on"
                return

    def _heats(self, entrants: Sequence[Entrant]) -> Iterator[_Heat]:
        """First those whose present schedules have never raced. The others race again, since the latest holds."""
        races = stored_races(self._store, interposable(entrants[0].key.setting.target))
        raced = {(x.workload, x.setting.threads, x.conditions): x.record["code_hash"] for x in races}
        repeats = []
        for entrant in entrants:
            key, call = entrant.key, entrant.call
            assert call.workload
            conditions = Conditions(self._fingerprint, call.beta, call.scattered)
            schedule = look_up(self._store, key).schedule
            heat = _Heat(entrant, call.workload, conditions, schedule, compile_kernel(key, schedule))
            if raced.get((call.workload, key.setting.threads, conditions)) == heat.kernel.code_hash:
                repeats.append(heat)
            else:
                yield heat
        self._has_met_all = True
        yield from repeats

    def _run_batch(self, heats: Sequence[_Heat]) -> Iterator[str]:
        setting = heats[0].entrant.key.setting
        rows = [replace(exact_row(x.workload, setting.threads, x.conditions), kernel=x.kernel) for x in heats]
        code = serving_library([interposable(setting.target)], rows)
        with preloadable(code) as preload:
            counters = counters_of(rows)
            counts = preload.shared_file(counters.nbytes)
            os.environ[COUNTS_VARIABLE] = str(counts)
            interposer = ctypes.CDLL(str(preload.library))
            interposer[PREFER](ctypes.c_void_p(self._library._handle))

            def served() -> int:
                return int(counters.statistics(counts.read_bytes())["served"])

            for heat in heats:
                try:
                    yield self._race(heat, interposer, served)
                except Error as error:
                    yield f"warning: {heat.workload} was not raced: {error}"

    def _race(self, heat: _Heat, interposer: ctypes.CDLL, served: Callable[[], int]) -> str:
        key, call = heat.entrant.key, heat.entrant.call
        replay, threads = Replay(call), key.setting.threads
        if not hasattr(self._library, call.symbol):
            raise Error(f"{self._name} has no {call.symbol}; record the program again")
        ours, theirs = (ctypes.cast(x[call.symbol], ctypes.c_void_p).value or 0 for x in (interposer, self._library))
        served_before, expected = served(), replay.result(theirs)
        result = replay.result(ours)
        if served() == served_before:
            raise Error(f"{self._name} does not run on {threads} threads here, or the call's strides are unusual")
        if not _agree(result, expected, heat.workload):
            store_race(self._store, key, heat.schedule, heat.conditions, (), ())
            return f"warning: {heat.workload} and {self._name} disagree, so its calls stay with the library"
        replay.steady()
        times = _alternate(replay, ours, theirs)
        store_race(self._store, key, heat.schedule, heat.conditions, *times)
        verdict = "will serve" if wins(*times) else "stays with the library"
        if not wins(*times) and relative_time(*times) <= MARGIN:
            verdict += ", since the rounds were too unsteady to tell; tune again on an idle machine"
        speed = f"{1 / relative_time(*times):.2f}x {self._name}"
        return f"{heat.workload} (threads={threads}, beta={call.beta}): {speed}, {verdict}"


def store_race(
    store: Store, key: Key, schedule: Knobs, conditions: Conditions, ours: Sequence[float], theirs: Sequence[float]
) -> None:
    """A race with no samples is one that our kernel lost by giving another result."""
    record = Measurement(key, schedule, compile_kernel(key, schedule), None).record(
        **goal_columns(key),
        model=conditions.label,
        seconds=statistics.median(ours) if ours else None,
        ratio=relative_time(ours, theirs) if ours else None,
        samples=to_json(ours),
        anchor_samples=to_json(theirs),
        default_ratio=None,
        trials=0,
        replaces="[]",
    )
    with store.writing():
        store.add_machine(this_machine())
        store.add("promotions", [record])


def _load(library: Path) -> ctypes.CDLL:
    """MKL's layered libraries name none of the others that they need, since a program links them all."""
    if library.name.startswith(("libmkl_intel_", "libmkl_gf_")):
        is_threaded = os.environ["MKL_NUM_THREADS"] != "1"
        layers = ["libiomp5", "libmkl_intel_thread"] if is_threaded else ["libmkl_sequential"]
        lazily, dlopen = os.RTLD_LAZY | os.RTLD_GLOBAL, ctypes.CDLL(None).dlopen
        for layer in ("libmkl_core", *layers):
            dlopen(os.fsencode(next(library.parent.glob(f"{layer}.so*"), f"{layer}.so")), lazily)
        dlopen(os.fsencode(library), lazily)
    return ctypes.CDLL(str(library))


def _agree(result: Array, expected: Array, workload: Routine) -> bool:
    """Both round, in different orders, sums of k products of numbers below 1."""
    depth = workload.lower().extents["k"]
    tolerance = 16 * float(np.finfo(result.dtype).eps) * (depth + 4)
    return bool(np.all(np.abs(result - expected) <= tolerance))


def _alternate(replay: Replay, ours: int, theirs: int) -> tuple[list[float], list[float]]:
    """Each side's time in each round. A race in which we lead, but not yet surely, gets more time."""
    watches = [Stopwatch(partial(replay.time, address), SAMPLE_SECONDS) for address in (ours, theirs)]
    times: tuple[list[float], list[float]] = ([], [])
    start = time.monotonic()
    for turn in range(MAX_ROUNDS):
        if turn >= MIN_ROUNDS:
            is_open = relative_time(*times) <= MARGIN and not wins(*times)
            if time.monotonic() - start > RACE_SECONDS * (_OVERTIME if is_open else 1):
                break
        for index in turning_order(2, turn):
            times[index].append(float(f"{_undisturbed(watches[index]):.5g}"))
    return times


def _undisturbed(watch: Stopwatch) -> float:
    """The best of a few samples, since another process may take the core during one. A long call is timed once."""
    watch.warm_up()
    first = watch.sample()
    return first if first > LONG_CALL else min(first, *(watch.sample() for _ in range(_SAMPLES_IN_A_ROUND - 1)))


def main() -> None:
    entrants, path, deadline = pickle.load(sys.stdin.buffer)
    library = Path(entrants[0].call.library)
    # A library may print, so the messages get a stream of their own.
    with os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace") as messages:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
            with Store.for_writing(path) as store:
                for message in _Racer(library, store, deadline).run(entrants):
                    print(message, file=messages)
        except (Error, OSError) as error:
            print(f"warning: cannot race {library} ({error}); record the program on this machine", file=messages)
