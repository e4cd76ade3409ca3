"""Leaving one node to ONNX Runtime.

The node becomes a call that runs it and gives the sizes of its results, and then one call for each result, which
copies that into our memory. A value that is no tensor of numbers, such as a sequence, stays with Python.
"""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilewright.ir.control import Foreign
from tilewright.ir.dtypes import INT64, Array, DType
from tilewright.ir.errors import GraphError, OperandError
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.sizes import Dim, is_fixed, typical

from ..ops.movement import take_one
from .functions import Functions
from .node import element_type, label_of

_IR_VERSION = 10


@dataclass(frozen=True)
class Outside:
    """A result that only ONNX Runtime can take."""

    call: "_Call"
    name: str
    ran: Node
    """The step that gives it."""

    def __str__(self) -> str:
        return "a value that is no tensor of numbers"


Value: TypeAlias = Tensor | Outside


def hand_over(
    proto: Any,
    given: Mapping[str, Value],
    domains: Mapping[str, int],
    functions: Functions,
    measure: Callable[[Tensor, str], Dim],
    threads: int,
    turn: Tensor | None,
) -> list[Value | None] | None:
    """The node's results, or None if it is not valid. With no `threads`, they have shapes, but cannot be computed.

    `turn` is the flag of the loop around it. The call takes that too, so that it is made in each turn and in no other.
    """
    call = _Call(proto, given, domains, functions, threads)
    try:
        types = call.types
    except Exception:  # ONNX and its runtime have many types of error, and the caller has a better one to give.
        return None
    tensors = {name: found for name, each in types.items() if (found := _as_tensor(each))}
    ranks = {name: len(sizes) for name, (_, sizes) in tensors.items()}
    takes = [x if isinstance(x, Tensor) else Tensor(x.ran, (x.ran.size,)) for x in call.passed.values()]
    takes += [turn] if turn else []
    slots = tuple((x.shape, x.dtype) for x in takes)
    run = Foreign(slots, ((max(1, sum(ranks.values())),), INT64), partial(call.run, ranks), label_of(proto))
    ran = Tensor(Node.of(run, *(x.node for x in takes)), run.output.shape)
    symbolic = {str(size): size for x in takes for size in x.shape if not is_fixed(size)}
    results: dict[str, Value] = {name: Outside(call, name, ran.node) for name in types}
    start = 0
    for name, (dtype, sizes) in tensors.items():
        stated = (symbolic.get(size) if isinstance(size, str) else size for size in sizes)
        shape = tuple(
            measure(take_one(ran, 0, at), f"a size of {run.label}") if size is None else size
            for at, size in enumerate(stated, start)
        )
        fetch = Foreign(((ran.shape, INT64),), (shape, dtype), partial(call.fetch, name), run.label)
        results[name] = Tensor(Node.of(fetch, ran.node), shape)
        start += len(sizes)
    return list(map(results.get, proto.output))


class _Call:
    """A model of one node, and each thread's latest results of it."""

    def __init__(
        self,
        proto: Any,
        given: Mapping[str, Value],
        domains: Mapping[str, int],
        functions: Functions,
        threads: int,
    ) -> None:
        fixed = {
            name: value.reshape(x.shape)
            for name, x in given.items()
            if isinstance(x, Tensor) and (value := constant_value(x.node)) is not None
        }
        self.passed = {name: x for name, x in given.items() if name not in fixed}
        self._outputs, self._label = list(filter(None, proto.output)), label_of(proto)
        self._threads, self._latest = threads, threading.local()
        graph = helper.make_graph(
            [proto],
            "node",
            [helper.make_value_info(name, _type_of(x)) for name, x in self.passed.items()],
            list(map(helper.make_empty_tensor_value_info, self._outputs)),
            [numpy_helper.from_array(x, name) for name, x in fixed.items()],
        )
        opsets = [helper.make_opsetid(*each) for each in domains.items() if each[0] != "ai.onnx"]
        self._model = helper.make_model(
            graph, opset_imports=opsets, functions=list(functions.values()), ir_version=_IR_VERSION
        )

    @cached_property
    def types(self) -> dict[str, Any]:
        """Of the results. Where inference leaves a type or a rank open, a trial run on ones shows it."""
        inferred = onnx.shape_inference.infer_shapes(self._model, strict_mode=not self._threads).graph.output
        stated = {each.name: each.shape for each in self._session.get_outputs()} if self._threads else {}

        def complete(name: str, own: Any) -> Any:
            if own.WhichOneof("value") not in (None, "tensor_type") or own.tensor_type.HasField("shape"):
                return own
            example = self._examples[name]
            if isinstance(example, list):
                return helper.make_sequence_type_proto(helper.make_tensor_type_proto(_code(example[0].dtype), None))
            sizes = stated[name] if len(stated[name]) == example.ndim else [None] * example.ndim
            return helper.make_tensor_type_proto(_code(example.dtype), sizes)

        return {each.name: complete(each.name, each.type) for each in inferred}

    def run(self, ranks: Mapping[str, int], inputs: Sequence[Array], sizes: Array) -> None:
        feeds = {
            name: array if isinstance(x, Tensor) else x.call._latest.results[x.name]
            for (name, x), array in zip(self.passed.items(), inputs, strict=False)
        }
        try:
            results = self._latest.results = self._compute(feeds)
        except Exception as error:
            raise OperandError(f"ONNX Runtime cannot compute {self._label}: {str(error)[:400]}") from None
        if any(results[name].ndim != rank for name, rank in ranks.items()):
            raise OperandError(f"a result of {self._label} changes its number of dimensions")
        sizes[: sum(ranks.values())] = [size for name in ranks for size in results[name].shape]

    def fetch(self, name: str, _: Sequence[Array], destination: Array) -> None:
        result = self._latest.results.pop(name)
        if result.shape != destination.shape:
            raise OperandError(f"{self._label} gives the shape {result.shape}, and was to give {destination.shape}")
        destination[...] = result

    def _compute(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))

    @cached_property
    def _examples(self) -> dict[str, Any]:
        def example(x: Value) -> Any:
            if isinstance(x, Outside):
                return x.call._examples[x.name]
            return np.ones([typical(size) for size in x.shape], x.dtype.numpy)

        return self._compute({name: example(x) for name, x in self.passed.items()})

    @cached_property
    def _session(self) -> Any:
        if not self._threads:
            raise GraphError("ONNX Runtime is only used on request")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Our own threads run next.
        return onnxruntime.InferenceSession(self._model.SerializeToString(), options, ["CPUExecutionProvider"])


def _code(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _type_of(x: Value) -> Any:
    if isinstance(x, Outside):
        return x.call.types[x.name]
    return helper.make_tensor_type_proto(_code(x.dtype.numpy), [n if is_fixed(n) else str(n) for n in x.shape])


def _as_tensor(type_: Any) -> tuple[DType, list[int | str]] | None:
    """The element type and the sizes, if it is a tensor that we can hold. An open size is its name."""
    try:
        dtype = element_type(type_.tensor_type.elem_type)
    except GraphError:
        return None
    return dtype, [x.dim_value if x.HasField("dim_value") else x.dim_param for x in type_.tensor_type.shape.dim]
