"""Small arrays whose elements are sizes, such as a shape and whatever a model computes from one.

They are ordinary loop nests, so a kernel can read them. Here they are also evaluated at compile time, in symbols.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np

from .assumptions import greater, lesser
from .dtypes import BOOL, INT64, DType
from .expr import Expr, apply, constant, where
from .formula import loops
from .functions import REDUCTIONS
from .graph import Node, Tensor, ancestry
from .interpreter import constant_value
from .loops import Loops
from .sizes import Dim, UndecidedError, is_fixed

MAX_ELEMENTS = 32

_known: MutableMapping[Node, list[Dim | None]] = WeakKeyDictionary()


def tensor_of_sizes(sizes: Sequence[Dim], shape: Sequence[int], dtype: DType = INT64) -> Tensor:
    """It is a constant if the sizes are fixed."""
    if is_fixed(*sizes):
        return Tensor.constant(np.array(sizes, dtype.numpy).reshape(shape))

    def element(index: Expr) -> Expr:
        value = constant(sizes[-1], dtype)
        for place, size in enumerate(sizes[:-1]):
            value = where(apply("eq", index, place), size, value)
        return value

    node = loops([len(sizes)], element).node
    _known[node] = list(sizes)
    return Tensor(node, tuple(shape))


def sizes_in(node: Node) -> list[Dim] | None:
    """A node's elements, if it is a small array of whole numbers that follow from constants and sizes alone."""
    elements = some_sizes_in(node)
    known = [each for each in elements or () if each is not None]
    return known if elements is not None and len(known) == len(elements) else None


def some_sizes_in(node: Node) -> list[Dim | None] | None:
    """As `sizes_in`, with None for each element that follows from anything else."""
    if not _is_small_and_whole(node):
        return None
    for each in ancestry([node], lambda each: each in _known or not _is_small_and_whole(each)):
        _known[each] = _elements(each)
    return _known[node]


def follows_from_sizes(node: Node) -> bool:
    """Whether it depends on no input's elements, and on no loop's state."""
    return all(each.is_step or each.value is not None for each in ancestry([node]))


def resolved(x: Tensor) -> Tensor:
    """The same array without the steps that led to it, if it holds sizes. What is fixed in a shape becomes constant."""
    if x.node.value is not None or (sizes := sizes_in(x.node)) is None:
        return x
    return tensor_of_sizes(sizes, x.shape, x.dtype)


def _is_small_and_whole(node: Node) -> bool:
    return not node.dtype.is_real and is_fixed(node.size) and node.size <= MAX_ELEMENTS


def _elements(node: Node) -> list[Dim | None]:
    if (value := constant_value(node)) is not None:
        return list(map(int, value.tolist()))
    if not isinstance(node.workload, Loops):
        return [None] * node.size
    nest, arrays = node.workload.nest, {name: _known.get(each) for name, each in node.named.items()}

    def element(point: Mapping[Expr, int]) -> Dim | None:
        try:
            return _Evaluation(arrays, point).of(nest.value)
        except UndecidedError:
            return None

    return list(map(element, _points(nest.axes)))


def _points(axes: Sequence[Expr]) -> list[dict[Expr, int]]:
    if not all(is_fixed(each.extent) and each.extent <= MAX_ELEMENTS for each in axes):
        raise UndecidedError("a reduction is too long to follow")
    return [dict(zip(axes, at, strict=True)) for at in itertools.product(*(range(each.extent) for each in axes))]


def _is_equal(left: Dim, right: Dim) -> bool:
    """Where the answer varies between calls, `==` would give False. The orderings raise an `UndecidedError` instead."""
    return left == right or 0 <= left - right <= 0


def _truncated_remainder(left: Dim, right: Dim) -> Dim:
    if not right:
        return 0
    return left % abs(right) if left >= 0 else -(-left % abs(right))


_MEANINGS: Mapping[str, Callable[..., Dim]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le")},
    "floordiv": lambda left, right: left // right if right else 0,
    "mod": lambda left, right: left % right if right else 0,
    "fmod": _truncated_remainder,
    "minimum": lesser,
    "maximum": greater,
    "eq": _is_equal,
    "ne": lambda left, right: not _is_equal(left, right),
}
_LOGIC: Mapping[str, Callable[..., Dim]] = {"and": min, "or": max, "xor": operator.ne, "not": operator.not_}


class _Evaluation:
    """A nest's value at one point. A bool is 0 or 1. Whatever cannot be said of every call is an `UndecidedError`."""

    def __init__(self, arrays: Mapping[str, Sequence[Dim | None] | None], point: Mapping[Expr, int]) -> None:
        self._arrays, self._point = arrays, point
        self._values: dict[Expr, Dim] = dict(point)

    def of(self, node: Expr) -> Dim:
        if node not in self._values:
            if node.dtype.is_real:
                raise UndecidedError("a size goes through a floating-point number")
            value = self._compute(node)
            # A type of 32 bits or more is taken to hold any size. Elsewhere a value must be seen not to wrap.
            low, high = node.dtype.limits
            if (is_fixed(value) or node.dtype.size < 4 or not low) and not low <= value <= high:
                raise UndecidedError(f"{value} does not fit {node.dtype}")
            self._values[node] = value + 0  # This turns a bool into 0 or 1.
        return self._values[node]

    def _compute(self, node: Expr) -> Dim:
        first = node.arguments[0] if node.arguments else node
        if node.op in ("constant", "size"):
            number: Dim = node.detail
            return number
        if node.op in ("load", "pad"):
            element = self._element(node if node.op == "load" else first)
            return element if element is not None else self.of(node.arguments[1]) if node.op == "pad" else 0
        if node.op == "where":
            return self.of(node.arguments[1 if self.of(first) else 2])
        if node.op == "cast":
            return not _is_equal(self.of(first), 0) if node.dtype == BOOL else self.of(first)
        if node.op in REDUCTIONS:
            terms = (_Evaluation(self._arrays, {**self._point, **at}).of(first) for at in _points(node.detail))
            return reduce(self._meaning(REDUCTIONS[node.op].combines, node), terms)
        return self._meaning(node.op, node)(*map(self.of, node.arguments))

    def _meaning(self, name: str, node: Expr) -> Callable[..., Dim]:
        if not (meaning := _MEANINGS.get(name) or (_LOGIC.get(name) if node.dtype == BOOL else None)):
            raise UndecidedError(f"{name} of a size is not a size")
        return meaning

    def _element(self, element: Expr) -> Dim | None:
        """It is None outside the operand."""
        indices, operand = list(map(self.of, element.arguments)), element.operand
        if not all(0 <= index < size for index, size in zip(indices, operand.shape, strict=True)):
            return None
        array = self._arrays[operand.name]
        if not array or (value := array[sum(map(operator.mul, indices, operand.strides))]) is None:
            raise UndecidedError("a size follows from an array's values")
        return value
