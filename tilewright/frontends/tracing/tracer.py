"""The array that a traced function is given. It records what is done to it, by NumPy's rules for shapes and types."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilewright.ir.dtypes import Array, DType, dtype_of
from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Tensor
from tilewright.ir.interpreter import constant_value
from tilewright.ir.size_values import tensor_of_sizes
from tilewright.ir.sizes import Size

from ..ops.elementwise import convert_as_in_c
from ..ops.views import Lens, View
from ..translators import Translators
from . import memory
from .lengths import plain, shown
from .subclasses import refuse_other_meanings
from .trace import TRACE

REAL, COMPLEX, COMPOSITE = (Translators[Callable[..., Any]]() for _ in range(3))
"""NumPy's functions by name, such as `add`, `add.reduce` or `linalg.norm`. `api.py` fills these.

A composite is written in other functions of NumPy, so it serves real and complex arrays alike.
"""


NOT_CHANGEABLE = (
    "only an argument, or an array made by np.zeros, np.array or their like, can be changed in place; "
    "pass this one through np.array first"
)


class UnknownValuesError(GraphError):
    """Python or NumPy asked a traced array for its elements."""


def supported(dtype: object) -> DType:
    if not (found := dtype_of(np.empty(0, dtype))):  # type: ignore[call-overload]
        raise GraphError(f"arrays of {np.dtype(dtype)} are not supported")  # type: ignore[call-overload]
    return found


def tensor_of(value: object, dtype: object = None) -> Tensor:
    """A value as a tensor, in `dtype` if that is given. Anything but a traced array is copied into a constant."""
    if isinstance(value, Traced):
        return value.tensor if dtype is None else convert_as_in_c(value.tensor, supported(dtype))
    if isinstance(value, Size):
        return convert_as_in_c(tensor_of_sizes([plain(value)], ()), supported(dtype or np.int64))
    if type(value) in (list, tuple) and any(isinstance(each, Traced) for each in leaves([value])):
        return tensor_of(np.stack(list(map(lift, value))), dtype)  # type: ignore[call-overload]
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


def lift(value: Any) -> Any:
    """Any array or number as a traced array."""
    if isinstance(value, Traced):
        return value
    if type(value) in (list, tuple) and any(isinstance(each, Traced) for each in leaves([value])):
        return np.stack(list(map(lift, value)))
    if is_complex(value):
        refuse_other_meanings(value)
        return Complex(lift(np.real(value)), lift(np.imag(value)))
    return Traced(tensor_of(value), is_array=isinstance(value, np.ndarray))


def is_complex(value: Any) -> bool:
    if isinstance(value, Traced):
        return isinstance(value, Complex)
    if type(value) in (list, tuple):
        return any(map(is_complex, value))
    return isinstance(value, complex) or getattr(getattr(value, "dtype", None), "kind", "") == "c"


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    for each in values:
        yield from leaves(each) if type(each) in (list, tuple) else [each]


def dispatch(name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    given = list(leaves([*arguments, *options.values()]))
    dtype = options.get("dtype")
    has_complex = any(map(is_complex, given)) or (dtype is not None and np.dtype(dtype).kind == "c")
    if not (function := COMPOSITE.get(name) or (COMPLEX if has_complex else REAL).get(name)):
        raise GraphError(f"numpy.{name} cannot be traced{' on complex numbers' * (name in REAL)}")
    result = function(*plain(tuple(arguments)), **{key: plain(each) for key, each in options.items()})
    # NumPy gives a new array the order of those that it is made from. A view has its own, and so do these functions.
    if not all(map(_is_ordered, given)) and name not in ("copy", "ravel", "reshape"):
        for part in (part for each in leaves([result]) if isinstance(each, Traced) for part in each.parts):
            if part.lenses.is_whole:
                part.is_ordered = False
    return result


def _with_known_values(function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Let NumPy compute a function that cannot be traced, on arrays that follow from constants alone."""

    def known(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(known, value))
        return value._known() if isinstance(value, Traced) else value

    return function(*map(known, arguments), **{key: known(each) for key, each in options.items()})


def _is_known(value: object) -> bool:
    return not isinstance(value, Traced) or all(constant_value(each.tensor.node) is not None for each in value.parts)


def _is_ordered(value: object) -> bool:
    if isinstance(value, Traced):
        return value.parts[0].is_ordered
    return not isinstance(value, np.ndarray) or value.flags.c_contiguous


def _method(name: str) -> Callable[..., Any]:
    return lambda *arguments, **options: getattr(np, name)(*arguments, **options)


class Traced(NDArrayOperatorsMixin):
    def __init__(self, source: Tensor | View, is_array: bool = False) -> None:
        """`is_array` marks a result that NumPy gives as an array even if it has no dimensions."""
        self._trace = TRACE.get()
        self._trace.operations.add(1)
        self.lenses = source if isinstance(source, View) else View(memory.Memory(source))
        tensor = self.lenses.read()
        self.sizes, self.dtype = tensor.shape, tensor.dtype.numpy
        self.is_scalar = not (tensor.rank or is_array or isinstance(source, View))
        """Whether NumPy would give a scalar, which `+=` replaces and does not change."""
        self.is_ordered = self.is_dense = True
        """Whether NumPy would surely have its axes in row-major order, and its elements without gaps."""

    @property
    def tensor(self) -> Tensor:
        if self._trace is not TRACE.get(None):
            raise GraphError("a traced array was kept from another call; return arrays instead of storing them")
        return memory.read(self.lenses)

    @property
    def parts(self) -> tuple["Traced", ...]:
        return (self,)

    def through(self, lens: Lens, is_ordered: bool = True, is_dense: bool = True) -> "Traced":
        """A view. The flags say whether the lens keeps those properties."""
        view = Traced((View(memory.Memory(self.tensor)) if self.is_scalar else self.lenses).through(lens))
        view.is_ordered, view.is_dense = self.is_ordered and is_ordered, self.is_dense and is_dense
        return view

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, so code that tests for an array takes the branch that it takes in NumPy."""
        return self.dtype.type if self.is_scalar else np.ndarray

    shape = property(lambda self: tuple(map(shown, self.sizes)))
    ndim = property(lambda self: len(self.sizes))
    size = property(lambda self: shown(self.parts[0].tensor.node.size))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    device = "cpu"
    T = property(np.transpose)
    mT = property(np.matrix_transpose)
    real = property(np.real, lambda self, value: operator.setitem(self.real, ..., value))
    imag = property(np.imag, lambda self, value: operator.setitem(self.imag, ..., value))

    sum, prod, mean, var, std, max, min = map(_method, ("sum", "prod", "mean", "var", "std", "max", "min"))
    argmax, argmin, any, all, cumsum, dot = map(_method, ("argmax", "argmin", "any", "all", "cumsum", "dot"))
    swapaxes, squeeze, ravel, take, round = map(_method, ("swapaxes", "squeeze", "ravel", "take", "round"))
    cumprod, argsort, nonzero, repeat, put = map(_method, ("cumprod", "argsort", "nonzero", "repeat", "put"))
    diagonal, searchsorted, argpartition, trace = map(_method, ("diagonal", "searchsorted", "argpartition", "trace"))

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, **options)

    def conjugate(self) -> Any:
        """For a real array, NumPy's method gives the array itself and not a copy."""
        return np.conjugate(self) if isinstance(self, Complex) else self

    conj = conjugate

    def __round__(self, digits: int | None = None) -> Any:
        return np.round(self).astype(np.int64) if digits is None else np.round(self, digits)

    def __hash__(self) -> int:
        return hash(self._known().item())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the attribute {name} of an array cannot be traced")

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def copy(self, order: str = "C") -> Any:
        return np.copy(self, order)[()] if self.is_scalar else np.copy(self, order)  # type: ignore[call-overload]

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = np.sort(self, axis, **options)

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
        if order not in "KC" and self.ndim > 1:
            raise GraphError(f"order={order!r} cannot be traced")
        if order == "C" and not self.parts[0].is_ordered:
            return self.copy().astype(dtype)
        return dispatch("astype", [self], {"dtype": dtype, "copy": copy})

    def __pow__(self, exponent: Any) -> Any:
        """NumPy's operator takes a square root for 0.5 in every float type, where `np.power` does not in halves."""
        is_root = type(exponent) is float and exponent == 0.5 and self.dtype.kind not in "biu"
        return np.sqrt(self) if is_root else super().__pow__(exponent)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if method in ("outer", "at"):
            return dispatch(method + " of a ufunc", [ufunc, *inputs], options)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        # In a reduction `where` picks the terms, and in a plain call the places to store to.
        mask = options.pop("where", True) if method == "__call__" else True
        casting = options.pop("casting", "same_kind") if method == "__call__" else "same_kind"
        result = dispatch(name, inputs, options)
        if out is None:
            return result
        if len(out) > 1:
            return tuple(stored(*each, mask, casting) for each in zip(out, result, strict=True))
        if isinstance(out[0], Traced) and out[0].is_scalar and out[0] is inputs[0]:
            return result
        return stored(out[0], result, mask, casting)

    def __array_function__(
        self, function: Any, types: object, arguments: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Any:
        name, others = _name_of(function), dict(options)
        out = others.pop("out", None)
        if name not in REAL and name not in COMPOSITE and all(map(_is_known, leaves([*arguments, *options.values()]))):
            return _with_known_values(function, arguments, options)
        result = dispatch(name, arguments, others)
        return result if out is None else stored(out, result, True, "same_kind")

    def __getitem__(self, key: Any) -> Any:
        return dispatch("getitem", [self, key], {})

    def __setitem__(self, key: object, value: object) -> None:
        if self.is_scalar:
            raise GraphError("a scalar cannot be assigned into")
        dispatch("setitem", [self, key, value], {})

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype}[{','.join(map(str, self.sizes))}]>"

    def _known(self, refusal: str = "") -> Array:
        """Its elements, if they do not depend on the function's arguments."""
        if (value := constant_value(self.tensor.node)) is None:
            raise UnknownValuesError(
                refusal
                or "this needs an array's values, which are unknown while tracing; to index a constant, use "
                "tw.take, and to fill an array, make it with np.zeros or np.empty_like"
            )
        copy = value.reshape(self.sizes).copy()
        copy.flags.writeable = False  # A change to it would not reach the traced array.
        return copy

    def __bool__(self) -> bool:
        return bool(self._known("a branch depends on an array's values, which are unknown while tracing; use np.where"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._known(), dtype, copy=copy)

    __int__, __float__, __index__, __complex__, item, tolist = (
        (lambda self, *more, name=name: getattr(self._known(), name)(*more))
        for name in ("__int__", "__float__", "__index__", "__complex__", "item", "tolist")
    )


class Complex(Traced):
    """Its real and its imaginary parts are arrays of their own, so that kernels only meet real numbers."""

    def __init__(self, real: Traced, imaginary: Traced) -> None:
        self._parts = real, imaginary
        self.sizes, self.dtype, self.is_scalar = real.sizes, np.result_type(real.dtype, np.complex64), real.is_scalar

    @property
    def tensor(self) -> Tensor:
        raise GraphError("complex numbers cannot be traced here")

    @property
    def parts(self) -> tuple[Traced, ...]:
        return self._parts

    def _known(self, refusal: str = "") -> Array:
        real, imaginary = (each._known(refusal) for each in self._parts)
        return np.stack([real, imaginary], -1).view(self.dtype)[..., 0]


def _name_of(function: Any) -> str:
    package = next((each for each in ("linalg", "fft") if f".{each}" in function.__module__), None)
    return f"{package}.{function.__name__}" if package else str(function.__name__)


def stored(target: Any, result: Any, mask: Any, casting: Any) -> Any:
    """Put a result where `out=` says."""
    if not isinstance(target, Traced):
        raise UnknownValuesError(NOT_CHANGEABLE)
    if target.is_scalar:
        raise GraphError("out= must be an array, not a scalar")
    if result.ndim > target.ndim or not np.can_cast(result.dtype, target.dtype, casting):
        raise GraphError(f"a result of {result} cannot be stored in {target}")
    target[...] = result if mask is True else np.where(mask, result.astype(target.dtype), target)
    return target
