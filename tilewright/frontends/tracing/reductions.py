"""NumPy's reductions and running totals."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.assumptions import is_at_most
from tilewright.ir.errors import GraphError
from tilewright.ir.functions import identity
from tilewright.ir.graph import Tensor
from tilewright.ir.sizes import maximum

from ..ops import elementwise as ops
from ..ops import scans
from .promotion import axes_in
from .tracer import COMPOSITE, REAL, Traced, lift, tensor_of

_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _sum_type(a: Any, dtype: Any) -> Any:
    return dtype or np.sum(np.empty(0, a.dtype)).dtype


def _fold(name: str, x: Tensor, axis: Any, keepdims: bool, initial: Any, where: Any) -> Any:
    if where is not True:
        neutral = identity(name, x.dtype) or 0
        x = tensor_of(np.where(where, Traced(x), np.array(neutral).astype(x.dtype.numpy)))
    total = Traced(ops.fold(name, x, axes_in(axis, x.rank), keepdims))
    return total if initial is None else _UFUNCS[name](total, Traced(tensor_of(initial, total.dtype)))


def _accumulate(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    return _fold(name, tensor_of(a, _sum_type(a, dtype)), axis, keepdims, initial, where)


def _extreme(
    name: str, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    x = tensor_of(a)
    sizes = (x.shape[each] for each in ops.axes_of(axes_in(axis, x.rank), x.rank))
    if initial is None and (where is not True or not all(is_at_most(1, size) for size in sizes)):
        raise GraphError(f"an empty array has no {name}; give initial=")
    return _fold(name, x, axis, keepdims, initial, where)


def _logical(name: str, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return _fold(name, tensor_of(a, bool), axis, keepdims, None, where)


@REAL.translates("mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    x = tensor_of(a, dtype or (None if a.tensor.dtype.is_real else np.float64))
    if where is True:
        return Traced(ops.mean(x, axes_in(axis, x.rank), keepdims))
    count = np.sum(np.broadcast_to(lift(where), x.shape), axis, keepdims=keepdims)
    return (np.sum(Traced(ops.widen(x)), axis, keepdims=keepdims, where=where) / count).astype(x.dtype.numpy)


@COMPOSITE.translates("var")
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False, correction: int = 0
) -> Any:
    centred = a - np.mean(a, axis, dtype, keepdims=True)
    count = math.prod(a.sizes[each] for each in axes_in(axis, a.ndim))
    return np.sum(squared_size(centred), axis, dtype, keepdims=keepdims) / maximum(0, count - ddof - correction)


def squared_size(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _position(name: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    if axis is not None:
        return Traced(ops.position_of_extreme(name, tensor_of(a), axis, keepdims))
    return Traced(Tensor(ops.position_of_extreme(name, tensor_of(a.ravel()), 0).node, (1,) * a.ndim * keepdims))


def _running(name: str, a: Any, axis: int | None = None, dtype: Any = None) -> Traced:
    own_type = _sum_type(a, dtype) if name in ("sum", "prod") else dtype
    return Traced(scans.running(name, tensor_of(a.ravel() if axis is None else a, own_type), axis or 0))


def _cumulative(name: str, x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Any:
    if axis is None and x.ndim > 1:
        raise GraphError("an array of several dimensions needs an axis")
    totals = getattr(np, f"cum{name}")(x, axis, dtype)
    widths = [(int(include_initial and each == (axis or 0) % totals.ndim), 0) for each in range(totals.ndim)]
    return np.pad(totals, widths, constant_values=name == "prod")


def _along_first_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(a: Any, axis: Any = 0, **options: Any) -> Any:
        return function(a, axis, **{key: x for key, x in options.items() if key != "dtype" or x is not None})

    return method


def _without_nan(function: Callable[..., Any], neutral: float) -> Callable[..., Any]:
    return lambda a, *rest, **options: function(
        np.where(np.isnan(a), neutral, a) if a.dtype.kind in "fc" else a, *rest, **options
    )


def _nan_extreme(
    function: Callable[..., Any], neutral: float, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    best = _without_nan(function, neutral)(a, axis, keepdims=keepdims)
    return np.where(np.all(np.isnan(a), axis, keepdims=keepdims), np.nan, best)[()] if a.dtype.kind == "f" else best


@COMPOSITE.translates("nanvar")
def _nan_var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    is_number = ~np.isnan(a)
    total = np.sum(squared_size(a - np.nanmean(a, axis, keepdims=True)), axis, keepdims=keepdims, where=is_number)
    count = np.sum(is_number, axis, keepdims=keepdims) - ddof
    return (total / np.where(count > 0, count, np.nan)).astype(total.dtype)


@COMPOSITE.translates("average")
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = lift(a), lift(weights)
    if weights.ndim != a.ndim:
        weights = np.moveaxis(weights[(..., *[None] * (a.ndim - 1))], 0, axis)
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind in "biu"))
    return np.sum(a.astype(dtype) * weights, axis, keepdims=keepdims) / np.sum(weights, axis, dtype, keepdims=keepdims)


REAL.update(
    {name: partial(_accumulate, name) for name in ("sum", "prod")}
    | {prefix + name: partial(_extreme, name) for name in ("max", "min") for prefix in ("", "a")}
    | {f"arg{name}": partial(_position, name) for name in ("max", "min")}
    | {f"cum{name}": partial(_running, name) for name in ("sum", "prod")}
    | {"any": partial(_logical, "max"), "all": partial(_logical, "min")}
)
REAL.update({f"{x.__name__}.accumulate": _along_first_axis(partial(_running, name)) for name, x in _UFUNCS.items()})
COMPOSITE.update({f"{x.__name__}.reduce": _along_first_axis(getattr(np, name)) for name, x in _UFUNCS.items()})
COMPOSITE.update({f"cumulative_{name}": partial(_cumulative, name) for name in ("sum", "prod")})
COMPOSITE["logical_or.reduce"], COMPOSITE["logical_and.reduce"] = _along_first_axis(np.any), _along_first_axis(np.all)
COMPOSITE["nansum"], COMPOSITE["nanprod"] = _without_nan(np.sum, 0), _without_nan(np.prod, 1)
COMPOSITE["nanmax"], COMPOSITE["nanmin"] = partial(_nan_extreme, np.max, -np.inf), partial(_nan_extreme, np.min, np.inf)
COMPOSITE["nanmean"] = lambda a, *rest, **options: np.mean(a, *rest, **options, where=~np.isnan(a))
COMPOSITE["std"] = lambda *arguments, **options: np.sqrt(np.var(*arguments, **options))
COMPOSITE["nanstd"] = lambda *arguments, **options: np.sqrt(np.nanvar(*arguments, **options))
COMPOSITE["ptp"] = lambda *arguments, **options: np.max(*arguments, **options) - np.min(*arguments, **options)
COMPOSITE["count_nonzero"] = lambda a, axis=None, keepdims=False: np.sum(a != 0, axis, keepdims=keepdims)
