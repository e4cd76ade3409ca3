"""MLIR's types, attributes and constants, as ours."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from iree.compiler import ir

from tilewright.ir.dtypes import BOOL, DTYPES, INT64, Array, DType
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.graph import Tensor

from ..ops.elementwise import checked_shape, full

OPEN = -1
"""A size that is left open."""

_DTYPES = {name.replace("int", "i"): each for name, each in DTYPES.items() if each != BOOL} | {
    **{f"si{each.bits}": each for each in DTYPES.values() if each.kind == "int"},
    **{"i1": BOOL, "index": INT64},
}


_ARRAYS = (ir.RankedTensorType, ir.MemRefType)


def is_buffer(value: Any) -> bool:
    return isinstance(value.type, ir.MemRefType)


def dtype_of(type_: Any) -> DType:
    """The type of a tensor's elements, or of a scalar. An integer without a sign counts as signed."""
    name = str(type_.element_type if isinstance(type_, _ARRAYS) else type_)
    if name not in _DTYPES:
        raise GraphError(f"the type {quote(name)} is not supported")
    return _DTYPES[name]


def sizes_of(type_: Any) -> tuple[int, ...]:
    return tuple(max(OPEN, size) for size in type_.shape) if isinstance(type_, _ARRAYS) else ()


def line_of(location: Any) -> str:
    found = re.search(r'"-":(\d+)', str(location))
    return f"line {found[1]}" if found else f"at {quote(location)}"


def integers(attribute: Any) -> list[int]:
    if isinstance(attribute, ir.DenseElementsAttr):
        return list(map(int, np.array(attribute).reshape(-1)))
    return [int(getattr(each, "value", each)) for each in attribute]


def fields(attribute: Any) -> Mapping[str, list[int]]:
    """The fields of one of StableHLO's structures, which the bindings only give as text."""
    found = re.findall(r"(\w+) = (\[.*?\]|\d+)", str(attribute))
    return {name: list(map(int, re.findall(r"\d+", numbers))) for name, numbers in found}


def keyword(attribute: Any) -> str:
    """The `LT` of `#stablehlo<comparison_direction LT>`."""
    return str(re.findall(r"\w+", str(attribute))[-1])


def constant(attribute: Any, resources: Mapping[str, str]) -> Tensor:
    dtype, shape = dtype_of(attribute.type), checked_shape(sizes_of(attribute.type))
    if isinstance(attribute, ir.DenseElementsAttr):
        if attribute.is_splat:
            return full(shape, number(attribute.get_splat_value()), dtype)
        return Tensor.constant(_elements(attribute, dtype).view(dtype.numpy).reshape(shape))
    if not isinstance(attribute.type, ir.RankedTensorType):
        return Tensor.constant(np.array(number(attribute)).astype(dtype.numpy))
    name = re.match(r'dense_resource<"?(.*?)"?>', str(attribute))
    if not name or name[1] not in resources:
        raise GraphError(f"the values of {quote(attribute)} are not in the file; print the module with its constants")
    data = bytes.fromhex(resources[name[1]])[4:]  # A blob begins with its alignment.
    if len(data) != math.prod(shape) * dtype.size:
        raise GraphError(f"the resource {quote(name[1])} has {len(data)} bytes, which do not fit {attribute.type}")
    return Tensor.constant(np.frombuffer(data, dtype.numpy).reshape(shape))


def number(attribute: Any) -> float:
    value: float = attribute.value
    dtype = dtype_of(attribute.type)
    return value if dtype.is_real else int(np.array(value % 2**64, np.uint64).astype(dtype.numpy))


def _elements(attribute: Any, dtype: DType) -> Array:
    """The values of a dense attribute, or else their bits.

    The bindings give a buffer only for NumPy's own types, so any other type is read from the attribute's text. That
    is one run of bytes, or a list of numbers in which infinities and NaNs are written as hexadecimal bits.
    """
    if dtype.is_in_numpy:
        return np.array(attribute)
    raw = np.dtype(f"uint{dtype.bits}")
    body = str(attribute).partition("<")[2].partition(">")[0]
    if body.startswith('"'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), raw)
    words = re.findall(r"[^\[\], ]+", body)
    return np.array([int(x, 16) if "x" in x else np.array(float(x), dtype.numpy).view(raw) for x in words], raw)


def within(op: Any) -> Iterator[Any]:
    """The operations in an operation's regions, at any depth."""
    for inner in (x.operation for region in op.regions for block in region.blocks for x in block.operations):
        yield inner
        yield from within(inner)
