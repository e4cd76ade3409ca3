"""The sizes that Dynamo lets vary between the calls of one graph, and where a call's arguments show their values."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tilewright.ir.sizes import OPEN, Symbol

from .variables import Variables

_COINCIDENCE = 4
"""More symbols than this that have one value are traced as one, until a call tells them apart.

Dynamo may give each cache of a decoder a symbol of its own.
"""

_Reader: TypeAlias = Callable[[Sequence[Any]], int]


class CallSizes:
    """Decides which of Dynamo's symbols stay symbols, and which are compiled for each value."""

    def __init__(self, placeholders: Sequence[Any], weights: Iterable[int]) -> None:
        examples = [node.meta.get("example_value") for node in placeholders]
        self._spelled = {place: spelled for place, x in enumerate(examples) if (spelled := _expressions(x))}
        """For each argument that varies: an integer's value, or a tensor's sizes and then its strides."""
        self._readers: dict[Any, _Reader] = {}
        self._symbols: dict[Any, Symbol] = {}
        for place, example in enumerate(examples):
            for number, reader in _readers(example, place):
                if (expr := number.node.expr).is_Symbol and expr not in self._readers:
                    bounds = number.node.shape_env.var_to_range[expr]
                    self._readers[expr] = reader
                    self._symbols[expr] = Symbol(str(expr), int(max(bounds.lower, 0)), int(min(bounds.upper, OPEN)))
        used = {each for spelled in self._spelled.values() for expr in spelled for each in expr.free_symbols}
        is_readable = used <= self._readers.keys()
        # A graph that did not come from Dynamo says nothing about its sizes, so they are all part of the key.
        others = set(range(len(examples))) - set(weights)
        self._opaque = sorted(x for x in others if not is_readable or not _is_described(examples[x]))
        self._varying = dict(self._readers) if is_readable else {}
        self._fixed: list[_Reader] = []

    @property
    def any_vary(self) -> bool:
        return bool(self._varying)

    def varies(self, place: int) -> bool:
        return any(expr.free_symbols & self._varying.keys() for expr in self._spelled.get(place, ()))

    def constants(self, arguments: Sequence[Any]) -> Hashable:
        """What the compiled code must have been made for, beyond what Dynamo itself has checked."""
        opaque = map(arguments.__getitem__, self._opaque)
        layouts = [(x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in opaque]
        return *layouts, *[read(arguments) for read in self._fixed]

    def values(self, arguments: Sequence[Any]) -> list[int]:
        """Those of the symbols that vary, in the order in which `for_tracing` adds them."""
        return [read(arguments) for read in self._varying.values()]

    def fix(self, names: Iterable[str] | None = None) -> None:
        """From now on compile for each value of these symbols, or of all. Each use fixes at least one."""
        named = [each for each in self._varying if names is not None and str(each) in names]
        for each in named or list(self._varying):
            self._fixed.append(self._varying.pop(each))

    def outside_their_ranges(self, arguments: Sequence[Any]) -> list[str]:
        """An integer argument may be negative or huge, which no size can be."""
        values = zip(self._varying, self.values(arguments), strict=True)
        return [str(each) for each, value in values if not 0 <= value <= OPEN]

    def for_tracing(self, arguments: Sequence[Any], variables: Variables) -> list[Any]:
        """The arguments, with symbolic integers and fake tensors in place of those that vary."""
        values = {each: read(arguments) for each, read in self._readers.items()}
        equals = defaultdict[int, list[Any]](list)
        for each in self._varying:
            example, symbol = values[each], self._symbols[each]
            values[each] = variables.add(symbol, example, symbol.low)
            equals[example].append(values[each])
        for first, *others in (group for group in equals.values() if len(group) > _COINCIDENCE):
            for other in others:
                torch._check(other == first)
        traced = list(arguments)
        for place in filter(self.varies, self._spelled):
            numbers = [sympy_interp(PythonReferenceAnalysis, values, expr) for expr in self._spelled[place]]
            if isinstance(given := arguments[place], torch.Tensor):
                traced[place] = variables.tensor(given.dtype, numbers[: given.dim()], numbers[given.dim() :])
            else:
                traced[place] = numbers[0]
        return traced


def _is_described(example: object) -> bool:
    return isinstance(example, torch.Tensor | torch.SymInt)


def _expressions(example: Any) -> list[Any]:
    """They are empty if the argument's sizes are all fixed."""
    numbers = (
        [*example.shape, *example.stride()] if _is_strided(example) else [example] * isinstance(example, torch.SymInt)
    )
    spelled = [each.node.expr if isinstance(each, torch.SymInt) else sympy.Integer(each) for each in numbers]
    return spelled if any(each.free_symbols for each in spelled) else []


def _readers(example: Any, place: int) -> Iterator[tuple[Any, _Reader]]:
    """Each symbolic integer that an argument shows, with the function that reads it from a call's arguments."""
    if isinstance(example, torch.SymInt):
        yield example, operator.itemgetter(place)
    if _is_strided(example):
        for method in ("size", "stride"):
            for axis, number in enumerate(getattr(example, method)()):
                if isinstance(number, torch.SymInt):
                    yield number, _tensor_reader(place, operator.methodcaller(method, axis))


def _tensor_reader(place: int, read: Callable[[Any], int]) -> _Reader:
    return lambda arguments: read(arguments[place])


def _is_strided(example: object) -> bool:
    return isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested
