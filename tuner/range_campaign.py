"""A campaign's work on ranges, before and after it searches the fixed sizes that stand for them."""

import contextlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from tilewright.database.store import Store
from tilewright.ir.workload import Workload
from tilewright.measure.measurement import this_machine
from tilewright.measure.runner import OutOfTimeError, Runner
from tilewright.schedules.key import Key

from .campaign import GRACE_SECONDS
from .lengths import Calls
from .progress import Progress
from .range_task import RangeTask
from .standing import Standing, heaviest_first

_SECONDS_TO_CHOOSE = 12.0
"""About how long the races of one range take."""
_CHOOSING_SHARE = 0.4
"""Of the time that is left, the most that is kept for them."""


class RangeCampaign:
    def __init__(self, standings: Sequence[Standing], calls: Mapping[Workload, Calls], store: Store) -> None:
        """It takes those of the standings that have a range."""
        ranged = heaviest_first(each for each in standings if each.key.workload.symbols)
        self._tasks = {each: RangeTask(each.key, calls.get(each.key.workload)) for each in ranged}
        self._store = store

    def fixed_counts(self) -> Counter[Key]:
        """The keys to search, each with the number of calls that it stands for."""
        counts = Counter[Key]()
        for standing, task in self._tasks.items():
            counts.update(dict(zip(task.fixed_keys, task.counts(standing.count), strict=True)))
        return counts

    def seconds_to_keep(self, seconds_left: float) -> float:
        return min(_SECONDS_TO_CHOOSE * len(self._tasks), _CHOOSING_SHARE * max(seconds_left, 0))

    def begin(self, runner: Runner, progress: Progress, deadline: float) -> None:
        """Give every range a verified winner, so that even a short run leaves nothing that `strict` would refuse."""
        runner.deadline = deadline + GRACE_SECONDS
        self._store.add_machine(this_machine())
        try:
            for task in self._tasks.values():
                task.begin(self._store, runner, progress.say)
        except OutOfTimeError:
            progress.say("warning: the time ran out before every range had a winner")

    def finish(self, runner: Runner, progress: Progress, deadline: float) -> None:
        runner.deadline = deadline + GRACE_SECONDS
        waiting = list(self._tasks.values())
        with contextlib.suppress(OutOfTimeError):
            while waiting and time.monotonic() < deadline:
                waiting[0].choose(self._store, runner, progress.say)
                progress.tell(waiting.pop(0).summary(self._store))
        if waiting:
            progress.say(f"warning: the next run will join the kernels of {len(waiting)} of {len(self._tasks)} ranges")

    def predict(self, progress: Progress) -> None:
        """Where nothing can be measured, the switches are placed between the searched sizes."""
        for task in self._tasks.values():
            outcome = "predicted, not measured" if task.predict(self._store) else "keeps its measured winner"
            progress.tell(f"{task.key.workload}: {outcome}")
