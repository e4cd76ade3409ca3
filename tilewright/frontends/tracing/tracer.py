"""The array that a traced function is given. It records what is done to it, by NumPy's rules for shapes and types."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilewright.ir.dtypes import BOOL, Array, DType, dtype_of
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Check, Tensor
from tilewright.ir.size_values import tensor_of_sizes
from tilewright.ir.sizes import Size, as_size

from ..limits import MAX_TRACED_OPERATIONS, OperationCount
from ..ops import movement
from ..ops.elementwise import convert_as_in_c
from ..ops.slices import sliced
from .lengths import plain, shown
from .subclasses import refuse_other_meanings

UFUNCS: dict[str, Callable[..., Any]] = {}
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""`numpy_api.py` fills both."""


@dataclass
class Trace:
    checks: list[Check] = field(default_factory=list)
    constants: dict[object, tuple[Array, Tensor]] = field(default_factory=dict)
    """Arrays that were used as constants, by their place in memory. Each is kept so that its address is not reused."""
    operations: OperationCount = field(default_factory=lambda: OperationCount(MAX_TRACED_OPERATIONS))


TRACE: ContextVar[Trace] = ContextVar("trace")


def supported(dtype: object) -> DType:
    if not (found := dtype_of(np.empty(0, dtype))):  # type: ignore[call-overload]
        raise GraphError(f"arrays of {np.dtype(dtype)} are not supported")  # type: ignore[call-overload]
    return found


def tensor_of(value: object, dtype: object = None) -> Tensor:
    """A value as a tensor, in `dtype` if that is given. Anything but a traced array is copied into a constant."""
    if isinstance(value, Traced):
        if value.trace is not TRACE.get(None):
            raise GraphError("a traced array was kept from another call; return arrays instead of storing them")
        return value.tensor if dtype is None else convert_as_in_c(value.tensor, supported(dtype))
    if isinstance(value, Size):
        return convert_as_in_c(tensor_of_sizes([plain(value)], ()), supported(dtype or np.int64))
    refuse_other_meanings(value)
    array, constants = np.asarray(value, dtype), TRACE.get().constants  # type: ignore[call-overload]
    elements = np.array(array, supported(array.dtype).numpy, order="C")
    place = (array.ctypes.data, array.shape, array.strides, array.dtype)
    # The function may have changed the array since its last use. Bytes are compared, so that -0 differs from 0.
    if place not in constants or not _same_bytes(constants[place][1].node.value, elements):
        constants[place] = array, Tensor.constant(elements)
    return constants[place][1]


def _same_bytes(old: Array | None, new: Array) -> bool:
    return old is not None and np.array_equal(old.view(np.uint8), new.reshape(-1).view(np.uint8))


def _positions(index: object, size: int) -> object:
    """An array index as integers. Between brackets, an array of bools picks the positions at which it is true."""
    picks = tensor_of(index)
    if picks.dtype != BOOL:
        return index
    if picks.node.value is None:
        raise GraphError("the shape of a masked selection depends on an array's values; use np.where")
    if picks.shape != (size,):
        raise GraphError(f"a mask must have the shape ({size},) of the one axis that it indexes, not {picks.shape}")
    return np.flatnonzero(picks.node.value)


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


class Traced(NDArrayOperatorsMixin):
    def __init__(self, tensor: Tensor, view_of: object = None, is_input: bool = False, is_array: bool = False) -> None:
        """`is_array` marks a result that NumPy gives as an array even if it has no dimensions."""
        self.tensor, self.trace = tensor, TRACE.get()
        self.trace.operations.add(1)
        self.is_shared = is_input or view_of is not None
        """Whether NumPy would see a change to it through another array."""
        self.is_scalar = not (tensor.rank or is_array or self.is_shared)
        """Whether NumPy would give a scalar, which `+=` replaces and does not change."""
        if isinstance(view_of, Traced):
            view_of.is_shared = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, so code that tests for an array takes the branch that it takes in NumPy."""
        return self.dtype.type if self.is_scalar else np.ndarray

    shape = property(lambda self: tuple(map(shown, self.tensor.shape)))
    ndim = property(lambda self: self.tensor.rank)
    size = property(lambda self: shown(self.tensor.node.size))
    dtype = property(lambda self: self.tensor.dtype.numpy)
    T = property(np.transpose)
    mT = property(np.matrix_transpose)

    sum, prod, mean, var, std, max, min = map(_method, (np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min))
    argmax, argmin, any, all, cumsum, dot = map(_method, (np.argmax, np.argmin, np.any, np.all, np.cumsum, np.dot))
    swapaxes, squeeze, ravel, take, round = map(_method, (np.swapaxes, np.squeeze, np.ravel, np.take, np.round))

    def copy(self) -> "Traced":
        return self.astype(self.dtype)

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def flatten(self) -> Any:
        return self.ravel().copy()

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        if not copy and self.dtype == dtype:
            return self
        return Traced(tensor_of(self, dtype), is_array=not self.is_scalar)

    def __pow__(self, exponent: Any) -> Any:
        """NumPy's operator takes a square root for 0.5 in every float type, where `np.power` does not in halves."""
        is_root = type(exponent) is float and exponent == 0.5 and self.tensor.dtype.is_real
        return np.sqrt(self) if is_root else super().__pow__(exponent)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name not in UFUNCS:
            raise GraphError(f"{name} cannot be traced")
        result = UFUNCS[name](ufunc, *inputs, **options)
        if out is None:
            return result
        (target,) = out
        if isinstance(target, Traced) and target.is_scalar:
            if target is not inputs[0]:
                raise GraphError("out= must be an array, not a scalar")
            return result
        if not isinstance(target, Traced) or target.is_shared:
            raise GraphError(
                "an argument, a constant or an array with views cannot be changed in place; write x = x + y"
            )
        if result.shape != target.shape or not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise GraphError(f"a result of {result.tensor} cannot be stored in {target.tensor}")
        target.tensor = tensor_of(result, target.dtype)
        return target

    def __array_function__(
        self, function: Any, types: object, arguments: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Any:
        if function not in FUNCTIONS:
            raise GraphError(f"{function.__module__}.{function.__name__} cannot be traced")
        return FUNCTIONS[function](*plain(arguments), **{name: plain(each) for name, each in options.items()})

    def __getitem__(self, key: Any) -> "Traced":
        parts = plain(list(key) if isinstance(key, tuple) else [key])
        spare = self.ndim - sum(part is not None and part is not ... for part in parts)
        dots = [place for place, part in enumerate(parts) if part is ...]
        if spare < 0 or len(dots) > 1:
            raise GraphError(f"too many indices for an array of shape {self.shape}")
        at = dots[0] if dots else len(parts)
        parts[at : at + 1] = [slice(None)] * spare
        x, axis, picks = tensor_of(self), 0, []
        for place, part in enumerate(parts):
            if part is None:
                x = movement.insert_axes(x, [axis])
            elif isinstance(part, slice):
                x = movement.take_ranges(x, {axis: sliced(x.shape[axis], part.start, part.stop, part.step)})
            elif isinstance(part, int | np.integer | Size) and not isinstance(part, bool | Traced):
                x = movement.squeeze(movement.take_one(x, axis, as_size(part)), [axis])
                continue
            else:
                picks.append((place, axis))
            axis += 1
        if not picks:
            return Traced(x, view_of=self if x.rank or dots else None)
        # NumPy moves the picked axes to the front if anything, even empty dots, separates the indices that pick.
        advanced = [place for place, part in enumerate(parts) if part is not None and not isinstance(part, slice)]
        is_separated = advanced[-1] - advanced[0] >= len(advanced) or (dots and advanced[0] < at <= advanced[-1])
        if len(picks) > 1 or is_separated:
            raise GraphError("only one index can be an array, with no slice between it and any integer index")
        place, axis = picks[0]
        taken: Traced = FUNCTIONS[np.take](Traced(x), _positions(parts[place], x.shape[axis]), axis)
        return taken

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator["Traced"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.tensor}>"

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise GraphError("a traced array cannot be assigned into; build a new one with np.where or np.concatenate")

    def __bool__(self) -> NoReturn:
        raise GraphError("a branch depends on an array's values, which are unknown while tracing; use np.where")

    def _has_no_value(self, *_: object, **__: object) -> NoReturn:
        raise GraphError(
            "this needs an array's values, which are unknown while tracing; to index a constant, use tw.take"
        )

    __int__ = __float__ = __index__ = __complex__ = __array__ = item = tolist = _has_no_value
