"""The steps of a stable softmax that both attention generators take."""

import math

from ..values import Value


def running_maximum(new: Value, old: Value) -> Value:
    """The greater of the two in each lane. A NaN in `new` leaves `old` as it is."""
    return (new > old).select(new, old)


def safe_to_subtract(top: Value) -> Value:
    """If all the scores are minus infinity, subtracting their maximum would give NaN. Zero stands in for it."""
    return top.equals(-math.inf).select(0.0, top)
