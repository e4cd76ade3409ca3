"""From an ONNX model to a graph, for given shapes of its inputs."""

import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from tilewright.ir.errors import Error, GraphError, quote
from tilewright.ir.graph import Graph, Node, Tensor

from ..limits import OperationCount
from ..model_source import Declared, ModelSource, blaming
from .functions import operation_count, opset_of
from .lacking import Lacking, LackingError
from .node import element_type
from .translation import Translation, Whole, initializers

OLDEST_OPSET = 11


class OnnxModel(ModelSource):
    def __init__(self, source: Path | Any, constants: Mapping[str, object], fallback_threads: int = 0) -> None:
        """`source` is a file or a ModelProto. `constants` fix some of its inputs."""
        self.name = str(source) if isinstance(source, Path) else "the ONNX model"
        self.source = source
        with blaming(self.name):
            model = _load(source) if isinstance(source, Path) else source
            self._opset = opset_of(model)
            if not model.graph.output:
                raise GraphError("it has no outputs; it may not be an ONNX model, or be cut short")
            _check_names(model.graph)
            functions = {(each.domain, each.name, each.overload): each for each in model.functions}
            OperationCount().add(operation_count(model.graph.node, functions))
            if self._opset == OLDEST_OPSET - 1 and all(map(_is_unchanged_in_oldest, model.graph.node)):
                self._opset = OLDEST_OPSET  # The quantised operators date from the opset before.
            if model.graph.node and not OLDEST_OPSET <= self._opset <= onnx.defs.onnx_opset_version() and self._opset:
                raise GraphError(
                    f"it has opset {self._opset}, and opsets {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are "
                    "supported; convert it with onnx.version_converter, or upgrade the package onnx"
                )
            self._weights = initializers(model.graph)
            declared = {each.name: _declared(each) for each in model.graph.input}
            still_open = {name: each for name, each in declared.items() if name not in constants}
            self.inputs = {name: each for name, each in still_open.items() if name not in self._weights}
            self.defaulted = {name: each for name, each in still_open.items() if name in self._weights}
            self._weights |= self.fixed(declared, constants)
            # The nodes are copied, so that the file's bytes need not be kept beside the weights read from them.
            self._nodes = [type(node).FromString(node.SerializeToString()) for node in model.graph.node]
            self._outputs = [each.name for each in model.graph.output]
            sizes = {each.name: _sizes(each) for each in (*model.graph.input, *model.graph.output)}
            domains = {each.domain: each.version for each in model.opset_import}
            self._whole = Whole(functions, sizes, domains, fallback_threads)
        if not fallback_threads and (missing := Lacking.operators_in(self._nodes, functions, self._opset)):
            self._refuse(missing)

    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        with blaming(self.name):
            inputs = {name: Tensor.input(shapes[name], each.dtype) for name, each in self.inputs.items()}
            return Translation(self._whole).graph(self._nodes, self._opset, inputs, self._weights, self._outputs)

    @property
    def held_weights(self) -> list[Node]:
        return [each.node for each in self._weights.values()]

    def may_be_empty(self, name: str, axis: int) -> bool:
        return bool({(name, axis), (name, axis - len(self.inputs[name].sizes or ()))} & self._appended_to)

    @cached_property
    def _appended_to(self) -> set[tuple[str, int]]:
        """Each array that a node extends, with the axis. An attention's past is (batch, heads, tokens, depth)."""
        found: set[tuple[str, int]] = set()
        for node in reversed(self._nodes):
            if node.op_type in ("Concat", "Identity", "Cast") and len(node.input) == 1:
                found |= {(node.input[0], axis) for name, axis in found if name in node.output}
            elif node.op_type == "Concat":
                found |= {(name, each.i) for name in node.input[:-1] for each in node.attribute if each.name == "axis"}
            elif node.op_type.endswith("Attention"):
                found |= {(name, 2) for name in node.input[3:]}
        return found

    def taking(self, names: Collection[str]) -> "OnnxModel":
        other = copy.copy(self)
        other.inputs = {**self.inputs, **{name: each for name, each in self.defaulted.items() if name in names}}
        other.defaulted = {name: each for name, each in self.defaulted.items() if name not in names}
        return other

    def _refuse(self, missing: Lacking) -> None:
        """Reading the model finds more: operators that we have, in forms that we lack."""
        with contextlib.suppress(Error):
            try:
                self.symbolic({})
            except LackingError as error:
                missing.include(error.lacking)
        with blaming(self.name):
            raise missing.error()


def _load(path: Path) -> Any:
    try:
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise GraphError(f"cannot read it, or its weights: {error.strerror or error}") from None
    except DecodeError:
        raise GraphError("it is not an ONNX model, or is damaged or cut short") from None
    except (onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise GraphError(f"cannot read its external weights: {str(error)[:300]}") from None


def _check_names(graph: Any) -> None:
    """Protobuf gives bytes in place of a string that is not valid UTF-8."""
    names = [each.name for each in (*graph.input, *graph.output)]
    names += [name for node in graph.node for name in (node.op_type, node.domain)]
    if any(isinstance(name, bytes) for name in names):
        raise GraphError("it is damaged: the name of an input, an output or an operator is not text")


def _declared(value: Any) -> Declared:
    if not value.type.HasField("tensor_type"):
        raise GraphError(f"its input {quote(value.name)} is not a tensor")
    tensor = value.type.tensor_type
    return Declared(element_type(tensor.elem_type), _sizes(value) if tensor.HasField("shape") else None)


def _sizes(value: Any) -> tuple[int | str, ...]:
    dims = value.type.tensor_type.shape.dim
    return tuple(x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param for x in dims)


def _is_unchanged_in_oldest(node: Any) -> bool:
    """Whether the oldest opset that is supported left a node's operator as the opset before it had it."""
    try:
        return bool(onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version < OLDEST_OPSET)
    except (onnx.defs.SchemaError, TypeError):
        return node.domain not in ("", "ai.onnx")
