"""The backend that `torch.compile(module, backend="tilewright")` finds by its entry point."""

import inspect
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.compiler.dynamic import Specialisations
from tilewright.compiler.lookup import Choice
from tilewright.compiler.model import Model
from tilewright.compiler.offload import model_for
from tilewright.frontends.pytorch import dynamo
from tilewright.frontends.pytorch.capture import capture, changed_inputs, first_line, protect_negative_bases
from tilewright.frontends.pytorch.eager import InputError, eager_layouts
from tilewright.frontends.pytorch.floats import Floats
from tilewright.frontends.pytorch.partition import Partition
from tilewright.frontends.pytorch.tensors import any_overlap, is_dense_on_cpu
from tilewright.frontends.pytorch.version import warn_if_too_old
from tilewright.frontends.pytorch.weights import Watch
from tilewright.ir.errors import Error, GraphError, UnsupportedError, quote
from tilewright.ir.graph import Graph

from ._compile import Compiler

MAX_CHANGES = 3
"""A weight that has changed so often becomes an input, and is no longer packed ahead."""


@dataclass(frozen=True)
class _Options:
    """The options that only this backend has."""

    fallback: bool = True
    frozen: bool = False
    explain: bool = False


def backend(graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: object = None) -> Any:
    """The options are the keywords of `tilewright.jit`, `fallback`, `frozen` and `explain`. `mode` changes nothing."""
    warn_if_too_old()
    given = {"frozen": dynamo.is_freezing_on(), **(options or {})}
    shared, own = (list(inspect.signature(each).parameters) for each in (Compiler.of, _Options))
    if "samples" in given:
        raise Error(
            "torch.compile takes no samples, since its graphs have inputs of their own; "
            "tilewright.tune(module, precision='int8', samples=...) stores scales that it then finds"
        )
    shared.remove("samples")
    for name in given.keys() - {*shared, *own}:
        raise Error(f"unknown option {quote(name)}; the options are {', '.join([*shared, *own])}")
    own_options = _Options(**{name: bool(given.pop(name)) for name in own if name in given})
    return _Region(graph, examples, Compiler.of(**given).for_many_shapes, own_options)


@dataclass
class _Instance:
    """The code for one module's weights. Dynamo gives all modules of one class the same graph."""

    weights: Watch
    changes: Counter[int]
    """How often the weight at each place has changed."""
    runs: Specialisations[Callable[..., Any]] = field(default_factory=Specialisations)


class _FloatsNeeded(Exception):
    """The graph must be compiled again, with its Python floats as constants."""


class _Region:
    """One graph of Dynamo's. It is compiled when it is called, since only then are its sizes and weights known."""

    def __init__(self, graph: Any, examples: Sequence[Any], compiler: Compiler, options: _Options) -> None:
        for module in graph.modules():
            if isinstance(module, torch.fx.GraphModule):
                protect_negative_bases(module.graph)
                module.recompile()
        self._graph, self._compiler, self._options = graph, compiler, options
        self._obstacle = dynamo.obstacle(graph, examples)
        self._final_settings = dynamo.final_settings(graph)
        self._floats = Floats(graph.graph.find_nodes(op="placeholder"), examples)
        # Under Inductor's freezing, the graph holds its weights itself. They are watched as if they were arguments.
        self._held = [each for each in (*graph.parameters(), *graph.buffers()) if is_dense_on_cpu(each)]
        self._weights = dynamo.weight_places(graph, examples)
        self._others = [place for place in range(len(examples)) if place not in self._weights]
        self._parameters = [place for place in self._weights if isinstance(examples[place], torch.nn.Parameter)]
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._reported_fallbacks: set[str] = set()
        self._has_reported_misses = False

    def __call__(self, *arguments: Any) -> Any:
        if self._obstacle:
            self._report_fallback(self._obstacle)
            return self._graph(*arguments)
        instance = self._instance(arguments)
        try:
            run = instance.runs.get(self._key(arguments), lambda: self._compile(arguments, instance))
        except _FloatsNeeded:
            self._floats.fix_all()
            return self(*arguments)
        return run(*arguments)

    def _key(self, arguments: Sequence[Any]) -> Hashable:
        """What the compiled code depends on, apart from the weights and from what Dynamo itself has checked."""
        others = (arguments[place] for place in self._others)
        layouts = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in others)
        return layouts, self._floats.constants(arguments)

    def _instance(self, arguments: Sequence[Any]) -> _Instance:
        """A module is known by its parameters alone, since one that keeps state may replace a buffer on every call."""
        identity = tuple([id(arguments[place]) for place in self._parameters])
        watched = [*arguments, *self._held]
        changes = Counter[int]()
        if old := self._instances.get(identity):
            if not (changed := old.weights.changed(watched)):
                return old
            changes = old.changes + Counter(changed)
        else:
            for place in self._parameters:
                weakref.finalize(arguments[place], _forget, weakref.ref(self), identity)
        steady = [place for place in self._weights if changes[place] < MAX_CHANGES]
        weights = Watch(watched, [*steady, *range(len(arguments), len(watched))], self._options.frozen)
        self._instances[identity] = new = _Instance(weights, changes)
        return new

    def _compile(self, arguments: Sequence[Any], instance: _Instance) -> Callable[..., Any]:
        traced = self._floats.for_tracing(arguments)
        places = [place for place, each in enumerate(traced) if isinstance(each, torch.Tensor)]

        def call_with(*tensors: Any) -> Any:
            replaced = dict(zip(places, tensors, strict=True))
            return self._graph(*(replaced.get(place, each) for place, each in enumerate(traced)))

        try:
            captured = capture(call_with, [arguments[place] for place in places])
            changed = [places[index] for index in changed_inputs(captured)]
            instance.weights.ignore(changed)  # A buffer that the graph itself changes is state, and so an input.
            constants = set(instance.weights.places)
            partition = Partition(captured, {i: arguments[x] for i, x in enumerate(places) if x in constants})
        except Exception as error:
            if self._floats.any_vary:
                raise _FloatsNeeded from error
            return self._whole_fallback(error)
        if partition.needs_constants and self._floats.any_vary:
            raise _FloatsNeeded
        if partition.reasons:
            self._report_fallback("; ".join(partition.reasons))
        return self._assemble(partition, arguments, places, changed, dynamo.is_safe_to_repeat(captured))

    def _assemble(
        self, partition: Partition, arguments: Sequence[Any], places: list[int], changed: list[int], rehearses: bool
    ) -> Callable[..., Any]:
        layouts, eager_error, choices = None, None, list[Choice]()
        try:
            layouts = eager_layouts(self._graph, arguments, changed) if rehearses else None
        except InputError as error:
            eager_error = error
        try:
            function = partition.assemble(lambda graph: self._build(graph, choices), layouts)
        except GraphError as error:
            return self._whole_fallback(error)
        run = self._guarded(function, places, changed)
        if eager_error:
            # The strides are unknown, so this code is not kept. Its own checks give the error that later calls would.
            run(*arguments)
            raise eager_error
        self._report_misses(choices)
        return run

    def _build(self, graph: Graph, choices: list[Choice]) -> Model:
        program = self._compiler.program(graph)
        choices += program.choices.values()
        model = model_for(program, "the PyTorch graph")
        if self._options.explain:
            print(model.explain(), file=sys.stderr)
        return model

    def _guarded(self, function: Callable[..., Any], places: list[int], changed: list[int]) -> Callable[..., Any]:
        """A function of all the arguments, from one of the tensors at these places."""
        changed_tensors = [places.index(place) for place in changed]

        def run(*arguments: Any) -> Any:
            tensors = [arguments[place] for place in places]
            if changed and any_overlap([*tensors, *self._held], changed_tensors):
                self._report_fallback("a call that changes an input that shares memory with another")
                return self._graph(*arguments)
            # Tracing has already decided every type, and that nothing needs a gradient.
            with torch._C._DisableAutocast(), torch.no_grad():
                results = function(*tensors)
            for setter, values in self._final_settings:
                setter(*values)
            return results

        return run

    def _whole_fallback(self, error: Exception) -> Callable[..., Any]:
        self._report_fallback(f"a whole graph, because of {first_line(error)}")
        graph: Callable[..., Any] = self._graph
        return graph

    def _report_fallback(self, what: str) -> None:
        if not self._options.fallback:
            raise UnsupportedError(f"fallback is off, and Tilewright would leave to PyTorch: {what}")
        if what not in self._reported_fallbacks:
            self._reported_fallbacks.add(what)
            warnings.warn(f"Tilewright leaves to PyTorch: {what}", stacklevel=2)

    def _report_misses(self, choices: Sequence[Choice]) -> None:
        """Warns once for each graph. A user who has no database has tuned nothing, and is not told so."""
        distinct = list({choice.key: choice for choice in choices}.values())
        misses = [choice for choice in distinct if choice.is_miss]
        if not misses or self._has_reported_misses or not misses[0].database.exists():
            return
        self._has_reported_misses = True
        near_hits = sum(choice.origin == "borrowed" for choice in misses)
        heaviest = max(misses, key=lambda choice: choice.key.workload.flops)
        warnings.warn(
            f"Tilewright has no exact winner for {len(misses)} of this graph's {len(distinct)} kernels; {near_hits} of "
            f"them borrow the nearest record. For the largest, {quote(heaviest.key.workload, 120)}: {heaviest.reason}. "
            "options={'explain': True} lists them all, and tilewright.tune(module, inputs=...) tunes them.",
            stacklevel=2,
        )


def _forget(region: "weakref.ref[_Region]", identity: tuple[int, ...]) -> None:
    if alive := region():
        alive._instances.pop(identity, None)
