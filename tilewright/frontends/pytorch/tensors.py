"""PyTorch's tensors and element types, as ours and as NumPy's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright.ir import dtypes
from tilewright.ir.dtypes import DTYPES, F64, Array, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.graph import Tensor

_OURS = {getattr(torch, each.numpy_name): each for each in DTYPES.values() if hasattr(torch, each.numpy_name)}
_BEYOND_NUMPY = {theirs: ours for theirs, ours in _OURS.items() if not ours.is_in_numpy}
"""PyTorch cannot exchange these types with NumPy, so they cross as integers of the same size."""


def dtype_of(dtype: Any) -> DType:
    if dtype not in _OURS:
        raise UnsupportedError(f"the type {dtype} is not supported")
    return _OURS[dtype]


def is_dense_on_cpu(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested)


def stand_in(example: Any) -> Tensor:
    """A graph input like a real or a fake tensor, or like a Python float that is known only at run time."""
    if isinstance(example, torch.SymFloat):
        return Tensor.input((), F64)
    if not isinstance(example, torch.Tensor):
        raise UnsupportedError(f"a value of type {type(example).__name__} is not known at compile time")
    if not is_dense_on_cpu(example):
        raise UnsupportedError("only dense tensors on the CPU are supported")
    if not all(isinstance(size, int) for size in example.shape):
        raise UnsupportedError("its shape depends on values")
    return Tensor.input(tuple(example.shape), dtype_of(example.dtype))


def as_array(tensor: Any) -> Array:
    """An array that shares the tensor's memory."""
    if tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    if dtype := _BEYOND_NUMPY.get(tensor.dtype):
        return np.asarray(tensor.view(getattr(torch, f"int{dtype.bits}")).numpy().view(dtype.numpy))
    array: Array = tensor.numpy()
    return array


def as_tensor(array: Array) -> Any:
    """A tensor that shares the array's memory."""
    is_added_to_numpy = array.dtype.isbuiltin == 2
    if is_added_to_numpy and (dtype := dtypes.dtype_of(array)):
        return torch.from_numpy(array.view(f"int{dtype.bits}")).view(getattr(torch, dtype.numpy_name))
    return torch.from_numpy(array)


def memory_of(tensor: Any) -> range:
    """The addresses from a tensor's first byte to its last.

    This avoids `data_ptr`, which PyTorch counts as the start of a write: see `weights.py`.
    """
    item_bytes = tensor.element_size()
    start = torch._C._data_address(tensor) + tensor.storage_offset() * item_bytes
    if tensor.is_contiguous() or not tensor.numel():
        return range(start, start + tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * item_bytes)


def any_overlap(tensors: Sequence[Any], places: Sequence[int]) -> bool:
    """Whether a tensor at one of these places may share memory with any other of the tensors."""
    memories = list(map(memory_of, tensors))
    return any(
        other != place and memory.start < memories[place].stop and memories[place].start < memory.stop
        for place in places
        for other, memory in enumerate(memories)
    )


def memory_order(tensor: Any) -> list[int]:
    """A tensor's axes in the order in which they lie in memory, outermost first."""
    axes = list(range(tensor.dim()))
    if tensor.is_contiguous() or 0 in tensor.stride():
        return axes
    return sorted(axes, key=lambda axis: -tensor.stride(axis))


def blank_like(tensor: Any) -> Any:
    """A new tensor with the same shape, strides, type and device, and with no values yet."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
