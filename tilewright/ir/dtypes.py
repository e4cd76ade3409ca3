"""Element types. Each is one row of the table below, and all other code derives what it needs from the row."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

DTYPES: dict[str, "DType"] = {}
"""Every type that can be computed with, by its name. A row enters the table when it is made."""
STORED_DTYPES: dict[str, "DType"] = {}
"""Every type that an array can have. These are the types above and the coded ones."""


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so types compare by identity."""

    name: str
    """Its spelling in specs."""
    size: int
    """In bytes."""
    kind: Literal["float", "half", "int", "uint", "bool", "coded"]
    """A `half` is a float narrower than f32. It is only stored: arithmetic widens it first.

    A `coded` type, such as int4 or an 8-bit float, has a byte for each element. Code can only move it or take its bits.
    """
    numpy_name: str
    """Its name in NumPy or, if NumPy lacks it, in ml_dtypes. PyTorch and JAX use the same names."""
    _: KW_ONLY
    exponent_bits: int = 0
    """A float is laid out as in IEEE 754: a sign, an exponent of this many bits, and the fraction."""
    llvm_name: str = ""
    """LLVM's name for a float type, if it has one."""
    sums_in: "DType | None" = None
    """The type in which named operators, such as `matmul`, sum its products. They do not take a type without one."""
    decodes_to: "DType | None" = None
    """For a coded type, an ordinary one that holds all its values."""
    aliases: tuple[str, ...] = ()
    """What else logs and spreadsheets call it, in lower case."""
    cuda_code: int | None = None
    """Its number in CUDA's `cudaDataType`, if cuBLAS multiplies it or sums in it."""

    def __post_init__(self) -> None:
        STORED_DTYPES[self.name] = self
        if self.kind != "coded":
            DTYPES[self.name] = self

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name.upper()

    def __reduce__(self) -> tuple[object, tuple[str]]:
        """Unpickling finds the row again, and does not make a second one."""
        return _stored_named, (self.name,)

    @property
    def element_ty(self) -> "DType":
        """The type itself, so that kernels can spell a pointer's type as Triton does."""
        return self

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_real(self) -> bool:
        return self.kind in ("float", "half")

    @property
    def wide(self) -> "DType":
        """The type in which products of this one are summed."""
        return self.sums_in or self

    @property
    def decoded(self) -> "DType":
        return self.decodes_to or self

    @property
    def is_operator_type(self) -> bool:
        """Whether a named operator, such as `matmul`, takes operands of this type."""
        return self.kind == "float" or self.sums_in is not None

    @property
    def fraction_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next larger value. It is 0 for integers, which do not round."""
        return 2.0**-self.fraction_bits if self.is_real else 0.0

    @property
    def limits(self) -> tuple[float, float]:
        if self.is_real:
            return -np.inf, np.inf
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    @property
    def is_in_numpy(self) -> bool:
        """Whether NumPy has it without ml_dtypes. Otherwise buffers and `.npy` files carry it as raw bytes."""
        return hasattr(np, self.numpy_name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.is_in_numpy:
            return np.dtype(self.numpy_name)
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.numpy_name))
        return extended

    @property
    def c_name(self) -> str:
        """Its type in an exported header. A half is passed as its bits."""
        if self.kind == "float":
            return self.llvm_name
        return f"{'int' if self.kind == 'int' else 'uint'}{self.bits}_t"


F32 = DType(
    "f32", 4, "float", "float32", exponent_bits=8, llvm_name="float", aliases=("fp32", "float", "single"), cuda_code=0
)
F64 = DType("f64", 8, "float", "float64", exponent_bits=11, llvm_name="double", aliases=("fp64", "double"), cuda_code=1)
BF16 = DType("bf16", 2, "half", "bfloat16", exponent_bits=8, llvm_name="bfloat", sums_in=F32, cuda_code=14)
F16 = DType(
    "f16", 2, "half", "float16", exponent_bits=5, llvm_name="half", sums_in=F32, aliases=("fp16", "half"), cuda_code=2
)
INT32 = DType("int32", 4, "int", "int32", aliases=("s32", "i32"), cuda_code=10)
INT64 = DType("int64", 8, "int", "int64")
INT8 = DType("int8", 1, "int", "int8", sums_in=INT32, aliases=("s8", "i8"), cuda_code=3)
INT16 = DType("int16", 2, "int", "int16")
UINT8 = DType("uint8", 1, "uint", "uint8", sums_in=INT32, aliases=("u8",))
UINT16 = DType("uint16", 2, "uint", "uint16")
UINT32 = DType("uint32", 4, "uint", "uint32")
UINT64 = DType("uint64", 8, "uint", "uint64")
BOOL = DType("bool", 1, "bool", "bool")

_CODED = {
    INT8: ("int2", "int4"),
    UINT8: ("uint2", "uint4"),
    F32: (
        *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    ),
}
# The coded types need no names here: making one enters it in STORED_DTYPES.
for _plain, _names in _CODED.items():
    for _name in _names:
        DType(_name, 1, "coded", _name, decodes_to=_plain)

OPERATOR_DTYPES = {name: dtype for name, dtype in DTYPES.items() if dtype.is_operator_type}
"""The types that a named operator's spec may ask for."""


def dtype_named(text: str) -> DType | None:
    """The type with this name, NumPy name or alias, in any letter case."""
    wanted = text.lower()
    return next((x for x in DTYPES.values() if wanted in (x.name, x.numpy_name, *x.aliases)), None)


def _stored_named(name: str) -> DType:
    return STORED_DTYPES[name]


def dtype_of(array: Array) -> DType | None:
    return next((dtype for dtype in DTYPES.values() if dtype.numpy_name == array.dtype.name), None)


def stored_dtype_of(array: Array) -> DType | None:
    """As `dtype_of`, but the type may be a coded one."""
    return dtype_of(array) or STORED_DTYPES.get(array.dtype.name)


def as_complex(pairs: Array) -> Array:
    """A view of an array whose last axis holds real and imaginary parts."""
    return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]
