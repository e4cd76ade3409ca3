"""NumPy's functions that sort, search and count. The length of some results follows from values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.errors import GraphError
from tilewright.ir.sizes import OPEN, greatest

from ..ops import elementwise as ops
from ..ops import movement, sorting
from ..ops.selections import true_places
from .indexing import counting
from .promotion import axes_in, common_type
from .trace import TRACE
from .tracer import COMPOSITE, REAL, Traced, lift, tensor_of


@REAL.translates("argsort")
def _argsort(a: Any, axis: int | None = -1, kind: object = None, *, stable: object = None) -> Traced:
    """It is always stable."""
    return Traced(sorting.argsort(tensor_of(a.ravel() if axis is None else a), axis or 0))


@REAL.translates("sort")
def _sort(a: Any, axis: int | None = -1, kind: object = None, *, stable: object = None) -> Traced:
    return Traced(sorting.sort(tensor_of(a.ravel() if axis is None else a), axis or 0)[0])


@REAL.translates("lexsort")
def _lexsort(keys: Any, axis: int = -1) -> Traced:
    return Traced(sorting.lexsort([tensor_of(each) for each in keys][::-1], axis))


@COMPOSITE.translates("flatnonzero")
def _flat_nonzero(a: Any) -> Any:
    return Traced(true_places(tensor_of(a != 0), TRACE.get().measure))


@COMPOSITE.translates("nonzero")
def _nonzero(a: Any) -> tuple[Any, ...]:
    if not a.ndim:
        raise GraphError("nonzero needs an array of at least one dimension")
    return _unravelled(_flat_nonzero(a), a.sizes)


def _unravelled(places: Any, shape: Sequence[int]) -> tuple[Any, ...]:
    if len(shape) == 1:
        return (places,)
    return tuple(places // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


@REAL.translates("unravel_index")
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    sizes = axes_in(shape, 0)
    TRACE.get().require(movement.index_check(indices.tensor, math.prod(sizes), "unravel_index", wraps=False))
    return _unravelled(indices.astype(np.int64), sizes)


@REAL.translates("searchsorted")
def _search_sorted(a: Any, v: Any, side: str = "left") -> Any:
    """A binary search, with one step for each bit of the result. NaN comes after every number."""
    if side not in ("left", "right") or np.ndim(a) != 1:
        raise GraphError("searchsorted takes a vector, and the side left or right")
    dtype = common_type(lift(a), lift(v))
    table, wanted = tensor_of(a, dtype), lift(v).astype(dtype)
    found = np.zeros_like(wanted, np.int64)
    for bit in reversed(range(min(greatest(table.shape[0]), OPEN).bit_length())):
        probe = found + 2**bit
        last = Traced(movement.gather(table, tensor_of(probe - 1), 0))
        is_passed = (
            (last <= wanted) | np.isnan(wanted)
            if side == "right"
            else (last < wanted) | np.isnan(wanted) & ~np.isnan(last)
        )
        found = np.where(is_passed & (probe <= table.shape[0]), probe, found)
    return found[()]


@REAL.translates("digitize")
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins = lift(bins)
    rising, falling = (_search_sorted(each, x, "left" if right else "right") for each in (bins, bins[::-1]))
    return np.where(bins[0] <= bins[-1], rising, bins.sizes[0] - falling)[()]


@REAL.translates("isin")
def _is_in(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    table = np.sort(lift(test_elements), None)
    if not lift(table).sizes[0]:
        return np.full_like(lift(element), invert, bool)
    return (np.take(table, _search_sorted(table, element), mode="clip") == element) ^ invert


@REAL.translates("unique")
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    order = np.argsort(ar, None)
    ordered = np.take(ar, order)
    differs = ordered[1:] != ordered[:-1]
    differs = differs & ~np.isnan(ordered[:-1]) if equal_nan else differs
    is_first = np.concatenate([np.ones_like(ordered[:1], bool), differs])
    firsts = np.flatnonzero(is_first)
    results = [ordered[firsts], *[order[firsts]] * return_index]
    if return_inverse:
        inverse = np.empty_like(order)
        inverse[order] = np.cumsum(is_first) - 1
        results.append(inverse.reshape(ar.sizes))
    if return_counts:
        results.append(np.take(np.append(firsts, ordered.size), counting(lift(firsts).sizes[0]) + 1) - firsts)
    return tuple(results) if len(results) > 1 else results[0]


def _unique_as(name: str, *flags: bool) -> Callable[[Any], Any]:
    record = type(getattr(np, name)(np.zeros(1)))
    return lambda x: record(*_unique(x, *flags, equal_nan=False))


@REAL.translates("bincount")
def _bin_count(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    x = lift(x).astype(np.int64)
    TRACE.get().require(ops.element_check(x.tensor, lambda v: v < 0, "bincount takes no negative number"))
    length = TRACE.get().measure((np.max(x, initial=minlength - 1) + 1).tensor)
    totals = np.zeros_like(x, np.int64 if weights is None else np.float64, shape=length)
    np.add.at(totals, x, 1 if weights is None else weights)
    return totals


def _as_rows(a: Any, axis: Any) -> Any:
    """Sorted along one last axis, which takes the place of all those that are reduced."""
    axes = ops.axes_of(axes_in(axis, a.ndim), a.ndim)
    moved = np.moveaxis(a, axes, range(-len(axes), 0))
    return np.sort(moved.reshape(*moved.sizes[: -len(axes)], -1))


def _finished(value: Any, rows: Any, a: Any, axis: Any, keepdims: bool) -> Any:
    """A NaN, which sorts last, makes the result NaN."""
    value = np.where(np.isnan(rows[..., -1]), np.nan, value) if a.dtype.kind == "f" else value
    gone = tuple(each - a.ndim for each in ops.axes_of(axes_in(axis, a.ndim), a.ndim))
    return (np.expand_dims(value, gone) if keepdims else value)[()]


@REAL.translates("median")
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    rows = _as_rows(a, axis)
    count = rows.sizes[-1]
    middle = np.stack([np.take(rows, (count - 1) // 2, -1), np.take(rows, count // 2, -1)])
    return _finished(np.mean(middle, 0), rows, a, axis, keepdims)


@REAL.translates("quantile")
def _quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False, method: str = "linear") -> Any:
    if method != "linear":
        raise GraphError(f"only the method linear can be traced, not {method!r}")
    rows, shares = _as_rows(a, axis), lift(q).astype(np.float64)
    TRACE.get().require(ops.element_check(shares.tensor, lambda v: (v < 0) | (v > 1), "a quantile is out of range"))
    places = shares * (rows.sizes[-1] - 1)
    dtype = common_type(a, q) if a.dtype.kind == "f" else np.float64
    below, above = (
        np.take(np.moveaxis(rows, -1, 0), way(places).astype(np.int64), 0).astype(dtype) for way in (np.floor, np.ceil)
    )
    weight = (places - np.floor(places)).astype(dtype)[(..., *[None] * (rows.ndim - 1))]
    value = np.where(weight < 0.5, below + (above - below) * weight, above - (above - below) * (1 - weight))
    return _finished(value, rows, a, axis, keepdims)


REAL["percentile"] = lambda a, q, *rest, **options: _quantile(
    a, (lift(q) if type(q) in (list, tuple) else q) / 100, *rest, **options
)
REAL["unique_values"] = partial(_unique, equal_nan=False)
REAL["unique_all"] = _unique_as("unique_all", True, True, True)
REAL["unique_inverse"] = _unique_as("unique_inverse", False, True, False)
REAL["unique_counts"] = _unique_as("unique_counts", False, False, True)
COMPOSITE["argwhere"] = lambda a: np.stack(np.nonzero(a), 1)


@COMPOSITE.translates("partition")
def _partition(a: Any, kth: Any, axis: int | None = -1) -> Any:
    """NumPy leaves the order within the parts open, so a sorted array is one of the right answers."""
    return np.sort(a, axis)


@COMPOSITE.translates("argpartition")
def _argpartition(a: Any, kth: Any, axis: int | None = -1) -> Any:
    return np.argsort(a, axis)


@COMPOSITE.translates("histogram")
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None) -> Any:
    x = lift(a).ravel()
    if isinstance(bins, str):
        raise GraphError("give numpy.histogram a number of bins, or their edges")
    if np.ndim(bins):
        edges = lift(bins)
    else:
        low, high = map(lift, range or (x.min(), x.max()))
        margin, dtype = (low == high) * 0.5, x.dtype if x.dtype.kind == "f" else np.float64
        ends = (low - margin, high + margin) if range else ((low - margin).astype(dtype), (high + margin).astype(dtype))
        edges = np.linspace(*ends, bins + 1).astype(dtype)
    count = edges.size - 1
    places = np.minimum(np.searchsorted(edges, x, "right") - 1, count - 1)
    is_inside = (x >= edges[0]) & (x <= edges[-1])
    added = is_inside.astype(np.int64) if weights is None else np.where(is_inside, lift(weights).ravel(), 0)
    totals = np.zeros_like(added, shape=count)
    np.add.at(totals, np.maximum(places, 0), added)
    return (totals / np.diff(edges).astype(np.float64) / totals.sum() if density else totals), edges
