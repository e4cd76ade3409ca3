"""Matrix products."""

from dataclasses import dataclass
from typing import ClassVar

from .contraction import Contraction
from .dtypes import DType
from .expr import Expr, axis
from .indexing import load
from .operand import Operand
from .workload import Fused, spell_sizes


@dataclass(frozen=True)
class Matmul(Fused):
    operator: ClassVar[str] = "matmul"
    weights: ClassVar[str] = "b"

    m: int
    n: int
    k: int
    batch: int = 1
    ta: bool = False
    tb: bool = False

    def __str__(self) -> str:
        head = [spell_sizes(self.m, self.n, self.k), *[f"batch={self.batch}"] * (self.batch > 1)]
        return self._spell(head, {"ta": self.ta, "tb": self.tb})

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def inputs(self) -> tuple[Operand, ...]:
        a = self._matrix("a", (self.k, self.m) if self.ta else (self.m, self.k), self.dtype)
        b = self._matrix("b", (self.n, self.k) if self.tb else (self.k, self.n), self.dtype, self.const)
        return (a, b, *self.extras(self.n))

    @property
    def output(self) -> Operand:
        return self._matrix("out", (self.m, self.n), self.dtype.wide)

    def lower(self) -> Contraction:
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
            extras=tuple(at(each, m, n) for each in extras),
        )

    def _matrix(self, name: str, shape: tuple[int, int], dtype: DType, constant: bool = False) -> Operand:
        return Operand(name, (self.batch, *shape) if self.batch > 1 else shape, dtype, constant)
