"""Operators that are defined by others: a model's own functions, and those in ONNX's specification."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper

from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import is_fixed

from ..limits import expanded_size
from .node import OnnxNode

MAX_NESTING = 32
"""How deep functions, branches and loops may nest."""

Functions: TypeAlias = Mapping[tuple[str, str, str], Any]
"""A model's own, by domain, name and overload."""


def name_of(node: Any) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def graphs_of(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


def opset_of(owner: Any, default: int = 0) -> int:
    """The version of ONNX's own operators that a model or a function uses."""
    return next((each.version for each in owner.opset_import if each.domain in ("", "ai.onnx")), default)


def captured(graph: Any) -> list[str]:
    """The names that a branch or a loop's body reads from outside itself."""
    own = {"", *(x.name for x in (*graph.input, *graph.initializer)), *(x for node in graph.node for x in node.output)}
    read = [*(name for node in graph.node for name in read_by(node)), *(each.name for each in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def read_by(node: Any) -> list[str]:
    return list(dict.fromkeys(filter(None, (*node.input, *(x for graph in graphs_of(node) for x in captured(graph))))))


def operation_count(nodes: Sequence[Any], functions: Functions) -> int:
    outermost = ("", "", "")

    def callees(name: tuple[str, str, str]) -> Iterator[tuple[str, str, str] | None]:
        for node in nodes if name is outermost else functions[name].node:
            yield name_of(node) if name_of(node) in functions else None

    return expanded_size(outermost, callees, MAX_NESTING) if functions else len(nodes)


def schema_of(operator: str, opset: int) -> Any:
    """The schema of a standard operator, if ONNX defines it in terms of other operators."""
    try:
        schema = onnx.defs.get_schema(operator, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def definition_of(schema: Any, node: OnnxNode) -> Any:
    def type_of(tensor: Tensor | None) -> bytes:
        code = helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy) if tensor else 0
        shape = [size if is_fixed(size) else str(size) for size in tensor.shape] if tensor else []
        return bytes(helper.make_tensor_type_proto(code, shape).SerializeToString()) if tensor else b""

    if not schema.has_context_dependent_function:
        return schema.function_body
    text = schema.get_context_dependent_function(node.proto.SerializeToString(), list(map(type_of, node.inputs)))
    return onnx.FunctionProto.FromString(text)


def bind(node: Any, given: Mapping[str, Any], absent: set[str]) -> Any:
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
                inner = [bind(each, given, absent) for each in own.g.node]
                del own.g.node[:]
                own.g.node.extend(inner)
    return bound
