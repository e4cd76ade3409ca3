"""Matrix products."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from .contraction import Contraction
from .dtypes import DType
from .errors import SpecError
from .expr import Expr, axis
from .indexing import load
from .operand import Operand
from .workload import Fused, spell_sizes

_LEAST_HALF = 256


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
    blas: bool = False
    """Whether a call to the installed BLAS is one of the candidates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blas and self.dtype.kind != "float":
            raise SpecError(f"option blas needs f32 or f64, not {self.dtype}")

    def __str__(self) -> str:
        head = [spell_sizes(self.m, self.n, self.k), *[f"batch={self.batch}"] * (self.batch > 1)]
        return self._spell(head, {"ta": self.ta, "tb": self.tb}) + ":blas" * self.blas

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

    @property
    def exact(self) -> Self:
        return replace(super().exact, blas=False)

    @property
    def strassen_levels(self) -> list[int]:
        """How often it may be cut in halves, under `fast`."""
        sides, is_allowed = (self.m, self.n, self.k), self.fast and self.dtype.kind == "float" and self.batch == 1
        return [
            x for x in (1, 2) if is_allowed and all(side % 2**x == 0 and side >> x >= _LEAST_HALF for side in sides)
        ]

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
