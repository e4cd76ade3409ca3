"""A first-principles estimate of what a choice of microkernel costs, before memory is considered.

The core is taken to do two vector multiply-accumulates, two loads of up to 32 bytes and one shuffle a cycle,
with a latency of four. That is near enough on every target to rank tiles; measurement settles the rest.
"""

from ..ir.contraction import Contraction
from .layout import ceil_div
from .plan import must_pack, step_of, tile_sides

_LATENCY = 4
_TILE_OVERHEAD = 10
_CYCLES_PER_LOAD = 0.12
"""What a load costs even when the ports have room for it: it may miss, and it takes a slot to issue."""


def core_cycles(contraction: Contraction, microkernel: str, lanes: int, rows: int, vectors: int) -> float:
    """The cycles of one batch on one core, if every operand were in the first-level cache."""
    extents, is_dot = contraction.extents, microkernel == "dot"
    row_axis, column_axis = tile_sides(contraction, microkernel)
    depth = step_of(microkernel, lanes)
    steps, columns = ceil_div(extents["k"], depth), ceil_div(extents[column_axis], lanes // depth)
    interleaves = microkernel == "pairs-n"
    stages = lanes.bit_length() - 1
    load_cycles = max(0.5, lanes * contraction.dtype.size / 64)
    if is_dot:  # Both operands are loaded as vectors, which straddle cache lines in most callers' arrays.
        load_cycles *= 1 + lanes * contraction.dtype.size / 128
    transposes = not is_dot and not contraction.is_dense(contraction.out, column_axis)

    cycles = 0.0
    for tile_rows, row_tiles in _tiles(extents[row_axis], rows):
        for width, column_tiles in _tiles(columns, vectors):
            sums, loads = tile_rows * width, tile_rows + width
            step = max((sums + width * interleaves) / 2, loads * load_cycles, _LATENCY) + _CYCLES_PER_LOAD * (
                loads + width
            )
            if is_dot:
                finish = tile_rows * 2 * (width + stages)
            elif interleaves:
                finish = 2 * sums
            else:
                finish = width * lanes * (stages + 1) * ceil_div(tile_rows, lanes) if transposes else sums
            cycles += row_tiles * column_tiles * (steps * step + finish + _TILE_OVERHEAD)
    for access, axis in ((contraction.a, "m"), (contraction.b, "n")):
        if not access.constant and must_pack(contraction, access, microkernel):
            cycles += ceil_div(extents[axis], lanes) * ceil_div(extents["k"], lanes) * lanes * (stages + 4)
    return cycles


def _tiles(extent: int, size: int) -> list[tuple[int, int]]:
    """The size and number of the whole tiles, and of the edge tile."""
    whole, edge = divmod(extent, size)
    return [(size, whole), (edge, 1)] if edge else [(size, whole)]
