"""NumPy's rules for the types of results, and for arguments that name axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import Size

from .tracer import Traced, lift, tensor_of


def type_of(value: Any) -> Any:
    if isinstance(value, Size):
        return np.dtype(np.int64)
    return value.dtype if isinstance(value, Traced | np.ndarray | np.generic) else lift(value).dtype


def _is_weak(value: Any) -> bool:
    """Whether it is a Python number, which in a ufunc takes the type of the array beside it."""
    return type(value) in (int, float, complex) or isinstance(value, Size)


def _sample(number: Any) -> Any:
    """A size that varies has the type of a Python integer."""
    return 0 if isinstance(number, Size) else number


def common_type(*values: Any) -> Any:
    return np.result_type(*(_sample(value) if _is_weak(value) else type_of(value) for value in values))


def promoted(*values: Any) -> list[Tensor]:
    dtype = common_type(*values)
    return [tensor_of(value, dtype) for value in values]


def promoted_as_arrays(*values: Any) -> list[Tensor]:
    """NumPy's products make arrays of their operands first, so that a Python float counts as an f64."""
    dtype = np.result_type(*map(type_of, values))
    return [tensor_of(value, dtype) for value in values]


def loop_types(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any = None) -> tuple[Any, ...]:
    """The types in which a ufunc takes these inputs, and then those of its results."""
    given = [type(_sample(value)) if _is_weak(value) else type_of(value) for value in inputs]
    signature = (*[None] * len(inputs), *[dtype and np.dtype(dtype)] * ufunc.nout)
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)


def axes_in(axis: Any, rank: int) -> list[int]:
    return list(range(rank)) if axis is None else list(axis) if isinstance(axis, Sequence) else [axis]
