"""The backend that `torch.compile(module, backend="tilewright")` finds by its entry point."""

import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tilewright.compiler.dynamic import Specialisations
from tilewright.frontends.pytorch.capture import capture
from tilewright.frontends.pytorch.partition import Partition
from tilewright.frontends.pytorch.weights import WHOLE_BYTES, Watch
from tilewright.ir.errors import Error, UnsupportedError, quote

from ._compile import Compiler

MAX_CHANGES = 3
"""A weight that has changed so often becomes an input, and is no longer packed ahead."""


def backend(graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: object = None) -> Any:
    """The options are the keywords of `tilewright.jit`, and `fallback`. A `mode` changes nothing."""
    given, known = dict(options or {}), [*inspect.signature(Compiler.of).parameters, "fallback"]
    for name in given.keys() - set(known):
        raise Error(f"unknown option {quote(name)}; the options are {', '.join(known)}")
    may_fall_back = bool(given.pop("fallback", True))
    return _Region(graph, examples, Compiler.of(**given), may_fall_back)


@dataclass
class _Instance:
    """One module's weights. Dynamo gives modules of one class the same graph."""

    places: list[int]
    watch: Watch
    changes: Counter[int] = field(default_factory=Counter)
    runs: Specialisations[Callable[..., Any]] = field(default_factory=Specialisations)


class _Region:
    """One graph of Dynamo's. It is compiled when it is called, since only then are its sizes and weights known."""

    def __init__(self, graph: Any, examples: Sequence[Any], compiler: Compiler, may_fall_back: bool) -> None:
        self._graph, self._compiler, self._may_fall_back = graph, compiler, may_fall_back
        arguments = graph.graph.find_nodes(op="placeholder")
        self._weights = [place for place, each in enumerate(zip(arguments, examples, strict=True)) if _is_weight(*each)]
        self._others = [place for place in range(len(examples)) if place not in self._weights]
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._numbers = [place for place, each in enumerate(arguments) if _is_number(each, examples[place])]
        self._grad_modes = [node.args[0] for node in graph.graph.nodes if node.target is torch._C._set_grad_enabled]
        changed = [x for x, real in zip(arguments, examples, strict=True) if not getattr(real, "requires_grad", True)]
        results = (each.meta.get("example_value") for each in (*graph.graph.output_node().all_input_nodes, *changed))
        may_train = torch.is_grad_enabled() or True in self._grad_modes
        self._trains = may_train and any(getattr(each, "requires_grad", False) for each in results)
        self._reported: set[str] = set()

    def __call__(self, *arguments: Any) -> Any:
        if self._trains:
            self._report("a graph that needs gradients; for inference, call it under torch.no_grad()")
            return self._graph(*arguments)
        instance = self._instance(arguments)
        others = (arguments[place] for place in self._others)
        key = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in others)
        key += tuple(repr(arguments[place].item()) for place in self._numbers)
        results = instance.runs.get(key, lambda: self._compile(arguments, instance.places))(*arguments)
        for is_enabled in self._grad_modes[-1:]:
            torch.set_grad_enabled(is_enabled)
        return results

    def _instance(self, arguments: Sequence[Any]) -> _Instance:
        identity = tuple([id(arguments[place]) for place in self._weights])
        old = self._instances.get(identity)
        if old and not (changed := old.watch.changed(arguments)):
            return old
        changes = old.changes + Counter(changed) if old else Counter[int]()
        for place in () if old else self._weights:
            weakref.finalize(arguments[place], _forget, weakref.ref(self), identity)
        places = [place for place in self._weights if changes[place] < MAX_CHANGES]
        self._instances[identity] = new = _Instance(places, Watch({x: arguments[x] for x in places}), changes)
        return new

    def _compile(self, arguments: Sequence[Any], weights: Sequence[int]) -> Callable[..., Any]:
        arguments = [np.float64(x.item()) if place in self._numbers else x for place, x in enumerate(arguments)]
        tensors = [place for place, each in enumerate(arguments) if isinstance(each, torch.Tensor)]

        def call(*traced: Any) -> Any:
            return self._graph(*(dict(enumerate(arguments)) | dict(zip(tensors, traced, strict=True))).values())

        try:
            captured = capture(call, [arguments[place] for place in tensors])
            partition = Partition(captured, {tensors.index(place): arguments[place] for place in weights})
            _refuse_shared_changes(captured, [arguments[place] for place in tensors])
        except Exception as error:
            self._report(f"a whole graph, because of {str(error).strip().partition(chr(10))[0][:300]}")
            return self._graph  # type: ignore[no-any-return]
        if partition.reasons:
            self._report("; ".join(partition.reasons))
        run = partition.assemble(lambda graph: self._compiler.model(graph, "the PyTorch graph"))
        return run if len(tensors) == len(arguments) else lambda *given: run(*(given[place] for place in tensors))

    def _report(self, what: str) -> None:
        if not self._may_fall_back:
            raise UnsupportedError(f"fallback is off, and Tilewright would leave to PyTorch: {what}")
        if what not in self._reported:
            self._reported.add(what)
            warnings.warn(f"Tilewright leaves to PyTorch: {what}", stacklevel=2)


def _is_weight(node: Any, example: Any) -> bool:
    """A parameter or a buffer. A large buffer whose changes PyTorch does not count is more likely state."""
    is_buffer = isinstance(example, torch.Tensor) and "_buffers" in str(getattr(node, "_dynamo_source", ""))
    is_static = isinstance(example, torch.nn.Parameter) or (
        is_buffer and not (example.is_inference() and example.nbytes > WHOLE_BYTES)
    )
    return is_static and example.device.type == "cpu" and example.layout == torch.strided


def _is_number(node: Any, example: Any) -> bool:
    """Dynamo wraps a float that may vary in a tensor."""
    return (
        isinstance(example, torch.Tensor)
        and example.dtype == torch.float64
        and {x.target for x in node.users} == {"item"}
    )


def _refuse_shared_changes(captured: Any, tensors: Sequence[Any]) -> None:
    """Tracing takes the arguments to be apart."""
    homes = Counter(each.untyped_storage().data_ptr() for each in tensors)
    for node, tensor in zip(captured.graph.find_nodes(op="placeholder"), tensors, strict=True):
        is_changed = any(user.target is torch.ops.aten.copy_.default and user.args[0] is node for user in node.users)
        if is_changed and homes[tensor.untyped_storage().data_ptr()] > 1:
            raise UnsupportedError("a change to an input that shares memory with another")


def _forget(region: "weakref.ref[_Region]", identity: tuple[int, ...]) -> None:
    if alive := region():
        alive._instances.pop(identity, None)
