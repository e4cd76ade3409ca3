"""Grids of threads over the axes of a product."""

import itertools
import math
from collections.abc import Sequence

from tilewright.ir.sizes import Dim, greatest, maximum, minimum

from ..layout import ceil_div
from .product import Product
from .schedule import Schedule

FLOPS_PER_THREAD = 1 << 17
"""Less work than this takes no longer than handing it to another thread."""


class Grids:
    """The ways in which a call may share batch, m and n among threads."""

    AXES = ("batch", "m", "n")

    def __init__(self, product: Product, schedule: Schedule, threads: int) -> None:
        tiles = (1, schedule.tile_m, schedule.tile_n)
        limits = [ceil_div(greatest(product.extents[axis]), tile) for axis, tile in zip(self.AXES, tiles, strict=True)]
        counts = [threads >> halvings for halvings in range(threads.bit_length())]
        self.own = (schedule.threads_batch, schedule.threads_m, schedule.threads_n)
        """The schedule's grid, which a call keeps unless another is clearly better."""
        self.all = [grid for count in counts for grid in factorisations(count, limits)]
        if math.prod(self.own) <= threads and self.own not in self.all:
            self.all.append(self.own)
        worthwhile = product.work // FLOPS_PER_THREAD
        self.threads: Dim = minimum(max(map(math.prod, self.all)), maximum(1, worthwhile))
        """How many threads a call has work for."""


def factorisations(count: int, limits: Sequence[int]) -> list[tuple[int, ...]]:
    divisors = [d for d in range(1, count + 1) if count % d == 0]
    heads = itertools.product(*([d for d in divisors if d <= limit] for limit in limits[:-1]))
    return [
        (*head, count // math.prod(head))
        for head in heads
        if count % math.prod(head) == 0 and count // math.prod(head) <= limits[-1]
    ]
