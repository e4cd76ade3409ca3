"""`np.fft`, as products with small constant matrices. A long transform is split by the factors of its length."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.errors import GraphError

from .promotion import axes_in
from .tracer import COMPOSITE

DIRECT = 32
"""Up to this length, a transform is one product."""
MAX_FACTOR = 2048
"""A length's largest prime factor is one product too, whose matrix grows with its square."""


def _roots(rows: int, columns: int, length: int, sign: int, dtype: Any) -> Any:
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.exp(sign * 2j * np.pi * turns).astype(dtype)


def _transformed(x: Any, sign: int, dtype: Any) -> Any:
    """Along the last axis, by Cooley and Tukey's method, and without any scale."""
    *outer, length = x.sizes
    small = (each for each in range(DIRECT, 1, -1) if length % each == 0)
    larger = (each for each in range(DIRECT, math.isqrt(length) + 1) if length % each == 0)
    if (factor := next(small, None) or next(larger, length)) == length:
        if length > MAX_FACTOR:
            raise GraphError(f"the length of a transform has the prime factor {length}, and the limit is {MAX_FACTOR}")
        return x @ _roots(length, length, length, sign, dtype)
    rest = length // factor
    inner = _transformed(x.reshape(*outer, rest, factor).mT, sign, dtype) * _roots(factor, rest, length, sign, dtype)
    return _transformed(inner.mT, sign, dtype).mT.reshape(*outer, length)


def _fitted(x: Any, length: int) -> Any:
    """Cut or padded with zeros, along the last axis."""
    if length < 1:
        raise GraphError(f"a transform cannot have the length {length}")
    return np.pad(x[..., :length], [(0, 0)] * (x.ndim - 1) + [(0, max(0, length - x.sizes[-1]))])


def _fft(sign: int, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    x = np.moveaxis(a, axis, -1)
    length, dtype = int(x.sizes[-1] if n is None else n), np.result_type(a.dtype, 1j)
    powers = {None: sign > 0, "backward": sign > 0, "forward": sign < 0, "ortho": 0.5}
    if norm not in powers:
        raise GraphError(f"the norm must be backward, ortho or forward, not {norm!r}")
    y = _transformed(_fitted(x, length).astype(dtype if x.dtype.kind == "c" else np.finfo(dtype).dtype), sign, dtype)
    return np.moveaxis(y * float(length) ** -powers[norm] if powers[norm] else y, -1, axis)


def _from_real(sign: int, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    if a.dtype.kind == "c":
        raise GraphError("this transform takes real numbers")
    whole = _fft(sign, a, n, axis, norm)
    return whole[(*[slice(None)] * (axis % a.ndim), slice(whole.sizes[axis] // 2 + 1))]


def _to_real(sign: int, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """Each frequency but the first and the middle one stands for its mirror image too."""
    length = 2 * (int(a.sizes[axis]) - 1) if n is None else n
    half = _fitted(np.moveaxis(a, axis, -1), length // 2 + 1)
    weights = np.where(2 * np.arange(length // 2 + 1) % max(1, length) == 0, 1, 2).astype(np.int8)
    return np.moveaxis(_fft(sign, half.astype(np.result_type(a.dtype, 1j)) * weights, length, -1, norm).real, -1, axis)


def _over_axes(
    last: Callable[..., Any], sign: int, usual: Any, a: Any, s: Any = None, axes: Any = None, norm: str | None = None
) -> Any:
    """`last` transforms the last of the axes, and the others are complex transforms."""
    axes = axes_in((usual or (s and range(-len(s), 0))) if axes is None else axes, a.ndim)
    lengths = [a.sizes[axis] if n == -1 else n for axis, n in zip(axes, s or [None] * len(axes), strict=True)]
    steps = list(zip([*[_fft] * (len(axes) - 1), last], lengths, axes, strict=True))
    for transform, length, axis in steps if last is _to_real else reversed(steps):
        a = transform(sign, a, length, axis, norm)
    return a


def _shift(sign: int, x: Any, axes: Any = None) -> Any:
    chosen = axes_in(axes, x.ndim)
    return np.roll(x, [sign * (x.sizes[axis] // 2) for axis in chosen], chosen)


for _name, (_transform, _sign) in {
    "fft": (_fft, -1),
    "ifft": (_fft, 1),
    "rfft": (_from_real, -1),
    "irfft": (_to_real, 1),
}.items():
    COMPOSITE[f"fft.{_name}"] = partial(_transform, _sign)
    COMPOSITE[f"fft.{_name}2"] = partial(_over_axes, _transform, _sign, (-2, -1))
    COMPOSITE[f"fft.{_name}n"] = partial(_over_axes, _transform, _sign, None)
COMPOSITE["fft.hfft"], COMPOSITE["fft.ihfft"] = partial(_to_real, -1), partial(_from_real, 1)
COMPOSITE["fft.fftshift"], COMPOSITE["fft.ifftshift"] = partial(_shift, 1), partial(_shift, -1)
