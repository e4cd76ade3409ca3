"""NumPy's functions on complex arrays, in terms of their real and imaginary parts."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .promotion import common_type, loop_types, type_of
from .tracer import COMPLEX, REAL, Complex, Traced, is_complex, lift


def _part_type(dtype: Any) -> Any:
    return dtype and np.empty(0, dtype).real.dtype


def _parts(value: Any, dtype: Any) -> tuple[Any, Any]:
    """Those of a value in a complex type. If it has that type already, they are views of it."""
    z = lift(value)
    return z.real.astype(_part_type(dtype), copy=False), z.imag.astype(_part_type(dtype), copy=False)


def _joined(real: Any, imaginary: Any) -> Any:
    if not isinstance(real, Traced):
        return type(real)(map(_joined, real, imaginary))
    if real.sizes != imaginary.sizes:
        real, imaginary = (each.copy() for each in np.broadcast_arrays(real, imaginary))
    return Complex(real, imaginary)


def _partwise(name: str, a: Any, *arguments: Any, **options: Any) -> Any:
    """A function that is linear in its first argument."""
    return _joined(*(REAL[name](part, *arguments, **options) for part in _parts(a, type_of(a))))


def _partwise_total(name: str, a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return _partwise(name, a.astype(dtype or a.dtype), axis, **options)


def _multilinear(function: Callable[..., Any], operands: Sequence[Any], dtype: Any = None) -> Any:
    """A product, as the sum over each choice of one part from every operand. Each imaginary part turns it by i."""
    dtype = dtype or np.result_type(*map(type_of, operands))
    choices = [list(enumerate(_parts(x, dtype)))[: 1 + is_complex(x)] for x in operands]
    totals: dict[int, Any] = {}
    for choice in itertools.product(*choices):
        turns, term = sum(turn for turn, _ in choice), function(*(part for _, part in choice))
        is_negative, which = divmod(turns % 4, 2)
        if which in totals:
            totals[which] = totals[which] - term if is_negative else totals[which] + term
        else:
            totals[which] = -term if is_negative else term
    return _joined(totals[0], totals[1] if 1 in totals else np.zeros_like(totals[0]))


def _divide(a: Any, b: Any, c: Any, d: Any) -> Any:
    """By Smith's method, in which no square overflows."""
    is_flat = np.abs(c) >= np.abs(d)
    long, short = np.where(is_flat, c, d), np.where(is_flat, d, c)
    ratio = np.where(long == 0, 0, short / long)
    scale = np.where(long == 0, 0, long + short * ratio)
    real, imaginary = np.where(is_flat, a + b * ratio, a * ratio + b), np.where(is_flat, b - a * ratio, b * ratio - a)
    return _joined(real / scale, imaginary / scale)


def _exp(a: Any, b: Any) -> Any:
    return _joined(np.exp(a) * np.cos(b), np.where(b == 0, b, np.exp(a) * np.sin(b))[()])


def _log(a: Any, b: Any) -> Any:
    return _joined(np.log(np.hypot(a, b)), np.arctan2(b, a))


def _sqrt(a: Any, b: Any) -> Any:
    large = np.sqrt(np.hypot(a, b) / 2 + np.abs(a) / 2)
    small = np.where(large == 0, 0, np.abs(b) / (2 * large))
    return _joined(np.where(a >= 0, large, small)[()], np.copysign(np.where(a >= 0, small, large), b))


def _tanh(a: Any, b: Any) -> Any:
    """Kahan's form, in which nothing overflows."""
    t, h = np.tan(b), np.tanh(a)
    divisor = 1 + (t * h) ** 2
    return _joined(h * (1 + t * t) / divisor, t / np.cosh(a) ** 2 / divisor)


def _turned_back(z: Any) -> Any:
    return _joined(z.imag, -z.real)


def _sign(a: Any, b: Any) -> Any:
    size = np.hypot(a, b)
    return _joined(*(np.where(size == 0, 0, part / size)[()] for part in (a, b)))


# Each takes the two parts of every input.
_UFUNCS: Mapping[str, Callable[..., Any]] = {
    "add": lambda a, b, c, d: _joined(a + c, b + d),
    "subtract": lambda a, b, c, d: _joined(a - c, b - d),
    "divide": _divide,
    "negative": lambda a, b: _joined(-a, -b),
    "positive": lambda a, b: _joined(+a, +b),
    "conjugate": lambda a, b: _joined(+a, -b),
    "rint": lambda a, b: _joined(np.rint(a), np.rint(b)),
    "square": lambda a, b: _joined(a * a - b * b, 2 * a * b),
    "reciprocal": lambda a, b: 1 / _joined(a, b),
    "absolute": np.hypot,
    "sign": _sign,
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda a, b: _exp(a * math.log(2), b * math.log(2)),
    "expm1": lambda a, b: _joined(np.expm1(a) * np.cos(b) - 2 * np.sin(b / 2) ** 2, np.exp(a) * np.sin(b)),
    "log": _log,
    "log1p": lambda a, b: _log(a + 1, b),
    "log2": lambda a, b: _log(a, b) * (1 / math.log(2)),
    "log10": lambda a, b: _log(a, b) * (1 / math.log(10)),
    "sin": lambda a, b: _joined(np.sin(a) * np.cosh(b), np.cos(a) * np.sinh(b)),
    "cos": lambda a, b: _joined(np.cos(a) * np.cosh(b), -np.sin(a) * np.sinh(b)),
    "tan": lambda a, b: _turned_back(_tanh(-b, a)),
    "sinh": lambda a, b: _joined(np.sinh(a) * np.cos(b), np.cosh(a) * np.sin(b)),
    "cosh": lambda a, b: _joined(np.cosh(a) * np.cos(b), np.sinh(a) * np.sin(b)),
    "tanh": _tanh,
    "equal": lambda a, b, c, d: (a == c) & (b == d),
    "not_equal": lambda a, b, c, d: (a != c) | (b != d),
    "isnan": lambda a, b: np.isnan(a) | np.isnan(b),
    "isinf": lambda a, b: np.isinf(a) | np.isinf(b),
    "isfinite": lambda a, b: np.isfinite(a) & np.isfinite(b),
}


def _ufunc(name: str, *inputs: Any, dtype: Any = None) -> Any:
    types = loop_types(getattr(np, name), inputs, dtype)
    return _UFUNCS[name](*(part for value, own in zip(inputs, types, strict=False) for part in _parts(value, own)))


def _product(ufunc: np.ufunc, *inputs: Any, dtype: Any = None) -> Any:
    return _multilinear(ufunc, inputs, loop_types(ufunc, inputs, dtype)[-1])


@COMPLEX.translates("power")
def _power(base: Any, exponent: Any) -> Any:
    """As in NumPy, a small whole power is taken by multiplying."""
    z = lift(base).astype(loop_types(np.power, (base, exponent))[-1])
    if type(exponent) not in (int, float) or exponent % 1 or abs(exponent) >= 100:
        return np.where(z == 0, exponent == 0, np.exp(np.log(z) * exponent)).astype(z.dtype)[()]
    if exponent < 2:
        return 1 / _power(z, -exponent) if exponent < 0 else z if exponent else np.ones_like(z)[()]
    root = _power(np.square(z), exponent // 2)
    return root * z if exponent % 2 else root


@COMPLEX.translates("astype")
def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    """As in NumPy, a real type drops the imaginary part."""
    if np.dtype(dtype).kind != "c":
        return x != 0 if np.dtype(dtype) == bool else x.real.astype(dtype)
    if not copy and x.dtype == dtype:
        return x
    real, imaginary = (part.copy() for part in _parts(x, dtype))
    return Complex(real, imaginary[()] if real.is_scalar else imaginary)


@COMPLEX.translates("setitem")
def _set(a: Any, key: Any, value: Any) -> None:
    new = [part.copy() for part in _parts(value, a.dtype)] if is_complex(a) else [lift(value).real]
    for part, own in zip(a.parts, new, strict=True):
        part[key] = own


@COMPLEX.translates("where")
def _where(condition: Any, *choices: Any) -> Any:
    holds = lift(condition).astype(bool)
    if not is_complex(choices):
        return np.where(holds, *choices)
    x, y = (_parts(each, common_type(*choices)) for each in choices)
    return _joined(np.where(holds, x[0], y[0]), np.where(holds, x[1], y[1]))


@COMPLEX.translates("concatenate")
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Any:
    dtype = dtype or common_type(*arrays)
    return _joined(*(np.concatenate(parts, axis) for parts in zip(*(_parts(x, dtype) for x in arrays), strict=True)))


@COMPLEX.translates("pad")
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    fills = zip(array.parts, _parts(constant_values, array.dtype), strict=False)
    return _joined(*(REAL["pad"](part, pad_width, mode, constant_values=fill) for part, fill in fills))


_MOVING = """
    getitem take take_along_axis reshape ravel transpose flip broadcast_to diagonal diag sliding_window_view roll tile
    repeat expand_dims squeeze tril triu copy round around nan_to_num
"""
COMPLEX.update({name: partial(_partwise, name) for name in _MOVING.split()})
COMPLEX.update({name: partial(_partwise_total, name) for name in ("sum", "mean", "cumsum")})
COMPLEX.update({name: partial(_ufunc, name) for name in _UFUNCS})
COMPLEX.update(multiply=partial(_product, np.multiply), matmul=partial(_product, np.matmul))
COMPLEX["tensordot"] = lambda a, b, axes=2: _multilinear(partial(np.tensordot, axes=axes), (a, b))
COMPLEX["einsum"] = lambda equation, *operands, optimize=False: _multilinear(partial(np.einsum, equation), operands)
COMPLEX["real"], COMPLEX["imag"] = (lambda val: val.parts[0]), (lambda val: val.parts[1])
COMPLEX["any"] = lambda a, *rest, **options: np.any(a != 0, *rest, **options)
COMPLEX["all"] = lambda a, *rest, **options: np.all(a != 0, *rest, **options)
