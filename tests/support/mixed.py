"""A product whose operands, sums and results may all differ in type."""

from dataclasses import dataclass, replace

from tilewright.ir.contraction import SUM, Types
from tilewright.ir.epilogue import extra
from tilewright.ir.expr import cast, symbol
from tilewright.ir.matmul import Matmul
from tilewright.ir.operand import Role

# The types of a, of b, of the sums and of the result.
MIXTURES = [
    "uint8 int8 int32 int32",
    "uint8 int8 int32 int8",
    "int8 uint8 int32 int64",
    "f32 bf16 f32 f32",
    "bf16 bf16 f32 bf16",
    "f32 f32 f64 f32",
    "f16 f32 f32 f64",
]


@dataclass(frozen=True, kw_only=True)
class Mixed(Matmul):
    """`result(sum + residual)`, where the residual has the result's type."""

    types: Types

    @property
    def inputs(self):
        a, b, residual = super().inputs
        return replace(a, dtype=self.types.a), replace(b, dtype=self.types.b), residual

    @property
    def output(self):
        return replace(super().output, dtype=self.types.result)

    @property
    def epilogue(self):
        total, result = self.types.sum, self.types.result
        return cast(symbol(SUM, total) + cast(extra(Role.RESIDUAL, result), total), result)
