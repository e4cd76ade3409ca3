"""One ONNX node as its translator sees it, and the table of translators."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilewright.ir.dtypes import Array, DType, stored_dtype_of
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.size_values import follows_from_sizes, sizes_in, some_sizes_in
from tilewright.ir.sizes import Dim, UndecidedError

from ..ops.movement import reshape, take_one
from ..translators import Translators

_REQUIRED = object()


class Surroundings(Protocol):
    """What a translator may ask of the place in the model at which its node lies."""

    def measure(self, value: Tensor, what: str, bound: Dim | None = None) -> Dim:
        """The size that equals one integer, which may follow from values. `what` says what it is, for messages."""

    def run(
        self,
        graph: Any,
        arguments: Sequence[Tensor],
        turn: Tensor | None = None,
        reading: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Translate one of the node's graphs. What that reads from outside itself passes through `reading`."""

    def attempt(self) -> AbstractContextManager[None]:
        """If the block fails, it leaves nothing behind."""

    def random_key(self, seed: float | None) -> Tensor:
        """A key for `ops/noise.py`, which differs in each call of the model and in each turn of a loop."""


@dataclass(frozen=True)
class OnnxNode:
    """A node of the file, with its inputs already translated."""

    proto: Any
    opset: int
    inputs: Sequence[Tensor | None]
    checks: list[Check]
    """The graph's checks, to which a translator may add."""
    earlier: Mapping[Tensor, "OnnxNode"]
    """The node that gave each tensor so far."""
    declared: Mapping[str, Sequence[int | str]]
    """The sizes that the file gives the model's inputs and outputs, by name."""
    around: Surroundings

    def __getitem__(self, place: int) -> Tensor:
        if (tensor := self.optional(place)) is None:
            raise GraphError(f"its input {place} is missing")
        return tensor

    @property
    def all(self) -> list[Tensor]:
        return [self[place] for place in range(max(1, len(self.inputs)))]

    def all_from(self, first: int) -> list[Tensor]:
        return [self[place] for place in range(first, len(self.inputs))]

    @property
    def label(self) -> str:
        return label_of(self.proto)

    def optional(self, place: int) -> Tensor | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def source(self, place: int, operator: str) -> "OnnxNode | None":
        """The node that gave an input, if it is of this operator."""
        node = self.earlier.get(self[place])
        return node if node and node.proto.op_type == operator else None

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def keeps_declared_shape(self, place: int, output: int) -> bool:
        """Whether the file says that an output has the shape of an input."""
        if not self.optional(place) or not self.wants(output):
            return False
        old, new = self.declared.get(self.proto.input[place], ()), self.declared.get(self.proto.output[output], ())
        return bool(old) and old == new and "" not in old

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """An attribute. A float is the shortest decimal that its 32 bits stand for."""
        attribute = next((each for each in self.proto.attribute if each.name == name), None)
        if attribute is None:
            if default is _REQUIRED:
                raise GraphError(f"its attribute {name} is missing")
            return default
        value = helper.get_attribute_value(attribute)
        if isinstance(value, float):
            return float(str(np.float32(value)))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def value(self, place: int) -> Array:
        """An input that must be known at compile time."""
        if (value := constant_value(self[place].node)) is None:
            if follows_from_sizes(self[place].node):
                raise UndecidedError(f"its input {quote(self.proto.input[place])} varies with the sizes of the inputs")
            raise GraphError(
                f"its input {quote(self.proto.input[place])} must be known at compile time, but depends on the "
                "model's inputs; fix those that give shapes with constants={...} or --constant"
            )
        return value.reshape(self[place].shape)

    def sizes(self, place: int) -> list[int]:
        """An input of whole numbers, which must be known at compile time or follow from the model's sizes."""
        found = sizes_in(self[place].node)
        return list(map(int, self.value(place).reshape(-1).tolist())) if found is None else found

    def is_by_value(self, *places: int) -> bool:
        """Whether one of these inputs is only known as the model runs, even in terms of the model's sizes."""
        given = filter(None, map(self.optional, places))
        return any(sizes_in(x.node) is None and constant_value(x.node) is None for x in given)

    def numbers(self, place: int) -> list[Dim | Tensor]:
        """An input of whole numbers. Each that follows from values is given as a tensor of no dimensions."""
        if not self.is_by_value(place):
            return list(self.sizes(place))
        flat = reshape(self[place], [-1])
        known = some_sizes_in(flat.node) or [None] * flat.node.size
        return [reshape(take_one(flat, 0, at), ()) if size is None else size for at, size in enumerate(known)]

    def lengths(self, place: int) -> list[Dim]:
        """As `sizes`, for numbers that are never negative. These may also follow from values."""
        return [self.measure(x, "a size") if isinstance(x, Tensor) else x for x in self.numbers(place)]

    def measure(self, value: Tensor, what: str, bound: Dim | None = None) -> Dim:
        return self.around.measure(value, f"{what} of {self.label}", bound)

    def integers(self, place: int, attribute: str = "") -> list[int] | None:
        """A list of integers from an input, or from the attribute that older opsets have in its place."""
        if self.optional(place):
            return self.sizes(place)
        given = self.get(attribute, None)
        return None if given is None else list(given)


Translator: TypeAlias = Callable[[OnnxNode], Tensor | Sequence[Tensor]]

TRANSLATORS = Translators[Translator]()
translates = TRANSLATORS.translates


def operator_of(node: Any) -> str:
    """A node's key in the table of translators: `Relu`, or outside ONNX's own domain `com.microsoft.QGemm`."""
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def label_of(node: Any) -> str:
    return f"the {quote(node.op_type)[1:-1]} node {quote(node.name or next(iter(node.output), ''))}"


def element_type(code: int) -> DType:
    is_known = code in helper.get_all_tensor_dtypes()
    if not is_known or not (dtype := stored_dtype_of(np.empty(0, helper.tensor_dtype_to_np_dtype(code)))):
        name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
        raise GraphError(f"the element type {name} is not supported")
    return dtype


def read_tensor(proto: Any) -> Tensor:
    element_type(proto.data_type)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise GraphError(f"the weights {quote(proto.name)} are in another file; give the model by its path")
    if min(proto.dims, default=0) < 0:
        raise GraphError(f"the weights {quote(proto.name)} have a negative size")
    return Tensor.constant(numpy_helper.to_array(proto))
