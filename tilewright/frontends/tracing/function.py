"""From a function of NumPy arrays to a graph, by calling it once on traced arrays."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.ir.assumptions import current
from tilewright.ir.errors import Error, GraphError
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.sizes import Size, UndecidedError

from ..model_source import Declared, ModelSource, named_arguments, parameter_name
from ..ops.movement import concatenate, insert_axes, reshape, take_one
from . import api  # noqa: F401  It fills the tracer's tables.
from .creation import making_traced_arrays
from .subclasses import refuse_other_meanings
from .trace import TRACE, Trace
from .tracer import Complex, Traced, UnknownValuesError, dispatch, lift, supported

_LIBRARIES = tuple(Path(each).parent for each in (np.__file__, Path(__file__).parent, inspect.getfile(Graph)))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def take(table: Any, indices: Any, axis: int = 0) -> Any:
    """`np.take`, for a constant table and traced indices, which NumPy would not hand to the tracer."""
    return (
        dispatch("take", (table, indices, axis), {}) if isinstance(indices, Traced) else np.take(table, indices, axis)
    )


class TracedFunction(ModelSource):
    """Its array arguments are the model's inputs. Any other argument is fixed at its example's value."""

    def __init__(self, function: Callable[..., Any], examples: object, returns_arguments: bool = False) -> None:
        """With `returns_arguments`, a changed argument that the function returns is no output: `rebuild` gives it."""
        self._function, self._returns_arguments = getattr(function, "traced_function", function), returns_arguments
        self.name = getattr(self._function, "__name__", type(self._function).__name__)
        self._arguments = named_arguments(self.name, examples)
        self._names = {
            key: parameter_name(self._function, key) for key, value in self._arguments.items() if is_array(value)
        }
        arrays: dict[str, Any] = {name: self._arguments[key] for key, name in self._names.items()}
        for array in arrays.values():
            refuse_other_meanings(array)
        self._complex = {name for name, x in arrays.items() if x.dtype.kind == "c"}
        self._scalars = {name for name, x in arrays.items() if isinstance(x, np.generic)}
        self.inputs = {name: Declared(supported(x.real.dtype), x.shape, is_example=True) for name, x in arrays.items()}
        self._makes_arrays = False
        self.assumes_row_major = False
        """Whether the graph only does what NumPy does if the arguments are dense and row-major. Tracing sets it."""
        self.rebuild: Callable[[Sequence[Any], Sequence[Any]], Any] = lambda outputs, _: outputs
        """From the graph's outputs and its inputs, to what the function returned. Tracing sets it."""

    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        if not self._makes_arrays:
            try:
                return self._traced(shapes)
            except GraphError as error:
                if current().proposed or not _needs_values(error):
                    raise
                self._makes_arrays = True
        with making_traced_arrays():
            return self._traced(shapes)

    def _traced(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        inputs = {name: self._input(name, shapes[name]) for name in self.inputs}
        token = TRACE.set(trace := Trace(self._makes_arrays))
        try:
            arrays = {name: _array_of(x, is_array=name not in self._scalars) for name, x in inputs.items()}
            before = {name: [part.tensor.node for part in x.parts] for name, x in arrays.items()}
            given = self._arguments | {key: arrays[name] for key, name in self._names.items()}
            positional = [value for key, value in given.items() if isinstance(key, int)]
            result = self._call(positional, {key: value for key, value in given.items() if isinstance(key, str)})
            changed = {name: x for name, x in arrays.items() if [part.tensor.node for part in x.parts] != before[name]}
            updates = {name: _stored(x) for name, x in changed.items()}
            returned = [x if self._returns_arguments and name in changed else None for name, x in arrays.items()]
            outputs = {name: _stored(lift(x)) for name, x in self._flatten(result, returned, bool(changed)).items()}
        finally:
            TRACE.reset(token)
        self.assumes_row_major = trace.assumes_row_major
        return Graph(inputs, outputs, tuple(trace.checks), updates)

    def _input(self, name: str, shape: Sequence[int]) -> Tensor:
        is_complex = name in self._complex
        return replace(Tensor.input((*shape, *[2] * is_complex), self.inputs[name].dtype), is_complex=is_complex)

    def _call(self, positional: list[Any], keywords: dict[str, Any]) -> Any:
        try:
            return self._function(*positional, **keywords)
        except (Error, TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_library(each.filename)]
            where = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else f"{self.name}: "
            line = f"\n    {frames[-1].line}" if frames and frames[-1].line else ""
            raise GraphError(f"{where}{error}{line}") from error

    def _flatten(self, result: Any, arguments: Sequence[Any], changes_arguments: bool) -> dict[str, Any]:
        """The outputs by name. Those of the results that are among `arguments` are left out."""
        gather: Callable[[list[Any]], Any]
        if isinstance(result, Mapping):
            named, keys = {str(key): value for key, value in result.items()}, list(result)
            gather = lambda arrays: dict(zip(keys, arrays, strict=True))  # noqa: E731
        elif isinstance(result, tuple | list):
            named = {f"out{place}": value for place, value in enumerate(result)}
            gather = getattr(type(result), "_make", type(result))
        else:
            named = {} if result is None else {"out": result}
            gather = lambda arrays: arrays[0] if arrays else None  # noqa: E731
        are_arrays = all(is_array(x) or isinstance(x, Traced | Size | int | float | complex) for x in named.values())
        if not are_arrays or not (named or changes_arguments):
            raise GraphError(
                f"{self.name} must return an array, or a tuple, a list or a dict of arrays, or else change an argument"
            )
        sources = [next((at for at, x in enumerate(arguments) if x is value), None) for value in named.values()]

        def rebuild(outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
            fresh = iter(outputs)
            return gather([next(fresh) if at is None else inputs[at] for at in sources])

        self.rebuild = rebuild
        return {name: value for (name, value), at in zip(named.items(), sources, strict=True) if at is None}


def _array_of(x: Tensor, is_array: bool) -> Traced:
    if not x.is_complex:
        return Traced(x, is_array)
    return Complex(*(Traced(reshape(take_one(x, x.rank - 1, part), x.shape[:-1]), is_array) for part in (0, 1)))


def _stored(x: Traced) -> Tensor:
    if not isinstance(x, Complex):
        return x.tensor
    return replace(concatenate([insert_axes(part.tensor, [-1]) for part in x.parts], -1), is_complex=True)


def _needs_values(error: BaseException | None) -> bool:
    """Whether NumPy asked for a traced array's values, or for a size that varies. It may have wrapped that error."""
    while error and not isinstance(error, UnknownValuesError | UndecidedError):
        error = error.__cause__ or error.__context__
    return error is not None


def _is_library(filename: str) -> bool:
    return any(Path(filename).is_relative_to(folder) for folder in _LIBRARIES)
