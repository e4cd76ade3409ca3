"""`tl.kernel`, and what it takes to make a workload of a kernel: its inputs, its result and its reference."""

import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import cloudpickle
import numpy as np

from tilewright.ir.blocks import BlockProgram
from tilewright.ir.custom import Custom
from tilewright.ir.dtypes import F32, F64, Array, DType, dtype_of
from tilewright.ir.errors import KernelError, OperandError, quote
from tilewright.ir.evaluate import Estimate
from tilewright.ir.operand import Operand

from .blocks import Pointers, as_block, checked_dtype
from .interpreter import Interpreter
from .operations import OUT
from .source import ParsedFunction, blamed, digest, is_own
from .trace import CURRENT, Trace

MAX_COMBINATIONS = 20_000
MAX_PROGRAMS = 2**40
_TOLERANCES = {F64: 1e-11, F32: 1e-4}
"""For the types in which arithmetic is done. They leave room for the roundings of long sums."""


class constexpr:
    """Marks a parameter whose value is fixed at compile time: one of its `choices`, or a number among the inputs."""


def kernel(
    *,
    grid: Callable[..., Any],
    reference: Callable[..., Any],
    choices: Mapping[str, Sequence[Any]] | None = None,
    where: Callable[..., Any] | None = None,
    output: str = "out",
    dtype: DType | None = None,
    tolerance: float | None = None,
) -> Callable[[Callable[..., Any]], "KernelSource"]:
    """Make a function a source for `tw.tune` and `tw.compile`, which take its example `inputs`.

    Args:
        grid: The number of programs, or up to three. It is given those of the kernel's parameters that it names.
        reference: What the kernel computes, in NumPy. It takes the inputs, and its result has the kernel's shape.
        choices: The values that the search may give each `constexpr`. The first ones are the default.
        where: Whether a combination of choices may be tried. It is called as `grid` is.
        output: The parameter that points at the result.
        dtype: Of the result. By default the reference's, and for floats that of the first input with floats.
        tolerance: The error allowed, relative to a result's size plus the root mean square of all results.
    """
    return lambda function: KernelSource(function, grid, reference, choices or {}, where, output, dtype, tolerance)


@dataclass(frozen=True, eq=False)
class KernelSource:
    function: Callable[..., Any]
    grid: Callable[..., Any]
    reference: Callable[..., Any]
    choices: Mapping[str, Sequence[Any]]
    where: Callable[..., Any] | None
    output: str
    dtype: DType | None
    tolerance: float | None

    def __post_init__(self) -> None:
        ParsedFunction.of(self.function)
        with self.blaming():
            parameters = inspect.signature(self.function).parameters
            if self.output not in parameters:
                raise KernelError(f"it has no parameter {quote(self.output)} for its result; name one with output=")
            for name, values in self.choices.items():
                if name not in parameters or name in ("threads", self.output):
                    raise KernelError(f"{quote(name)} has choices, but is not a parameter that can have any")
                if len(types := {type(each) for each in values}) != 1 or not types <= {int, bool, float, str}:
                    raise KernelError(f"the choices of {name} must be numbers, bools or words, all of one type")
            if math.prod(map(len, self.choices.values())) > MAX_COMBINATIONS:
                raise KernelError(f"it has more than {MAX_COMBINATIONS:,} combinations of choices")
            if self.tolerance is not None and not 0 <= self.tolerance < 1:
                raise KernelError("the tolerance must be at least 0, and less than 1")

    def __getitem__(self, _: object) -> None:
        raise KernelError(
            f"a kernel has its grid already; call tw.compile({self.function.__name__}, inputs=(...))(...)"
        )

    def __repr__(self) -> str:
        return f"<tilewright.language kernel {self.function.__name__}>"

    def workload(self, examples: object, declared: Sequence[Operand] = ()) -> Custom:
        """The kernel on inputs like the examples. Without examples, `declared` has their shapes and types."""
        if examples is None:
            values = self._bind({each.name: np.zeros(each.shape, each.dtype.numpy) for each in declared})
        else:
            values = self._bind(examples)
        operands = {name: _operand(name, value) for name, value in values.items() if isinstance(value, np.ndarray)}
        numbers = [value for name, value in values.items() if name not in operands]
        inputs = list(operands.values())
        result = self._result(inputs, list(values.values()))
        definition = _Definition(self, ParsedFunction.of(self.function), values | operands | {self.output: result})
        definition.program()  # Most mistakes show here, before anything slow.
        identity = digest(self.function, self.grid, self.output, numbers, self.reference, self.tolerance)
        arrays = {
            operand.name: np.ascontiguousarray(values[name], operand.dtype.numpy)
            for name, operand in operands.items()
            if examples is not None
        }
        return Custom(self.function.__name__.lower(), identity, (*inputs, result), definition, arrays)

    def _bind(self, given: object) -> dict[str, Any]:
        """An array or a number for each parameter but the choices and the result, in the parameters' order."""
        parameters = inspect.signature(self.function).parameters
        taken = [each for name, each in parameters.items() if name not in (*self.choices, self.output)]
        try:
            signature = inspect.Signature(taken)
            if isinstance(given, Mapping):
                bound = signature.bind(**given)
            else:
                bound = signature.bind(*(given if isinstance(given, tuple | list) else [given]))
        except TypeError as error:
            names = ", ".join(each.name for each in taken)
            raise OperandError(
                f"{self.function.__name__} needs examples of {names}, in inputs= or --shape: {error}"
            ) from None
        bound.apply_defaults()
        return {
            name: value if isinstance(value, Real | str | DType | None) else _array(name, value)
            for name, value in bound.arguments.items()
        }

    def _result(self, inputs: Sequence[Operand], values: Sequence[Any]) -> Operand:
        """The reference gives the shape. A result of floats has the type of the first input with floats."""
        with self.blaming(), np.errstate(all="ignore"):
            if len({OUT, *(each.name for each in inputs)}) <= len(inputs):
                raise KernelError(f"its inputs' names must differ in more than case, and none may be {OUT}")
            result = _operand(OUT, np.asarray(self.expected(values)))
            float_types = [each.dtype for each in inputs if each.dtype.is_real]
            usual = float_types[0] if float_types and result.dtype.is_real else result.dtype
            return replace(result, dtype=checked_dtype(self.dtype or usual))

    def expected(self, inputs: Sequence[Any]) -> Any:
        """The reference may leave out the last inputs, if they are numbers."""
        code = getattr(self.reference, "__code__", None)
        count = code.co_argcount if code and not code.co_flags & inspect.CO_VARARGS else len(inputs)
        least = max((at + 1 for at, each in enumerate(inputs) if isinstance(each, np.ndarray)), default=0)
        return self.reference(*inputs[: max(count if code else least, least)])

    @contextmanager
    def blaming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise blamed(error, self.function.__code__.co_filename, self.function.__code__.co_firstlineno) from None


def _default_tolerance(dtype: DType) -> float:
    """A half is computed in a wider type, so it only suffers a few roundings of its own. One digit of them is kept."""
    return _TOLERANCES.get(dtype) or float(f"{4 * dtype.epsilon:.0e}")


def _array(name: str, given: object) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise OperandError(f"{name} must be an array or a number ({error})") from None


def _operand(name: str, array: Array) -> Operand:
    if not (dtype := dtype_of(array)) or not array.size:
        raise OperandError(f"{name} must be an array of numbers that is not empty, not {array.dtype} {array.shape}")
    return Operand(name.lower(), array.shape or (1,), dtype)


@dataclass(frozen=True, eq=False)
class _Definition:
    kernel: KernelSource
    source: ParsedFunction
    fixed: Mapping[str, Any]
    """For each parameter but the choices, its operand or its number."""
    _programs: dict[object, BlockProgram] = field(default_factory=dict)

    @property
    def choices(self) -> Mapping[str, Sequence[Any]]:
        return {name: list(dict.fromkeys(values)) for name, values in self.kernel.choices.items()}

    def admits(self, chosen: Mapping[str, Any]) -> bool:
        with self.kernel.blaming():
            return not self.kernel.where or bool(_call(self.kernel.where, self._arguments(chosen)))

    def program(self, chosen: Mapping[str, Any] | None = None) -> BlockProgram:
        every = (dict(zip(self.choices, each, strict=True)) for each in itertools.product(*self.choices.values()))
        chosen = next(filter(self.admits, every), None) if chosen is None else chosen
        with self.kernel.blaming():
            if chosen is None:
                raise KernelError("`where` admits no combination of its choices for these inputs")
            if (key := tuple(chosen[name] for name in self.kernel.choices)) not in self._programs:
                self._programs[key] = self._lower(self._arguments(chosen))
        return self._programs[key]

    def expectation(self, inputs: Mapping[str, Array]) -> Estimate:
        def precise(operand: Operand) -> Array:
            return inputs[operand.name].astype(np.float64) if operand.dtype.is_real else inputs[operand.name].copy()

        *given, result = self.fixed.values()
        with self.kernel.blaming(), np.errstate(all="ignore"):
            value = np.asarray(self.kernel.expected([precise(x) if isinstance(x, Operand) else x for x in given]))
            if not result.dtype.is_real:
                return Estimate(value.reshape(result.shape).astype(result.dtype.numpy))
            value = value.reshape(result.shape).astype(np.float64)
            sizes = np.abs(np.where(np.isfinite(value), value, 0))
            tolerance = _default_tolerance(result.dtype) if self.kernel.tolerance is None else self.kernel.tolerance
            return Estimate(value, tolerance * (sizes + np.sqrt(np.square(sizes).mean())))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        """A worker cannot import the author's modules, so their functions travel whole."""
        with ExitStack() as stack:
            for module in {
                each for each in list(sys.modules.values()) if type(each) is types.ModuleType and is_own(each)
            }:
                if (
                    module.__name__ in sys.modules
                    and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
                ):
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return bytes(cloudpickle.dumps((vars(self.kernel), self.source, self.fixed)))

    def _arguments(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        fixed = {name: Pointers(x, as_block(0)) if isinstance(x, Operand) else x for name, x in self.fixed.items()}
        return fixed | {name: chosen[name] for name in self.kernel.choices}

    def _lower(self, arguments: dict[str, Any]) -> BlockProgram:
        sizes = _call(self.kernel.grid, arguments)
        grid = list(map(operator.index, sizes if isinstance(sizes, tuple | list) else [sizes]))
        if not 1 <= len(grid) <= 3 or min(grid) < 1 or math.prod(grid) > MAX_PROGRAMS:
            raise KernelError(f"a grid is one to three sizes of at least 1, not {grid}")
        token = CURRENT.set(trace := Trace([*grid, 1, 1][:3]))
        try:
            Interpreter(self.source, arguments).run()
        finally:
            CURRENT.reset(token)
        if not (program := trace.finish()).body:
            raise KernelError(f"it stores nothing to {self.kernel.output}")
        return program


def _received(state: bytes) -> _Definition:
    fields, source, fixed = cloudpickle.loads(state)
    sent = object.__new__(KernelSource)  # Its checks would look for the source again.
    vars(sent).update(fields)
    return _Definition(sent, source, fixed)


def _call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    if unknown := [name for name, each in parameters.items() if name not in arguments and each.default is each.empty]:
        raise KernelError(f"`grid` and `where` take the kernel's parameters by name, and {unknown[0]} is not one")
    return function(**{name: arguments[name] for name in parameters if name in arguments})
