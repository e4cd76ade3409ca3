"""Serving the calls that a model's code makes to Python, for the nodes that another runtime computes."""

import ctypes
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NoReturn

from tilewright.ir.control import Foreign

from .model import array_at

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.POINTER(ctypes.c_uint64))


class HostCalls:
    def __init__(self, calls: Sequence[Foreign]) -> None:
        self._calls, self._failure = calls, threading.local()
        self._seconds = defaultdict[str, float](float)
        self._callback = _CALLBACK(self._serve)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.model_seconds = 0.0
        """The time of all the model's calls so far."""

    def raise_failure(self) -> NoReturn:
        """Raise what stopped this thread's last call."""
        raise vars(self._failure).pop("error")

    def explain(self) -> list[str]:
        counts = Counter(call.label for call in self._calls)
        if not self.model_seconds:
            return [
                "left to another runtime (call the model to see their shares of the time):",
                *map("  ".__add__, counts),
            ]
        shares = {label: self._seconds[label] / self.model_seconds for label in counts}
        return [
            f"left to another runtime, with {sum(shares.values()):.1%} of the time so far:",
            *(f"  {shares[label]:6.1%}  {label}" for label in sorted(shares, key=lambda label: -shares[label])),
        ]

    def _serve(self, number: int, table: Any) -> int:
        call, start = self._calls[number], perf_counter()
        try:
            sizes = map(table.__getitem__, itertools.count(len(call.operands)))
            *inputs, result = (
                array_at(replace(each, shape=tuple(itertools.islice(sizes, len(each.shape)))), table[place])
                for place, each in enumerate(call.operands)
            )
            call.function(inputs, result)
        except BaseException as error:  # It cannot pass through the model's code, so it is raised again behind that.
            self._failure.error = error
            return 1
        self._seconds[call.label] += perf_counter() - start
        return 0
