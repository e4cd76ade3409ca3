"""ONNX Runtime as a peer: one operator as a model, on buffers that are bound ahead."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tilewright.ir.attention import Attention
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import F32, INT8, UINT8, Array
from tilewright.ir.grouped import GroupedMatmul
from tilewright.ir.matmul import Matmul
from tilewright.ir.reference import from_nchw, to_nchw
from tilewright.ir.rows import LayerNorm, Softmax
from tilewright.ir.workload import Fused, Workload
from tilewright.runtime.buffers import aligned_copy

from .frameworks import Variant, WholeRun

NAME = "ONNX Runtime"
VERSION = str(onnxruntime.__version__)
_PRODUCTS = ((F32, F32), (INT8, INT8), (UINT8, INT8), (UINT8, UINT8))
"""The types of the operands that it multiplies."""


def idle(threads: int) -> Callable[[], object]:
    inputs = {"x": np.ones(1, np.float32)}
    return bound(session(_model([helper.make_node("Relu", ["x"], ["y"])], inputs), threads), inputs).run


def session(model: bytes | Path, threads: int, optimised: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.optimized_model_filepath = str(optimised or "")
    # Its workers would otherwise spin on after a call, into the next contestant's time.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "3000")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bound(runner: Any, inputs: Mapping[str, Array], read: Callable[[Array], Array] = lambda y: y) -> Variant:
    feeds = {each.name: aligned_copy(inputs[each.name]) for each in runner.get_inputs()}
    results = [aligned_copy(each) for each in runner.run(None, feeds)]
    binding, values = (
        runner.io_binding(),
        [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in (*feeds.values(), *results)],
    )
    for name, value in zip(feeds, values, strict=False):
        binding.bind_ortvalue_input(name, value)
    for output, value in zip(runner.get_outputs(), values[len(feeds) :], strict=True):
        binding.bind_ortvalue_output(output.name, value)
    return Variant(lambda: runner.run_with_iobinding(binding) or values, lambda _: read(results[0]))


def whole_model(path: Path, inputs: Mapping[str, Array], threads: int, form: str) -> list[WholeRun]:
    runner = session(path, threads)
    return [WholeRun(bound(runner, inputs).run, lambda arrays: runner.run(None, dict(arrays)))]


def variants(workload: Workload, inputs: Mapping[str, Array], threads: int) -> Iterator[Variant]:
    dtype = workload.inputs[0].dtype
    if isinstance(workload, Attention) and dtype == F32:
        yield from _attentions(workload, inputs, threads)
    elif isinstance(workload, Conv2d) and dtype == workload.weight_type == F32:
        yield _convolution(workload, inputs, threads)
    elif isinstance(workload, Softmax | LayerNorm) and dtype == F32:
        node = helper.make_node("Softmax", ["x"], ["y"])
        if isinstance(workload, LayerNorm):
            node = helper.make_node("LayerNormalization", ["x", "scale", "bias"], ["y"], epsilon=workload.eps)
        yield bound(session(_fused(workload, node, inputs), threads), inputs)
    elif isinstance(workload, Matmul) and (dtype, workload.weight_type) in _PRODUCTS:
        plain = {**inputs, **{name: inputs[name].mT for name in "ab" if getattr(workload, f"t{name}")}}
        node = helper.make_node("MatMul" if dtype == F32 else "MatMulInteger", ["a", "b"], ["y"])
        yield bound(session(_fused(workload, node, plain), threads), plain)
    elif isinstance(workload, GroupedMatmul):
        yield from _by_group(workload, inputs, threads)


def _by_group(workload: GroupedMatmul, inputs: Mapping[str, Array], threads: int) -> Iterator[Variant]:
    """Its groups are powers of two, and its blocks are groups. Zero points that may be any byte would slow it down."""
    groups = workload.groups
    if groups.size.bit_count() != 1 or workload.block not in (0, groups.size) or groups.zeros:
        return
    sizes = {"K": workload.k, "N": workload.n, "bits": groups.bits, "block_size": groups.size}
    options: dict[str, Any] = {"domain": "com.microsoft", "accuracy_level": 4 if workload.block else 1, **sizes}
    node = helper.make_node("MatMulNBits", ["a", "b", "scales"], ["y"], **options)
    codes = inputs["b"].reshape(*inputs["scales"].shape, -1)
    given = {**inputs, "b": codes, "scales": inputs["scales"].astype(np.float32)}
    yield bound(session(_fused(workload, node, given), threads), given)


def _convolution(workload: Conv2d, inputs: Mapping[str, Array], threads: int) -> Variant:
    """Inside a network, its convolutions hand on a blocked layout. So the reordering around this one is cut off."""
    inputs = {
        name: to_nchw(x, workload.layout_of(name)) if name in ("x", "residual") else x for name, x in inputs.items()
    }
    shape: dict[str, Any] = {"strides": workload.stride, "pads": workload.pad, "dilations": workload.dilation}
    node = helper.make_node("Conv", ["x", "w", *["bias"] * workload.bias], ["y"], group=workload.groups, **shape)
    with tempfile.TemporaryDirectory() as folder:
        session(_fused(workload, node, inputs), threads, path := Path(folder, "optimised.onnx"))
        model = onnx.load(path)
    graph, finish = model.graph, None
    for reorder in [node for node in graph.node if node.op_type in ("ReorderInput", "ReorderOutput")]:
        alone = session(_model([reorder], {reorder.input[0]: inputs["x"]}, any_shape=True), 1)
        if reorder.op_type == "ReorderInput" and reorder.input[0] in inputs:
            (inputs[reorder.output[0]],) = alone.run(
                None, {reorder.input[0]: np.ascontiguousarray(inputs[reorder.input[0]])}
            )
            place = next(each for each in graph.input if each.name == reorder.input[0])
            place.CopyFrom(_declared(reorder.output[0], inputs[reorder.output[0]]))
        elif reorder.output[0] == graph.output[0].name:
            graph.output[0].CopyFrom(onnx.ValueInfoProto(name=reorder.input[0]))
            finish = alone
        else:
            continue
        graph.node.remove(reorder)

    def read(y: Array) -> Array:
        y = finish.run(None, {finish.get_inputs()[0].name: y})[0] if finish else y
        return from_nchw(y, workload.layout, workload.block)

    return bound(session(model.SerializeToString(), threads), inputs, read)


def _attentions(workload: Attention, inputs: Mapping[str, Array], threads: int) -> Iterator[Variant]:
    """The standard operator, and Microsoft's, which has a flash kernel."""
    by_head = {name: x.swapaxes(1, 2) if workload.bshd and name != "mask" else x for name, x in inputs.items()}
    if workload.mask:  # It wants a row of the mask for each query.
        mask = by_head["mask"]
        by_head["mask"] = np.broadcast_to(mask, (*mask.shape[:-2], workload.queries, workload.keys)).copy()
    node = helper.make_node("Attention", list(inputs), ["y"], is_causal=int(workload.causal), scale=workload.factor)
    yield bound(
        session(_model([node], by_head, opset=23), threads), by_head, lambda y: y.swapaxes(1, 2) if workload.bshd else y
    )
    if not workload.mask and workload.keys == workload.queries and workload.group == 1:
        by_token = {name: x.swapaxes(1, 2).reshape(workload.batch, workload.keys, -1) for name, x in by_head.items()}
        options: dict[str, Any] = {
            "num_heads": workload.heads,
            "unidirectional": int(workload.causal),
            "scale": workload.factor,
        }
        node = helper.make_node("MultiHeadAttention", list(inputs), ["y"], domain="com.microsoft", **options)

        def read(y: Array) -> Array:
            y = y.reshape(workload.batch, workload.queries, workload.heads, -1)
            return y if workload.bshd else y.swapaxes(1, 2)

        yield bound(session(_model([node], by_token), threads), by_token, read)


def _fused(workload: Fused, first: Any, inputs: Mapping[str, Array]) -> bytes:
    steps = [
        ("Add", [name])
        for name in ["bias"] * workload.bias + ["residual"] * workload.residual
        if name not in first.input
    ]
    nodes = [first]
    for operator, more in steps + [(str(workload.activation).capitalize(), [])] * bool(workload.activation):
        nodes.append(helper.make_node(operator, [nodes[-1].output[0], *more], [f"y{len(nodes)}"]))
    return _model(nodes, inputs, [operand.name for operand in workload.inputs if operand.constant])


def _model(
    nodes: Sequence[Any],
    inputs: Mapping[str, Array],
    constants: Sequence[str] = (),
    opset: int = 20,
    any_shape: bool = False,
) -> bytes:
    graph = helper.make_graph(
        nodes,
        "peer",
        [_declared(name, array, any_shape) for name, array in inputs.items() if name not in constants],
        [onnx.ValueInfoProto(name=nodes[-1].output[0])],
        [numpy_helper.from_array(np.ascontiguousarray(inputs[name]), name) for name in constants],
    )
    domains = {"": opset, "com.microsoft": 1, "com.microsoft.nchwc": 1}
    model = helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid(*each) for each in domains.items()]
    )
    return bytes(model.SerializeToString())


def _declared(name: str, array: Array, any_shape: bool = False) -> Any:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), None if any_shape else array.shape
    )
