"""Element types."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    size: int
    numpy_name: str

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.numpy_name)


F32 = DType("f32", 4, "float32")
F64 = DType("f64", 8, "float64")
BF16 = DType("bf16", 2, "bfloat16")
INT8 = DType("int8", 1, "int8")

DTYPES = {dtype.name: dtype for dtype in (F32, F64, BF16, INT8)}
