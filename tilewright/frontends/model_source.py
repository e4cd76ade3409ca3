"""What every front end gives: a model that has inputs, and becomes a graph once their shapes are settled."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilewright.ir.dtypes import DTYPES, DType, dtype_named
from tilewright.ir.errors import Error, GraphError, OperandError, quote
from tilewright.ir.graph import Graph, Node, Tensor

T = TypeVar("T")

Shapes: TypeAlias = Mapping[str, Sequence[int] | int | str]
"""For an input's name its shape, and for a symbolic size's name that size. Either may be text, as in `1x128`."""


MALFORMED = (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError, StopIteration)
"""The exceptions that a malformed operation can cause in a translator or in NumPy."""


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put the model's name before any error that reading it raises."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{name}: {error}") from None
    except MALFORMED as error:
        raise GraphError(f"{name} is damaged ({type(error).__name__}: {str(error)[:200]})") from None


@dataclass(frozen=True)
class Declared:
    dtype: DType
    sizes: tuple[int | str, ...] | None
    """A string, which may be empty, names a size that is left open. None means that the rank is open too."""

    @property
    def is_open(self) -> bool:
        return self.sizes is None or any(isinstance(size, str) for size in self.sizes)

    def admits(self, shape: Sequence[int]) -> bool:
        sizes = shape if self.sizes is None else self.sizes
        return len(sizes) == len(shape) and all(isinstance(a, str) or a == b for a, b in zip(sizes, shape, strict=True))

    def __str__(self) -> str:
        if self.sizes is None:
            return "any shape"
        return f"({', '.join('?' if size == '' else str(size) for size in self.sizes)})"


class ModelSource(ABC):
    name: str
    inputs: Mapping[str, Declared]
    defaulted: Mapping[str, Declared] = MappingProxyType({})
    """Further inputs, which have values in the model. They are compiled as constants until a call gives them."""

    @abstractmethod
    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        """The graph for these shapes, which must be given for every input."""

    @property
    def held_weights(self) -> list[Node]:
        """The constants that it keeps from one graph to the next."""
        return []

    def taking(self, names: Collection[str]) -> "ModelSource":
        """The same model, with those of its `defaulted` inputs that are named as ordinary inputs."""
        return self

    @property
    def size_names(self) -> set[str]:
        """The names that `settle` knows."""
        return {
            *self.inputs,
            *(size for each in self.inputs.values() for size in each.sizes or () if size and isinstance(size, str)),
        }

    def settle(self, given: Shapes) -> dict[str, tuple[int, ...] | None]:
        """Each input's shape, or None where a size is still open. One input's shape also settles the names in it."""
        shapes = {name: parse_shape(name, each) for name, each in given.items() if name in self.size_names}
        named = {name: shape for name, shape in shapes.items() if name not in self.inputs}
        for name, declared in self.inputs.items():
            if name in shapes and not declared.admits(shapes[name]):
                raise OperandError(f"{self.name} takes {name} in the shape {declared}, not {shapes[name]}")
            for size, value in zip(declared.sizes or (), shapes.get(name, ()), strict=False):
                if size and isinstance(size, str) and named.setdefault(size, (value,)) != (value,) and size in given:
                    raise OperandError(f"{size} is given as {given[size]}, but {name} has {value} there")
        if wrong := [name for name, shape in named.items() if len(shape) != 1]:
            raise OperandError(f"{wrong[0]} is one size of {self.name}, and takes one number")

        def settled(sizes: tuple[int | str, ...] | None) -> tuple[int, ...] | None:
            known = [named.get(size, (-1,))[0] if isinstance(size, str) else size for size in sizes or ()]
            return None if sizes is None or -1 in known else tuple(known)

        return {name: shapes.get(name, settled(each.sizes)) for name, each in self.inputs.items()}

    def specialise(self, given: Shapes) -> Graph:
        shapes = self.settle(given)
        if still_open := [name for name, shape in shapes.items() if shape is None]:
            listed = ", ".join(f"{name} {self.inputs[name]}" for name in still_open)
            raise GraphError(
                f"{self.name} leaves sizes open: {listed}; give them as in --shape {still_open[0]}=1x128, "
                f"or shapes={{{still_open[0]!r}: (1, 128)}}"
            )
        return self.graph({name: shape or () for name, shape in shapes.items()})

    @staticmethod
    def fixed(declared: Mapping[str, Declared], constants: Mapping[str, object]) -> dict[str, Tensor]:
        """Constant tensors for the inputs that a user fixes at compile time. The values are copied."""
        tensors = {}
        for name, given in constants.items():
            if name not in declared:
                raise OperandError(f"it has no input {quote(name)} to fix; its inputs are {', '.join(declared)}")
            if isinstance(given, np.ma.MaskedArray):
                raise OperandError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled()")
            wanted = declared[name]
            array = np.array(given, None if isinstance(given, np.ndarray | np.generic) else wanted.dtype.numpy)
            if array.dtype != wanted.dtype.numpy or not wanted.admits(array.shape):
                raise OperandError(f"{name} must be {wanted.dtype.numpy} {wanted}, not {array.dtype} {array.shape}")
            tensors[name] = Tensor.constant(array)
        return tensors


def split_type(name: str, given: T) -> tuple[T | str, DType | None]:
    """Part a shape from the type that may follow it, as in `64x1000:f16`."""
    if not isinstance(given, str) or ":" not in given:
        return given, None
    shape, _, spelled = given.partition(":")
    if not (dtype := dtype_named(spelled.strip())):
        raise OperandError(f"{name} cannot have the type {quote(spelled)}; the types are {', '.join(DTYPES)}")
    return shape, dtype


def parse_shape(name: str, given: object) -> tuple[int, ...]:
    if isinstance(given, str):
        parts = [each.strip() for each in given.lower().replace(",", "x").split("x")] if given.strip() else []
        given = [int(each) if each.isascii() and each.isdigit() and len(each) < 12 else each for each in parts]
    sizes: list[Any] = list(given) if isinstance(given, Sequence | np.ndarray) else [given]
    if not all(isinstance(each, Integral) and not isinstance(each, bool) and 0 <= int(each) < 2**31 for each in sizes):
        raise OperandError(f"the shape of {name} must be whole numbers, as in (1, 128) or 1x128, not {quote(given)}")
    return tuple(map(int, sizes))


def named_arguments(name: str, examples: object) -> dict[Any, Any]:
    """Example inputs as a dict, in which a key is a position or a keyword."""
    if examples is None:
        raise OperandError(f"{name} needs example inputs to be traced; pass inputs=(x, ...)")
    listed = examples if isinstance(examples, tuple | list) else [examples]
    return dict(examples) if isinstance(examples, Mapping) else dict(enumerate(listed))


def parameter_name(function: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, str):
        return key
    try:
        names = [
            each.name
            for each in inspect.signature(function).parameters.values()
            if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
    except (TypeError, ValueError):
        names = []
    return names[key] if key < len(names) else f"argument{key}"
