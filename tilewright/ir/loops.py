"""The workload that spells any loop nest: fused elementwise steps, reductions, transposes, pooling, gathers."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from .errors import SpecError
from .expr import Expr
from .functions import REDUCTIONS
from .indexing import load, rewrite
from .nest import Nest, Stage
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
        """The operands that the nest loads, sorted by name, with `x2` before `x10`."""
        return tuple(sorted(self.nest.operands, key=lambda x: (x.name.rstrip("0123456789"), len(x.name), x.name)))

    @property
    def output(self) -> Operand:
        return Operand("out", self.nest.shape, self.nest.value.dtype)

    @property
    def flops(self) -> int:
        return self.nest.operations

    def lower(self) -> Nest:
        """Move into a stage of its own each reduction that would be repeated along an outer axis that it ignores."""
        axes = [each for each in self.nest.axes if each.extent > 1]
        stages: list[Stage] = []

        def staged(node: Expr) -> Expr:
            own = [each for each in axes if each in node.axes]
            can_be_hoisted = own == axes[: len(own)]
            is_inside_reduction = not node.axes <= set(self.nest.axes)
            if node.op not in REDUCTIONS or can_be_hoisted or is_inside_reduction:
                return node
            nest = Nest((*own, *(each for each in self.nest.axes if each.extent == 1)), node)
            copy = Operand(f"reduction {len(stages)}", nest.shape, node.dtype)
            stages.append(Stage(copy, copy, nest))
            return load(copy, *nest.axes)

        value = rewrite(self.nest.value, staged)
        return Nest(self.nest.axes, value, tuple(stages)) if stages else self.nest
