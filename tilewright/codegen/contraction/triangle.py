"""What a triangle changes in the loop nest: which blocks and tiles have work, in which order, and over what depth.

A product that overwrites its own operand runs along k and along the triangle's other axis in one direction, so that
every element is read before it is overwritten or, in a solve, after it is solved. Blocks along k are whole tiles of
that axis, so the square in which a tile meets the diagonal lies within one block.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.ir.sizes import least
from tilewright.schedules.contraction.plan import Axis, Plan

from ..builder import Function, Span
from ..values import Index, Value, choose, maximum, minimum, negated


def narrowed(plan: Plan, block: Mapping[str, Span], by: str, granule: int | None = None) -> Mapping[str, Span]:
    """A block in which the triangle's other axis is cut to the whole tiles that have work within the span of `by`."""
    triangle = plan.product.triangle
    if not triangle or by not in (triangle.low, triangle.high):
        return block
    name = triangle.low if by == triangle.high else triangle.high
    span, granule = block[name], granule or plan.axes[name].tile
    if name == triangle.low:
        stop = _rounded_up(_same_place(plan, block[by].stop, by, name), granule)
        return {**block, name: Span(span.start, minimum(span.stop, stop), span.extent)}
    start = _same_place(plan, block[by].start, by, name) // granule * granule
    return {**block, name: Span(maximum(span.start, start), span.stop, span.extent)}


def blocks_in_order(fn: Function, plan: Plan, axis: Axis, span: Span, step: Index) -> Iterator[Index]:
    """The start of each block in a span."""
    if plan.product.runs_backwards(axis.name):
        return _backwards(fn, span.start, span.stop, axis.block)
    # Even a sum of no terms has a result to write.
    may_be_empty = axis is plan.k and least(plan.product.extents["k"]) == 0
    return fn.loop(span.start, maximum(span.stop, 1) if may_be_empty else span.stop, step)


def following_block(plan: Plan, axis: Axis, block: Span, whole: Span) -> tuple[Value | bool, Index]:
    """Whether a block is the last in `whole`, and the start of the next one, which after the last is the first."""
    if plan.product.runs_backwards(axis.name):
        wraps = block.start <= whole.start
        return wraps, maximum(choose(wraps, whole.stop, block.start) - axis.block, whole.start)
    wraps = block.stop >= whole.stop
    return wraps, choose(wraps, whole.start, block.stop)


def tiles_in_order(fn: Function, plan: Plan, axis: Axis, span: Span) -> Iterator[tuple[Index, int]]:
    """The start and the size of each tile in a span."""
    if not plan.product.runs_backwards(axis.name):
        yield from fn.tiles(span, axis.tile)
        return
    assert isinstance(span.extent, int), "triangles have fixed sizes"
    edge = span.extent % axis.tile
    if edge:
        with fn.when(span.stop >= span.extent):
            yield span.extent - edge, edge
    if span.extent >= axis.tile:
        for start in _backwards(fn, span.start, span.stop - edge, axis.tile):
            yield start, axis.tile


@dataclass(frozen=True)
class Pass:
    """One tile's work in one block along k."""

    depth: Span
    continues: Value | bool
    """Whether the tile has been through an earlier block."""
    completes: Value | bool
    """Whether it has no later one."""


def ordered_pass(plan: Plan, block: Span, start: Index, size: int) -> Pass:
    """The pass of a tile with this start and size along the ordered axis.

    A product takes the tile's square of the diagonal first, as part of the depth, since packing filled it with zeros.
    A solve takes that square last, and leaves it out of the depth for substitution.
    """
    product, is_blocked = plan.product, plan.k.blocks > 1
    assert product.triangle
    first, stop = start // product.parts, (start + size) // product.parts
    if product.triangle.low == "k":
        depth = Span(block.start, minimum(block.stop, first if product.solves else stop), block.extent)
        holds_square = not is_blocked or first < block.stop
        is_farthest = not is_blocked or block.start <= 0
    else:
        depth = Span(maximum(block.start, stop if product.solves else first), block.stop, block.extent)
        holds_square = not is_blocked or first >= block.start
        is_farthest = not is_blocked or block.stop >= block.extent
        if product.solves and isinstance(stop, int) and stop == block.extent:
            depth = Span.whole(0)  # A span that reaches the end of k would still take the steps of its edge.
    if product.solves:
        return Pass(depth, continues=negated(is_farthest), completes=holds_square)
    return Pass(depth, continues=negated(holds_square), completes=is_farthest)


def solved_depth(plan: Plan, block: Mapping[str, Span]) -> Span:
    """The part of a block of a solve's result that was solved before. The block's own tiles will supply the rest."""
    product, depth = plan.product, block["k"]
    assert product.ordered_axis
    ahead, granule = block[product.ordered_axis], plan.schedule.lanes
    if product.runs_backwards("k"):
        start = ahead.stop // product.parts // granule * granule
        return Span(maximum(depth.start, start), depth.stop, depth.extent)
    return Span(depth.start, minimum(depth.stop, _rounded_up(ahead.start // product.parts, granule)), depth.extent)


def _backwards(fn: Function, start: Index, stop: Index, step: int) -> Iterator[Index]:
    last = start + (stop - start - 1) // step * step
    for done in fn.loop(0, stop - start, step):
        yield last - done


def _same_place(plan: Plan, index: Index, axis: str, other: str) -> Index:
    """An index along one axis as one along another. Those of m and n count parts, and that of k whole numbers."""
    if "k" not in (axis, other):
        return index
    return index * plan.product.parts if axis == "k" else index // plan.product.parts


def _rounded_up(index: Index, granule: int) -> Index:
    return (index + (granule - 1)) // granule * granule
