"""The limit on the number of operations in a model, which every front end applies."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from tilewright.ir.errors import GraphError

MAX_OPERATIONS = 1_000_000
"""In a file, with its calls expanded. They are counted before any is translated."""
MAX_TRACED_OPERATIONS = 100_000
"""In Python code. These can only be counted as the code runs, so a lower limit stops a runaway loop sooner."""

Function = TypeVar("Function", bound=Hashable)


class LimitError(GraphError):
    """A model is too large, or nests too deeply."""


@dataclass
class OperationCount:
    limit: int = MAX_OPERATIONS
    total: int = 0

    def add(self, count: int) -> None:
        self.total += count
        if self.total > self.limit:
            raise LimitError(
                f"it has more than {self.limit:,} operations once its calls and loops are expanded, which is the "
                "limit; compile it in parts"
            )


def refuse_long_trace(count: int) -> None:
    """For a front end whose framework has already traced the code."""
    OperationCount(MAX_TRACED_OPERATIONS).add(count)


def expanded_size(entry: Function, callees: Callable[[Function], Iterable[Function | None]], max_depth: int) -> int:
    """How many operations `entry` has once each call is followed by its callee's body.

    `callees` gives an item for each operation of a function: the function that it calls, or None. Each function is
    read once, however often it is called. Calls that recur or lie deeper than `max_depth` are not followed, since
    the front end refuses those for their depth.
    """
    sizes: dict[Function, int] = {}

    def size(function: Function | None, depth: int) -> int:
        if function is None or depth > max_depth:
            return 0
        if function not in sizes:
            sizes[function] = 0
            sizes[function] = sum(1 + size(each, depth + 1) for each in callees(function))
        return sizes[function]

    return size(entry, 0)
