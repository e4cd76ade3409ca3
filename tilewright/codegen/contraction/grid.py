"""Choosing, in generated code, how threads share a contraction whose extents a call gives."""

import math
from collections.abc import Mapping

from tilewright.schedules.contraction.grids import Grids
from tilewright.schedules.contraction.plan import Plan

from ..builder import Span
from ..kernel import Frame
from ..values import Index, both, choose, even_share, minimum, quotient_up

_LINE_COST = 12
"""Reading one line of an operand costs about as much as computing so many results."""
_HAND_OVER = 100_000
"""Starting other threads costs about as much as so many multiply-adds."""
_MARGIN = 32
"""The schedule's own grid is kept unless another is better by one part in so many."""


def open_shares(frame: Frame, plan: Plan, grids: Grids, thread: Index) -> dict[str, Span]:
    """One thread's share of each axis. A thread that the grid has no place for gets no batch."""
    extents = {name: frame.size(extent) for name, extent in plan.product.extents.items()}
    tiles = {name: quotient_up(extents[name], plan.axes[name].tile) for name in Grids.AXES}
    shares, rest = {"k": Span.whole(extents["k"])}, thread
    for name, parts in _best_grid(frame, plan, grids, tiles).items():
        start, stop = (end * plan.axes[name].tile for end in even_share(tiles[name], rest % parts, parts))
        shares[name] = Span(start, minimum(stop, extents[name]), extents[name])
        rest //= parts
    batch, m, n = (shares[name] for name in Grids.AXES)
    has_work = both(rest < 1, both(m.start < m.stop, n.start < n.stop))
    return shares | {"batch": Span(batch.start, choose(has_work, batch.stop, batch.start), batch.extent)}


def _best_grid(frame: Frame, plan: Plan, grids: Grids, tiles: Mapping[str, Index]) -> dict[str, Index]:
    """The grid whose busiest thread finishes first, counting its arithmetic and what it reads."""
    extents, threads = plan.product.extents, frame.size(grids.threads)

    def cost(grid: tuple[int, ...]) -> Index:
        batches, m, n = (
            minimum(quotient_up(tiles[name], parts) * plan.axes[name].tile, frame.size(extents[name]))
            for name, parts in zip(Grids.AXES, grid, strict=True)
        )
        total = batches * (m * n + (m + n) * _LINE_COST) * frame.size(extents["k"]) + _HAND_OVER * (max(grid) > 1)
        return total - total // _MARGIN if grid == grids.own else total

    best: dict[str, Index] = dict.fromkeys(Grids.AXES, 1)
    shared = [grid for grid in grids.all if max(grid) > 1]
    least = cost((1, 1, 1)) if shared else 0
    for grid in shared:
        is_better = both((own := cost(grid)) < least, threads >= math.prod(grid))
        best = {name: choose(is_better, parts, best[name]) for name, parts in zip(Grids.AXES, grid, strict=True)}
        least = choose(is_better, own, least)
    return best
