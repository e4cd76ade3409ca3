"""How constant weights lie in memory once they are packed."""

import re
from dataclasses import dataclass

from .dtypes import DTYPES, DType
from .errors import SpecError, quote

PANEL_STEP, MAX_PANEL = 4, 1024
"""A panel that a spec asks for is a whole number of the narrowest vectors, which have four lanes."""


@dataclass(frozen=True)
class WeightFormat:
    """Weights cut into panels of `panel` columns. One panel follows another, and zeros fill the last.

    Within a panel, each step along k holds `interleave` neighbouring elements of the first column, then as many of
    the second, and so on. Kernels whose workloads name the same format read the same packed copy, whatever their
    other sizes and their schedules are.
    """

    element: DType
    interleave: int
    panel: int

    @staticmethod
    def parse(text: str) -> "WeightFormat":
        found = re.fullmatch(r"([0-9]{1,4})x(?:([0-9])x)?(\w+)", text)
        if not found or found[3] not in DTYPES:
            raise SpecError(f"write a format as COLUMNSxTYPE or COLUMNSxINTERLEAVExTYPE, not {quote(text)}")
        panel = int(found[1])
        if not 0 < panel <= MAX_PANEL or panel % PANEL_STEP:
            raise SpecError(f"a format's columns must be a multiple of {PANEL_STEP} up to {MAX_PANEL}, not {panel}")
        return WeightFormat(DTYPES[found[3]], int(found[2] or 1), panel)

    def __str__(self) -> str:
        """The shape of one step along k, as in `64xf32` or `32x2xbf16`."""
        sizes = [self.panel] if self.interleave == 1 else [self.panel, self.interleave]
        return "x".join([*map(str, sizes), self.element.name])
