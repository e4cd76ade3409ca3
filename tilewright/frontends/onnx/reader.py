"""From an ONNX model to a graph, for given shapes of its inputs."""

import copy
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from tilewright.ir.errors import Error, GraphError, UnsupportedError, quote
from tilewright.ir.graph import Check, Graph, Node, Tensor
from tilewright.ir.size_values import resolved
from tilewright.ir.sizes import is_fixed

from ..limits import OperationCount, expanded_size
from ..model_source import MALFORMED, Declared, ModelSource, blaming
from . import (  # noqa: F401  Each fills the table of translators.
    arithmetic,
    arrays,
    decoders,
    encoders,
    fourier,
    grouped,
    indexed,
    layers,
    quantised,
    quantised_contrib,
    resize,
)
from .node import TRANSLATORS, OnnxNode, element_type, label_of, operator_of, read_tensor

OLDEST_OPSET = 11
MAX_NESTING = 32
"""How deep functions and branches may nest."""


class OnnxModel(ModelSource):
    def __init__(self, source: Path | Any, constants: Mapping[str, object]) -> None:
        """`source` is a file or a ModelProto. `constants` fix some of its inputs."""
        self.name = str(source) if isinstance(source, Path) else "the ONNX model"
        self.source = source
        with blaming(self.name):
            model = _load(source) if isinstance(source, Path) else source
            self._opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
            if not model.graph.output:
                raise GraphError("it has no outputs; it may not be an ONNX model, or be cut short")
            if any(isinstance(each.name, bytes) for each in (*model.graph.input, *model.graph.output)):
                raise GraphError("it is damaged: the name of an input or an output is not text")
            self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
            OperationCount().add(_expanded_size(model.graph.node, self._functions))
            self._refuse_unsupported(model.graph.node)
            if self._opset == OLDEST_OPSET - 1 and all(map(_is_unchanged_in_oldest, model.graph.node)):
                self._opset = OLDEST_OPSET  # The quantised operators date from the opset before.
            if model.graph.node and not OLDEST_OPSET <= self._opset <= onnx.defs.onnx_opset_version() and self._opset:
                raise GraphError(
                    f"it has opset {self._opset}, and opsets {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are "
                    "supported; convert it with onnx.version_converter, or upgrade the package onnx"
                )
            self._weights = _initializers(model.graph)
            declared = {each.name: _declared(each) for each in model.graph.input}
            still_open = {name: each for name, each in declared.items() if name not in constants}
            self.inputs = {name: each for name, each in still_open.items() if name not in self._weights}
            self.defaulted = {name: each for name, each in still_open.items() if name in self._weights}
            self._weights |= self.fixed(declared, constants)
            # The nodes are copied, so that the file's bytes need not be kept beside the weights read from them.
            self._nodes = [type(node).FromString(node.SerializeToString()) for node in model.graph.node]
            self._outputs = [each.name for each in model.graph.output]
            self._declared = {each.name: _sizes(each) for each in (*model.graph.input, *model.graph.output)}

    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        with blaming(self.name):
            inputs = {name: Tensor.input(shapes[name], each.dtype) for name, each in self.inputs.items()}
            has_symbols = not all(is_fixed(*x.shape) for x in inputs.values())
            translation = _Translation(self._functions, self._declared, has_symbols)
            known = ChainMap(dict(inputs), self._weights)
            translation.count(self._nodes)
            translation.run(self._nodes, known, self._opset, 0)
            outputs = {name: _named(known, name) for name in self._outputs}
            return Graph(inputs, outputs, tuple(translation.checks))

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

    def _refuse_unsupported(self, nodes: Sequence[Any]) -> None:
        missing: dict[str, list[str]] = {}
        waiting, uncalled = list(nodes), dict(self._functions)
        for node in waiting:
            is_standard = node.domain in ("", "ai.onnx")
            if is_standard and node.op_type == "If":
                waiting += [each for attribute in node.attribute for each in attribute.g.node]
            elif (name := (node.domain, node.op_type, node.overload)) in self._functions:
                waiting += uncalled.pop(name).node if name in uncalled else []
            elif operator_of(node) not in TRANSLATORS and not (is_standard and _schema(node.op_type, self._opset)):
                names = missing.setdefault(quote(operator_of(node))[1:-1], [])
                names.append(quote(node.name or next(iter(node.output), "")))
        if missing:
            listed = (
                f"{operator} (node{'s' * (len(names) > 1)} {', '.join(names[:20])}"
                + (f" and {len(names) - 20} more)" if len(names) > 20 else ")")
                for operator, names in missing.items()
            )
            raise UnsupportedError(f"these operators are not supported: {'; '.join(listed)}")


class _Translation:
    def __init__(
        self,
        functions: Mapping[tuple[str, str, str], Any],
        declared: Mapping[str, Sequence[int | str]],
        has_symbols: bool,
    ) -> None:
        self._declared = declared
        self._functions, self._has_symbols, self._count = functions, has_symbols, OperationCount()
        self.checks: list[Check] = []
        self._earlier: dict[Tensor, OnnxNode] = {}

    def count(self, nodes: Sequence[Any]) -> None:
        """Count nodes before they are run. This covers the model's own functions that they node."""
        self._count.add(_expanded_size(nodes, self._functions))

    def run(self, nodes: Sequence[Any], known: MutableMapping[str, Tensor], opset: int, depth: int) -> None:
        if depth > MAX_NESTING:
            raise GraphError(f"its functions nest more than {MAX_NESTING} deep")
        for proto in nodes:
            try:
                inputs = [_named(known, name) if name else None for name in proto.input]
                node = OnnxNode(proto, opset, inputs, self.checks, self._earlier, self._declared)
                results = self._translate(node, known, depth)
                if self._has_symbols:
                    results = [each and resolved(each) for each in results]
                self._earlier.update((result, node) for result in results if result and result not in inputs)
                if any(name for name in proto.output[len(results) :]):
                    raise GraphError(f"only its first {len(results)} outputs are supported")
            except Error as error:
                raise GraphError(str(error) if depth > 1 else f"{label_of(proto)}: {error}") from None
            except MALFORMED as error:
                given = ", ".join(str(known.get(name, "nothing")) for name in proto.input)
                raise GraphError(f"{label_of(proto)} is malformed, given {given} ({str(error)[:200]})") from None
            known.update((name, result) for name, result in zip(proto.output, results, strict=False) if name and result)

    def _translate(self, node: OnnxNode, known: MutableMapping[str, Tensor], depth: int) -> Sequence[Tensor | None]:
        proto = node.proto
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._expand(node, function, function.attribute_proto, depth)
        if proto.op_type == "If":
            branch = node.get("then_branch" if node.value(0).item() else "else_branch")
            self.count(branch.node)
            self.run(branch.node, inner := ChainMap(_initializers(branch), known), node.opset, depth + 1)
            return [_named(inner, each.name) for each in branch.output]
        if not node.opset:
            raise GraphError("the file names no opset, so it is damaged or cut short")
        if translator := TRANSLATORS.get(operator_of(proto)):
            results = translator(node)
            return [results] if isinstance(results, Tensor) else results
        if not (schema := _schema(proto.op_type, node.opset)):
            raise GraphError("this operator is not supported")
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
        definition = _definition(schema, node)
        self.count(definition.node)
        return self._expand(node, definition, defaults, depth)

    def _expand(self, node: OnnxNode, function: Any, defaults: Sequence[Any], depth: int) -> list[Tensor | None]:
        """An operator that is defined by others: in the model, or in ONNX's own specification."""
        given = {each.name: each for each in (*defaults, *node.proto.attribute)}
        known = {name: tensor for name, tensor in zip(function.input, node.inputs, strict=False) if tensor}
        absent = set(function.input) - set(known)
        opset = next((each.version for each in function.opset_import if each.domain in ("", "ai.onnx")), node.opset)
        self.run([_bound(each, given, absent) for each in function.node], known, opset, depth + 1)
        return [_named(known, name) if node.wants(place) else None for place, name in enumerate(function.output)]


def _expanded_size(nodes: Sequence[Any], functions: Mapping[tuple[str, str, str], Any]) -> int:
    outermost = ("", "", "")

    def callees(name: tuple[str, str, str]) -> Iterator[tuple[str, str, str] | None]:
        for node in nodes if name is outermost else functions[name].node:
            called = (node.domain, node.op_type, node.overload)
            yield called if called in functions else None

    return expanded_size(outermost, callees, MAX_NESTING) if functions else len(nodes)


def _load(path: Path) -> Any:
    try:
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise GraphError(f"cannot read it, or its weights: {error.strerror or error}") from None
    except DecodeError:
        raise GraphError("it is not an ONNX model, or is damaged or cut short") from None
    except (onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise GraphError(f"cannot read its external weights: {str(error)[:300]}") from None


def _initializers(graph: Any) -> dict[str, Tensor]:
    if graph.sparse_initializer:
        raise GraphError("sparse weights are not supported")
    return {each.name: read_tensor(each) for each in graph.initializer}


def _declared(value: Any) -> Declared:
    if not value.type.HasField("tensor_type"):
        raise GraphError(f"its input {quote(value.name)} is not a tensor")
    tensor = value.type.tensor_type
    return Declared(element_type(tensor.elem_type), _sizes(value) if tensor.HasField("shape") else None)


def _sizes(value: Any) -> tuple[int | str, ...]:
    dims = value.type.tensor_type.shape.dim
    return tuple(x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param for x in dims)


def _named(known: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in known:
        raise GraphError(f"nothing before it gives {quote(name)}")
    return known[name]


def _schema(operator: str, opset: int) -> Any:
    """The schema of a standard operator, if ONNX defines it in terms of other operators."""
    try:
        schema = onnx.defs.get_schema(operator, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _is_unchanged_in_oldest(node: Any) -> bool:
    """Whether the oldest opset that is supported left a node's operator as the opset before it had it."""
    try:
        return bool(onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version < OLDEST_OPSET)
    except (onnx.defs.SchemaError, TypeError):
        return node.domain not in ("", "ai.onnx")


def _definition(schema: Any, node: OnnxNode) -> Any:
    def type_of(tensor: Tensor | None) -> bytes:
        code = helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy) if tensor else 0
        shape = [size if is_fixed(size) else str(size) for size in tensor.shape] if tensor else []
        return bytes(helper.make_tensor_type_proto(code, shape).SerializeToString()) if tensor else b""

    if not schema.has_context_dependent_function:
        return schema.function_body
    text = schema.get_context_dependent_function(node.proto.SerializeToString(), list(map(type_of, node.inputs)))
    return onnx.FunctionProto.FromString(text)


def _bound(node: Any, given: Mapping[str, Any], absent: set[str]) -> Any:
    """A function's node, with the caller's attributes in place of references to them."""
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    bound.input[:] = ["" if name in absent else name for name in node.input]
    del bound.attribute[:]
    for attribute in node.attribute:
        if not attribute.ref_attr_name or attribute.ref_attr_name in given:
            own = bound.attribute.add()
            own.CopyFrom(given[attribute.ref_attr_name] if attribute.ref_attr_name else attribute)
            own.name = attribute.name
            if own.HasField("g"):
                inner = [_bound(each, given, absent) for each in own.g.node]
                del own.g.node[:]
                own.g.node.extend(inner)
    return bound
