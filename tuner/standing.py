"""How far the tuning of one workload has come."""

import math
from dataclasses import dataclass

from tilewright.schedules.key import Key


@dataclass(eq=False)
class Standing:
    key: Key
    count: int
    name: str = ""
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
