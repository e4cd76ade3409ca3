"""Loop nests over a graph's nodes: the form in which front ends write them, and passes take them apart."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .canonical import canonical
from .expr import Expr, Term, axis, constant, loads, nodes
from .functions import REDUCTIONS
from .graph import Node, Tensor
from .indexing import Affine, affine, guards, load, offset, substitute, unravel
from .loops import Loops
from .nest import Nest
from .operand import Operand

_numbers = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Bound(Operand):
    """A node, in some shape."""

    node: Node


def fresh(extent: int) -> Expr:
    """An axis that no other can be mistaken for."""
    return axis(f"a{next(_numbers)}", extent)


def at(tensor: Tensor, *indices: Term) -> Expr:
    if not tensor.node.size:
        return constant(0, tensor.dtype)
    return load(Bound("", tensor.shape or (1,), tensor.dtype, node=tensor.node), *indices or (0,))


def node_of(element: Expr) -> Node:
    assert isinstance(element.operand, Bound)
    return element.operand.node


def loops(shape: Sequence[int], element: Callable[..., Expr]) -> Tensor:
    """The tensor whose elements `element` gives from their indices."""
    axes = tuple(fresh(size or 1) for size in shape)
    value = element(*axes)
    if 0 in shape:
        return Tensor(Node.constant(np.empty(0, value.dtype.numpy)), tuple(shape))
    return Tensor(Formula(axes, value).node(), tuple(shape))


@dataclass(frozen=True)
class Formula:
    axes: tuple[Expr, ...]
    value: Expr

    @staticmethod
    def of(node: Node) -> "Formula | None":
        """None unless the node is a loop nest."""
        if not isinstance(node.workload, Loops):
            return None
        nest, named = node.workload.nest, node.named
        renamed = {each: fresh(each.extent) for each in (*nest.axes, *(x for r in nest.reductions for x in r.detail))}
        value = _rebind(nest.value, renamed, lambda x: Bound("", x.shape, x.dtype, node=named[x.name]))
        return Formula(tuple(renamed[each] for each in nest.axes), value)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(each.extent for each in self.axes)

    @property
    def position(self) -> Affine:
        """Of each result in the flat array."""
        return position_of(self.axes)

    def is_in_place(self, element: Expr) -> bool:
        """Whether a load reads an array like the result, each element where the result has it."""
        return (
            element.operand.size == math.prod(self.shape) and not guards(element) and offset(element) == self.position
        )

    def reshaped(self, axes: Sequence[Expr]) -> "Formula":
        """The same flat array, indexed by other axes."""
        return Formula(tuple(axes), self.at(position_of(axes).expr))

    def at(self, position: Expr) -> Expr:
        return substitute(self.value, dict(zip(self.axes, unravel(position, self.shape), strict=True)))

    def node(self) -> Node:
        """In canonical form. A mere copy is the node that it copies."""
        scalars = {x: node_of(x).value for x in loads(self.value) if x.operand.size == 1 and not guards(x)}
        values = {
            x: constant(value.astype(np.float64)[0] if x.dtype.is_real else value[0].item(), x.dtype)
            for x, value in scalars.items()
            if value is not None
        }
        padded = {
            node: values[node.arguments[0]]
            for node in nodes(self.value)
            if node.op == "pad" and node.arguments[0] in values
        }
        value = substitute(self.value, values | padded) if values else self.value
        if value.op == "load" and self.is_in_place(value):
            return node_of(value)
        # With names by position, a nest that every layer repeats is only brought into its form once.
        bound = (each for node in nodes(value) if node.op in REDUCTIONS for each in node.detail)
        renamed = {each: axis(f"_{n:03}", each.extent) for n, each in enumerate(dict.fromkeys([*self.axes, *bound]))}
        sources: dict[tuple[Node, object], str] = {}

        def unbound(operand: Operand) -> Operand:
            assert isinstance(operand, Bound)
            name = sources.setdefault((operand.node, operand.shape), f"_{len(sources)}")
            return Operand(name, operand.shape, operand.dtype)

        nest = canonical(tuple(renamed[each] for each in self.axes), _rebind(value, renamed, unbound))
        by_name, inputs = {name: node for (node, _), name in sources.items()}, dict[tuple[Node, object], str]()

        def numbered(operand: Operand) -> Operand:
            return replace(operand, name=inputs.setdefault((by_name[operand.name], operand.shape), f"x{len(inputs)}"))

        workload = Loops(Nest(nest.axes, _rebind(nest.value, {}, numbered)))
        return Node.of(workload, *(node for node, _ in inputs))


def position_of(axes: Sequence[Expr]) -> Affine:
    strides = (math.prod(each.extent for each in axes[place + 1 :]) for place in range(len(axes)))
    return Affine.sum(zip(map(affine, axes), strides, strict=True))


def _rebind(value: Expr, axes: dict[Expr, Expr], operand: Callable[[Operand], Operand]) -> Expr:
    """With other axes and other operands, and nothing else changed."""
    new = dict(axes)
    for node in nodes(value):
        if node not in new:
            detail = operand(node.operand) if node.op == "load" else node.detail
            if node.op in REDUCTIONS:
                detail = tuple(axes.get(each, each) for each in node.detail)
            new[node] = Expr(node.op, tuple(new[each] for each in node.arguments), node.dtype, detail)
    return new[value]
