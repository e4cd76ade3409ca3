"""An array that a kernel reads or writes. It is dense and row-major."""

import math
from dataclasses import dataclass
from enum import Enum

from .dtypes import DType


class Role(Enum):
    """What an operand is for. Code asks for the role, and leaves names to specs and to keyword arguments."""

    DATA = "data"
    WEIGHTS = "weights"
    """The second operand of a product. It may be constant, and it comes from memory when the cache is cold."""
    SCALE = "scale"
    """A normalisation's factor for each column, or the factor of each group of weights."""
    ZERO = "zero"
    """The code that stands for zero in each group of weights."""
    BIAS = "bias"
    """An input with one value for each column or filter."""
    RESIDUAL = "residual"
    """An input with one value for each result."""
    ROW = "row"
    """An input with one value for each row of a product, or for each pixel of a convolution's result."""
    SCALAR = "scalar"
    """An input with one value for all results."""
    FILL = "fill"
    """The value of the pixels around an image, in place of zero."""
    MASK = "mask"
    """What an attention adds to its scores."""
    CALL = "call"
    """The strides and scalars of one call of a BLAS routine."""


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    constant: bool = False
    role: Role = Role.DATA

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
