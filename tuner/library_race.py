"""Racing the winners against the library that a recorded program called. Only those that win will serve it.

Each library and number of threads gets a process of its own. There our kernel is called through the same interposer
that `run` preloads, so its time includes the look-up, and its tasks run on the library's threads.
"""

import os
import pickle
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from tilewright.blas.launch import THREAD_VARIABLES
from tilewright.frontends.recorded import RecordedCall
from tilewright.ir.workload import Workload
from tilewright.measure.timing import LONG_CALL
from tilewright.schedules.key import Key
from tilewright.targets.host import host_target
from tilewright.tuner.progress import Progress

MIN_ROUNDS, MAX_ROUNDS = 9, 31
RACE_SECONDS = 0.3
"""A race goes on past its fewest rounds for this long."""
START_SECONDS = 3.0
"""About how long a process takes to start and to load a library."""

_COVERED_SHARE = 0.99
_START = "import sys; sys.path += sys.argv[1:]; from tilewright.tuner.library_racer import main; main()"


@dataclass(frozen=True)
class Entrant:
    """`call` stands for all the recorded calls under the same conditions, with their least alignment."""

    key: Key
    call: RecordedCall

    @property
    def seconds(self) -> float:
        """About how long its race takes."""
        one_call = self.call.seconds / self.call.count
        return 2 * RACE_SECONDS + 2.5 * MIN_ROUNDS * (one_call + 2 * min(one_call, LONG_CALL))


def entrants_of(recorded: Mapping[Workload, Sequence[RecordedCall]], keys: Sequence[Key]) -> list[Entrant]:
    """The races that these keys need, those of the most recorded time first."""
    alike = defaultdict(list)
    for key in filter(lambda each: host_target().can_run(each.setting.target), keys):
        for call in recorded.get(key.workload, ()):
            alike[key, call.library, call.beta, call.scattered].append(call)
    entrants = []
    for (key, *_), calls in alike.items():
        alignment = tuple(map(min, zip(*(call.alignment for call in calls), strict=True)))
        count, seconds = sum(call.count for call in calls), sum(call.seconds for call in calls)
        entrants.append(Entrant(key, replace(calls[0], alignment=alignment, count=count, seconds=seconds)))
    return sorted(entrants, key=lambda each: -each.call.seconds)


def seconds_for_racing(entrants: Sequence[Entrant], available: float) -> float:
    """The part of a campaign's time to keep for the races. The lightest calls get only what the others leave."""
    recorded = [each.call.seconds for each in entrants]
    enough = _COVERED_SHARE * sum(recorded)
    heavy = [
        each for each, before in zip(entrants, accumulate(recorded, initial=0.0), strict=False) if before <= enough
    ]
    needed = START_SECONDS * len(_by_process(entrants)) + sum(each.seconds for each in heavy)
    # In a long campaign the lightest cost little beside the whole.
    ample = min(needed + sum(each.seconds for each in entrants), available / 20)
    return min(max(needed, ample), available / 2)


def race_libraries(entrants: Sequence[Entrant], path: Path, deadline: float, progress: Progress) -> None:
    """Run the races, store each as it ends, and tell how it went. Each process gets its share of the time left."""
    waiting = list(_by_process(entrants).items())
    while waiting:
        (library, threads), group = waiting.pop()
        needed = [sum(each.seconds for each in members) for members in (group, *(others for _, others in waiting))]
        seconds = (deadline - time.monotonic()) * needed[0] / sum(needed)
        environment = os.environ | dict.fromkeys((*THREAD_VARIABLES, "OMP_NUM_THREADS"), str(threads))
        # -P keeps the user's own modules off the path, so the folder in which this package was found is named.
        command = [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2])]
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        ) as racer:
            assert racer.stdin and racer.stdout
            try:
                with racer.stdin:
                    pickle.dump((group, path, time.monotonic() + seconds), racer.stdin)
                for line in racer.stdout:
                    message = line.decode(errors="replace").rstrip()
                    (progress.say if message.startswith("warning") else progress.tell)(message)
            except BaseException:
                racer.kill()
                raise
        if racer.returncode:
            progress.say(f"warning: racing {library} ended with status {racer.returncode}; some calls stay with it")


def _by_process(entrants: Sequence[Entrant]) -> dict[tuple[str, int], list[Entrant]]:
    groups = defaultdict(list)
    for entrant in entrants:
        groups[entrant.call.library, entrant.key.setting.threads].append(entrant)
    return groups
