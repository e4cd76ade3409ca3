"""NumPy's ufuncs, on real arrays."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BOOL, DTYPES, F32, F64
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import Expr, apply, bits, cast, where
from tilewright.ir.functions import IN_NUMPY

from ..ops import elementwise as ops
from ..ops.elementwise import each
from .promotion import common_type, loop_types, promoted, type_of
from .trace import TRACE
from .tracer import COMPOSITE, REAL, Traced, lift, supported, tensor_of

_RENAMED = {
    **{"subtract": "sub", "divide": "div", "negative": "neg", "fabs": "abs", "rint": "round", "invert": "not"},
    **{"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne", "left_shift": "shl", "right_shift": "shr"},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{name: name for name in ("maximum", "minimum", "fmod", "sqrt", "exp", "log", "tanh", "erf")},
    **{name.replace("a", "arc", 1) if name.startswith("a") else name: name for name in IN_NUMPY},
}


def _truth(x: Expr) -> Expr:
    return cast(x, BOOL)


def _power(x: Expr, y: Expr) -> Expr:
    """NumPy takes a square root for the number 0.5, which differs from C's `pow` at -0 and at minus infinity."""
    return apply("sqrt", x) if y.op == "constant" and y.detail == 0.5 else ops.power(x, y)


def _reciprocal(x: Expr) -> Expr:
    """NumPy divides integers in f64 here, and converts the result back."""
    return 1 / x if x.dtype.is_real else ops.cast_as_in_c(1 / cast(x, F64), x.dtype)


def _if_real(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x) if x.dtype.is_real else x


def _raw(x: Expr) -> Expr:
    return bits(x, DTYPES[f"int{x.dtype.bits}"])


def _copy_sign(x: Expr, y: Expr) -> Expr:
    return where(_raw(y) < 0, -apply("abs", x), apply("abs", x))


def _hypot(x: Expr, y: Expr) -> Expr:
    """No square overflows: those of f32 are taken in f64, and an f64 is first divided by the greater."""
    if x.dtype == F32:
        length = cast(apply("sqrt", cast(x, F64) * cast(x, F64) + cast(y, F64) * cast(y, F64)), F32)
    else:
        long, short = (apply(name, apply("abs", x), apply("abs", y)) for name in ("maximum", "minimum"))
        length = where(apply("eq", long, 0), 0, long * apply("sqrt", short / long * (short / long) + 1))
    return where(apply("eq", apply("abs", x), math.inf) | apply("eq", apply("abs", y), math.inf), math.inf, length)


def _next_after(x: Expr, y: Expr) -> Expr:
    moved = bits(_raw(x) + where((x < y) ^ (x < 0), cast(1, _raw(x).dtype), -1), x.dtype)
    least = _copy_sign(bits(cast(1, _raw(x).dtype), x.dtype), y)
    return where(
        apply("eq", x, y), y, where(ops.is_nan(x) | ops.is_nan(y), x + y, where(apply("eq", x, 0), least, moved))
    )


def _cube_root(x: Expr) -> Expr:
    return _copy_sign(cast(apply("pow", cast(apply("abs", x), F64), 1 / 3), x.dtype), x)


def _log_add_exp(x: Expr, y: Expr, unit: float = 1) -> Expr:
    gap = where(apply("eq", x, y), 0, -apply("abs", x - y))
    rest = apply("log1p", apply("exp", gap if unit == 1 else gap * unit))
    return apply("maximum", x, y) + (rest if unit == 1 else rest / unit)


_ELEMENTWISE: Mapping[str, Callable[..., Expr]] = {
    **{name: partial(apply, ours) for name, ours in _RENAMED.items()},
    **{f"logical_{name}": lambda *xs, name=name: apply(name, *map(_truth, xs)) for name in ("and", "or", "xor", "not")},
    "add": lambda x, y: x | y if x.dtype == BOOL else x + y,
    "multiply": lambda x, y: x & y if x.dtype == BOOL else x * y,
    "absolute": lambda x: x if x.dtype == BOOL else apply("abs", x),
    "positive": lambda x: x,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "floor": _if_real("floor"),
    "ceil": _if_real("ceil"),
    "trunc": lambda x: ops.truncate(x) if x.dtype.is_real else x,
    "floor_divide": ops.floor_quotient,
    "remainder": ops.remainder,
    "power": _power,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "sign": ops.plain_sign,
    "arctan2": lambda y, x: apply("atan2", y, x),
    "exp2": lambda x: apply("pow", 2, x),
    "logaddexp": _log_add_exp,
    "logaddexp2": partial(_log_add_exp, unit=math.log(2)),
    "hypot": _hypot,
    "copysign": _copy_sign,
    "signbit": lambda x: _raw(x) < 0,
    "nextafter": _next_after,
    "cbrt": _cube_root,
    "float_power": _power,
    "conjugate": lambda x: x,
    "fmax": lambda x, y: apply("fmax" if x.dtype.is_real else "maximum", x, y),
    "fmin": lambda x, y: -apply("fmax", -x, -y) if x.dtype.is_real else apply("minimum", x, y),
    "heaviside": lambda x, middle: where(x > 0, 1, where(x < 0, 0, where(apply("eq", x, 0), middle, x))),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "erfc": partial(apply, "erfc"),
    "expit": ops.sigmoid,
    "isnan": ops.is_nan,
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf) if x.dtype.is_real else cast(0, BOOL),
    "isfinite": lambda x: apply("abs", x) < math.inf if x.dtype.is_real else cast(1, BOOL),
}


_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def _fits(number: int, inputs: Sequence[Any]) -> bool:
    limits = np.iinfo(common_type(*inputs))
    return bool(limits.min <= number <= limits.max)


def _ufunc(name: str, *inputs: Any, dtype: Any = None) -> Traced:
    ufunc = getattr(np, name, None) or getattr(sys.modules["scipy.special"], name)
    if name in _COMPARISONS and all(type(x) is int or type_of(x).kind in "iu" for x in inputs):
        # NumPy compares exactly with a Python integer, even one that the array's type cannot hold.
        inputs = tuple(np.array(x)[()] if type(x) is int and not _fits(x, inputs) else x for x in inputs)
    *types, result_type = loop_types(ufunc, inputs, dtype)
    tensors = list(map(tensor_of, inputs, types))
    if name == "nextafter" and tensors[0].dtype.kind == "half":
        raise GraphError("nextafter cannot be traced in half precision")
    result = each(_ELEMENTWISE[name], *tensors, dtype=supported(result_type))
    if ufunc is np.power and result.dtype.kind == "int" and result.node.size:
        message = "an integer cannot be raised to a negative power"
        TRACE.get().require(ops.element_check(tensors[1], lambda y: y < 0, message))
    return Traced(result)


REAL.update({name: partial(_ufunc, name) for name in _ELEMENTWISE})
REAL["divmod"] = lambda x, y: (np.floor_divide(x, y), np.remainder(x, y))
REAL["modf"] = lambda x: (np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x * 1.0)), x)[()], np.trunc(x * 1.0))


@COMPOSITE.translates("outer of a ufunc")
def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = lift(a), lift(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options)


@REAL.translates("where")
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    return Traced(each(where, tensor_of(condition, bool), *promoted(*choices)), is_array=True)


@REAL.translates("astype")
def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    if np.dtype(dtype).kind == "c":  # `dispatch` only sees a type that is given by keyword.
        return x.astype(dtype, copy=copy)
    return x if not copy and x.dtype == dtype else Traced(tensor_of(x, dtype), is_array=not x.is_scalar)


@REAL.translates("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, function in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        a = a if limit is None else function(a, limit)
    return a.copy()


@REAL.translates("round", "around")
def _round(a: Any, decimals: int = 0) -> Any:
    if not decimals and a.tensor.dtype == BOOL:
        return np.rint(a)
    if not a.tensor.dtype.is_real and decimals >= 0:
        return a.copy()
    power = 10.0 ** abs(decimals)
    rounded = np.rint(a * power) / power if decimals >= 0 else np.rint(a / power) * power
    return rounded.astype(a.dtype)
