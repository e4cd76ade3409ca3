"""Which of a cluster's workers are still given a key's jobs, after the errors that each has had."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

ATTEMPTS = 3
"""After so many errors in a row on one key, a worker gets no more of that key's jobs."""
MAX_KEYS_FAILED = 16
"""After failing so many keys in this way with no success in between, a worker gets no more jobs at all."""


class Roster:
    """An error may lie with a worker, with a workload, or with the two together, as when memory is short.

    So errors are counted for each pair, and only a worker that fails one key after another is left out altogether.
    """

    def __init__(self) -> None:
        self._errors: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
        """For each key, each worker's errors since its last success on that key."""
        self._keys_failed: Counter[str] = Counter()
        self.last_errors: dict[str, str] = {}
        """The message of each worker whose latest job failed."""

    def succeeded(self, worker: str, key: Hashable) -> None:
        self._errors[key].pop(worker, None)
        self._keys_failed.pop(worker, None)
        self.last_errors.pop(worker, None)

    def failed(self, worker: str, key: Hashable, message: str) -> None:
        self._errors[key][worker] += 1
        self._keys_failed[worker] += self._errors[key][worker] == ATTEMPTS
        self.last_errors[worker] = message

    def is_left_out(self, worker: str) -> bool:
        return self._keys_failed[worker] >= MAX_KEYS_FAILED

    def able(self, workers: Sequence[str], key: Hashable) -> list[str]:
        return [each for each in workers if self._errors[key][each] < ATTEMPTS and not self.is_left_out(each)]

    def safest(self, workers: Sequence[str], key: Hashable) -> list[str]:
        """For a job that has failed: of the able workers, those with the fewest errors on its key."""
        able, errors = self.able(workers, key), self._errors[key]
        fewest = min((errors[each] for each in able), default=0)
        return [each for each in able if errors[each] == fewest]
