"""A module, an exported program or a TorchScript module, as the source of one whole graph."""

import itertools
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from tilewright.ir.errors import Error, GraphError, OperandError, UnsupportedError
from tilewright.ir.graph import Check, Graph, Tensor
from tilewright.ir.sizes import Dim, symbols_in, value_of

from ..model_source import Declared, ModelSource, named_arguments, parameter_name, parameter_names
from .capture import capture, first_line
from .exported import LEAST_TRACED, Dimensions
from .operation import translate
from .state import refuse_state, restoring
from .tensors import as_array, as_tensor, stand_in
from .variables import SizesNeededError, Variables, follows_from_sizes, is_size, names_in
from .version import warn_if_too_old


class TorchModel(ModelSource):
    """Its tensor arguments are the inputs, and its weights are copied. Its results come flattened, in order."""

    def __init__(self, source: Any, examples: object) -> None:
        warn_if_too_old()
        source = getattr(source, "_orig_mod", source)  # What `torch.compile` wraps.
        self.name = getattr(source, "original_name", getattr(source, "__name__", type(source).__name__))
        program = source if isinstance(source, torch.export.ExportedProgram) else None
        if program:
            if examples is None and program.example_inputs:
                examples = dict(enumerate(program.example_inputs[0])) | program.example_inputs[1]
            source = program.module()
        self._module = source
        given = named_arguments(self.name, examples)
        self._arguments = {key: as_tensor(x.copy()) if isinstance(x, np.ndarray) else x for key, x in given.items()}
        self._names = {
            key: parameter_name(getattr(source, "forward", source), key)
            for key, value in self._arguments.items()
            if isinstance(value, torch.Tensor)
        }
        if any(
            torch.is_tensor(x) for key in given.keys() - self._names.keys() for x in _pytree.tree_leaves(given[key])
        ):
            raise OperandError(
                f"each tensor must be an argument of its own for {self.name}, not lie in a list or a dict"
            )
        tensors = {name: stand_in(self._arguments[key]) for key, name in self._names.items()}
        self.inputs = {name: Declared(x.dtype, x.shape, is_example=not program) for name, x in tensors.items()}
        self._dimensions = None
        if program and (dimensions := Dimensions(program, self._in_order())).any_vary:
            self._dimensions, self.states_ranges = dimensions, True
            self.inputs = {name: Declared(x.dtype, dimensions.declared(name)) for name, x in tensors.items()}
            self._module = program.module(check_guards=False)
            self._module.validate_inputs = False  # Its checks refuse a size of 1. `Dimensions` has our own.

    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        if self._dimensions:
            self._dimensions.require(self.name, shapes)
        captured = self._capture(shapes)
        inputs = {name: Tensor.input(shapes[name], each.dtype) for name, each in self.inputs.items()}
        values: dict[Any, Any] = dict(zip(captured.graph.find_nodes(op="placeholder"), inputs.values(), strict=True))
        checks, reasons = list[Check](), dict[str, None]()
        for node in captured.graph.nodes:
            if node.op == "get_attr":
                weight = operator.attrgetter(node.target)(captured)
                values[node] = _copy_of(weight) if torch.is_tensor(weight) else None
            elif follows_from_sizes(number := node.meta.get("val")):
                if not is_size(number):
                    raise SizesNeededError(f"{self.name} computes {number} from sizes that vary", names_in(number))
            elif node.op == "call_function":
                try:
                    values[node] = translate(node, values.__getitem__, checks)
                except UnsupportedError as error:
                    reasons[str(error)] = None
                    values[node] = _pytree.tree_map(_any_like, node.meta.get("val"))
        if reasons:
            hint = "call .eval() first, or " * getattr(self._module, "training", False)
            raise UnsupportedError(
                f"{self.name} needs {'; '.join(reasons)}; {hint}let torch.compile leave these to PyTorch"
            )
        if not (results := [values[each] for each in captured.graph.output_node().args[0]]):
            raise GraphError(f"{self.name} returns no tensor")
        outputs = {f"out{place if len(results) > 1 else ''}": each for place, each in enumerate(results)}
        return Graph(inputs, outputs, tuple(checks))

    def _in_order(self) -> list[str]:
        """The tensors' names, in the order of the program's signature. A caller may give keywords in any order."""
        order = parameter_names(self._module.forward)
        return sorted(self._names.values(), key=lambda name: order.index(name) if name in order else len(order))

    def _capture(self, shapes: Mapping[str, Sequence[int]]) -> Any:
        tensors = [self._arguments[key] for key in self._names]
        flat = _Flat(self._module, self._arguments, list(self._names))
        refuse_state(self.name, flat, tensors)
        try:
            with restoring(flat):
                wanted = [tuple(shapes[name]) for name in self._names.values()]
                if wanted == [each.shape for each in tensors]:
                    return capture(self._as_dynamo_sees_it(flat, tensors), tensors)
                return _capture_for(wanted, flat, tensors)
        except Error:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise GraphError(f"PyTorch cannot trace {self.name} as one graph ({reason}); use torch.compile") from error

    def _as_dynamo_sees_it(self, flat: Any, tensors: Sequence[Any]) -> Any:
        """Modules take other paths under other tracers. This one gives the workloads that `torch.compile` will."""
        if isinstance(self._module, torch.jit.ScriptModule | torch.fx.GraphModule):
            return flat
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                return torch.export.export(flat, tuple(tensors), strict=True).module()
        except Exception:  # Code that Dynamo cannot read can often still be traced by running it.
            return flat


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Wraps a module so that it takes only its tensor arguments, and returns a flat list of tensors."""

    def __init__(self, inner: Any, arguments: Mapping[Any, Any], keys: Sequence[Any]) -> None:
        super().__init__()
        self.inner = inner
        self.slots = [(key, keys.index(key), None) if key in keys else (key, -1, x) for key, x in arguments.items()]

    def forward(self, *tensors: Any) -> list[Any]:
        given = [(key, fixed if place < 0 else tensors[place]) for key, place, fixed in self.slots]
        positional = [value for key, value in given if isinstance(key, int)]
        result = self.inner(*positional, **{key: value for key, value in given if isinstance(key, str)})
        return [each for each in _pytree.tree_leaves(result) if torch.is_tensor(each)]


def _capture_for(shapes: Sequence[Sequence[Dim]], function: Any, examples: Sequence[Any]) -> Any:
    """Trace for other shapes than those of the examples. They may hold symbols."""
    variables = Variables()
    shown = dict(zip(itertools.chain(*shapes), itertools.chain(*(x.shape for x in examples)), strict=True))
    for symbol in symbols_in(*shown):
        least = min(max(symbol.low, LEAST_TRACED), symbol.high)
        variables.add(symbol, min(max(shown.get(symbol.size, 0), least), symbol.high), least)
    tensors = [
        variables.tensor(example.dtype, [value_of(size, variables.integers) for size in shape])
        for example, shape in zip(examples, shapes, strict=True)
    ]
    captured = capture(function, tensors)
    variables.require_guards()
    return captured


def _copy_of(weight: Any) -> Tensor:
    stand_in(weight)  # It refuses the tensors that we cannot read.
    return Tensor.constant(as_array(weight.detach().clone()))


def _any_like(example: Any) -> Tensor:
    """What follows an unsupported operator is still translated, so that one error can list them all."""
    try:
        return stand_in(example)
    except UnsupportedError:
        return stand_in(torch.zeros(1))
