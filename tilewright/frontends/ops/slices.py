"""Python's slices and ranges, on sizes that may only be known at run time."""

from dataclasses import dataclass

from tilewright.ir.assumptions import greater, is_at_most, lesser
from tilewright.ir.sizes import OPEN, Dim, as_size, at_most, is_fixed


@dataclass(frozen=True)
class Run:
    """Evenly spaced indices along one axis."""

    start: Dim
    count: Dim
    step: int = 1

    @staticmethod
    def of(indices: "range | Run") -> "Run":
        return indices if isinstance(indices, Run) else Run(indices.start, len(indices), indices.step)

    @staticmethod
    def between(start: Dim, stop: Dim, step: int = 1) -> "Run":
        """As `range(start, stop, step)`."""
        distance = stop - start if step > 0 else start - stop
        return Run(start, greater(0, (distance + abs(step) - 1) // abs(step)), step)


def sliced(size: Dim, start: Dim | None = None, stop: Dim | None = None, step: int | None = None) -> Run:
    """As `range(size)[start:stop:step]`."""
    if is_fixed(*(each for each in (size, start, stop) if each is not None)):
        return Run.of(range(size)[start:stop:step])
    if (step := 1 if step is None else int(step)) == 0:
        raise ValueError("slice step cannot be zero")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clipped(end: Dim | None, default: Dim) -> Dim:
        if end is None:
            return default
        end = as_size(end)
        if at_most(OPEN, abs(end) if is_fixed(end) else 0):  # Files write a huge number to mean "to the very end".
            return last if end > 0 else first
        # An end that is never above zero and is not fixed, as in `x[-length:]`, is taken to count from the back.
        is_negative = end < 0 if is_fixed(end) or not at_most(end, 0) else is_at_most(end, -1)
        return greater(end + size, first) if is_negative else lesser(end, last)

    ends = (first, last) if step > 0 else (last, first)
    return Run.between(clipped(start, ends[0]), clipped(stop, ends[1]), step)
