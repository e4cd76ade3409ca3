"""How far the tuning of one workload has come."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tilewright.database.queries import gain
from tilewright.database.records import Record, goal_columns, key_columns
from tilewright.ir.sizes import typical
from tilewright.schedules.key import Key


@dataclass(eq=False)
class Standing:
    key: Key
    count: int
    trials: int = 0
    winner_seconds: float = math.inf
    best_seconds: float = math.inf
    """The winner's time, or that of a faster trial that is yet to be confirmed."""
    gain: float = 1.0
    """The default schedule's time over the winner's."""
    is_exhausted: bool = False
    last_gain_at: int = 0
    """How many trials had been made when the winner was promoted."""
    seconds_spent: float = 0.0
    trials_made: int = 0
    """By this run, as are the `seconds_spent`."""
    is_settled: bool = False
    """It had one winner, measured by today's generator, when this run began."""
    has_unraced_trials: bool = False
    """When this run began, its last trial had come after its last race."""
    is_dropped: bool = False
    """It cannot be measured, so this run leaves it out."""

    @cached_property
    def columns(self) -> Record:
        """Its key and goal, as the database spells them."""
        return key_columns(self.key) | goal_columns(self.key)

    def note_winner(self, winner: Record) -> None:
        self.winner_seconds = self.best_seconds = winner["seconds"]
        self.gain = gain(winner) or 1.0
        # A winner that came from an export brought none of its trials along.
        self.last_gain_at = min(winner["trials"], self.trials)


def heaviest_first(standings: Iterable[Standing]) -> list[Standing]:
    return sorted(standings, key=lambda each: -each.count * typical(each.key.workload.flops))
