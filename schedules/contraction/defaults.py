"""Schedules derived from the machine's registers and caches, with no measurement.

Each is a wish for every knob, which the space grants as nearly as its menu allows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..layout import ceil_div
from ..menu import WHOLE, Chosen, Wish
from .estimate import USUAL_DEPTH, core_cycles, diagonal_waste, staging_cycles
from .given_columns import styles_for_given_columns
from .plan import free_registers, must_pack
from .product import Access
from .product_menu import ProductMenu

_BYTES_PER_CYCLE = 16
_TOO_MANY_STREAMS = 1.1
"""The cost of reading more rows side by side than a cache has ways."""
_MAY_SPILL = 1.2
"""A sum that is added to separately tends to move among registers, and needs a free one for that."""
_TILE_DEPTH = 512
"""With tile registers, reading the sums back for another block along k costs more than a panel that misses does."""
_FOLLOWED_STRIDE = 2048
"""A load that advances by so many bytes in each iteration is no longer followed by the first cache's prefetcher."""
_ALIASING_STRIDE = 8192
"""Rows that lie a multiple of this many bytes apart crowd into a few sets of the second-level cache."""
_SMALL_TILE_SUMS = 12
"""As many sums as a target with 16 registers can hold."""


def starting_points(menus: Sequence[ProductMenu]) -> Iterator[Wish]:
    """The best tile in every style of blocking, then each further tile in the style that suits it."""
    tiles = [(cycles, menu, tile) for menu in menus for cycles, tile in _tiles(menu)]
    for place, (_, menu, tile) in enumerate(sorted(tiles, key=lambda each: each[0])):
        yield from _styles(menu, tile)[: 1 if place else None]


def _tiles(menu: ProductMenu) -> list[tuple[float, dict[str, Any]]]:
    """The best tile of each family, vector width and number of vectors, after its cycles."""
    knobs, extents = menu.knobs, menu.product.extents

    def cycles(tile: Chosen) -> float:
        tiles = extents["batch"] * math.prod(ceil_div(extents[axis], menu.tile(tile, axis)) for axis in "mn")
        threads = max(map(math.prod, knobs["grid"](tile)))
        busy = threads if tiles < threads else tiles / ceil_div(tiles, threads)
        instruction = menu.instruction(tile)
        has_many_streams = tile["rows"] > 8 and menu.spills(menu.product.a) and not instruction.on_tiles
        streams = _TOO_MANY_STREAMS if has_many_streams else 1
        is_full = not free_registers(menu.product, instruction, tile["rows"], tile["vectors"], menu.target)
        spills = _MAY_SPILL if is_full and not instruction.accumulates and menu.product.is_scattered else 1
        core = core_cycles(menu.product, instruction, tile["microkernel"], tile["rows"], tile["vectors"])
        waste = diagonal_waste(menu.product, menu.tile(tile, "m"), menu.tile(tile, "n"))
        return core * streams * spills * waste / busy

    heads: list[dict[str, Any]] = [{"instruction": menu.name}]
    for name in ("microkernel", "lanes", "vectors"):
        heads = [head | {name: choice} for head in heads for choice in knobs[name](head)]
    tiles = [min((head | {"rows": rows} for rows in knobs["rows"](head)), key=cycles) for head in heads]
    # Instructions also differ in how much must be staged, and in the size of the words that are read.
    memory = (
        staging_cycles(menu.product)
        + sum(map(menu.product.nbytes, (menu.product.a, menu.product.b))) / _BYTES_PER_CYCLE
    )
    return [(cycles(tile) + memory, tile) for tile in tiles]


def _styles(menu: ProductMenu, tile: Chosen) -> list[Wish]:
    product, caches, size = menu.product, menu.target.caches, menu.product.dtype.size
    row_axis, column_axis = menu.sides(tile["microkernel"])
    rows, columns = (product.a if axis == "m" else product.b for axis in (row_axis, column_axis))
    height, width = menu.tile(tile, row_axis), menu.tile(tile, column_axis)
    row_tiles = ceil_div(product.extents[row_axis], height)
    is_dot = tile["microkernel"] == "dot"

    def fitting(nbytes: int) -> Any:
        """As many lines as fit in `nbytes`, at the depth that was chosen."""
        return lambda chosen, choices: max(
            (lines for lines in choices if lines * chosen["block_k"] * size <= nbytes), default=1
        )

    def packing(access: Access, if_it_pays: str, pays: bool) -> str:
        if access.constant:
            return "once"
        return if_it_pays if pays or must_pack(product, access, tile["microkernel"]) else "none"

    def beyond_l2(access: Access) -> bool:
        return menu.product.nbytes(access) > caches.l2 // 2

    crowded = max(rows.stride(row_axis), rows.stride("k")) * size % _ALIASING_STRIDE == 0 or (
        rows.stride("k") > 1 and not rows.paired and menu.spills(rows)
    )
    is_narrow = product.extents[column_axis] <= width
    reused = product.extents[column_axis] >= 8 * width

    # Finding a convolution's windows costs the same in each iteration and each tile, so small tiles take longer ones.
    lengthened = 2 if not product.a.is_even("k") and tile["rows"] * tile["vectors"] <= _SMALL_TILE_SUMS else 1
    # Windows that overlap take less room in a cache than their rows would.
    rereads = product.extents["m"] * product.extents["k"] * size // max(1, product.nbytes(product.a))
    overlap = max(1, min(rereads, lengthened**2))
    unroll = next((each for each in (4, 2) if each * width * size < _FOLLOWED_STRIDE), 1)

    # A block of rows stays in the second-level cache while one column panel after another streams past.
    resident_rows: Wish = {
        **tile,
        "grid": menu.least_traffic,
        "unroll": 2 if is_dot else unroll * lengthened,
        "block_k": 4096 if is_dot else max(USUAL_DEPTH, caches.l1 // ((height + width) * size)) * lengthened,
        f"block_{row_axis}": fitting(caches.l2 // 2 * overlap),
        f"block_{column_axis}": 1,
        "order": f"{row_axis}k{column_axis}",
        "sweep": row_axis,
        f"pack_{rows.name}": packing(rows, "block", crowded and reused),
        f"pack_{columns.name}": packing(columns, "ahead", menu.spills(columns) and not is_dot),
        f"prefetch_{rows.name}": False,
        f"prefetch_{columns.name}": beyond_l2(columns) and row_tiles > 1 and not is_dot,
        "prefetch_out": True,
        "prefetch_steps": 0,
    }
    # The mirror image: a block of column panels stays, and the rows stream past.
    resident_columns: Wish = {
        **resident_rows,
        f"block_{row_axis}": WHOLE if is_narrow else 1,
        f"block_{column_axis}": fitting(caches.l2 // 2),
        "order": f"{column_axis}k{row_axis}",
        "sweep": column_axis,
        f"pack_{rows.name}": packing(rows, "block", False),
        f"pack_{columns.name}": packing(columns, "block", menu.spills(columns) and not is_dot),
        f"prefetch_{rows.name}": beyond_l2(rows) and not is_narrow,
        f"prefetch_{columns.name}": False,
    }
    if product.update and menu.spills(columns) and not is_narrow:
        # Each tile's columns come from the second level, and a caller's leading dimension is often a power of two.
        packed_rows = {f"pack_{rows.name}": packing(rows, "block", crowded and reused)}
        resident_columns = {**resident_columns, **packed_rows, "prefetch_steps": 16}
    # The column panel is short enough to stay in the first-level cache.
    short_panel: Wish = {**resident_rows, "block_k": caches.l1 * 2 // (3 * width * size)}
    styles = [resident_rows, resident_columns, short_panel]
    on_tiles = menu.instruction(tile).on_tiles
    # Tile registers are filled fastest from packed panels, so those are what should come from the second level.
    if menu.has_few_columns(tile) or (on_tiles and not product.is_scattered) or _suits_streamed_rows(menu, tile):
        styles.insert(0, styles.pop(1))
    if on_tiles:
        return [{**style, "block_k": _TILE_DEPTH} for style in styles[:2]] + [short_panel]
    if is_dot or columns.constant or not menu.spills(columns) or is_narrow:
        return styles
    better, worse = styles_for_given_columns(menu, tile, resident_rows)
    return [*better, styles[0], *worse, *styles[1:]]


def _suits_streamed_rows(menu: ProductMenu, tile: Chosen) -> bool:
    """Whether a BLAS routine should go through its result row by row, as that is stored.

    That pays unless the columns outnumber the rows and the result is small beside them.
    """
    product, extents = menu.product, menu.product.extents
    if not product.update or tile["microkernel"] != "outer-n":
        return False
    is_mostly_result = product.nbytes(product.out) > menu.target.caches.l2 and extents["m"] >= extents["k"]
    return extents["m"] >= extents["n"] or is_mostly_result
