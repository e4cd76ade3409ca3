"""Updates: `out = alpha * a @ b + beta * out` on strided matrices, which is the form of every BLAS routine.

Sizes are fixed. The strides, alpha and beta arrive with each call, in one record.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from .dtypes import F32, F64, DType


@dataclass(frozen=True)
class Number:
    """One of BLAS's four types. A complex number is two parts, the real one first."""

    letter: str
    name: str
    """Its spelling in specs."""
    part: DType
    parts: int

    def __str__(self) -> str:
        return self.name

    @property
    def is_complex(self) -> bool:
        return self.parts == 2

    @property
    def size(self) -> int:
        return self.parts * self.part.size

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(f"c{self.size}") if self.is_complex else self.part.numpy


NUMBERS = {
    each.letter: each
    for each in (
        Number("s", "f32", F32, 1),
        Number("d", "f64", F64, 1),
        Number("c", "c64", F32, 2),
        Number("z", "c128", F64, 2),
    )
}

SLOTS = ("a", "b", "out")
"""The order in which the record of a call lists the operands' strides."""
CALL = "call"
"""The name of the operand that holds that record."""
CALL_OFFSETS = {"leading": 0, "batch_strides": 24, "alpha": 48, "beta": 64}
"""In bytes. Strides are three int64 each, and count whole numbers. Alpha and beta have the routine's own type."""
CALL_BYTES = 80


def pack_call(
    number: Number, alpha: complex, beta: complex, leading: Sequence[int], batch_strides: Sequence[int]
) -> bytes:
    """Raises `OverflowError` for a scalar that is too large for the type."""
    scalar = "2d" if number.part is F64 else "2f8x"
    return struct.pack(f"=6q{scalar}{scalar}", *leading, *batch_strides, alpha.real, alpha.imag, beta.real, beta.imag)


class Kind(Enum):
    """What a square matrix has in the triangle that is not stored."""

    TRIANGULAR = "zeros"
    UNIT_TRIANGULAR = "zeros, and the diagonal is ones that are not stored either"
    SYMMETRIC = "the mirror image"
    HERMITIAN = "the conjugate of the mirror image, and the diagonal is real"


@dataclass(frozen=True)
class Structure:
    kind: Kind
    upper: bool
    """Which triangle is stored."""

    @property
    def is_mirrored(self) -> bool:
        return self.kind in (Kind.SYMMETRIC, Kind.HERMITIAN)


@dataclass(frozen=True)
class Matrix:
    """A row-major operand as it is stored. A vector is one column, whose leading dimension is its increment."""

    name: str
    """One of `SLOTS`."""
    rows: int
    columns: int
    leading: int
    """The distance between rows at which kernels are tuned. A call may give any other."""
    structure: Structure | None = None


@dataclass(frozen=True)
class Use:
    """How a stored matrix takes part in a product."""

    matrix: Matrix
    transposed: bool = False
    conjugated: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.matrix.rows, self.matrix.columns
        return (columns, rows) if self.transposed else (rows, columns)


@dataclass(frozen=True)
class Update:
    """If `a` or `b` is the result's own matrix, the other is triangular and there is no beta."""

    number: Number
    a: Use
    b: Use
    out: Use
    batch: int = 1
    solves: bool = False
    """Whether the triangular factor stands for its inverse."""

    @property
    def extents(self) -> dict[str, int]:
        (m, k), (_, n) = self.a.shape, self.b.shape
        return {"batch": self.batch, "m": m, "n": n, "k": k}

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """Each stored matrix once, in the order of `SLOTS`."""
        distinct = {use.matrix.name: use.matrix for use in (self.a, self.b, self.out)}
        return tuple(distinct[name] for name in SLOTS if name in distinct)

    @property
    def is_in_place(self) -> bool:
        return self.out.matrix in (self.a.matrix, self.b.matrix)
