"""The workload that spells any loop nest: fused elementwise steps, reductions, transposes, pooling, gathers."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

from .errors import SpecError
from .expr import Expr, nodes
from .functions import REDUCTIONS
from .indexing import load, rewrite
from .nest import Nest, Stage
from .notation import show
from .operand import Operand
from .sizes import Dim, Size, Symbol, least, symbols_in, value_of
from .workload import Workload, spell_ranges, spell_sizes, stand_in

MAX_INPUTS = 32
MAX_POINTS = 2**46


@dataclass(frozen=True)
class Loops(Workload):
    operator: ClassVar[str] = "loops"

    nest: Nest

    def __post_init__(self) -> None:
        if len(self.inputs) > MAX_INPUTS:
            raise SpecError(f"a loop nest has at most {MAX_INPUTS} inputs")
        if least(self.nest.points) > MAX_POINTS:
            raise SpecError("its loops are too long to ever finish")

    def __str__(self) -> str:
        declared = [f"{x.name}={x.dtype}[{','.join(map(str, x.shape))}]" for x in self.inputs]
        head = [spell_sizes(*self.nest.shape), *spell_ranges(self.symbols)]
        return ":".join([self.operator, *head, *declared, f"out={show(self.nest.value)}"])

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

    @cached_property
    def varying(self) -> tuple[Size, ...]:
        sizes = list(self.nest.shape)
        for node in nodes(self.nest.value):
            if node.op in REDUCTIONS:
                sizes += [each.extent for each in node.detail]
            sizes += node.operand.shape if node.op == "load" else [node.detail] if node.op == "size" else []
        return tuple(dict.fromkeys(each for each in sizes if isinstance(each, Size)))

    def resized(self, change: Callable[[Dim], Dim]) -> Self:
        return type(self)(self.nest.resized(change))

    def generic(self) -> tuple[Self, tuple[Dim, ...]]:
        """Strides tie a nest's sizes together, so its symbols are only renamed, or joined into products."""
        if not self.symbols:
            return self, ()
        renamed: dict[str, Dim] = {}
        values: dict[Symbol, Dim] = {}
        for number, group in enumerate(_inseparable(self.varying)):
            product = math.prod(each.size for each in group)
            new = stand_in(number, product)
            values[new] = product
            renamed |= {each.name: new.size if each is group[0] else 1 for each in group}
        generic = self.at(renamed)
        return generic, tuple(values[each] for each in generic.symbols)

    def lower(self) -> Nest:
        """Move into a stage of its own each reduction that would be repeated along an outer axis that it ignores."""
        axes = [each for each in self.nest.axes if each.extent != 1]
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


def _inseparable(sizes: tuple[Size, ...]) -> list[list[Symbol]]:
    """Group the symbols that only ever appear as one product, such as `batch*length`."""
    groups: dict[Symbol, list[Symbol]] = {each: [each] for each in symbols_in(*sizes)}
    for first, other in itertools.combinations(list(groups), 2):
        if first in groups and other in groups:
            whole = Symbol("the product", 0).size
            joined = (value_of(each, {first.name: whole, other.name: 1}) for each in sizes)
            if sizes == tuple(value_of(each, {"the product": first.size * other.size}) for each in joined):
                groups[first] += groups.pop(other)
    return list(groups.values())
