"""The workload of a user's own kernel. Its spec names it, and a hash of its source tells its versions apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

from .blocks import BlockProgram
from .dtypes import Array
from .errors import UnsupportedError
from .evaluate import Estimate
from .operand import Operand
from .workload import Workload


class Definition(Protocol):
    @property
    def choices(self) -> Mapping[str, Sequence[Any]]: ...

    def admits(self, chosen: Mapping[str, Any]) -> bool: ...

    def program(self, chosen: Mapping[str, Any] | None = None) -> BlockProgram:
        """By default, for the first choices that it admits."""

    def expectation(self, inputs: Mapping[str, Array]) -> Estimate: ...


@dataclass(frozen=True)
class Custom(Workload):
    operator: ClassVar[str] = "kernel"

    name: str
    digest: str
    arrays: tuple[Operand, ...]
    """The inputs, then the result."""
    known: Definition | None = field(default=None, compare=False)
    """None if it was read from a spec."""

    def __str__(self) -> str:
        declared = (f"{x.name}={x.dtype}[{','.join(map(str, x.shape))}]" for x in self.arrays)
        return ":".join([self.operator, f"{self.name}@{self.digest}", *declared])

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.arrays[:-1]

    @property
    def output(self) -> Operand:
        return self.arrays[-1]

    @cached_property
    def flops(self) -> int:
        return self.known.program().flops if self.known else 0

    @property
    def definition(self) -> Definition:
        if not self.known:
            raise UnsupportedError(
                f"a spec does not hold the source of {self.name}; give the kernel itself as the source"
            )
        return self.known

    def lower(self) -> Self:
        return self
