"""`tilewright.jit`."""

import functools
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.driver import Compiler
from tilewright.compiler.dynamic import Specialisations
from tilewright.compiler.model import Model
from tilewright.compiler.precision.distance import as_tuple
from tilewright.database.files import PathLike
from tilewright.frontends.model_source import parameter_names
from tilewright.frontends.models import Shapes, shapes_for
from tilewright.frontends.tracing.function import TracedFunction, is_array
from tilewright.frontends.tracing.subclasses import refuse_other_meanings
from tilewright.frontends.tracing.trace import TRACE
from tilewright.ir.errors import OperandError


def jit(
    function: Callable[..., Any] | None = None,
    *,
    shapes: Shapes | None = None,
    db: PathLike | None = None,
    target: str | None = None,
    threads: int | None = None,
    cache: str | None = None,
    objective: str | None = None,
    max_workspace: int | str | None = None,
    strict: bool = False,
    record_misses: PathLike | None = None,
    fast: bool = False,
    blas: bool = False,
    precision: str | None = None,
    samples: Iterable[object] | None = None,
    tolerance: float | None = None,
) -> Any:
    """Compile a function of NumPy arrays, on its first call with each set of shapes and types.

    Use it as `@tw.jit` or `@tw.jit(db="tuning.db")`. The keywords are those of `compile`. Arrays that the function
    closes over are constants, copied when it is traced. So is any argument that is not an array.

    `shapes` gives arguments ranges by name, as in `{"x": (range(1, 513), 64)}`. It then compiles once for all of those.
    """
    compiler = Compiler.of(
        db,
        target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        strict=strict,
        record_misses=record_misses,
        fast=fast,
        blas=blas,
        precision=precision,
        samples=samples,
        tolerance=tolerance,
    )
    decorate = functools.partial(Jitted, compiler=compiler, shapes=shapes)
    return decorate if function is None else decorate(function)


class _Compiled(NamedTuple):
    model: Model
    rebuild: Callable[[Sequence[Any], Sequence[Any]], Any]
    assumes_row_major: bool


class Jitted:
    def __init__(self, function: Callable[..., Any], compiler: Compiler, shapes: Shapes | None = None) -> None:
        if not callable(function):
            raise OperandError(f"jit takes a function, not {type(function).__name__}; give options by keyword")
        functools.update_wrapper(self, function)
        self.traced_function, self._compiler = function, compiler.for_many_shapes
        self._shapes = shapes
        self._ranged = _keys_of(function, shapes) if isinstance(shapes, Mapping) else set()
        """The positions and the keywords of the arguments whose shapes are given."""
        self._models = Specialisations[_Compiled]()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if TRACE.get(None):  # It becomes part of the function that is being traced.
            return self.traced_function(*arguments, **named)
        compiled, arrays = self._specialised(arguments, named), list(filter(is_array, (*arguments, *named.values())))
        if compiled.assumes_row_major and not all(each.flags.c_contiguous for each in arrays):
            raise OperandError(
                "this function changes an array that it also reshapes, and for an argument that is not dense and "
                "row-major, NumPy would reshape a copy; pass np.ascontiguousarray of it"
            )
        return compiled.rebuild(as_tuple(compiled.model(*arrays)), arrays)

    def compile(self, /, *arguments: Any, **named: Any) -> Model:
        """The model for arguments like these. It takes only the arrays among them."""
        return self._specialised(arguments, named, returns_arguments=False).model

    def explain(self) -> str:
        """For the arguments of the last call."""
        return self._models.latest.model.explain() if self._models.latest else "it has not been called yet"

    def __get__(self, instance: object, _: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _specialised(
        self, arguments: Sequence[Any], named: dict[str, Any], returns_arguments: bool = True
    ) -> _Compiled:
        def trace(returns_arguments: bool) -> _Compiled:
            examples = dict([*enumerate(arguments), *named.items()])
            source = TracedFunction(self.traced_function, examples, returns_arguments)
            model = self._compiler.model(source.specialise(shapes_for([source], self._shapes)), source.name)
            return _Compiled(model, source.rebuild, source.assumes_row_major)

        if self._ranged:
            given = (*enumerate(arguments), *named.items())
            key = (*(_signature(value, key in self._ranged) for key, value in given), *named)
        else:
            key = (*map(_signature, (*arguments, *named.values())), *named)
        compiled = self._models.get(key, functools.partial(trace, True))
        return trace(False) if not returns_arguments and compiled.model.updates else compiled


def _keys_of(function: Callable[..., Any], names: Collection[str]) -> set[int | str]:
    return {*names, *(place for place, name in enumerate(parameter_names(function)) if name in names)}


def _signature(value: Any, has_given_shape: bool = False) -> Hashable:
    if is_array(value):
        refuse_other_meanings(value)
        return None if has_given_shape else value.shape, value.dtype, isinstance(value, np.generic)
    if isinstance(value, tuple) and not any(map(is_array, value)):
        return tuple(map(_signature, value))
    if not isinstance(value, Hashable) or isinstance(value, tuple) or hasattr(value, "__array__"):
        raise OperandError(f"an argument must be a NumPy array, or hashable and hold none, not {type(value).__name__}")
    return type(value), repr(value) if isinstance(value, float) else value
