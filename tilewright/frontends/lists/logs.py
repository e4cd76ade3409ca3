"""Counting the calls in a program's output, under MKL_VERBOSE, ONEDNN_VERBOSE or both."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from tilewright.ir.conv2d import Conv2d
from tilewright.ir.errors import SpecError
from tilewright.ir.matmul import Matmul
from tilewright.ir.workload import Workload

from ..tally import MAX_WORKLOADS, SkippedError, Tally, check_workload_count
from . import mkl
from .calls import Call, PackedWeights
from .onednn import verbose

# Where a library's message may begin. The pattern opens with the underscore, because that is quick to search for.
_MARKER = re.compile(r"_verbose(?:(?<=mkl_verbose)(?P<mkl>\s+)|(?:(?<=dnn_verbose)|(?<=dnnl_verbose)),)", re.IGNORECASE)
_MKL_OPENING = re.compile(r"\w+\(|onemkl |intel\(r\)", re.IGNORECASE)
_ONEDNN_OPENING = re.compile(r"\w+[,.:]")


def shows_a_log(line: str) -> bool:
    """Whether a file with this line is a log."""
    return any(map(_opens_a_message, _MARKER.finditer(line)))


def _opens_a_message(marker: re.Match[str]) -> bool:
    """Whether the library's words follow the marker. A program may also mention MKL_VERBOSE in a sentence."""
    opening = _MKL_OPENING if marker["mkl"] else _ONEDNN_OPENING
    return opening.match(marker.string, marker.end()) is not None


@dataclass
class _Total:
    count: int = 0
    seconds: float | None = None


class LogReader:
    """Reads a log one line at a time. Lines that are not a library's are the program's own output."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tally = Tally()
        self._totals: dict[Call, _Total] = {}
        self._packings: Counter[PackedWeights] = Counter()

    def read_line(self, line: str, number: int) -> None:
        # At the start of a line, even a message that is cut short is surely the library's.
        markers = [x for x in _MARKER.finditer(line) if x.start() <= len("onednn") or _opens_a_message(x)]
        if not markers and "\0" in line and shows_a_log(line.replace("\0", "")):
            self._tally.skip(f"calls that were appended to {self._path} in UTF-16; save the log as UTF-8")
        # Threads and processes that share a log can leave several messages on one line.
        for place, marker in enumerate(markers, 1):
            end = markers[place].start() if place < len(markers) else len(line)
            self._read_message(line[marker.end() : end], bool(marker["mkl"]), number)

    def finish(self) -> Tally:
        """The tally of the whole log. Only now is it known which weights were packed once and used many times."""
        uses: Counter[PackedWeights | None] = Counter()
        for call, total in self._totals.items():
            uses[call.packed_weights] += total.count
        for call, total in self._totals.items():
            packings = self._packings[call.packed_weights] if call.packed_weights else 0
            is_constant = 0 < 2 * packings <= uses[call.packed_weights]
            workload = _with_constant_weights(call.workload) if is_constant else call.workload
            self._tally.add(workload, total.count * call.repeats, seconds=total.seconds)
        if not self._tally.counts and not self._tally.skipped:
            self._tally.skip(f"{self._path}, a log with no calls in it")
        return self._tally

    def _read_message(self, message: str, is_from_mkl: bool, number: int) -> None:
        seconds = None
        try:
            if is_from_mkl:
                seconds = mkl.logged_seconds(message)
                if call := mkl.logged_call(message):
                    self._count(call, seconds)
            elif execution := verbose.logged_execution(message):
                seconds = execution.seconds
                self._count_packing(verbose.packed_by(execution))
                self._count(verbose.logged_call(execution), seconds)
        except SkippedError as skipped:
            self._tally.skip(str(skipped), seconds=seconds)
        except SpecError as error:
            self._tally.skip(f"{self._path}, line {number}: {error}", seconds=seconds)

    def _count(self, call: Call, seconds: float | None) -> None:
        total = self._totals.get(call)
        if total is None:
            total = self._totals[call] = _Total()
            check_workload_count(len(self._totals))
        total.count += 1
        if seconds is not None:
            total.seconds = (total.seconds or 0) + seconds

    def _count_packing(self, weights: PackedWeights | None) -> None:
        if weights and (weights in self._packings or len(self._packings) < MAX_WORKLOADS):
            self._packings[weights] += 1


def _with_constant_weights(workload: Workload) -> Workload:
    """As the compiler asks for it. It transposes constant weights beforehand, so they are never `tb`."""
    assert isinstance(workload, Matmul | Conv2d)
    return replace(workload, const=True, tb=False) if isinstance(workload, Matmul) else replace(workload, const=True)
