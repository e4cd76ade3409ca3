"""Layouts: how an operand's panels lie in memory, whether packed or read in place."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.ir.dtypes import Array

ALIASING_PERIOD = 4096
"""Addresses that are a multiple of this many bytes apart compete for one set of the first-level cache."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, step: int) -> int:
    return ceil_div(a, step) * step


@dataclass(frozen=True)
class Layout:
    """The strides of an operand that is seen as panels. They count elements, not bytes.

    A line is a row of `a` or a column of `b`, so it runs along k. A panel is `width` neighbouring lines.
    """

    width: int
    batch_stride: int
    panel_stride: int
    line_stride: int
    depth_stride: int
    padded: bool = False
    """Whether zeros fill each partial vector, so that reading it needs no mask."""
    paired: bool = False
    """Whether each odd line lies one element after the even one before it, as the parts of complex numbers do."""
    steps: int = 1
    """How many steps along k share an element. `depth_stride` leads from one element to the next."""

    @property
    def is_along(self) -> bool:
        """Whether each line, or each pair of lines, is one dense run."""
        return self.depth_stride == 1 or self.paired

    def line_offset(self, line: Any) -> Any:
        """Return where a line begins. `line` may be a Python integer or a value in generated code."""
        if self.paired:
            return (line - line % 2) * self.line_stride + line % 2
        return line // self.width * self.panel_stride + line % self.width * self.line_stride

    def depth_offset(self, step: Any) -> Any:
        """Return how far a line has got at a step along k, which may also be a value in generated code."""
        return step // self.steps * self.depth_stride

    @staticmethod
    def in_place(width: int, batch_stride: int, line_stride: int, depth_stride: int, paired: bool = False) -> "Layout":
        return Layout(width, batch_stride, width * line_stride, line_stride, depth_stride, paired=paired)

    @staticmethod
    def across(width: int, lines: int, depth: int) -> "Layout":
        """Return the packed layout in which a panel's lines lie side by side at each step along k."""
        return Layout(width, round_up(lines, width) * depth, width * depth, 1, width, padded=True)

    @staticmethod
    def along(width: int, lines: int, depth: int, cache_line: int) -> "Layout":
        """Return the packed layout in which one whole line follows another.

        Each line takes an odd number of cache lines, which spreads the lines over all the cache's sets.
        """
        length = (ceil_div(depth, cache_line) | 1) * cache_line
        return Layout(width, round_up(lines, width) * length, width * length, length, 1, padded=True)


@dataclass(frozen=True)
class PanelPacking:
    """How to pack a constant operand into panels ahead of time, on any machine."""

    shape: tuple[int, int, int]
    """The batches, the lines and the depth."""
    source: Layout
    packed: Layout

    @property
    def elements(self) -> int:
        return self.shape[0] * self.packed.batch_stride

    def apply(self, array: Array, zeros: Array | None = None) -> Array:
        """Pack into `zeros`, if that is given."""
        batches, lines, depth = self.shape
        source = np.ascontiguousarray(array).reshape(-1)
        packed = np.zeros(self.elements, array.dtype) if zeros is None else zeros
        whole_panels, edge_lines = divmod(lines, self.packed.width)
        # The whole panels are copied in one step, and the narrower last one in another.
        for first, count, width in ((0, whole_panels, self.packed.width), (whole_panels, 1, edge_lines)):
            shape = (batches, count, width, depth)
            _view(packed, self.packed, first, shape)[...] = _view(source, self.source, first, shape)
        return packed


def _view(flat: Array, layout: Layout, first_panel: int, shape: tuple[int, ...]) -> Array:
    strides = (layout.batch_stride, layout.panel_stride, layout.line_stride, layout.depth_stride)
    return as_strided(flat[first_panel * layout.panel_stride :], shape, [s * flat.itemsize for s in strides])
