"""What every front end gives: a model that has inputs, and becomes a graph once their shapes are settled."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from tilewright.ir.dtypes import DTYPES, DType, dtype_named
from tilewright.ir.errors import Error, GraphError, OperandError, quote
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.sizes import OPEN

from .symbolic import Varying, read_symbolically

T = TypeVar("T")

Shapes: TypeAlias = Mapping[str, Sequence[int | range] | int | range | str]
"""For an input's name its shape, and for a symbolic size's name that size. Any size may be a range.

Either may be text, as in `1x128` or `1x1..512`.
"""
Extent: TypeAlias = int | range


MALFORMED = (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError, StopIteration)
"""The exceptions that a malformed operation can cause in a translator or in NumPy."""


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put the model's name before any error that reading it raises."""
    try:
        yield
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise
    except MALFORMED as error:
        raise GraphError(f"{name} is damaged ({type(error).__name__}: {str(error)[:200]})") from None


@dataclass(frozen=True)
class Reading:
    """What the user says about how to read a model."""

    function: str | None = None
    """Which of an MLIR module's functions is the model."""
    fallback_threads: int = 0
    """If this is not 0, ONNX Runtime computes the nodes that we lack, on so many threads."""

    @staticmethod
    def of(function: object, fallback: object, threads: int) -> "Reading":
        if not isinstance(function, str | None):
            raise OperandError(f"function must be a name, not {type(function).__name__}")
        return Reading(function, threads if fallback else 0)


PLAIN = Reading()


@dataclass(frozen=True)
class Declared:
    dtype: DType
    sizes: tuple[int | str, ...] | None
    """A string, which may be empty, names a size that is left open. None means that the rank is open too."""
    is_example: bool = False
    """Whether the sizes are only those of an example, so that a range may take the place of any."""

    @property
    def is_open(self) -> bool:
        return self.sizes is None or any(isinstance(size, str) for size in self.sizes)

    def admits(self, shape: Sequence[Extent]) -> bool:
        sizes = shape if self.sizes is None else self.sizes
        return len(sizes) == len(shape) and all(
            isinstance(own, str) or own == given or (self.is_example and isinstance(given, range))
            for own, given in zip(sizes, shape, strict=True)
        )

    def __str__(self) -> str:
        if self.sizes is None:
            return "any shape"
        return f"({', '.join('?' if size == '' else str(size) for size in self.sizes)})"


class ModelSource(ABC):
    name: str
    inputs: Mapping[str, Declared]
    defaulted: Mapping[str, Declared] = MappingProxyType({})
    """Further inputs, which have values in the model. They are compiled as constants until a call gives them."""
    states_ranges = False
    """Whether the model itself says how its open sizes may vary, so that the user need not."""

    @abstractmethod
    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        """The graph for these shapes, which must be given for every input. They may hold symbols."""

    def may_be_empty(self, name: str, axis: int) -> bool:
        """Whether an input is likely to have no elements along an open axis, as a cache has before the first token."""
        return False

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

    def settle(self, given: Shapes) -> dict[str, tuple[Extent, ...] | None]:
        """Each input's shape, or None where a size is still open. One input's shape also settles the names in it."""
        return {
            name: None if sizes is None or any(isinstance(x, str) for x in sizes) else cast(tuple[Extent, ...], sizes)
            for name, sizes in self._filled_in(given).items()
        }

    def has_ranges(self, given: Shapes) -> bool:
        return any(isinstance(size, range) for sizes in self._filled_in(given).values() for size in sizes or ())

    def with_ranges(self, examples: Shapes, given: Shapes) -> Shapes:
        """The shapes of example inputs, in which a size gives way to the range that is given for its name."""
        changed = dict(examples)
        for name, sizes in self._filled_in(given).items():
            if sizes and name in examples and len(shape := parse_ranges(name, examples[name])) == len(sizes):
                changed[name] = [new if isinstance(new, range) else old for old, new in zip(shape, sizes, strict=True)]
        return changed

    def _filled_in(self, given: Shapes) -> dict[str, tuple[Extent | str, ...] | None]:
        """Each input's declared sizes, with all that is given in their place."""
        known = self.size_names
        shapes = {name: parse_ranges(name, each) for name, each in given.items() if name in known}
        named = {name: shape for name, shape in shapes.items() if name not in self.inputs}
        for name, declared in self.inputs.items():
            if name in shapes and not declared.admits(shapes[name]):
                raise OperandError(f"{self.name} takes {name} in the shape {declared}, not {shapes[name]}")
            for size, value in zip(declared.sizes or (), shapes.get(name, ()), strict=False):
                if size and isinstance(size, str) and named.setdefault(size, (value,)) != (value,) and size in given:
                    raise OperandError(f"{size} is given as {given[size]}, but {name} has {value} there")
        if wrong := [name for name, shape in named.items() if len(shape) != 1]:
            raise OperandError(f"{wrong[0]} is one size of {self.name}, and takes one number")

        def settled(sizes: tuple[int | str, ...] | None) -> tuple[Extent | str, ...] | None:
            return sizes and tuple(
                named[size][0] if isinstance(size, str) and size in named else size for size in sizes
            )

        return {name: shapes.get(name, settled(each.sizes)) for name, each in self.inputs.items()}

    def specialise(self, given: Shapes) -> Graph:
        """The graph for these shapes. A size may only be left open if another is given as a range."""
        shapes = self.settle(given)
        if self.has_ranges(given) or (self.states_ranges and None in shapes.values()):
            return self.symbolic(given)
        if still_open := [name for name, shape in shapes.items() if shape is None]:
            listed = ", ".join(f"{name} {self.inputs[name]}" for name in still_open)
            raise GraphError(
                f"{self.name} leaves sizes open: {listed}; give them as in --shape {still_open[0]}=1x128, "
                f"or shapes={{{still_open[0]!r}: (1, 128)}}"
            )
        return read_symbolically(self.name, cast(dict[str, tuple[int, ...]], shapes), self.graph)

    def symbolic(self, given: Shapes) -> Graph:
        """One graph for all the sizes that are given as ranges or left open. Equal names are one size."""
        filled = self._filled_in(given)
        if unranked := [name for name, sizes in filled.items() if sizes is None]:
            raise GraphError(f"{self.name} does not say how many dimensions {unranked[0]} has; give its shape")
        labels = {
            (name, axis): self._label(name, axis) for name, sizes in filled.items() for axis in range(len(sizes or ()))
        }
        never_empty = {label for place, label in labels.items() if not self.may_be_empty(*place)}

        def wanted(label: str, size: Extent | str) -> int | Varying:
            if isinstance(size, str):
                return Varying(label, range(int(label in never_empty), OPEN + 1), is_promised=False)
            return Varying(label, size, is_promised=True) if isinstance(size, range) else size

        shapes = {
            name: [wanted(labels[name, axis], size) for axis, size in enumerate(sizes or ())]
            for name, sizes in filled.items()
        }
        return read_symbolically(self.name, shapes, self.graph)

    def _label(self, name: str, axis: int) -> str:
        sizes = self.inputs[name].sizes
        own = sizes[axis] if sizes else ""
        return own if own and isinstance(own, str) else f"{name}[{axis}]"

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
    """A shape whose sizes are all fixed."""
    sizes = parse_ranges(name, given)
    if any(isinstance(each, range) for each in sizes):
        raise OperandError(f"the shape of {name} must be whole numbers here, since only a model takes a range")
    return cast(tuple[int, ...], sizes)


def parse_ranges(name: str, given: object) -> tuple[Extent, ...]:
    """A shape in which any size may be a range. Text includes both ends of a range, and `1..` has no upper end."""
    sizes: list[Any]
    if isinstance(given, str):
        sizes = list(map(_from_text, given.lower().replace(",", "x").split("x"))) if given.strip() else []
    else:
        sizes = list(given) if isinstance(given, Sequence | np.ndarray) and not isinstance(given, range) else [given]
    if any(isinstance(each, range) and (not each or each.step < 0) for each in sizes):
        raise OperandError(f"a range in the shape of {name} must run upwards, as in range(1, 513) or 1..512")
    ends = [end for each in sizes for end in ((each[0], each[-1]) if isinstance(each, range) else (each,))]
    if not all(isinstance(each, Integral) and not isinstance(each, bool) and 0 <= int(each) <= OPEN for each in ends):
        raise OperandError(
            f"the shape of {name} must be whole numbers or ranges, as in (1, 128), 1x128 or 1x1..512, "
            f"not {quote(given)}"
        )
    return tuple((each if len(each) > 1 else each[0]) if isinstance(each, range) else int(each) for each in sizes)


def _from_text(text: str) -> Extent | str:
    if not (found := re.fullmatch(r"([0-9]{1,11})(\.\.([0-9]{0,11}))?", text.strip())):
        return text
    return range(int(found[1]), int(found[3] or OPEN) + 1) if found[2] else int(found[1])


def named_arguments(name: str, examples: object) -> dict[Any, Any]:
    """Example inputs as a dict, in which a key is a position or a keyword."""
    if examples is None:
        raise OperandError(f"{name} needs example inputs to be traced; pass inputs=(x, ...)")
    listed = examples if isinstance(examples, tuple | list) else [examples]
    return dict(examples) if isinstance(examples, Mapping) else dict(enumerate(listed))


def parameter_name(function: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, str):
        return key
    names = parameter_names(function)
    return names[key] if key < len(names) else f"argument{key}"


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Of the parameters that can be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
