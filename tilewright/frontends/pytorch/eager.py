"""Running a graph once in eager PyTorch, to learn the strides of its results.

The strides that tracing predicts are often not those that PyTorch's kernels give.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from tilewright.ir.errors import OperandError

from .tensors import blank_like


class InputError(OperandError, RuntimeError, IndexError):
    """An input has no result, as with a divisor of zero. Eager PyTorch raises one of the last two base classes."""


def eager_layouts(graph: Any, arguments: Sequence[Any], changed: Collection[int]) -> list[Any]:
    """For each result, a meta tensor with its strides, or None if it is no tensor.

    The run leaves no trace: it changes copies of the arguments at the places `changed`, and it gives back the random
    numbers that it draws.
    """
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        arguments = [_copy(x) if place in changed else x for place, x in enumerate(arguments)]
        try:
            results = graph(*arguments)
        except (RuntimeError, IndexError) as error:
            raise InputError(str(error)) from error
    return [_layout(x) if isinstance(x, torch.Tensor) and x.layout == torch.strided else None for x in results]


def with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """The tensor with these strides. It is copied only if its elements would have to lie elsewhere."""
    if tensor.stride() == strides:
        return tensor
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if not tensor.numel() or all(old == new for size, old, new in pairs if size > 1):
        return tensor.as_strided(tensor.shape, strides)
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return _fill(copy, tensor)


def in_order(tensor: Any, order: tuple[int, ...]) -> Any:
    """The tensor, dense and with its axes in this order in memory. It is copied only if it lies otherwise."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _copy(tensor: Any) -> Any:
    return _fill(blank_like(tensor), tensor)


def _fill(destination: Any, source: Any) -> Any:
    """PyTorch refuses to write along an axis whose stride is 0, so only its first element is written."""
    distinct = tuple(slice(None if stride else 1) for stride in destination.stride())
    destination[distinct].copy_(source[distinct])
    return destination


def _layout(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
