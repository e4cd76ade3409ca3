"""BLAS's interfaces as data: the routines, their parameters, and the names under which libraries define them.

Parameters have the names that they have in a row-major call. The result is always `c`, with `ldc`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property

from tilewright.ir.update import NUMBERS, Number


class Flag(IntFlag):
    """The options of a call. In lower case, all but the last are fields of a workload."""

    TA = 1
    TB = 2
    CONJA = 4
    CONJB = 8
    RIGHT = 16
    UPPER = 32
    UNIT = 64
    SCATTERED = 128
    """The matrices of a batch are not evenly spaced, so one kernel for a single product takes each in turn."""


NO_FLAGS = Flag(0)
ROW_MAJOR, COLUMN_MAJOR = 101, 102

OPTIONS: Mapping[str, tuple[tuple[str, int, Flag], ...]] = {
    "transa": (("N", 111, NO_FLAGS), ("T", 112, Flag.TA), ("C", 113, Flag.TA | Flag.CONJA)),
    "transb": (("N", 111, NO_FLAGS), ("T", 112, Flag.TB), ("C", 113, Flag.TB | Flag.CONJB)),
    "uplo": (("U", 121, Flag.UPPER), ("L", 122, NO_FLAGS)),
    "diag": (("N", 131, NO_FLAGS), ("U", 132, Flag.UNIT)),
    "side": (("L", 141, NO_FLAGS), ("R", 142, Flag.RIGHT)),
}
"""The values of each option: Fortran's letter, CBLAS's number, and what they mean."""

SIZES = ("m", "n", "k", "batch")
ARRAYS = ("a", "b", "c")
LEADING = ("lda", "ldb", "ldc")
STRIDES = ("stride_a", "stride_b", "stride_c")
SCALARS = ("alpha", "beta")


@dataclass(frozen=True)
class Family:
    """A routine in all its types. A column-major call is the row-major one with `swaps` made and `flips` inverted."""

    name: str
    signature: str
    swaps: str = ""
    flips: Flag = NO_FLAGS
    letters: str = "sdcz"
    real_scalars: tuple[str, ...] = ()
    """Those that are real even in a complex routine."""

    @cached_property
    def parameters(self) -> list[str]:
        return self.signature.split()

    @property
    def operator(self) -> str:
        """The operator of its workloads, if there is one."""
        return self.name.partition("_")[0]

    @property
    def is_grouped(self) -> bool:
        """Whether every parameter is an array with an element for each group, or for each matrix."""
        return "groups" in self.parameters

    def opposite(self, parameter: str) -> str:
        """The parameter that takes this one's place in the other storage order."""
        pairs = [pair.split("/") for pair in self.swaps.split()]
        return next((pair[1 - pair.index(parameter)] for pair in pairs if parameter in pair), parameter)


_PRODUCT = "alpha a lda b ldb beta c ldc"
_GEMM = f"transa transb m n k {_PRODUCT}"
_STRIDED = "transa transb m n k alpha a lda stride_a b ldb stride_b beta c ldc stride_c batch"
_RANK_K = "uplo transa n k alpha a lda beta c ldc"
_TRIANGULAR = "side uplo transa diag m n alpha a lda c ldc"
_FACTORS = "transa/transb m/n a/b lda/ldb stride_a/stride_b"

FAMILIES = (
    Family("gemm", _GEMM, _FACTORS),
    Family("gemm_batch", f"{_GEMM} groups batch", _FACTORS),
    Family("gemm_batch_strided", _STRIDED, _FACTORS),
    Family("gemv", f"transa m n {_PRODUCT}", "m/n", Flag.TA),
    Family("syrk", _RANK_K, flips=Flag.UPPER | Flag.TA),
    Family("herk", _RANK_K, flips=Flag.UPPER | Flag.TA, letters="cz", real_scalars=SCALARS),
    Family("symm", f"side uplo m n {_PRODUCT}", "m/n", Flag.RIGHT | Flag.UPPER),
    Family("hemm", f"side uplo m n {_PRODUCT}", "m/n", Flag.RIGHT | Flag.UPPER, "cz"),
    Family("trmm", _TRIANGULAR, "m/n", Flag.RIGHT | Flag.UPPER),
    Family("trsm", _TRIANGULAR, "m/n", Flag.RIGHT | Flag.UPPER),
    # The rest of level 3 has no kernels. It is recorded, so that the summary shows where all the time goes.
    Family("syr2k", f"uplo transa n k {_PRODUCT}"),
    Family("her2k", f"uplo transa n k {_PRODUCT}", letters="cz", real_scalars=("beta",)),
    Family("gemmt", f"uplo transa transb n k {_PRODUCT}"),
    Family("gemm3m", _GEMM, _FACTORS, letters="cz"),
)

ROUTINE_NAMES = [letter + family.name for family in FAMILIES for letter in family.letters]
_OPERATORS = list(dict.fromkeys(family.operator for family in FAMILIES))


def routine_code(operator: str, number: Number) -> int:
    """A number for an operator in one type, with room below it for the flags of a call."""
    return (_OPERATORS.index(operator) * len(NUMBERS) + list(NUMBERS).index(number.letter)) << len(Flag)


@dataclass(frozen=True)
class Spelling:
    pattern: str
    is_wide: bool = False
    """Whether the name promises 64-bit integers. Under any other name, the library is asked."""

    @property
    def is_cblas(self) -> bool:
        return "cblas" in self.pattern


# A name with no underscore, such as MKL's `dgemm`, is left alone, since programs have unrelated functions of it.
SPELLINGS = (
    Spelling("{}_"),
    Spelling("{}_64_", is_wide=True),
    Spelling("cblas_{}"),
    Spelling("cblas_{}64_", is_wide=True),
    Spelling("cblas_{}_64", is_wide=True),
    Spelling("scipy_{}_"),
    Spelling("scipy_{}_64_", is_wide=True),
    Spelling("scipy_cblas_{}"),
    Spelling("scipy_cblas_{}64_", is_wide=True),
)


@dataclass(frozen=True)
class Entry:
    """A function that the interposer defines."""

    family: Family
    number: Number
    spelling: Spelling

    @property
    def routine(self) -> str:
        return self.number.letter + self.family.name

    @property
    def symbol(self) -> str:
        return self.spelling.pattern.format(self.routine)

    def parts(self, scalar: str) -> int:
        return 1 if scalar in self.family.real_scalars else self.number.parts

    @cached_property
    def floats(self) -> list[str]:
        """The parameters that pass in floating-point registers."""
        if not self.spelling.is_cblas or self.family.is_grouped:
            return []
        return [name for name in self.family.parameters if name in SCALARS and self.parts(name) == 1]

    @cached_property
    def words(self) -> list[str]:
        """The other parameters. Fortran adds the length of each letter at the end."""
        own = [name for name in self.family.parameters if name not in self.floats]
        if self.spelling.is_cblas:
            return ["order", *own]
        return [*own, *(f"length of {name}" for name in own if name in OPTIONS)]


ENTRIES = tuple(
    Entry(family, NUMBERS[letter], spelling)
    for family in FAMILIES
    for letter in family.letters
    for spelling in SPELLINGS
)
BY_SYMBOL = {entry.symbol: entry for entry in ENTRIES}
