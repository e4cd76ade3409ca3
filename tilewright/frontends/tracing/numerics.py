"""NumPy's numerical helpers, written in its other functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.ir.errors import GraphError
from tilewright.ir.sizes import typical

from .promotion import axes_in, common_type
from .tracer import COMPOSITE, REAL, lift


def _along(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, stop))]


@COMPOSITE.translates("diff")
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = lift(a)
    if n < 0 or not -a.ndim <= axis < a.ndim:
        raise GraphError(f"an array of shape {a.shape} has no difference of order {n} along axis {axis}")
    if n and (prepend is not None or append is not None):
        edge = [1 if each == axis % a.ndim else size for each, size in enumerate(a.sizes)]
        given = (lift(each) for each in (prepend, a, append) if each is not None)
        a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in given], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(_along(a, axis, 1, None), _along(a, axis, None, -1))
    return a


@COMPOSITE.translates("gradient")
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f, axes = f.astype(np.float64) if f.dtype.kind in "biu" else f, axes_in(axis, f.ndim)
    if any(map(np.ndim, spacings)):
        raise GraphError("gradient can only be traced with one number for the spacing of each axis")

    def along(axis: int, spacing: Any) -> Any:
        inner = (_along(f, axis, 2, None) - _along(f, axis, None, -2)) / (2 * spacing)
        first, last = (np.diff(_along(f, axis, *ends), axis=axis) / spacing for ends in ((0, 2), (-2, None)))
        return np.concatenate([first, inner, last], axis).astype(f.dtype)

    results = tuple(map(along, axes, spacings if len(spacings) > 1 else (spacings or (1,)) * len(axes)))
    return results if len(results) > 1 else results[0]


@COMPOSITE.translates("trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(lift(y), axis, -1)
    widths = dx if x is None else np.diff(lift(x) if np.ndim(x) == 1 else np.moveaxis(lift(x), axis, -1))
    return np.sum(widths * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@COMPOSITE.translates("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    signal, taps = sorted((lift(np.atleast_1d(lift(each))) for each in (a, v)), key=lambda x: -typical(x.sizes[0]))
    length = taps.sizes[0]
    widths = {"full": (length - 1, length - 1), "same": (length // 2, (length - 1) // 2), "valid": (0, 0)}
    if mode not in widths or (signal.ndim, taps.ndim) != (1, 1):
        raise GraphError("it takes two vectors, and the mode full, same or valid")
    terms = sliding_window_view(np.pad(signal, widths[mode]), length) * taps[::-1]
    return np.sum(terms, -1, terms.dtype)


@COMPOSITE.translates("correlate")
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = lift(a), np.conj(lift(v)) if np.iscomplexobj(v) else lift(v)
    if typical(a.sizes[0]) < typical(v.sizes[0]):  # NumPy then swaps them, which moves the middle of the mode same.
        return _convolve(v, a[::-1], mode)[::-1].copy()
    return _convolve(a, v[::-1], mode)


@REAL.translates("interp")
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (lift(each).astype(np.float64) for each in (x, xp, fp))
    after = np.searchsorted(xp, x, "right")
    (x0, y0), (x1, y1) = ([np.take(each, place, mode="clip") for each in (xp, fp)] for place in (after - 1, after))
    between = np.where(x == x0, y0, (y1 - y0) / (x1 - x0) * (x - x0) + y0)
    below, above = fp[0] if left is None else left, fp[-1] if right is None else right
    return np.where(x < xp[0], below, np.where(x > xp[-1], above, between))[()]


@COMPOSITE.translates("polyval")
def _polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(lift(x))
    for coefficient in p if hasattr(p, "dtype") else lift(p):
        total = total * x + coefficient
    return total


@COMPOSITE.translates("cov")
def _covariance(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    given = (lift(each) for each in (m, y) if each is not None)
    rows = np.concatenate([np.atleast_2d(x) if rowvar or x.ndim == 1 else x.T for x in given])
    rows = rows.astype(np.result_type(rows.dtype, np.float64))
    centred = rows - rows.mean(1, keepdims=True)
    return np.squeeze(centred @ np.conj(centred).T / (lift(rows).sizes[1] - (int(not bias) if ddof is None else ddof)))


@REAL.translates("corrcoef")
def _correlation(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = _covariance(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(np.diag(covariance))
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)


@COMPOSITE.translates("isclose")
def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    b = lift(b).astype(common_type(a, b, 1.0))
    is_close = (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | (a == b)
    return is_close | np.isnan(a) & np.isnan(b) if equal_nan else is_close


@REAL.translates("nan_to_num")
def _nan_to_num(x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    new = x.copy()
    if x.dtype.kind == "f":
        top = float(np.finfo(x.dtype).max)
        ends = (top if posinf is None else posinf), (-top if neginf is None else neginf)
        new = np.select([np.isnan(x), x == np.inf, x == -np.inf], [nan, *ends], x).astype(x.dtype)[()]
    if not copy:
        x[...] = new
    return new if copy else x


@COMPOSITE.translates("select")
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    chosen = lift(default).astype(common_type(*choicelist, default))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        chosen = np.where(condition, choice, chosen)
    return chosen


@COMPOSITE.translates("linspace")
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    start, stop = np.broadcast_arrays(*(lift(each).astype(common_type(start, stop, 1.0)) for each in (start, stop)))
    steps = np.arange(num).reshape(-1, *[1] * start.ndim)
    values = steps.astype(start.real.dtype) * ((stop - start) / max(1, num - endpoint)) + start
    return np.where((steps == num - 1) & (steps > 0) & endpoint, stop, values)


COMPOSITE["allclose"] = lambda *arguments, **options: np.all(_is_close(*arguments, **options))
COMPOSITE["array_equal"] = lambda a1, a2: np.shape(a1) == np.shape(a2) and np.all(a1 == a2)
COMPOSITE["sinc"] = lambda x: np.where(x == 0, 1, np.sin(np.pi * x) / (np.pi * x))[()]
COMPOSITE["angle"] = lambda z, deg=False: np.arctan2(z.imag, z.real) * (180 / np.pi if deg else 1)
REAL["isposinf"], REAL["isneginf"] = (lambda x: x == np.inf), (lambda x: x == -np.inf)
