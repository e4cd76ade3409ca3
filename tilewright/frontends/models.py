"""Sources that are whole models, and settling the shapes of their inputs."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import util
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilewright.ir.dtypes import DType
from tilewright.ir.errors import Error, GraphError, OperandError, quote
from tilewright.ir.graph import Graph, Tensor

Shapes: TypeAlias = Mapping[str, Sequence[int] | int | str]
"""For an input's name its shape, and for a symbolic size's name that size. Either may be text, as in `1x128`."""


MALFORMED = (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError, StopIteration)
"""What a malformed operation can cause in a translator or in NumPy, whichever of its numbers is wrong."""


@contextmanager
def blaming(name: str) -> Iterator[None]:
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
    """A name, or an empty one, stands for a size that is left open. None leaves even their number open."""

    def admits(self, shape: Sequence[int]) -> bool:
        sizes = shape if self.sizes is None else self.sizes
        return len(sizes) == len(shape) and all(isinstance(a, str) or a == b for a, b in zip(sizes, shape, strict=True))

    def __str__(self) -> str:
        return (
            "any shape"
            if self.sizes is None
            else f"({', '.join(str(size or '?') if size != 0 else '0' for size in self.sizes)})"
        )


class ModelSource(ABC):
    name: str
    inputs: Mapping[str, Declared]

    @abstractmethod
    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        """`shapes` has every input's."""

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
        """Copies of the values that a user gives some inputs for good."""
        tensors = {}
        for name, given in constants.items():
            if name not in declared:
                raise OperandError(f"it has no input {quote(name)} to fix; its inputs are {', '.join(declared)}")
            wanted = declared[name]
            array = np.array(given, None if isinstance(given, np.ndarray | np.generic) else wanted.dtype.numpy)
            if array.dtype != wanted.dtype.numpy or not wanted.admits(array.shape):
                raise OperandError(f"{name} must be {wanted.dtype.numpy} {wanted}, not {array.dtype} {array.shape}")
            tensors[name] = Tensor.constant(array)
        return tensors


def is_model(source: object) -> bool:
    return _kind(source) is not None


def open_model(source: Any, inputs: object = None, constants: Mapping[str, object] | None = None) -> ModelSource:
    """A file or an object of ONNX, MLIR, JAX or PyTorch, or a function of NumPy arrays. Code needs example `inputs`."""
    kind, fixed = _kind(source), {} if constants is None else constants
    if not isinstance(fixed, Mapping):
        raise OperandError(f"constants must map names to arrays, not be {type(constants).__name__}")
    examples = (
        inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else [inputs]
    )
    if kind == "numpy" and any(type(each).__module__.startswith("torch") for each in examples):
        kind = "torch"
    if fixed and kind in ("numpy", "torch"):
        raise OperandError(
            "code takes no constants; its weights, and the arrays that it closes over, are its constants"
        )
    if kind in _PACKAGES and not util.find_spec(_PACKAGES[kind]):
        raise Error(f"reading this model needs an extra; run `pip install 'tilewright[{kind}]'`")
    if kind == "numpy":
        from .tracing.function import TracedFunction

        return TracedFunction(source, inputs)
    if kind == "torch":
        from .pytorch.module import TorchModel

        return TorchModel(source, inputs)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_mlir_text(source)):
        source = Path(source).expanduser()
    if kind == "mlir":
        from .mlir.reader import MlirModel

        return MlirModel(source if isinstance(source, Path | str) else _lowered(source, inputs), fixed)
    from .onnx.reader import OnnxModel

    return OnnxModel(source, fixed)


_PACKAGES = {"onnx": "onnx", "mlir": "iree"}


def _kind(source: object) -> str | None:
    """It goes by names, so that no framework is imported for the question."""
    if isinstance(source, str | os.PathLike):
        suffix = str(source)[-5:].lower()
        return suffix[1:] if suffix in (".onnx", ".mlir") else "mlir" if _is_mlir_text(source) else None
    homes = {each.__module__.partition(".")[0] for each in type(source).__mro__}
    if "torch" in homes and (callable(source) or hasattr(source, "graph_signature")):
        return "torch"
    if homes & {"jax", "jaxlib"} and (hasattr(source, "as_text") or hasattr(source, "lower")):
        return "mlir"
    return "numpy" if callable(source) else "onnx" if type(source).__name__ == "ModelProto" else None


def _is_mlir_text(source: object) -> bool:
    return isinstance(source, str) and "func.func" in source


def _lowered(source: Any, inputs: object) -> str:
    from .tracing.function import named_arguments

    if hasattr(source, "as_text"):
        return str(source.as_text())
    given = named_arguments("a JAX function", inputs)
    whole = sys.modules["jax"].jit(
        lambda *x: source(*x) if 0 in given else source(**dict(zip(given, x, strict=True))), keep_unused=True
    )
    try:
        return str(whole.lower(*given.values()).as_text())
    except Exception as error:
        raise GraphError(f"JAX cannot trace it: {str(error).strip()[:400]}") from error


def shapes_for(models: Sequence[ModelSource], shapes: Shapes | None, inputs: object = None) -> Shapes:
    """The shapes that were given, or that example inputs have. A name that no model knows is a mistake."""
    if not isinstance(shapes or {}, Mapping):
        raise OperandError(f"shapes must map names to shapes, as in {{'x': (1, 128)}}, not be {type(shapes).__name__}")
    known = {name for model in models for name in model.size_names}
    for name in shapes or {}:
        if name not in known:
            names = f"the names are {', '.join(sorted(known))}" if known else "only a model has any"
            raise OperandError(f"a shape is given for {quote(name)}, but no input or size is called that; {names}")
    if isinstance(inputs, Mapping):
        examples = inputs.items()
    else:
        listed = inputs if isinstance(inputs, tuple | list) else [] if inputs is None else [inputs]
        examples = dict(zip(models[0].inputs if models else (), listed, strict=False)).items()
    is_open = any(
        not each.sizes or "" in each.sizes or any(isinstance(x, str) for x in each.sizes)
        for model in models
        for each in model.inputs.values()
        if each.sizes != ()
    )
    return {**{name: np.shape(array) for name, array in examples if is_open}, **(shapes or {})}


def parse_shape(name: str, given: object) -> tuple[int, ...]:
    if isinstance(given, str):
        parts = [each.strip() for each in given.lower().replace(",", "x").split("x")] if given.strip() else []
        given = [int(each) if each.isascii() and each.isdigit() and len(each) < 12 else each for each in parts]
    sizes: list[Any] = list(given) if isinstance(given, Sequence | np.ndarray) else [given]
    if not all(isinstance(each, Integral) and not isinstance(each, bool) and 0 <= int(each) < 2**31 for each in sizes):
        raise OperandError(f"the shape of {name} must be whole numbers, as in (1, 128) or 1x128, not {quote(given)}")
    return tuple(map(int, sizes))
