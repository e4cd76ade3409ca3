"""How constant weights lie in memory: as codes with a scale for each group, and once they are packed."""

import re
from dataclasses import dataclass, replace

from .dtypes import BF16, DTYPES, F16, F32, UINT8, UINT32, DType
from .errors import SpecError, quote
from .expr import Expr
from .indexing import load
from .nest import Nest, Stage
from .operand import Operand, Role

PANEL_STEP, MAX_PANEL = 4, 1024
"""A panel that a spec asks for is a whole number of the narrowest vectors, which have four lanes."""

CODE_BITS = (2, 4, 8)
GROUP_STEP = 16
"""A group is a multiple of this many codes, so that it fills whole words of 32 bits with codes of any width."""
SCALE_TYPES, ZERO_TYPES = (F32, F16, BF16), (UINT8, F32)


@dataclass(frozen=True)
class Groups:
    """Weights as unsigned codes, which stand for `(code - zero) * scale`.

    Each column is cut along k into groups, and each group has its own scale and zero point. A column's codes lie side
    by side, the first in the lowest bits of the first byte, and are padded to whole groups.
    """

    bits: int
    size: int = 0
    """The codes in a group. With 0, a whole column is one group."""
    scales: DType = F32
    zeros: DType | None = None
    """Without zero points, the middle code stands for zero."""

    def __post_init__(self) -> None:
        if self.bits not in CODE_BITS:
            raise SpecError(f"codes have {_either(CODE_BITS)} bits, not {self.bits}")
        if self.size % GROUP_STEP:
            raise SpecError(f"a group must be a multiple of {GROUP_STEP} weights, not {self.size}")
        if self.scales not in SCALE_TYPES:
            raise SpecError(f"scales must be {_either(SCALE_TYPES)}, not {self.scales}")
        if self.zeros not in (None, *ZERO_TYPES):
            raise SpecError(f"zero points must be {_either(ZERO_TYPES)}, not {self.zeros}")

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def codes_per_word(self) -> int:
        return UINT32.bits // self.bits

    def length(self, depth: int) -> int:
        """The codes in a group, with its padding, if a column has `depth` weights."""
        return self.size or -(-depth // GROUP_STEP) * GROUP_STEP

    def count(self, depth: int) -> int:
        """The groups in a column."""
        return -(-depth // self.length(depth))

    def operands(self, columns: int, depth: int) -> tuple[Operand, ...]:
        """The codes, the scales, and any zero points."""
        shape = (columns, self.count(depth))
        codes = Operand("b", (columns, shape[1] * self.length(depth) * self.bits // 8), UINT8, True, Role.WEIGHTS)
        zeros = [Operand("zeros", shape, self.zeros, True, Role.ZERO)] if self.zeros else []
        return codes, Operand("scales", shape, self.scales, True, Role.SCALE), *zeros

    def __str__(self) -> str:
        """Its options in a spec."""
        options = {"bits": self.bits, "group": self.size, "scales": self.scales != F32 and self.scales}
        return ":".join(f"{name}={value}" for name, value in (options | {"zeros": self.zeros}).items() if value)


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
    groups: Groups | None = None
    """Set if the elements are bytes of codes. Scales and zero points lie in panels of their own, of the same width."""

    @staticmethod
    def parse(text: str) -> "WeightFormat":
        found = re.fullmatch(r"([0-9]{1,4})x(?:([0-9])x)?(\w+)", text)
        if not found or found[3] not in DTYPES:
            raise SpecError(f"write a format as COLUMNSxTYPE or COLUMNSxINTERLEAVExTYPE, not {quote(text)}")
        panel = int(found[1])
        if not 0 < panel <= MAX_PANEL or panel % PANEL_STEP:
            raise SpecError(f"a format's columns must be a multiple of {PANEL_STEP} up to {MAX_PANEL}, not {panel}")
        return WeightFormat(DTYPES[found[3]], int(found[2] or 1), panel)

    @staticmethod
    def of_codes(groups: Groups, panel: int) -> "WeightFormat":
        """Codes are interleaved in words of 32 bits, which every instruction on every target can read."""
        return WeightFormat(UINT8, UINT32.size, panel, groups)

    def __str__(self) -> str:
        """The shape of one step along k, as in `64xf32` or `32x2xbf16`."""
        sizes = [self.panel] if self.interleave == 1 else [self.panel, self.interleave]
        return "x".join([*map(str, sizes), self.element.name])


def in_panels(operand: Operand, width: int) -> Stage:
    """The packed copy of one of `Groups.operands`. It is indexed by panel, by step along k, and by column."""
    words = operand
    if operand.role is Role.WEIGHTS:
        words = replace(operand, shape=(operand.shape[0], operand.shape[1] // UINT32.size), dtype=UINT32)
    columns, steps = words.shape

    def element(panel: Expr, step: Expr, column: Expr) -> Expr:
        return load(words, panel * width + column, step)

    return Stage.of(f"{operand.name}_panels", operand, Nest.of((-(-columns // width), steps, width), element))


def _either(choices: tuple[object, ...]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
