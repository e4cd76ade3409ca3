"""The file in which the server counts what became of each call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

COUNTS_VARIABLE = "TILEWRIGHT_BLAS_COUNTS"


class Outcome(IntEnum):
    """All but the first are reasons for passing a call on."""

    SERVED = 0
    NO_KERNEL = 1
    NOT_RACED = 2
    LIBRARY_WON = 3
    UNUSUAL_ARGUMENTS = 4


@dataclass(frozen=True)
class Counters:
    """The file has a word for each routine and outcome, and then one for the workload of each row of the table."""

    routines: Sequence[str]
    workloads: Sequence[str]

    @property
    def nbytes(self) -> int:
        return 8 * (len(self.routines) * len(Outcome) + len(self.workloads))

    def statistics(self, data: bytes) -> dict[str, Any]:
        words = iter(memoryview(data).cast("q"))
        by_routine = {name: Counter({outcome: next(words) for outcome in Outcome}) for name in self.routines}
        by_workload: Counter[str] = Counter()
        for workload, count in zip(self.workloads, words, strict=True):
            by_workload[workload] += count
        totals = sum(by_routine.values(), Counter[Outcome]())
        return {
            **_served_and_passed(totals),
            "passed_because": {each.name.lower(): totals[each] for each in Outcome if each != Outcome.SERVED},
            "routines": {name: _served_and_passed(counts) for name, counts in by_routine.items() if counts.total()},
            "workloads": {workload: count for workload, count in by_workload.most_common() if count},
        }


def _served_and_passed(counts: Counter[Outcome]) -> dict[str, int]:
    return {"served": counts[Outcome.SERVED], "passed": counts.total() - counts[Outcome.SERVED]}
