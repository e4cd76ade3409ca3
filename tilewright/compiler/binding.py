"""From the shapes of a call's arrays to the values of a model's symbols. Loading a model imports this, but not LLVM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.ir.errors import GraphError, OperandError
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Dim, Symbol, describe_values, is_fixed, is_polynomial, symbols_in, value_of

Shape: TypeAlias = tuple[int, ...]


class ShapeError(OperandError):
    """The arrays of a call have shapes that the model was not compiled for."""


@dataclass(frozen=True)
class _Source:
    """The dimension that gives a symbol its value: it is `factor * symbol + rest`, in symbols that came before."""

    symbol: Symbol
    place: int
    axis: int
    factor: Dim
    rest: Dim


class Binding:
    def __init__(self, model: str, inputs: Sequence[Operand]) -> None:
        self._model, self._inputs = model, inputs
        self._sources = _sources(inputs)

    def values(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """Each symbol's value, for inputs of these shapes. They are all checked, against the ranges and each other."""
        for operand, shape in zip(self._inputs, shapes, strict=True):
            if len(shape) != len(operand.shape):
                raise self._wrong_shape(operand, shape)
        values: dict[str, int] = {}
        for source in self._sources:
            size, symbol = shapes[source.place][source.axis], source.symbol
            value, remainder = divmod(size - value_of(source.rest, values), value_of(source.factor, values) or 1)
            if remainder or not symbol.low <= value <= symbol.high:
                operand = self._inputs[source.place]
                allowed = describe_values(value_of(operand.shape[source.axis], values))
                raise ShapeError(
                    f"{operand.name} of {self._model} must have a size {allowed} along axis {source.axis}, "
                    f"but has the shape {shapes[source.place]}"
                )
            values[symbol.name] = value
        for operand, wanted, shape in zip(self._inputs, shapes_at(self._inputs, values), shapes, strict=True):
            if shape != wanted:
                raise self._disagreement(operand, wanted, shape, shapes)
        return values

    def _wrong_shape(self, operand: Operand, shape: Shape) -> ShapeError:
        sizes = ", ".join(map(str, operand.shape))
        ranges = " and ".join(f"{each} in {each.range}" for each in symbols_in(*operand.shape))
        wanted = f"({sizes}) with {ranges}" if ranges else str(operand.shape)
        return ShapeError(f"{operand.name} of {self._model} must have shape {wanted}, not {shape}")

    def _disagreement(self, operand: Operand, wanted: Shape, shape: Shape, shapes: Sequence[Shape]) -> ShapeError:
        axis = next(axis for axis, size in enumerate(shape) if size != wanted[axis])
        if is_fixed(size := operand.shape[axis]):
            return self._wrong_shape(operand, shape)
        givers = (each for each in self._sources if each.symbol in symbols_in(size))
        others = " and ".join(dict.fromkeys(f"{self._inputs[x.place].name} has {shapes[x.place]}" for x in givers))
        return ShapeError(
            f"{operand.name} of {self._model} must have shape {wanted}, not {shape}, since {others}; "
            f"its axis {axis} is {size}, a size {describe_values(size)}"
        )


def shapes_at(operands: Sequence[Operand], values: Mapping[str, int]) -> list[Shape]:
    """A decoder has hundreds of arrays and only a few shapes, so each shape is worked out once."""
    distinct = dict.fromkeys(each.shape for each in operands)
    shapes = {shape: tuple(value_of(size, values) for size in shape) for shape in distinct}
    return [shapes[each.shape] for each in operands]


def operands_at(operands: Sequence[Operand], values: Mapping[str, int]) -> list[Operand]:
    return [replace(each, shape=shape) for each, shape in zip(operands, shapes_at(operands, values), strict=True)]


def _sources(inputs: Sequence[Operand]) -> list[_Source]:
    """Order the symbols so that each follows from one dimension. A dimension that is a bare symbol is preferred."""
    places = [(place, axis, size) for place, each in enumerate(inputs) for axis, size in enumerate(each.shape)]
    waiting = set(symbols_in(*(size for *_, size in places)))
    places.sort(key=lambda each: len(symbols_in(each[2])))
    sources = []
    while waiting:
        found = (_solved(place, axis, size, waiting) for place, axis, size in places)
        if not (source := next(filter(None, found), None)):
            raise GraphError(f"no input's shape gives the size {min(map(str, waiting))}")
        sources.append(source)
        waiting.remove(source.symbol)
    return sources


def _solved(place: int, axis: int, size: Dim, unknown: set[Symbol]) -> _Source | None:
    """Solve a dimension for its one unknown symbol, if it is linear in that."""
    own = [each for each in symbols_in(size) if each in unknown]
    if len(own) != 1 or not is_polynomial(size):
        return None
    rest = value_of(size, {own[0].name: 0})
    factor = value_of(size, {own[0].name: 1}) - rest
    return _Source(own[0], place, axis, factor, rest) if factor * own[0].size + rest == size else None
