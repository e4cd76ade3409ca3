"""Contractions: `out[batch, m, n] = epilogue(sum over k of a[batch, m, k] * b[batch, k, n])`."""

from collections.abc import Mapping
from dataclasses import dataclass

from .dtypes import DType
from .expr import Expr


@dataclass(frozen=True)
class Access:
    """Where an operand keeps each element: a stride, in elements, for every axis that it varies with."""

    name: str
    strides: Mapping[str, int]
    constant: bool = False

    def stride(self, axis: str) -> int:
        return self.strides.get(axis, 0)


@dataclass(frozen=True)
class Contraction:
    extents: Mapping[str, int]
    dtype: DType
    a: Access
    b: Access
    out: Access
    epilogue: Expr
    epilogue_inputs: tuple[Access, ...]

    @property
    def operands(self) -> tuple[Access, ...]:
        """Every operand, in the order in which a kernel takes them."""
        return (self.a, self.b, *self.epilogue_inputs, self.out)

    def is_dense(self, access: Access, axis: str) -> bool:
        """Whether one vector load reads neighbours along `axis`."""
        return access.stride(axis) == 1 or self.extents[axis] == 1
