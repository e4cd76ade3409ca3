"""BLAS's routines as workloads, all row-major. Each lowers to an `Update`."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from .dtypes import INT64, Array
from .errors import SpecError
from .matmul import Matmul
from .operand import Operand, Role
from .update import CALL, CALL_BYTES, NUMBERS, SLOTS, Kind, Matrix, Number, Structure, Update, Use, pack_call
from .workload import Workload, spell_sizes


@dataclass(frozen=True, kw_only=True)
class Routine(Workload):
    """Its kernel takes `a`, then `b` if it has one, the record of the call, and the result, which it may also read."""

    sizes: ClassVar[tuple[str, ...]]
    flags: ClassVar[tuple[str, ...]]
    """The fields that a spec spells as sizes, and those that it spells as options with no value."""
    names: ClassVar[Mapping[str, tuple[str, str]]]
    """For each slot that it uses, BLAS's names for the array and for its leading dimension."""
    vectors: ClassVar[tuple[str, ...]] = ()
    """The slots that a caller passes as vectors."""
    needs_complex: ClassVar[bool] = False
    has_real_scalars: ClassVar[bool] = False

    number: Number = NUMBERS["s"]
    leading: tuple[int, int, int] = (0, 0, 0)
    """The leading dimension at which each slot is tuned. It is 0 for a matrix whose rows lie end to end."""

    def __post_init__(self) -> None:
        """Settings that make no difference get one spelling, so that they are one tuning key."""
        if not self.number.is_complex:
            if self.needs_complex:
                raise SpecError(f"{self.operator} needs the type c64 or c128")
            for flag in {"conja", "conjb"} & set(self.flags):
                object.__setattr__(self, flag, False)
        leading = dict.fromkeys(SLOTS, 0)
        for matrix in self.matrices:
            if matrix.leading < matrix.columns:
                array, option = self.names[matrix.name]
                raise SpecError(f"{option} must be at least {matrix.columns}, the length of a row of {array}")
            if matrix.leading > matrix.columns and matrix.rows > 1:
                leading[matrix.name] = matrix.leading
        object.__setattr__(self, "leading", tuple(leading.values()))

    def __str__(self) -> str:
        words = [self.operator, spell_sizes(*(getattr(self, name) for name in self.sizes))]
        if self.batches > 1:
            words.append(f"batch={self.batches}")
        if self.number != NUMBERS["s"]:
            words.append(self.number.name)
        words += [flag for flag in self.flags if getattr(self, flag)]
        words += [f"{self.names[slot][1]}={ld}" for slot, ld in zip(SLOTS, self.leading, strict=True) if ld]
        return ":".join(words)

    @abstractmethod
    def lower(self) -> Update: ...

    @property
    def batches(self) -> int:
        return self.lower().batch

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """The arrays that a caller passes. The last is the result."""
        return self.lower().matrices

    @property
    def has_beta(self) -> bool:
        return not self.lower().is_in_place

    @property
    def inputs(self) -> tuple[Operand, ...]:
        call = Operand(CALL, (CALL_BYTES // INT64.size,), INT64, role=Role.CALL)
        read = self.matrices[:-1]
        weights = [each for each in read if each.name not in self.vectors][-1]
        roles = (Role.WEIGHTS if each is weights else Role.DATA for each in read)
        return (*map(self._storage, read, roles), call)

    @property
    def output(self) -> Operand:
        return self._storage(self.matrices[-1])

    @property
    def flops(self) -> int:
        """Those that the routine needs, which for a triangle is about half of a full product's."""
        update = self.lower()
        products = math.prod(update.extents.values())
        for matrix in update.matrices:
            if matrix.structure and (matrix.name == "out" or not matrix.structure.is_mirrored):
                products = products // matrix.rows * (matrix.rows + 1) // 2
        return 2 * self.number.parts**2 * products

    @property
    def bare(self) -> Self:
        return replace(self, leading=(0, 0, 0))

    def timing_inputs(self) -> dict[str, Array]:
        return {CALL: self.call_record()}

    def call_record(
        self,
        alpha: complex = 1,
        beta: complex = 0,
        leading: Mapping[str, int] | None = None,
        batch_strides: Mapping[str, int] | None = None,
    ) -> Array:
        """The operand `call`. Strides go by slot, and by default are those at which the kernel is tuned."""
        leading = {each.name: each.leading for each in self.matrices} | dict(leading or {})
        strides = {each.name: each.rows * leading[each.name] for each in self.matrices} | dict(batch_strides or {})
        by_slot = ([each.get(slot, 0) for slot in SLOTS] for each in (leading, strides))
        return np.frombuffer(pack_call(self.number, alpha, beta, *by_slot), np.int64)

    def _matrix(self, slot: str, rows: int, columns: int, structure: Structure | None = None) -> Matrix:
        return Matrix(slot, rows, columns, self.leading[SLOTS.index(slot)] or columns, structure)

    def _use(self, slot: str, rows: int, columns: int, transposed: bool = False, conjugated: bool = False) -> Use:
        """`rows` and `columns` are as the product sees them."""
        stored = (columns, rows) if transposed else (rows, columns)
        return Use(self._matrix(slot, *stored), transposed, conjugated)

    def _storage(self, matrix: Matrix, role: Role = Role.DATA) -> Operand:
        """The memory that a matrix spans at the tuned strides, as an array of its numbers' parts."""
        shape = (self.batches, matrix.rows, matrix.leading * self.number.parts)
        return Operand(matrix.name, shape, self.number.part, role=role)


@dataclass(frozen=True)
class Gemm(Routine):
    """`c = alpha * op(a) @ op(b) + beta * c`, for each matrix of a batch."""

    operator = "gemm"
    sizes = ("m", "n", "k")
    flags = ("ta", "tb", "conja", "conjb")
    names: ClassVar = {"a": ("a", "lda"), "b": ("b", "ldb"), "out": ("c", "ldc")}

    m: int
    n: int
    k: int
    batch: int = 1
    ta: bool = False
    tb: bool = False
    conja: bool = False
    conjb: bool = False

    @property
    def as_matmul(self) -> Matmul | None:
        """The same product of dense arrays with no scalars, if it is real."""
        if self.number.is_complex:
            return None
        return Matmul(self.m, self.n, self.k, self.batch, self.ta, self.tb, dtype=self.number.part)

    def lower(self) -> Update:
        a = self._use("a", self.m, self.k, self.ta, self.conja)
        b = self._use("b", self.k, self.n, self.tb, self.conjb)
        return Update(self.number, a, b, self._use("out", self.m, self.n), self.batch)


@dataclass(frozen=True)
class Gemv(Routine):
    """`y = alpha * op(a) @ x + beta * y`, where `a` is stored as m by n."""

    operator = "gemv"
    sizes = ("m", "n")
    flags = ("ta", "conja")
    names: ClassVar = {"a": ("a", "lda"), "b": ("x", "incx"), "out": ("y", "incy")}
    vectors = ("b", "out")

    m: int
    n: int
    ta: bool = False
    conja: bool = False

    def lower(self) -> Update:
        a = self._use("a", self.m, self.n, conjugated=self.conja)
        if self.ta:  # As a row times the matrix, so that vectors run along the matrix's rows.
            x, y = self._use("b", 1, self.m, transposed=True), self._use("out", 1, self.n, transposed=True)
            return Update(self.number, x, a, y)
        return Update(self.number, a, self._use("b", self.n, 1), self._use("out", self.m, 1))


@dataclass(frozen=True)
class Syrk(Routine):
    """One triangle of `c = alpha * a @ a.T + beta * c`, or with `ta` of `a.T @ a`."""

    operator = "syrk"
    sizes = ("n", "k")
    flags = ("upper", "ta")
    names: ClassVar = {"a": ("a", "lda"), "out": ("c", "ldc")}
    kind: ClassVar[Kind] = Kind.SYMMETRIC

    n: int
    k: int
    upper: bool = False
    ta: bool = False

    def lower(self) -> Update:
        conjugates = self.kind is Kind.HERMITIAN
        a = self._use("a", self.n, self.k, self.ta, conjugates and self.ta)
        b = Use(a.matrix, not self.ta, conjugates and not self.ta)
        return Update(self.number, a, b, Use(self._matrix("out", self.n, self.n, Structure(self.kind, self.upper))))


class Herk(Syrk):
    """The same with conjugate transposes. Alpha, beta and the diagonal are real."""

    operator = "herk"
    kind = Kind.HERMITIAN
    needs_complex = True
    has_real_scalars = True


@dataclass(frozen=True)
class Symm(Routine):
    """`c = alpha * a @ b + beta * c`, or with `right` `b @ a`, where one triangle of a symmetric `a` is stored."""

    operator = "symm"
    sizes = ("m", "n")
    flags = ("right", "upper")
    names: ClassVar = Gemm.names
    kind: ClassVar[Kind] = Kind.SYMMETRIC

    m: int
    n: int
    right: bool = False
    upper: bool = False

    def lower(self) -> Update:
        side = self.n if self.right else self.m
        a = Use(self._matrix("a", side, side, Structure(self.kind, self.upper)))
        b, out = self._use("b", self.m, self.n), self._use("out", self.m, self.n)
        return Update(self.number, b, a, out) if self.right else Update(self.number, a, b, out)


class Hemm(Symm):
    """The same with a Hermitian `a`."""

    operator = "hemm"
    kind = Kind.HERMITIAN
    needs_complex = True


@dataclass(frozen=True)
class Trmm(Routine):
    """`b = alpha * op(a) @ b`, or with `right` `b @ op(a)`, where `a` is triangular."""

    operator = "trmm"
    sizes = ("m", "n")
    flags = ("right", "upper", "ta", "conja", "unit")
    names: ClassVar = {"a": ("a", "lda"), "out": ("b", "ldb")}
    solves: ClassVar[bool] = False

    m: int
    n: int
    right: bool = False
    upper: bool = False
    ta: bool = False
    conja: bool = False
    unit: bool = False

    def lower(self) -> Update:
        side = self.n if self.right else self.m
        structure = Structure(Kind.UNIT_TRIANGULAR if self.unit else Kind.TRIANGULAR, self.upper)
        a, b = Use(self._matrix("a", side, side, structure), self.ta, self.conja), self._use("out", self.m, self.n)
        left, right = (b, a) if self.right else (a, b)
        return Update(self.number, left, right, b, solves=self.solves)

    def timing_inputs(self) -> dict[str, Array]:
        """Each call works on the last one's result. With `a` this near the identity, that never becomes subnormal."""
        stored = self.matrices[0]
        a = np.full((stored.rows, stored.leading), 2.0**-60, self.number.numpy)
        np.fill_diagonal(a, 1)
        return super().timing_inputs() | {"a": a}


class Trsm(Trmm):
    """The same with the inverse of `op(a)`."""

    operator = "trsm"
    solves = True


ROUTINES: dict[str, type[Routine]] = {each.operator: each for each in (Gemm, Gemv, Syrk, Herk, Symm, Hemm, Trmm, Trsm)}
