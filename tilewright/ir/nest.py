"""Loop nests: a dense result, each element of which is one expression of its indices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .errors import SpecError
from .expr import Expr, axis, cost, loads, nodes
from .functions import REDUCTIONS
from .indexing import resized
from .operand import Operand
from .sizes import Dim, typical

AXIS_NAMES = "ijklmnopquvw"


def axes_for(shape: Sequence[int]) -> tuple[Expr, ...]:
    if len(shape) > len(AXIS_NAMES):
        raise SpecError(f"an array has at most {len(AXIS_NAMES)} dimensions, not {len(shape)}")
    return tuple(map(axis, AXIS_NAMES, shape))


@dataclass(frozen=True)
class Nest:
    axes: tuple[Expr, ...]
    value: Expr
    stages: tuple["Stage", ...] = ()
    """The copies and the partial results that `value` reads, which must be made before the nest runs."""

    def __post_init__(self) -> None:
        if stray := sorted(each.name for each in self.value.axes.difference(self.axes)):
            raise SpecError(f"the axis {stray[0]} is used outside its reduction")
        for node in self.reductions:
            inner = (each for each in nodes(node.arguments[0]) if each.op in REDUCTIONS)
            if any(set(node.detail) & each.axes and set(node.detail) & set(each.detail) for each in inner):
                raise SpecError("a reduction inside another runs over the same axis; give it one of its own")

    @staticmethod
    def of(shape: Sequence[int], element: Callable[..., Expr]) -> "Nest":
        axes = axes_for(shape)
        return Nest(axes, element(*axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(each.extent for each in self.axes)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(each.operand for each in loads(self.value)))

    @property
    def reductions(self) -> list[Expr]:
        return [node for node in nodes(self.value) if node.op in REDUCTIONS]

    @property
    def points(self) -> int:
        """The most points at which any one node is evaluated."""
        return max(math.prod(self.shape), *map(_points, nodes(self.value)), key=typical)

    @property
    def operations(self) -> int:
        computed = nodes(self.value, children=lambda node: () if node.op == "load" else node.arguments)
        return max(math.prod(self.shape), sum(cost(node) * _points(node) for node in computed), key=typical)

    def resized(self, change: Callable[[Dim], Dim]) -> "Nest":
        """Pass every size through `change`. The nest must have no stages."""
        assert not self.stages
        return Nest(tuple(resized(each, change) for each in self.axes), resized(self.value, change))


@dataclass(frozen=True)
class Stage:
    """A rearranged copy of one operand, which a kernel reads in its place: padded, transposed or widened."""

    copy: Operand
    """A constant copy is made at compile time. Any other is made by the kernel, in its workspace, before use."""
    source: Operand
    nest: Nest

    @staticmethod
    def of(name: str, source: Operand, nest: Nest) -> "Stage":
        return Stage(Operand(name, nest.shape, nest.value.dtype, source.constant), source, nest)


def _points(node: Expr) -> int:
    reduced = node.detail if node.op in REDUCTIONS else ()
    return math.prod(each.extent for each in (*node.axes, *reduced))
