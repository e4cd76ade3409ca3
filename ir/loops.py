"""The workload that spells any loop nest: fused elementwise steps, reductions, transposes, pooling, gathers."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from .errors import SpecError
from .nest import Nest
from .notation import show
from .operand import Operand
from .workload import Workload, spell_sizes

MAX_INPUTS = 32
MAX_POINTS = 2**46


@dataclass(frozen=True)
class Loops(Workload):
    operator: ClassVar[str] = "loops"

    nest: Nest

    def __post_init__(self) -> None:
        if len(self.inputs) > MAX_INPUTS:
            raise SpecError(f"a loop nest has at most {MAX_INPUTS} inputs")
        if self.nest.points > MAX_POINTS:
            raise SpecError("its loops are too long to ever finish")

    def __str__(self) -> str:
        declared = [f"{x.name}={x.dtype}[{','.join(map(str, x.shape))}]" for x in self.inputs]
        return ":".join([self.operator, spell_sizes(*self.nest.shape), *declared, f"out={show(self.nest.value)}"])

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        """In the order of their names, with `x2` before `x10`."""
        return tuple(sorted(self.nest.operands, key=lambda x: (x.name.rstrip("0123456789"), len(x.name), x.name)))

    @property
    def output(self) -> Operand:
        return Operand("out", self.nest.shape, self.nest.value.dtype)

    @property
    def flops(self) -> int:
        return self.nest.operations

    def lower(self) -> Nest:
        return self.nest
