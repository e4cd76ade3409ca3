"""A first-principles estimate of what a choice of microkernel costs, before memory is considered.

The core is taken to do two vector multiply-accumulates, two loads of up to 32 bytes and one shuffle a cycle,
with a latency of four. That is near enough on every target to rank tiles; measurement settles the rest.
"""

from tilewright.targets.instructions import Instruction
from tilewright.targets.target import CpuTarget

from ..layout import ceil_div
from .plan import must_pack, register_depth, register_height, step_of, tile_sides
from .product import Product

_LATENCY = 4
_TILE_OVERHEAD = 10
USUAL_DEPTH = 384
_CYCLES_PER_LOAD = 0.12
"""What a load costs even when the ports have room for it: it may miss, and it takes a slot to issue."""
_ADDRESS_REGISTERS = 8
"""Scattered rows beyond so many do not find a register for their address."""
_STAGED_BYTES_PER_CYCLE = 8
_TILE_LOAD_CYCLES = 1.2
"""For each row of a tile register. Half of them come from the second-level cache."""
_TILE_REGISTER_OVERHEAD = 120
"""The wait for the last instruction of a tile, and for its sums to reach the stack."""


def core_cycles(product: Product, instruction: Instruction, microkernel: str, rows: int, vectors: int) -> float:
    """The cycles of one batch on one core, if every operand were in the first-level cache."""
    if instruction.on_tiles:
        arithmetic = _tile_register_cycles(product, instruction, rows, vectors)
    else:
        arithmetic = _vector_cycles(product, instruction, microkernel, rows, vectors)
    lanes = instruction.bits // product.dtype.bits
    squares = sum(
        ceil_div(product.extents[axis], lanes) * ceil_div(product.extents["k"], lanes)
        for access, axis in ((product.a, "m"), (product.b, "n"))
        if not access.constant and must_pack(product, access, microkernel)
    )
    return arithmetic + product.overhead.cycles + squares * lanes * (lanes.bit_length() + 3)


def products_per_cycle(instruction: Instruction, product: Product, target: CpuTarget) -> int:
    """The most products of two words that the unit which runs an instruction can make in a cycle."""
    lanes = target.vector_bits // product.dtype.bits
    return lanes * lanes if instruction.on_tiles else 2 * lanes


def _tile_register_cycles(product: Product, instruction: Instruction, rows: int, vectors: int) -> float:
    """An instruction takes a cycle for each row, though never less than half of what it takes with all of them."""
    extents, lanes = product.extents, instruction.bits // product.dtype.bits
    height, depth = register_height(product, instruction), register_depth(product, instruction)
    steps, is_ragged = ceil_div(extents["k"], depth), extents["k"] % depth > 0
    cycles_per_vector = 3 if product.is_dense(product.out, "n") else 9
    cycles = 0.0
    for tile_rows, row_tiles in _tiles(extents["m"], rows):
        for width, column_tiles in _tiles(ceil_div(extents["n"], lanes), vectors):
            loaded_rows = tile_rows + width * depth
            arithmetic = width * max(tile_rows, ceil_div(tile_rows, height) * lanes / 2)
            step = max(arithmetic, _TILE_LOAD_CYCLES * loaded_rows) + _CYCLES_PER_LOAD * loaded_rows
            finish = cycles_per_vector * tile_rows * width + 3 * loaded_rows * is_ragged + _TILE_REGISTER_OVERHEAD
            cycles += row_tiles * column_tiles * (steps * step + finish)
    return cycles


def _vector_cycles(product: Product, instruction: Instruction, microkernel: str, rows: int, vectors: int) -> float:
    extents, is_dot, lanes = product.extents, microkernel == "dot", instruction.bits // product.dtype.bits
    row_axis, column_axis = tile_sides(product, microkernel)
    depth = step_of(microkernel, lanes)
    steps, columns = ceil_div(extents["k"], depth), ceil_div(extents[column_axis], lanes // depth)
    interleaves = microkernel == "pairs-n"
    stages = lanes.bit_length() - 1
    load_cycles = max(0.5, instruction.bits / 512)
    if is_dot:  # Both operands are loaded as vectors, which straddle cache lines in most callers' arrays.
        load_cycles *= 1 + instruction.bits / 1024
    transposes = not is_dot and not product.is_dense(product.out, column_axis)
    rounds = 1 if instruction.intrinsic and not instruction.by_halves else instruction.group(product.dtype)
    latency = 1 if instruction.short_sums or instruction.by_halves else _LATENCY * rounds

    cycles = 0.0
    for tile_rows, row_tiles in _tiles(extents[row_axis], rows):
        addresses = max(0, tile_rows - _ADDRESS_REGISTERS) if has_scattered_rows(product, rows) else 0
        for width, column_tiles in _tiles(columns, vectors):
            sums = ceil_div(tile_rows, instruction.rows) * width
            loads = rounds * (tile_rows / (lanes if instruction.by_lane else 1) + width) + addresses
            arithmetic = sums * instruction.slots + width * interleaves + (rounds > 1) * loads / 2
            arithmetic += width * product.overhead.for_column + sums * product.overhead.for_sum
            step = max(arithmetic / 2, loads * load_cycles, latency) + _CYCLES_PER_LOAD * (loads + width)
            if is_dot:
                finish = tile_rows * 2 * (width + stages)
            elif interleaves:
                finish = 2 * sums
            elif transposes:  # After every block along k, and into as many cache lines as the tile has columns.
                finish = width * lanes * (stages + 3) * ceil_div(tile_rows, lanes) * ceil_div(steps, USUAL_DEPTH)
            else:
                finish = sums
            cycles += row_tiles * column_tiles * (steps * step + finish + _TILE_OVERHEAD)
    return cycles


def diagonal_waste(product: Product, tile_m: int, tile_n: int) -> float:
    """The arithmetic that is done over that which is needed, since the tiles on a diagonal are computed whole."""
    if not product.triangle or product.solves:
        return 1.0
    tiles = {"m": tile_m, "n": tile_n}
    sides = [side for side in (product.triangle.low, product.triangle.high) if side != "k"]
    return min(2.0, 1 + sum(tiles[side] / product.extents[side] for side in sides))


def staging_cycles(product: Product) -> float:
    """The cycles that the staged copies of one batch take."""
    nbytes = sum(stage.copy.nbytes + stage.source.nbytes for stage in product.stages if not stage.copy.constant)
    return nbytes / 2 / _STAGED_BYTES_PER_CYCLE / product.extents["batch"]


def has_scattered_rows(product: Product, rows: int) -> bool:
    """Whether a tile may cross from one row of an image to the next, so that each of its rows needs an address."""
    return not product.a.is_even("m") and product.a.run("m") % rows != 0


def _tiles(extent: int, size: int) -> list[tuple[int, int]]:
    """The size and number of the whole tiles, and of the edge tile."""
    whole, edge = divmod(extent, size)
    return [(size, whole), (edge, 1)] if edge else [(size, whole)]
