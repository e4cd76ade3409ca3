"""The pace at which an operand's next block is fetched, or packed, during this block's arithmetic.

The microkernel pauses after each stretch along k, and each pause moves a few cache lines. The stretch is
chosen so that the work ends with the block: faster would stall the core, and slower would leave some undone.
"""

from dataclasses import dataclass

from ..layout import Layout, ceil_div
from .plan import PanelSource, Plan

LINES_PER_PAUSE = 4
"""More misses at once than this hold up the microkernel's own loads."""


@dataclass(frozen=True)
class Lookahead:
    """A block in storage order: `runs` dense runs, `run_stride` apart, each cut into `run_pieces` pieces."""

    runs: int
    run_stride: int
    run_pieces: int
    piece_length: int
    """In elements."""
    steps: int
    """The steps along k that all tiles of a block take together."""

    @property
    def pieces(self) -> int:
        return self.runs * self.run_pieces


def lookahead(plan: Plan, source: PanelSource, home: Layout | None = None) -> Lookahead:
    """`home` stands in for the source's own, where a call supplies its strides."""
    layout, lines, depth = home or source.home, source.axis.block_size, plan.k.block_size
    if layout.padded and layout.line_stride == 1:
        panels = ceil_div(source.axis.block_tiles * source.axis.tile, layout.width)
        runs, stride, length = panels, layout.panel_stride, ceil_div(depth, layout.steps) * layout.width
    elif layout.is_along and source.packing != "ahead":
        parts = layout.depth_stride
        runs, stride, length = lines // parts, layout.line_stride * parts, depth * parts
    else:
        runs, stride, length = depth, layout.depth_stride, lines
    piece = length if source.packing == "ahead" else min(length, LINES_PER_PAUSE * plan.line_elements)
    return Lookahead(runs, stride, ceil_div(length, piece), piece, plan.tiles_per_block(source) * depth)


def stretch(plan: Plan) -> int | None:
    """The steps along k from one pause to the next, or None if nothing looks ahead."""
    aheads = [lookahead(plan, source) for source in plan.sources if source.looks_ahead]
    if not aheads:
        return None
    iteration = plan.schedule.unroll * plan.step
    burst = LINES_PER_PAUSE * plan.line_elements
    longest = min(max(1, burst // a.piece_length) * a.steps // a.pieces for a in aheads)
    return max(1, min(longest, plan.k.block_size) // iteration) * iteration


def pieces_per_pause(plan: Plan, source: PanelSource, steps: int) -> int:
    pauses = plan.tiles_per_block(source) * ceil_div(plan.k.block_size, steps)
    return ceil_div(lookahead(plan, source).pieces, pauses)
