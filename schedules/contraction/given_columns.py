"""Default styles of blocking for large columns that each call gives anew, so that packing them takes time."""

import math
from collections.abc import Sequence

from ..layout import ceil_div
from ..menu import WHOLE, Chosen, Wish
from .estimate import USUAL_DEPTH
from .plan import must_pack
from .product_menu import ProductMenu

_SMALL_L2 = 512 << 10
"""Cores with no more second-level cache than this, such as Zen 3, also follow fewer streams from the last cache."""
_ALIASING_IN_L1 = 1024
"""Rows that lie a multiple of this many bytes apart crowd into a few sets of the first-level cache."""
_PANEL_DEPTH = 512
_BLOCKS_FOR_FEW_ROWS = {24: (144, 128), 96: (96, 256)}
"""Up to so many rows, the width and depth of a block of columns. Packing is then much of the work, and long pieces of
each row are fetched fastest."""


def styles_for_given_columns(menu: ProductMenu, tile: Chosen, usual: Wish) -> tuple[list[Wish], list[Wish]]:
    """Return the styles that should beat the `usual` one, and those that only may."""
    styles = _Styles(menu, tile, usual)
    if must_pack(menu.product, styles.columns, tile["microkernel"]):
        return [], [styles.streamed] if styles.row_tiles <= 4 else []
    return styles.for_small_caches() if menu.target.caches.l2 <= _SMALL_L2 else styles.for_large_caches()


class _Styles:
    def __init__(self, menu: ProductMenu, tile: Chosen, usual: Wish) -> None:
        self.menu, self.product = menu, menu.product
        row_axis, self.column_axis = menu.sides(tile["microkernel"])
        operands = {"m": menu.product.a, "n": menu.product.b}
        self.rows, self.columns = operands[row_axis], operands[self.column_axis]
        self.has_few_columns = menu.has_few_columns(tile)
        self.row_count = menu.product.extents[row_axis]
        self.row_tiles = ceil_div(self.row_count, menu.tile(tile, row_axis))
        self.width_knob, self.prefetch_knob = f"block_{self.column_axis}", f"prefetch_{self.columns.name}"

        self.streamed: Wish = {
            **usual,
            "block_k": 16 if self.row_tiles == 1 else 32,
            self.width_knob: WHOLE,
            f"pack_{self.columns.name}": "none",
            self.prefetch_knob: self.row_count > 4,
            "prefetch_out": False,
        }
        """With few rows nothing is reused, so the columns are read once, in the order in which they are stored."""
        caches, bytes_of_one = menu.target.caches, _PANEL_DEPTH * menu.product.dtype.size
        self.few_panels: Wish = {
            **usual,
            f"block_{row_axis}": max(caches.l2, caches.l3 // 4 // menu.threads) // bytes_of_one,
            self.width_knob: caches.l2 // 4 // bytes_of_one,
            "block_k": _PANEL_DEPTH,
            "sweep": self.column_axis,
            "prefetch_out": False,
            "prefetch_steps": 4 if menu.target.vector_bits >= 256 else 0,
        }
        """Rows stream from the last cache past a few panels, so the columns are packed far less often."""

    def for_large_caches(self) -> tuple[list[Wish], list[Wish]]:
        if self.row_tiles > 4:
            return [], [self.few_panels]
        if self.row_count <= 4:
            return [self.streamed], []
        # Revisiting the sums so often now costs too much, and packing the columns still does not pay.
        unpacked_panels: Wish = {**self.streamed, "block_k": 256, self.width_knob: 1}
        if self.row_count <= 12:
            return [unpacked_panels, self.streamed], []
        return ([unpacked_panels], [self.streamed]) if self.row_count <= 16 else ([], [unpacked_panels, self.streamed])

    def for_small_caches(self) -> tuple[list[Wish], list[Wish]]:
        l2, size = self.menu.target.caches.l2, self.product.dtype.size
        is_aliased = self.columns.stride("k") * size % _ALIASING_IN_L1 == 0
        is_slow_to_read = is_aliased or self.product.nbytes(self.columns) > 4 * l2
        if self.row_count <= (8 if is_slow_to_read else 16):
            depth = 8 if is_aliased or self.row_count == 1 else 16
            return [
                {
                    **self.streamed,
                    "grid": self._along_k,
                    "block_k": depth,
                    self.width_knob: 512,
                    self.prefetch_knob: False,
                }
            ], []
        if self.rows.stride("k") != 1:
            return [], []
        if self.product.update or self.has_few_columns:
            return [], [self.few_panels]
        for most_rows, (width, depth) in _BLOCKS_FOR_FEW_ROWS.items():
            if is_slow_to_read and self.row_count <= most_rows:
                blocks = {self.width_knob: width, "block_k": depth}
                return [{**self.few_panels, **blocks, f"pack_{self.rows.name}": "none", "prefetch_out": True}], []
        needs_blocks_of_rows = self.row_count * min(self.product.extents["k"], USUAL_DEPTH) * size > l2 // 2
        return ([self.few_panels], []) if needs_blocks_of_rows else ([], [self.few_panels])

    def _along_k(self, tile: Chosen, grids: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """Threads that keep rewriting neighbouring parts of the result take cache lines from each other."""
        usual = self.menu.least_traffic(tile, grids)
        if 4 * self.product.extents["k"] < self.product.extents[self.column_axis]:
            return usual
        alike = (grid for grid in grids if math.prod(grid) == math.prod(usual) and grid[0] == usual[0])
        return max(alike, key=lambda grid: grid[-1])
