"""The backend that `torch.compile(module, backend="tilewright")` finds by its entry point."""

import inspect
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.compiler.driver import Compiler
from tilewright.compiler.dynamic import Specialisations
from tilewright.compiler.lookup import Choice
from tilewright.compiler.model import by_addresses
from tilewright.compiler.offload import model_for, on_streams
from tilewright.compiler.program import Program
from tilewright.frontends.pytorch import dynamo, gpu
from tilewright.frontends.pytorch.call_sizes import CallSizes
from tilewright.frontends.pytorch.calls import Compiled
from tilewright.frontends.pytorch.capture import first_line, protect_negative_bases
from tilewright.frontends.pytorch.eager import InputError, eager_layouts
from tilewright.frontends.pytorch.floats import Floats
from tilewright.frontends.pytorch.partition import Partition
from tilewright.frontends.pytorch.tensors import OverlapCheck, is_dense_on_cpu
from tilewright.frontends.pytorch.trace import Trace
from tilewright.frontends.pytorch.variables import SizesNeededError
from tilewright.frontends.pytorch.version import warn_if_too_old
from tilewright.frontends.pytorch.weights import Watch
from tilewright.ir.errors import Error, GraphError, TargetError, UnsupportedError, quote
from tilewright.ir.graph import Graph
from tilewright.ir.sizes import typical, value_of
from tilewright.runtime.openmp import pool_of
from tilewright.schedules.key import Key

MAX_CHANGES = 3
"""A weight that has changed so often becomes an input, and is no longer packed ahead."""
MAX_FORMS = 8
"""A graph whose operators have taken so many different paths for different sizes is compiled for each size instead."""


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
    if unknown := sorted(given.keys() - {*shared, *own}, key=str):
        raise Error(f"unknown option {quote(unknown[0])}; the options are {', '.join([*shared, *own])}")
    own_options = _Options(**{name: bool(given.pop(name)) for name in own if name in given})
    return _Region(graph, examples, Compiler.of(**given).for_many_shapes, own_options)


@dataclass(frozen=True)
class _Form:
    """A graph as it was compiled."""

    run: Callable[[Sequence[int], Sequence[Any]], Any]
    """It takes the values of the symbols, and the graph's arguments."""
    admits: Callable[[Sequence[int]], bool] = lambda _: True
    """Whether it holds for these values of the symbols."""


@dataclass
class _Instance:
    """The code for one module's weights. Dynamo gives all modules of one class the same graph."""

    weights: Watch
    changes: Counter[int]
    """How often the weight at each place has changed."""
    forms: Specialisations[_Form] = field(default_factory=Specialisations)


class _Again(Exception):
    """The graph must be compiled again, now that more of its floats or sizes are constants."""


class _Region:
    """One graph of Dynamo's. It is compiled when it is called, since only then are its weights known."""

    def __init__(self, graph: Any, examples: Sequence[Any], compiler: Compiler, options: _Options) -> None:
        for module in graph.modules():
            if isinstance(module, torch.fx.GraphModule):
                protect_negative_bases(module.graph)
                module.recompile()
        self._graph, self._compiler, self._options = graph, compiler, options
        self._gpu = gpu.gpu_of(examples)
        self._obstacle = dynamo.obstacle(graph, examples) or (self._gpu and gpu.obstacle_on(self._gpu, graph))
        self._final_settings = dynamo.final_settings(graph)
        self._is_dynamic_by_request = dynamo.is_dynamic_by_request()
        placeholders, weights = graph.graph.find_nodes(op="placeholder"), dynamo.weight_places(graph, examples)
        self._floats = Floats(placeholders, examples)
        self._sizes = CallSizes(placeholders, weights)
        # Under Inductor's freezing, the graph holds its weights itself. They are watched as if they were arguments.
        self._held = [each for each in (*graph.parameters(), *graph.buffers()) if is_dense_on_cpu(each)]
        self._weights = [place for place in weights if not self._sizes.varies(place)]
        self._parameters = [place for place in self._weights if isinstance(examples[place], torch.nn.Parameter)]
        if self._gpu and not self._obstacle:
            self._move_to_the_gpu()
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._reported_fallbacks: set[str] = set()
        self._has_reported_misses = False

    def __call__(self, *arguments: Any) -> Any:
        if self._obstacle:
            self._report_fallback(self._obstacle)
            return self._graph(*arguments)
        instance = self._instance(arguments)
        while True:
            values = self._sizes.values(arguments)
            try:
                form = self._form(arguments, values, instance)
            except _Again:
                continue
            return form.run(values, arguments)

    def _move_to_the_gpu(self) -> None:
        """Code for a GPU has fixed sizes. Nothing shows cheaply that a weight there has changed, so it is an input."""
        self._sizes.fix()
        self._floats.fix_all()
        self._weights = self._weights if self._options.frozen else []
        try:
            self._compiler = self._compiler.on_the_gpu()
        except TargetError as error:
            self._obstacle = f"a graph on a GPU, because {error}"

    def _trace(self, arguments: Sequence[Any], weights: Watch) -> tuple[Trace, Partition]:
        graph = self._graph
        if self._gpu:
            graph, arguments = gpu.twin_of(graph, self._gpu), gpu.twin_arguments(arguments, self._gpu, weights.places)
        trace = Trace.of(graph, arguments, self._floats, self._sizes)
        weights.ignore(trace.changed)  # A buffer that the graph itself changes is state, and so an input.
        partition = trace.partition({x: arguments[x] for x in weights.places if x < len(arguments)})
        if self._gpu and partition.reasons:  # What is left to PyTorch was traced for the CPU.
            raise UnsupportedError("; ".join(partition.reasons))
        return trace, partition

    def _form(self, arguments: Sequence[Any], values: Sequence[int], instance: _Instance) -> _Form:
        """The key is what the code depends on, apart from the weights and from what Dynamo itself has checked."""
        threads = 0 if self._compiler.are_threads_given or self._gpu else torch.get_num_threads()
        key = self._sizes.constants(arguments), self._floats.constants(arguments), threads
        for number in range(MAX_FORMS):
            form = instance.forms.get((key, number), lambda: self._compile(arguments, instance, threads))
            if form.admits(values):
                return form
        self._sizes.fix()
        raise _Again

    def _instance(self, arguments: Sequence[Any]) -> _Instance:
        """A module is known by its parameters alone, since one that keeps state may replace a buffer on every call."""
        identity = tuple(map(id, map(arguments.__getitem__, self._parameters)))
        watched = [*arguments, *self._held]
        if old := self._instances.get(identity):
            if not (changed := old.weights.changed(watched)):
                return old
            changes = old.changes + Counter(changed)
        else:
            changes = Counter[int]()
            for place in self._parameters:
                weakref.finalize(arguments[place], _forget, weakref.ref(self), identity)
        steady = [place for place in self._weights if changes[place] < MAX_CHANGES]
        weights = Watch(watched, [*steady, *range(len(arguments), len(watched))], self._options.frozen)
        self._instances[identity] = new = _Instance(weights, changes)
        return new

    def _compile(self, arguments: Sequence[Any], instance: _Instance, threads: int) -> _Form:
        if outside := self._sizes.outside_their_ranges(arguments):
            self._sizes.fix(outside)
            raise _Again
        try:
            trace, partition = self._trace(arguments, instance.weights)
        except SizesNeededError as error:
            self._sizes.fix(error.names)
            raise _Again from error
        except Exception as error:
            if self._floats.any_vary:
                self._floats.fix_all()
                raise _Again from error
            self._try_fixed_sizes()
            return self._whole_fallback(error)
        if partition.needs_constants and self._floats.any_vary:
            self._floats.fix_all()
            raise _Again
        if partition.reasons:
            self._report_fallback("; ".join(partition.reasons))
        return self._assemble(
            trace, partition, arguments, self._compiler.following(threads) if threads else self._compiler
        )

    def _assemble(self, trace: Trace, partition: Partition, arguments: Sequence[Any], compiler: Compiler) -> _Form:
        layouts, eager_error, choices = None, None, list[Choice]()
        try:
            layouts = eager_layouts(self._graph, arguments, trace.changed) if trace.is_safe_to_repeat else None
        except InputError as error:
            eager_error = error
        try:
            function = partition.assemble(lambda graph: self._build(compiler, graph, trace, choices), layouts)
        except Error as error:
            # With fixed sizes it may have kernels, or the winners that `strict` asks for.
            self._try_fixed_sizes()
            if not isinstance(error, GraphError) and not (self._gpu and isinstance(error, UnsupportedError)):
                raise
            return self._whole_fallback(error)
        form = _Form(self._guarded(function, trace.places, trace.changed), trace.guard())
        if eager_error:
            # The strides are unknown, so this code is not kept. Its own checks give the error that later calls would.
            form.run(self._sizes.values(arguments), arguments)
            raise eager_error
        self._report_misses(choices)
        return form

    def _try_fixed_sizes(self) -> None:
        if self._sizes.any_vary:
            self._sizes.fix()
            raise _Again

    def _build(self, compiler: Compiler, graph: Graph, trace: Trace, choices: list[Choice]) -> Compiled:
        program = compiler.program(graph)
        if not self._is_dynamic_by_request and _is_tuned_by_shape(compiler, program, trace.variables.examples):
            self._try_fixed_sizes()
        choices += program.choices.values()
        shares_threads = not compiler.are_threads_given and compiler.setting.threads > 1
        model = model_for(program, "the PyTorch graph", pool_of(torch._C.__file__) if shares_threads else None)
        if self._options.explain:
            print(model.explain(), file=sys.stderr)
        if self._gpu:
            start = on_streams(model)
            return Compiled(lambda addresses, _: start(addresses, gpu.current_stream(self._gpu)), {}, self._gpu)
        return Compiled(by_addresses(model), model.in_place)

    def _guarded(
        self, function: Callable[..., Any], places: Sequence[int], changed: Sequence[int]
    ) -> Callable[[Sequence[int], Sequence[Any]], Any]:
        """A function of all the arguments, from one of the tensors at these places."""
        overlaps = OverlapCheck([places.index(place) for place in changed])

        def run(values: Sequence[int], arguments: Sequence[Any]) -> Any:
            tensors = list(map(arguments.__getitem__, places))
            if changed and overlaps([*tensors, *self._held], values):
                self._report_fallback("a call that changes an input that shares memory with another")
                return self._graph(*arguments)
            # Tracing has already decided every type, and that nothing needs a gradient.
            with torch._C._DisableAutocast(), torch.no_grad():
                results = function(values, *tensors)
            for setter, setting in self._final_settings:
                setter(*setting)
            return results

        return run

    def _whole_fallback(self, error: Exception) -> _Form:
        self._report_fallback(f"a whole graph, because of {first_line(error)}")
        graph = self._graph
        return _Form(lambda _, arguments: graph(*arguments))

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
        heaviest = max(misses, key=lambda choice: typical(choice.key.workload.flops))
        remedy = "tilewright.tune(module, inputs=...) tunes them"
        if any(choice.key.workload.symbols for choice in misses):
            remedy = "options={'record_misses': FILE} writes a list that tilewright.tune takes"
        warnings.warn(
            f"Tilewright has no exact winner for {len(misses)} of this graph's {len(distinct)} kernels; {near_hits} of "
            f"them borrow the nearest record. For the largest, {quote(heaviest.key.workload, 120)}: {heaviest.reason}. "
            f"options={{'explain': True}} lists them all, and {remedy}.",
            stacklevel=2,
        )


def _is_tuned_by_shape(compiler: Compiler, program: Program, sizes: Mapping[str, int]) -> bool:
    """Whether a kernel has no winner for its range, but has one for these sizes. Its user tunes each shape they run."""
    keys: set[Key] = set()
    for node in program.steps:
        workload = node.workload
        if not workload or not workload.symbols:
            continue
        choice = program.choices[workload]
        if choice.is_miss and choice.database.exists() and value_of(node.size, sizes):
            values = {symbol.name: value_of(node.sized(symbol.size), sizes) for symbol in workload.symbols}
            keys.add(Key(workload.at(values), choice.key.setting))
    return not all(each.is_miss for each in compiler.find(list(keys)))


def _forget(region: "weakref.ref[_Region]", identity: tuple[int, ...]) -> None:
    if alive := region():
        alive._instances.pop(identity, None)
