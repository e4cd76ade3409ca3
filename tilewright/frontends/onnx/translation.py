"""One reading of an ONNX model: each node in turn goes to its translator, its definition, or ONNX Runtime."""

import itertools
import struct
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import xxhash

from tilewright.ir.assumptions import current
from tilewright.ir.errors import Error, GraphError, quote
from tilewright.ir.graph import Check, Graph, Tensor
from tilewright.ir.size_values import resolved
from tilewright.ir.sizes import Dim, UndecidedError, is_fixed

from ..limits import LimitError, OperationCount
from ..model_source import MALFORMED
from ..ops import noise
from ..ops.measuring import Measurer
from ..ops.turns import present_turn
from . import operators  # noqa: F401  It fills the table of translators.
from .fallback import Outside, Value, hand_over
from .functions import (
    MAX_NESTING,
    Functions,
    bind,
    captured,
    definition_of,
    name_of,
    operation_count,
    opset_of,
    read_by,
    schema_of,
)
from .lacking import NO_TRANSLATOR, Lacking, LackingError
from .node import TRANSLATORS, OnnxNode, label_of, operator_of, read_tensor

_REMEDY = (
    "; if an input that decides a shape or a branch is known at compile time, fix it with constants={...} or --constant"
)


@dataclass(frozen=True)
class Whole:
    """What holds throughout a model."""

    functions: Functions
    declared: Mapping[str, Sequence[int | str]]
    domains: Mapping[str, int]
    fallback_threads: int
    """It is 0 unless ONNX Runtime may compute what we lack."""


@dataclass(frozen=True)
class _Scope:
    known: MutableMapping[str, Value]
    opset: int
    depth: int = 0
    path: tuple[Hashable, ...] = ()
    """It names this scope in every reading of the model."""
    lineage: tuple[int, ...] = ()
    """The places of the nodes around it. Unlike `path`, it is the same each time that one body is translated."""
    turns: tuple[Tensor, ...] = ()
    """The number of the present turn of each loop around it."""


class _LocatedError(GraphError):
    """Its message names a node already."""


class Translation:
    def __init__(self, whole: Whole) -> None:
        self.whole, self.count = whole, OperationCount()
        self.checks: list[Check] = []
        self.measurer = Measurer(self.checks)
        self.has_branches = False
        self.entropy = cache(noise.entropy)
        self._earlier: dict[Tensor, OnnxNode] = {}
        self._lacking, self._has_symbols = Lacking(), False

    def graph(
        self,
        nodes: Sequence[Any],
        opset: int,
        inputs: Mapping[str, Tensor],
        weights: Mapping[str, Tensor],
        outputs: Sequence[str],
    ) -> Graph:
        self._has_symbols = not all(is_fixed(*x.shape) for x in inputs.values())
        scope = _Scope({**weights, **inputs}, opset)
        try:
            self.run(nodes, scope)
        except Error as error:
            if not self._lacking or current().proposed:
                raise GraphError(self._explained(error)) from None
        if self._lacking:
            raise self._lacking.error()
        return Graph(inputs, {name: _tensor(scope.known, name) for name in outputs}, tuple(self.checks))

    def run(self, nodes: Sequence[Any], scope: _Scope, is_counted: bool = False) -> None:
        if scope.depth > MAX_NESTING:
            raise LimitError(f"its functions nest more than {MAX_NESTING} deep")
        self.count.add(0 if is_counted else operation_count(nodes, self.whole.functions))
        for number, proto in enumerate(nodes):
            place = _Place(self, replace(scope, path=(*scope.path, number), lineage=(*scope.lineage, number)))
            try:
                results = self._results(proto, place)
            except Error as error:
                is_named = isinstance(error, _LocatedError) and scope.depth > 1
                kind = type(error) if isinstance(error, LimitError) else _LocatedError
                raise kind(str(error) if is_named else f"{label_of(proto)}: {error}") from None
            except MALFORMED as error:
                given = ", ".join(str(scope.known.get(name, "nothing")) for name in proto.input)
                raise _LocatedError(f"{label_of(proto)} is malformed, given {given} ({str(error)[:200]})") from None
            scope.known.update((name, x) for name, x in zip(proto.output, results, strict=False) if name and x)

    def _results(self, proto: Any, place: "_Place") -> Sequence[Value | None]:
        given = {name: _named(place.scope.known, name) for name in read_by(proto)}
        try:
            with place.attempt():
                return self._translated(proto, place)
        except (LimitError, LackingError):
            raise
        except Error as error:
            needs_fixed_shapes = isinstance(error, UndecidedError) and not self.measurer.is_used
            if current().proposed or needs_fixed_shapes:
                raise
            if (results := self._handed_over(proto, place, given, self._explained(error))) is None:
                raise
            return results

    def _handed_over(
        self, proto: Any, place: "_Place", given: Mapping[str, Value], reason: str
    ) -> Sequence[Value | None] | None:
        """The results of a node that we cannot translate, from ONNX Runtime. None if it finds the node invalid too.

        If the user has not asked for that, the results only have shapes. Reading goes on with them, so that one error
        can list every node that we lack.
        """
        whole, turn = self.whole, present_turn(self.checks)
        domains = {**whole.domains, "": place.scope.opset}
        results = hand_over(proto, given, domains, whole.functions, place.measure, whole.fallback_threads, turn)
        is_consequence = any(isinstance(each, Outside) for each in given.values()) and reason != NO_TRANSLATOR
        if not whole.fallback_threads and not is_consequence and (results is not None or self._lacking):
            self._lacking.add(proto, reason)
        return results

    def _explained(self, error: Error) -> str:
        if not (self.measurer.is_used or self.has_branches) or _REMEDY in str(error):
            return str(error)
        return f"{error}{self.measurer.legend(str(error))}{_REMEDY}"

    def _translated(self, proto: Any, place: "_Place") -> Sequence[Tensor | None]:
        scope = place.scope
        function, translator = self.whole.functions.get(name_of(proto)), TRANSLATORS.get(operator_of(proto))
        schema = None if function or translator else schema_of(operator_of(proto), scope.opset)
        if not (function or translator or schema):
            raise GraphError(NO_TRANSLATOR)
        if not scope.opset:
            raise GraphError("the file names no opset, so it is damaged or cut short")
        inputs = [_tensor(scope.known, name) if name else None for name in proto.input]
        node = OnnxNode(proto, scope.opset, inputs, self.checks, self._earlier, self.whole.declared, place)
        results: Sequence[Tensor | None]
        if function:
            results = self._expand(node, function, function.attribute_proto, scope, is_counted=True)
        elif translator:
            results = [given] if isinstance(given := translator(node), Tensor) else given
        else:
            assert schema
            defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
            results = self._expand(node, definition_of(schema, node), defaults, scope, is_counted=False)
        if any(name for name in proto.output[len(results) :]):
            raise GraphError(f"only its first {len(results)} outputs are supported")
        if self._has_symbols or self.measurer.is_used:
            results = [each and resolved(each) for each in results]
        self._earlier.update((result, node) for result in results if result and result not in inputs)
        return results

    def _expand(
        self, node: OnnxNode, function: Any, defaults: Sequence[Any], scope: _Scope, is_counted: bool
    ) -> list[Tensor | None]:
        """An operator that is defined by others: in the model, or in ONNX's own specification."""
        given = {each.name: each for each in (*defaults, *node.proto.attribute)}
        known: dict[str, Value] = {name: x for name, x in zip(function.input, node.inputs, strict=False) if x}
        absent = set(function.input) - set(known)
        inner = replace(scope, known=known, opset=opset_of(function, node.opset), depth=scope.depth + 1)
        self.run([bind(each, given, absent) for each in function.node], inner, is_counted)
        return [_tensor(known, name) if node.wants(place) else None for place, name in enumerate(function.output)]


@dataclass(frozen=True)
class _Place:
    """The `Surroundings` of one node."""

    translation: Translation
    scope: _Scope
    _uses: "itertools.count[int]" = field(default_factory=itertools.count)

    def measure(self, value: Tensor, what: str, bound: Dim | None = None) -> Dim:
        return self.translation.measurer.size(value, (*self.scope.path, what, next(self._uses)), what, bound)

    def attempt(self) -> AbstractContextManager[None]:
        return self.translation.measurer.attempt()

    def run(
        self,
        graph: Any,
        arguments: Sequence[Tensor],
        turn: Tensor | None = None,
        reading: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        outer = self.scope
        if len(arguments) != len(graph.input):
            raise GraphError(f"its graph takes {len(graph.input)} inputs, and is given {len(arguments)}")
        own: dict[str, Value] = {each.name: x for each, x in zip(graph.input, arguments, strict=True)}
        if reading:
            self.translation.has_branches = True
            own |= {name: reading(x) for name in captured(graph) if isinstance(x := _named(outer.known, name), Tensor)}
        known = ChainMap({**initializers(graph), **own}, outer.known)
        path, turns = (*outer.path, graph.name, next(self._uses)), (*outer.turns, turn) if turn else outer.turns
        self.translation.run(graph.node, replace(outer, known=known, depth=outer.depth + 1, path=path, turns=turns))
        return [_tensor(known, each.name) for each in graph.output]

    def random_key(self, seed: float | None) -> Tensor:
        name = repr(self.scope.lineage).encode() if seed is None else struct.pack("<d", seed)
        key = noise.derived_key(self.translation.entropy(seed is not None), xxhash.xxh64_intdigest(name))
        for turn in self.scope.turns:
            key = noise.derived_key(key, turn)
        return key


def initializers(graph: Any) -> dict[str, Tensor]:
    if graph.sparse_initializer:
        raise GraphError("sparse weights are not supported")
    return {each.name: read_tensor(each) for each in graph.initializer}


def _named(known: Mapping[str, Value], name: str) -> Value:
    if name not in known:
        raise GraphError(f"nothing before it gives {quote(name)}")
    return known[name]


def _tensor(known: Mapping[str, Value], name: str) -> Tensor:
    if not isinstance(value := _named(known, name), Tensor):
        raise GraphError(f"{quote(name)} is not a tensor of numbers")
    return value
