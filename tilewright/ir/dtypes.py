"""Element types."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    """There is one object for each type."""

    name: str
    size: int
    kind: str
    """`float`, `int`, `uint`, `bool`, or `half`, which is only stored: arithmetic widens it first."""
    numpy_name: str

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def element_ty(self) -> "DType":
        """As Triton spells a pointer's type."""
        return self

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_real(self) -> bool:
        return self.kind in ("float", "half")

    @property
    def numpy(self) -> np.dtype[Any]:
        if self == BF16:
            import ml_dtypes

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.numpy_name)

    @property
    def wide(self) -> "DType":
        """The type in which products of this one are summed."""
        return F32 if self.kind == "half" else INT32 if self == INT8 else self

    @property
    def epsilon(self) -> float:
        return {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}.get(self.name, 0.0)

    @property
    def limits(self) -> tuple[float, float]:
        if self.is_real:
            return -np.inf, np.inf
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self == BOOL else (1 << self.bits) - 1


F32, F64 = DType("f32", 4, "float", "float32"), DType("f64", 8, "float", "float64")
BF16, F16 = DType("bf16", 2, "half", "bfloat16"), DType("f16", 2, "half", "float16")
INT8, INT16, INT32, INT64 = (DType(f"int{8 * n}", n, "int", f"int{8 * n}") for n in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * n}", n, "uint", f"uint{8 * n}") for n in (1, 2, 4, 8))
BOOL = DType("bool", 1, "bool", "bool")

DTYPES = {x.name: x for x in (F32, F64, BF16, F16, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL)}
OPERATOR_DTYPES = {x.name: x for x in (F32, F64, BF16, F16, INT8)}
"""Those that a named operator's spec may ask for."""


def dtype_of(array: Array) -> DType | None:
    return next((dtype for dtype in DTYPES.values() if dtype.numpy_name == array.dtype.name), None)
