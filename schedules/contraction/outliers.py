"""Packing weights for an instruction with short sums: panels without the outliers, then a table of those.

The table is made of words. For each line, and once more for the end, it has the number of the line's first entry. The
entries follow. Each is the outlier's position, and a word of weights in which the other three are zero.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.short_sums import WORD, find_outliers, most_outliers

from ..layout import PanelPacking

ENTRY_WORDS = 2
COLUMN_BITS = 6
"""A position has the low bits of the column, which tell its lane, and above them the step along k."""


@dataclass(frozen=True)
class OutlierPacking(PanelPacking):
    run: int

    @property
    def starts_offset(self) -> int:
        return super().elements

    @property
    def entries_offset(self) -> int:
        batches, lines, _ = self.shape
        return self.starts_offset + batches * lines + 1

    @property
    def capacity(self) -> int:
        batches, lines, depth = self.shape
        return most_outliers(batches * lines * depth * WORD)

    @property
    def elements(self) -> int:
        return self.entries_offset + ENTRY_WORDS * self.capacity

    def apply(self, array: Array, zeros: Array | None = None) -> Array:
        batches, columns, depth = self.shape
        words = np.array(array).reshape(-1)
        strides = (self.source.batch_stride, self.source.line_stride, self.source.depth_stride)
        by_line = as_strided(words.view(np.int8), (*self.shape, WORD), (*(WORD * each for each in strides), 1))
        dense = np.ascontiguousarray(as_strided(words, self.shape, [WORD * each for each in strides]))
        lines, steps, places = find_outliers(dense.view(np.int8).reshape(-1, depth, WORD), self.run)
        if len(lines) > self.capacity:
            raise OperandError(
                f"the weights are too large for short_sums={self.run}: {len(lines)} of them stand out, and "
                f"{self.capacity} may; give that option a lower value, or leave it out"
            )
        outliers = (*np.divmod(lines, columns), steps, places)
        entries = np.zeros((self.capacity, ENTRY_WORDS), words.dtype)
        entries[: len(lines), 0] = steps << COLUMN_BITS | lines % columns % 2**COLUMN_BITS
        entries[: len(lines), 1] = by_line[outliers].view(np.uint8).astype(np.int64) << 8 * places
        by_line[outliers] = 0

        packed = super().apply(words, zeros)
        packed[self.starts_offset : self.entries_offset] = np.searchsorted(lines, np.arange(batches * columns + 1))
        packed[self.entries_offset :] = entries.reshape(-1)
        return packed
