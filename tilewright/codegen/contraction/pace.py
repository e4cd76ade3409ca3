"""How one thread steps through its share: the sizes of its blocks, and the pace at which it looks ahead.

For fixed extents the plan has these as numbers. Otherwise they are worked out from each call's share.
"""

from collections.abc import Mapping, Sequence

from tilewright.schedules.contraction.lookahead import LINES_PER_PAUSE, lookahead, pieces_per_pause, stretch
from tilewright.schedules.contraction.plan import PanelSource, Plan

from ..builder import Span
from ..values import Index, choose, maximum, minimum, quotient_up

_SHORT_STRETCH = 16
"""Pauses that would come after fewer steps than this cost more than moving twice as much in each one does."""


class Pace:
    def __init__(self, plan: Plan, shares: Mapping[str, Span]) -> None:
        self.blocks: dict[str, Index] = {name: axis.block for name, axis in plan.axes.items()}
        """The step from one block to the next along each axis."""
        self.stretch: Index | None = stretch(plan)
        """The steps along k from one pause to the next, or None if nothing looks ahead."""
        self.pieces: dict[str, Index] = {}
        """How much of each operand's next block one pause moves."""
        sources = [source for source in plan.sources if source.looks_ahead]
        if not plan.grids:
            self.pieces = {each.name: pieces_per_pause(plan, each, stretch(plan) or 1) for each in sources}
            return
        tiles = {x.name: quotient_up(shares[x.name].stop - shares[x.name].start, x.tile) for x in (plan.m, plan.n)}
        for axis in (plan.m, plan.n):
            if axis in plan.loops and axis.block_tiles > 1:
                # Equal blocks, since a short last one would read all of the other operand for little work.
                count = maximum(quotient_up(tiles[axis.name], axis.block_tiles), 1)
                self.blocks[axis.name] = quotient_up(tiles[axis.name], count) * axis.tile
        if sources:
            self._look_ahead(plan, [(each, self._tiles_per_block(plan, each, tiles)) for each in sources])

    def _tiles_per_block(self, plan: Plan, source: PanelSource, tiles: Mapping[str, Index]) -> Index:
        own, other = (plan.m, plan.n) if source is plan.a else (plan.n, plan.m)
        in_block = {x.name: minimum(self.blocks[x.name] // x.tile, tiles[x.name]) for x in (own, other)}
        across = tiles if other in plan.loops[plan.level(source) :] else in_block
        return maximum(in_block[own.name] * across[other.name], 1)

    def _look_ahead(self, plan: Plan, tiles: Sequence[tuple[PanelSource, Index]]) -> None:
        """As `stretch` and `pieces_per_pause` do, for so many tiles in each block of each source."""
        depth, iteration = plan.k.block_size, plan.schedule.unroll * plan.step
        longest: Index = depth
        for source, count in tiles:
            ahead = lookahead(plan, source)
            burst = max(1, LINES_PER_PAUSE * plan.line_elements // ahead.piece_length)
            longest = minimum(longest, choose(count > 1, count * (burst * depth) // ahead.pieces, depth))
        longest = minimum(choose(longest < _SHORT_STRETCH, longest * 2, longest), depth)
        self.stretch = steps = maximum(longest // iteration, 1) * iteration
        for source, count in tiles:
            pieces = quotient_up(lookahead(plan, source).pieces, count * quotient_up(depth, steps))
            # A block that only one tile reads comes no sooner for being prefetched.
            self.pieces[source.name] = choose(count > 1, pieces, 0)
