"""What an expression means, in NumPy: in its own types, or in float64 with the error that rounding explains."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .dtypes import BOOL, Array, DType
from .expr import Expr, nodes
from .functions import FUNCTIONS, REDUCTIONS
from .indexing import guards, offset
from .nest import Nest

ULPS = 4
"""The error allowed in a function that the generator approximates, in epsilons."""
_MAX_EXACT_COST = 12
"""Functions that cost more than this are approximated. The others are rounded correctly."""
_SLOPES = {"erf": 1.13, "gelu": 1.13, "tanh": 1, "relu": 1, "neg": 1, "abs": 1, "add": 1, "sub": 1}
"""For the functions whose slope is bounded, the most by which they can magnify an argument's error."""
_KEEP_WHOLE = ("round", "floor", "ceil", "add", "sub", "maximum", "minimum", "relu", "cast")
"""Where these give a whole number that their type holds, they add no error. So a quantised result has none."""
_BAND, _LARGE = 128, 1 << 16
"""The fewest columns, and the fewest elements, that are worth a step of a copy."""


@dataclass(frozen=True)
class Estimate:
    """A value in high precision, and how far from it rounding alone can take a computed result."""

    value: Array
    error: Array | float = 0.0


def evaluate(nest: Nest, arrays: Mapping[str, Array]) -> Array:
    grid = _Grid(nest, arrays)
    with np.errstate(all="ignore"):
        return _row_major(grid.spread(grid.compute(nest.value))).reshape(nest.shape)


def _row_major(array: Array) -> Array:
    """Copy a transposed array in bands of columns. Row by row, as NumPy would, each element is a cache miss."""
    if not array.ndim or array.shape[-1] <= _BAND or abs(array.strides[-1]) <= array.itemsize or array.size < _LARGE:
        return np.ascontiguousarray(array)
    copy = np.empty(array.shape, array.dtype)
    band = max(_BAND, _LARGE * array.shape[-1] // array.size)
    for start in range(0, array.shape[-1], band):
        copy[..., start : start + band] = array[..., start : start + band]
    return copy


def estimate(nest: Nest, arrays: Mapping[str, Array]) -> Estimate:
    grid = _PreciseGrid(nest, arrays)
    with np.errstate(all="ignore"):
        value = grid.compute(nest.value)
    return Estimate(grid.spread(value), grid.spread(np.asarray(grid.errors[nest.value])))


def estimate_epilogue(epilogue: Expr, given: Mapping[str, Estimate]) -> Estimate:
    grid = _PreciseGrid(Nest((), epilogue), {})
    for node in nodes(epilogue):
        if node.op == "load":
            grid.values[node], grid.errors[node] = given[node.name].value, given[node.name].error
    with np.errstate(all="ignore"):
        return Estimate(grid.compute(epilogue), grid.errors[epilogue])


def convert(x: Array, dtype: DType) -> Array:
    if x.dtype.kind in "biu" or dtype.is_real or dtype == BOOL:
        return x.astype(dtype.numpy)
    # Floats saturate on the way to integers, and NaN becomes 0. The upper limit is set after the cast, since a
    # float64 cannot hold the largest integers of 64 bits exactly.
    low, high = dtype.limits
    x = np.nan_to_num(x.astype(np.float64))
    is_high = x >= high
    below_high = np.where(is_high, 0, np.maximum(x, low)).astype(dtype.numpy)
    return np.where(is_high, dtype.numpy.type(high), below_high)


class _Grid:
    """Evaluates a nest at all its points at once.

    Every axis has an array dimension of its own, along which a value that does not depend on it is broadcast.
    """

    def __init__(self, nest: Nest, arrays: Mapping[str, Array]) -> None:
        self._nest = nest
        self._arrays = arrays
        self._axes = list(dict.fromkeys([*nest.axes, *(each for node in nest.reductions for each in node.detail)]))
        self.values: dict[Expr, Array] = {}

    def compute(self, expr: Expr) -> Array:
        for node in nodes(expr, children=self._needs):
            if node not in self.values:
                self.values[node] = self._node(node)
        return self.values[expr]

    def spread(self, value: Array) -> Array:
        """Broadcast a value to the result's shape."""
        ones = (1,) * (len(self._axes) - len(self._nest.axes))
        return np.broadcast_to(value, self._nest.shape + ones).reshape(self._nest.shape)

    def _needs(self, node: Expr) -> Sequence[Expr]:
        """Return the nodes to compute first. A load that is a strided view of its operand needs no indices."""
        return () if node.op == "load" and not guards(node) and offset(node).is_plain else node.arguments

    def _shape(self, axes: frozenset[Expr]) -> list[int]:
        return [each.extent if each in axes else 1 for each in self._axes]

    def _node(self, node: Expr) -> Array:
        if node.op == "constant":
            return np.array(node.detail, node.dtype.numpy)
        if node.op == "axis":
            return np.arange(node.extent).reshape(self._shape(node.axes))
        if node.op == "load":
            return self._load(node)
        return np.asarray(self._meaning(node)(*(self.values[each] for each in node.arguments)))

    def _meaning(self, node: Expr) -> Callable[..., Array]:
        if node.op in REDUCTIONS:
            return lambda term: self._reduce(node, REDUCTIONS[node.op].meaning, term)
        special: dict[str, Callable[..., Any]] = {
            "where": np.where,
            "pad": lambda element, fill: np.where(self._inside(node.arguments[0]), element, fill),
            "cast": lambda x: convert(x, node.dtype),
            "bits": lambda x: x.astype(node.arguments[0].dtype.numpy).view(node.dtype.numpy),
        }
        return special.get(node.op) or FUNCTIONS[node.op].meaning

    def _reduce(self, node: Expr, meaning: Callable[..., Array], term: Array) -> Array:
        terms = np.broadcast_to(term, np.broadcast_shapes(term.shape, tuple(self._shape(frozenset(node.detail)))))
        return meaning(terms, axis=tuple(map(self._axes.index, node.detail)), keepdims=True, dtype=term.dtype)

    def _load(self, node: Expr) -> Array:
        flat = np.ascontiguousarray(self._arrays[node.name]).reshape(-1).view(np.uint8).view(node.dtype.numpy)
        if not flat.size:
            return np.zeros(self._shape(node.axes), flat.dtype)
        if not self._needs(node):
            form = offset(node)
            strides = [form.coefficient(each) * flat.itemsize for each in self._axes]
            return as_strided(flat[form.constant :], self._shape(node.axes), strides, writeable=False)
        dimensions = zip(node.arguments, node.operand.shape, strict=True)
        elements = flat.reshape(node.operand.shape)[tuple(np.clip(self.values[i], 0, n - 1) for i, n in dimensions)]
        return np.where(self._inside(node), elements, np.zeros((), flat.dtype))

    def _inside(self, element: Expr) -> Array:
        inside = np.array(True)
        if not guards(element):
            return inside
        for index, size in zip(element.arguments, element.operand.shape, strict=True):
            inside = inside & (self.values[index] >= 0) & (self.values[index] < size)
        return inside


class _PreciseGrid(_Grid):
    """Evaluates in float64, and bounds each node's error in its own type.

    A node's error is its own rounding, plus the change that each argument's error could make to it.
    """

    def __init__(self, nest: Nest, arrays: Mapping[str, Array]) -> None:
        super().__init__(nest, arrays)
        self.errors: dict[Expr, Array | float] = {}

    def _meaning(self, node: Expr) -> Callable[..., Array]:
        if node.op == "cast" and node.dtype.is_real:
            return lambda x: x.astype(np.float64)
        return super()._meaning(node)

    def _node(self, node: Expr) -> Array:
        value = super()._node(node)
        if not node.dtype.is_real:
            self.errors[node] = self._error(node, value)
            return value
        value = value.astype(np.float64)
        if node.op != "load" and (overflows := np.isinf(value.astype(node.dtype.numpy))).any():
            value = np.where(overflows, np.copysign(np.inf, value), value)
            self.errors[node] = np.where(overflows, 0, self._error(node, value))
        else:
            self.errors[node] = self._error(node, value)
        return value

    def _error(self, node: Expr, value: Array) -> Array | float:
        if node.op in ("constant", "axis", "load"):
            # If an index is in doubt, a load may give any element at all.
            doubt = sum(self.errors[index] for index in self._needs(node))
            return np.where(doubt, np.inf, 0.0) if np.any(doubt) else 0.0
        arguments = [self.values[each] for each in node.arguments]
        epsilon = node.dtype.epsilon
        smallest = _underflow(node.dtype)
        error: Array | float = 0.0
        if node.op in ("sum", "prod") and epsilon:
            count = math.prod(each.extent for each in node.detail)
            if node.op == "sum":
                error = (ULPS + math.sqrt(count)) * epsilon * self._meaning(node)(np.abs(arguments[0]))
            else:
                error = count * epsilon * np.abs(value) + smallest
        elif epsilon and node.op not in ("where", "pad", "bits"):
            is_approximate = node.op in FUNCTIONS and FUNCTIONS[node.op].cost > _MAX_EXACT_COST
            size = np.abs(arguments[0] if node.op == "gelu" else value)
            error = (ULPS if is_approximate else 1) * epsilon * size + smallest
        moved: Array | float = 0.0
        for place, argument in enumerate(node.arguments):
            if np.any(doubt := self.errors[argument]):
                moved = moved + self._change(node, value, arguments, place, doubt)
        if epsilon and node.op in _KEEP_WHOLE:
            is_exact = (moved == 0) & (value == np.rint(value)) & (np.abs(value) * epsilon <= 1)
            error = np.where(is_exact, 0, error)
        return error + moved

    def _change(self, node: Expr, value: Array, arguments: list[Array], place: int, doubt: Array | float) -> Array:
        """Bound how far a node's value moves when the argument at `place` moves by `doubt` either way."""
        if node.op in _SLOPES:
            return np.asarray(_SLOPES[node.op] * doubt)
        x = arguments[place]
        meaning = self._meaning(node)
        if node.op == "prod":
            return np.asarray(meaning(np.abs(x) + doubt) - np.abs(value))
        if x.dtype == bool:
            moved = [x | (doubt > 0), x & ~np.asarray(doubt > 0)]
        else:
            moved = [(x + sign * doubt).astype(x.dtype) for sign in (1, -1)]
        results = (meaning(*arguments[:place], each, *arguments[place + 1 :]) for each in moved)
        change = np.maximum(*(np.where(each == value, 0, np.abs(each.astype(np.float64) - value)) for each in results))
        if node.op in ("eq", "ne"):
            # The arguments may be equal somewhere between the two ends that were tried.
            change = np.maximum(change, np.abs(arguments[0].astype(np.float64) - arguments[1]) < doubt)
        return np.where(np.isnan(change), np.inf, change)


def _underflow(dtype: DType) -> float:
    """The error that rounding a tiny value explains. Types with f32's range or more may flush it to zero."""
    if not dtype.is_real:
        return 0.0
    least_normal = 2.0 ** (2 - 2 ** (dtype.exponent_bits - 1))
    return float(least_normal * dtype.epsilon if dtype.exponent_bits < 8 else least_normal)
