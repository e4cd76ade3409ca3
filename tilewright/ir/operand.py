"""An array that a kernel reads or writes. It is dense and row-major."""

import math
from dataclasses import dataclass

from .dtypes import DType


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    constant: bool = False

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
