"""Matrix products."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from .contracting import Contracting
from .contraction import Contraction
from .dtypes import DType
from .errors import SpecError
from .expr import Expr, axis
from .indexing import load
from .operand import Operand, Role
from .workload import load_extra, spell_sizes

_LEAST_HALF = 256
"""Strassen's algorithm halves a side only if the halves are at least this long."""


@dataclass(frozen=True)
class Matmul(Contracting):
    operator: ClassVar[str] = "matmul"

    m: int
    n: int
    k: int
    batch: int = 1
    ta: bool = False
    tb: bool = False
    blas: bool = False
    """Whether a call to the installed BLAS is one of the candidates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blas and self.dtype.kind != "float":
            raise SpecError(f"option blas needs f32 or f64, not {self.dtype}")
        if self.blas and not self.is_plain_float:
            raise SpecError("option blas needs one type throughout, and an epilogue of biases and residuals only")
        if self.blas and self.weight_format:
            raise SpecError("options blas and format exclude each other, since a library reads weights unpacked")

    def __str__(self) -> str:
        head = [spell_sizes(self.m, self.n, self.k)]
        if self.batch != 1:
            head.append(f"batch={self.batch}")
        spec = self._spell(head, {"ta": self.ta, "tb": self.tb})
        return f"{spec}:blas" if self.blas else spec

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def inputs(self) -> tuple[Operand, ...]:
        a = self._matrix("a", (self.k, self.m) if self.ta else (self.m, self.k), self.dtype)
        b = self._matrix("b", (self.n, self.k) if self.tb else (self.k, self.n), self.weight_type)
        return (a, replace(b, constant=self.const, role=Role.WEIGHTS), *self.extras(self.n))

    @property
    def output(self) -> Operand:
        return self._matrix("out", (self.m, self.n), self.result_dtype)

    @property
    def exact(self) -> Self:
        return replace(super().exact, blas=False)

    @property
    def strassen_levels(self) -> list[int]:
        """The numbers of times that Strassen's algorithm may halve this product. There are none without `fast`."""
        if not self.fast or not self.is_plain_float or self.symbols or self.batch > 1:
            return []

        def can_halve(times: int) -> bool:
            return all(side % 2**times == 0 and side >> times >= _LEAST_HALF for side in (self.m, self.n, self.k))

        return list(filter(can_halve, (1, 2)))

    @property
    def may_mix_sums(self) -> bool:
        return bool(self.strassen_levels)

    def allowing(self, fast: bool, blas: bool) -> Self:
        allowed = super().allowing(fast, blas)
        may_call = self.is_plain_float and not self.symbols
        return replace(allowed, blas=True, weight_format=None) if blas and may_call else allowed

    def reading_transposed(self, operand: Operand) -> Self | None:
        if operand.role is Role.WEIGHTS:
            return replace(self, tb=not self.tb)
        return replace(self, ta=not self.ta) if operand.role is Role.DATA else None

    def lower(self) -> Contraction:
        return self.contraction()

    def contraction(self) -> Contraction:
        batch, m, n, k = (axis(name, getattr(self, name)) for name in ("batch", "m", "n", "k"))
        a, b, *extras = self.inputs

        def at(operand: Operand, row: Expr, column: Expr) -> Expr:
            return load(operand, *(batch, row, column)[-len(operand.shape) :])

        return Contraction(
            batch=(batch,),
            m=(m,),
            n=(n,),
            k=(k,),
            a=at(a, k, m) if self.ta else at(a, m, k),
            b=at(b, n, k) if self.tb else at(b, k, n),
            out=at(self.output, m, n),
            epilogue=self.epilogue,
            extras=tuple(load_extra(each, *(batch, m, n)[-len(self.output.shape) :]) for each in extras),
            weight_format=self.weight_format,
            short_sums=self.short_sums,
        )

    def _matrix(self, name: str, shape: tuple[int, int], dtype: DType) -> Operand:
        return Operand(name, (self.batch, *shape) if self.batch != 1 else shape, dtype)
