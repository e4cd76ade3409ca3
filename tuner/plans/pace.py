"""Fitting a search's steps into its time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Pace:
    """A step builds and times a model, and cannot be cut short. So one only begins if it is likely to end in time."""

    until: float
    """On the clock of `time.monotonic`."""
    step_seconds: float = 0.0

    def has_time(self) -> bool:
        return monotonic() + self.step_seconds < self.until

    def after(self, share: float) -> float:
        """The time at which this share of what is left has passed."""
        now = monotonic()
        return now + share * (self.until - now)

    def steps(self, items: Iterable[T], share: float = 1.0) -> Iterator[T]:
        """The items for which a share of the time that is left suffices. The first may take all that is left."""
        limit, end = self.until, self.after(share)
        for item in items:
            start = monotonic()
            if start + self.step_seconds > limit:
                return
            yield item
            # A step that was stored already takes no time, and says nothing of the next one's.
            self.step_seconds, limit = max(monotonic() - start, 0.8 * self.step_seconds), end
