"""From a function of NumPy arrays to a graph, by calling it once on traced arrays."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.ir.errors import Error, GraphError
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.sizes import Size

from ..model_source import Declared, ModelSource, named_arguments, parameter_name
from . import numpy_api  # noqa: F401  It fills the tracer's tables.
from .subclasses import refuse_other_meanings
from .tracer import FUNCTIONS, TRACE, Trace, Traced, supported, tensor_of

_LIBRARIES = tuple(Path(each).parent for each in (np.__file__, Path(__file__).parent, inspect.getfile(Graph)))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def take(table: Any, indices: Any, axis: int = 0) -> Any:
    """`np.take`, for a constant table and traced indices, which NumPy would not hand to the tracer."""
    return (FUNCTIONS[np.take] if isinstance(indices, Traced) else np.take)(table, indices, axis)


class TracedFunction(ModelSource):
    """Its array arguments are the model's inputs. Any other argument is fixed at its example's value."""

    def __init__(self, function: Callable[..., Any], examples: object) -> None:
        self._function = getattr(function, "traced_function", function)
        self.name = getattr(self._function, "__name__", type(self._function).__name__)
        self._arguments = named_arguments(self.name, examples)
        self._names = {
            key: parameter_name(self._function, key) for key, value in self._arguments.items() if is_array(value)
        }
        arrays: dict[str, Any] = {name: self._arguments[key] for key, name in self._names.items()}
        for array in arrays.values():
            refuse_other_meanings(array)
        self.inputs = {name: Declared(supported(x.dtype), x.shape, is_example=True) for name, x in arrays.items()}
        self.rebuild: Callable[[Sequence[Any]], Any] = tuple
        """Puts the graph's outputs into the kind of container that the function returned. Tracing sets it."""

    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        inputs = {name: Tensor.input(shapes[name], each.dtype) for name, each in self.inputs.items()}
        token = TRACE.set(trace := Trace())
        try:
            given = self._arguments | {key: Traced(inputs[name], is_input=True) for key, name in self._names.items()}
            positional = [value for key, value in given.items() if isinstance(key, int)]
            result = self._call(positional, {key: value for key, value in given.items() if isinstance(key, str)})
            outputs = {name: tensor_of(value) for name, value in self._flatten(result).items()}
        finally:
            TRACE.reset(token)
        return Graph(inputs, outputs, tuple(trace.checks))

    def _call(self, positional: list[Any], keywords: dict[str, Any]) -> Any:
        try:
            return self._function(*positional, **keywords)
        except (Error, TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_library(each.filename)]
            where = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else f"{self.name}: "
            line = f"\n    {frames[-1].line}" if frames and frames[-1].line else ""
            raise GraphError(f"{where}{error}{line}") from error

    def _flatten(self, result: Any) -> dict[str, Any]:
        if isinstance(result, Mapping):
            named, keys = {str(key): value for key, value in result.items()}, list(result)
            self.rebuild = lambda arrays: dict(zip(keys, arrays, strict=True))
        elif isinstance(result, tuple | list):
            named = {f"out{place}": value for place, value in enumerate(result)}
            self.rebuild = getattr(type(result), "_make", type(result))
        else:
            named, self.rebuild = {"out": result}, lambda arrays: arrays[0]
        if not named or not all(
            is_array(each) or isinstance(each, Traced | Size | int | float) for each in named.values()
        ):
            raise GraphError(f"{self.name} must return an array, or a tuple, a list or a dict of arrays")
        return named


def _is_library(filename: str) -> bool:
    return any(Path(filename).is_relative_to(folder) for folder in _LIBRARIES)
