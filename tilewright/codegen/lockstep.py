"""Emitting a long chain of dependent steps for several vectors at once.

Each step of a polynomial waits for the one before, and a core looks too few instructions ahead to reach the next
vector's chain. So a few vectors are joined into a wide one. LLVM splits each wide step, which interleaves the chains.
"""

from collections.abc import Callable, Sequence

from .values import Value

MOST_IN_LOCKSTEP = 4
"""More chains than this gain nothing, and run out of registers."""


def in_lockstep(function: Callable[[Value], Value], vectors: Sequence[Value]) -> list[Value]:
    """Apply an elementwise function to each vector."""
    if len({each.lanes for each in vectors}) > 1:
        return list(map(function, vectors))
    results: list[Value] = []
    while rest := vectors[len(results) :]:
        count = min(MOST_IN_LOCKSTEP, 1 << (len(rest).bit_length() - 1))
        wide, lanes = function(joined(rest[:count])), rest[0].lanes
        results += [wide.shuffle(wide, range(at, at + lanes)) for at in range(0, wide.lanes, lanes)]
    return results


def joined(vectors: Sequence[Value]) -> Value:
    """One vector with the lanes of all of these, whose number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return low.shuffle(high, range(2 * low.lanes))
