"""PyTorch as a peer: each way in which it can compute a workload, with weights prepared and inputs laid out ahead."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tilewright.ir.attention import Attention
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import F32, INT8, UINT8, Array, DType
from tilewright.ir.matmul import Matmul
from tilewright.ir.reference import from_nchw, to_nchw
from tilewright.ir.rows import LayerNorm, Softmax
from tilewright.ir.workload import Fused, Workload

from .frameworks import Variant

NAME = "PyTorch"
VERSION = str(torch.__version__).partition("+")[0]


def idle(threads: int) -> Callable[[], object]:
    one = torch.ones(1)
    return lambda: torch.relu(one)


def variants(workload: Workload, inputs: Mapping[str, Array], threads: int) -> Iterator[Variant]:
    if isinstance(workload, Conv2d | Matmul) and (workload.weight_dtype or workload.dtype == UINT8):
        return
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    x = {name: _tensor(array) for name, array in inputs.items()}
    if isinstance(workload, Conv2d) and workload.dtype.is_real:
        for run in _convolutions(workload, inputs):
            yield Variant(run, lambda y: from_nchw(_array(y), workload.layout, workload.block))
    elif isinstance(workload, Matmul):
        yield from (Variant(run, _array) for run in _products(workload, x))
    elif isinstance(workload, Softmax):
        yield Variant(lambda: _finish(workload, torch.softmax(x["x"], -1), x), _array)
    elif isinstance(workload, LayerNorm):
        arguments = x["x"], (workload.columns,), x["scale"], x["bias"], workload.eps
        yield Variant(lambda: _finish(workload, torch.layer_norm(*arguments), x), _array)
    elif isinstance(workload, Attention):
        q, k, v = ((x[name].transpose(1, 2) if workload.bshd else x[name]).contiguous() for name in "qkv")
        options: dict[str, Any] = {"attn_mask": x.get("mask"), "is_causal": workload.causal, "scale": workload.factor}
        options["enable_gqa"] = workload.group > 1
        yield Variant(
            lambda: functional.scaled_dot_product_attention(q, k, v, **options),
            lambda y: _array(y.transpose(1, 2) if workload.bshd else y),
        )


def _products(workload: Matmul, x: Mapping[str, Any]) -> Iterator[Callable[[], Any]]:
    a, b = x["a"].mT if workload.ta else x["a"], x["b"].mT if workload.tb else x["b"]
    if workload.dtype != INT8:
        yield lambda: _finish(workload, a @ b, x)
    elif workload.batch == 1:
        yield lambda: _finish(workload, torch._int_mm(a, b), x)
    if workload.const and workload.batch == 1 and workload.dtype.kind == "half" and _onednn_has(workload.dtype):
        packed = torch.ops.mkldnn._reorder_linear_weight(b.mT.contiguous(), workload.m)
        yield lambda: _finish(workload, torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], ""), x)


def _convolutions(workload: Conv2d, inputs: Mapping[str, Array]) -> Iterator[Callable[[], Any]]:
    """Plainly; fused in channels-last, as Inductor calls oneDNN; and in oneDNN's own blocked layout."""
    top, left, bottom, right = workload.pad
    images = {
        name: _tensor(to_nchw(inputs[name], workload.layout_of(name))) for name in ("x", "residual") if name in inputs
    }
    if (top, left) != (bottom, right):
        images["x"], top, left = functional.pad(images["x"], (left, right, top, bottom)), 0, 0
    images = {name: each.contiguous(memory_format=torch.channels_last) for name, each in images.items()}
    x, w = images["x"], _tensor(inputs["w"]).contiguous(memory_format=torch.channels_last)
    bias = _tensor(inputs["bias"]).to(w.dtype) if workload.bias else None
    shape: Any = ([top, left], list(workload.stride), list(workload.dilation), workload.groups)
    yield lambda: _finish(workload, functional.conv2d(x, w, bias, shape[1], shape[0], *shape[2:]), images)
    if not _onednn_has(workload.dtype):
        return
    onednn, activation = torch.ops.mkldnn, workload.activation
    packed = onednn._reorder_convolution_weight(w, *shape, list(x.shape)) if workload.const else w
    if not workload.residual:
        yield lambda: onednn._convolution_pointwise(
            x, packed, bias, *shape, activation or "none", [], "none" * (activation == "gelu")
        )
    elif activation != "gelu":
        fused, residual = onednn._convolution_pointwise.binary, images["residual"].to(w.dtype)
        yield lambda: fused(x, residual, packed, bias, *shape, "add", None, activation, [], None)
    if workload.const and not workload.residual and workload.dtype == F32:
        blocked = x.contiguous().to_mkldnn()
        if workload.channels >= 16:  # The result of a convolution, here the identity, is in the layout that it likes.
            identity = torch.eye(workload.channels)[..., None, None].to_mkldnn()
            blocked = torch.mkldnn_convolution(blocked, identity, None, [0, 0], [1, 1], [1, 1], 1)
        weights = torch._C._nn.mkldnn_reorder_conv2d_weight(w.contiguous().to_mkldnn(), *shape, list(x.shape))
        yield lambda: _finish(workload, torch.mkldnn_convolution(blocked, weights, bias, *shape), {})


def _finish(workload: Fused, y: Any, x: Mapping[str, Any]) -> Any:
    for name in ["bias"] * workload.bias + ["residual"] * workload.residual:
        y = y.add_(x[name]) if name in x else y
    return {"relu": torch.relu_, "gelu": functional.gelu}[workload.activation](y) if workload.activation else y


def _onednn_has(dtype: DType) -> bool:
    """Whether PyTorch's copy of oneDNN computes in this type on this processor."""
    if not torch.backends.mkldnn.is_available():
        return False
    checks = (getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None) for name in (dtype.name, *dtype.aliases))
    return dtype == F32 or any(check() for check in checks if check)


def _tensor(array: Array) -> Any:
    """It goes by way of its bytes, since PyTorch takes no array whose type comes from ml_dtypes."""
    raw = torch.tensor(np.ascontiguousarray(array).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name))


def _array(y: Any) -> Array:
    return np.asarray(y.to_dense().double())
