"""PyTorch's tensors and element types, as ours and as NumPy's."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.ir import dtypes
from tilewright.ir.dtypes import DTYPES, F64, Array, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.graph import Tensor

from .variables import example_of, size_of

_OURS = {getattr(torch, each.numpy_name): each for each in DTYPES.values() if hasattr(torch, each.numpy_name)}
_BEYOND_NUMPY = {theirs: ours for theirs, ours in _OURS.items() if not ours.is_in_numpy}
"""PyTorch cannot exchange these types with NumPy, so they cross as integers of the same size."""


def dtype_of(dtype: Any) -> DType:
    if dtype not in _OURS:
        raise UnsupportedError(f"the type {dtype} is not supported")
    return _OURS[dtype]


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy_name)


def is_dense_on_cpu(tensor: Any) -> bool:
    return bool(tensor.is_cpu) and is_dense(tensor)


def is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested)


def stand_in(example: Any) -> Tensor:
    """A graph input like a real or a fake tensor, or like a Python float that is known only at run time."""
    if isinstance(example, torch.SymFloat):
        return Tensor.input((), F64)
    if not isinstance(example, torch.Tensor):
        raise UnsupportedError(f"a value of type {type(example).__name__} is not known at compile time")
    if not is_dense_on_cpu(example):
        raise UnsupportedError("only dense tensors on the CPU are supported")
    return Tensor.input(tuple(map(size_of, example.shape)), dtype_of(example.dtype))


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
        return torch.from_numpy(array.view(f"int{dtype.bits}")).view(torch_dtype(dtype))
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


def any_overlap(tensors: Sequence[Any], places: Collection[int]) -> bool:
    """Whether a tensor at one of these places may share memory with any other of the tensors."""
    spans = sorted((x.start, x.stop, place in places) for place, x in enumerate(map(memory_of, tensors)) if x)
    end_of_any = end_of_chosen = 0
    for start, stop, is_chosen in spans:
        if start < (end_of_any if is_chosen else end_of_chosen):
            return True
        end_of_any = max(end_of_any, stop)
        end_of_chosen = max(end_of_chosen, stop if is_chosen else 0)
    return False


class OverlapCheck:
    """`any_overlap` for the calls of one graph. A call whose tensors lie where the last one's did costs little."""

    def __init__(self, places: Collection[int]) -> None:
        self._places = set(places)
        self._apart: object = None

    def __call__(self, tensors: Sequence[Any], sizes: Sequence[int]) -> bool:
        """The tensors' shapes and strides must follow from `sizes`."""
        where = sizes, list(map(torch._C._data_address, tensors)), list(map(torch.Tensor.storage_offset, tensors))
        if where != self._apart and any_overlap(tensors, self._places):
            return True
        self._apart = where
        return False


def memory_order(tensor: Any) -> list[int]:
    """A tensor's axes in the order in which they lie in memory, outermost first."""
    axes = list(range(tensor.dim()))
    # Comparing symbolic strides would tie the trace to the outcome, so those of the traced call decide.
    shape, strides = (list(map(example_of, each)) for each in (tensor.shape, tensor.stride()))
    tensor = torch.empty_strided(shape, strides, device="meta")
    if tensor.is_contiguous() or 0 in tensor.stride():
        return axes
    return sorted(axes, key=lambda axis: -tensor.stride(axis))


def blank_like(tensor: Any) -> Any:
    """A new tensor with the same shape, strides, type and device, and with no values yet."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
