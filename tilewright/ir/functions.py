"""The functions of expressions: what each takes, roughly what it costs, and what it means in NumPy."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from .dtypes import Array, DType

_REAL, _WHOLE = ("float",), ("int", "uint")
_NUMBER, _BITS = (*_REAL, *_WHOLE), (*_WHOLE, "bool")
_ORDERED = (*_NUMBER, "bool")


@dataclass(frozen=True)
class Function:
    """All its arguments have one type, of one of these `kinds`. So has its result, unless it `compares`."""

    meaning: Callable[..., Array]
    arity: int = 1
    kinds: tuple[str, ...] = _REAL
    cost: int = 1
    """In vector instructions."""
    compares: bool = False


@dataclass(frozen=True)
class Reduction:
    combines: str
    """The function that folds its terms, in no fixed order."""
    meaning: Callable[..., Array]


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.flat), x.dtype, x.size).reshape(x.shape)


_erf = _each(math.erf)


def _gelu(x: Array) -> Array:
    return np.asarray(x * 0.5 * (1 + _erf(np.asarray(x * math.sqrt(0.5)))))


_TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
IN_NUMPY = (*_TRIGONOMETRY, "expm1", "log1p", "log2", "log10")
POLYNOMIALS = ("exp", "log", "tanh", "erf", "gelu")
"""The functions that generated code computes as one long chain of steps, with no branch."""
LIBM = (*IN_NUMPY, "erfc", "atan2", "pow", "fmod")
"""On floats, these call the C library for each element. `sin` and `cos` only do so for huge arguments."""

FUNCTIONS: Mapping[str, Function] = {
    "add": Function(np.add, 2, _NUMBER),
    "sub": Function(np.subtract, 2, _NUMBER),
    "mul": Function(np.multiply, 2, _NUMBER),
    "div": Function(np.divide, 2, cost=10),
    "floordiv": Function(np.floor_divide, 2, _WHOLE, cost=40),
    "mod": Function(np.mod, 2, _WHOLE, cost=40),
    "fmod": Function(np.fmod, 2, _NUMBER, cost=200),
    "neg": Function(np.negative, 1, _NUMBER),
    "abs": Function(np.abs, 1, _NUMBER),
    "maximum": Function(np.maximum, 2, _ORDERED, cost=2),
    "minimum": Function(np.minimum, 2, _ORDERED, cost=2),
    "fmax": Function(np.fmax, 2, cost=2),
    "relu": Function(lambda x: np.maximum(x, 0), 1, _NUMBER),
    "gelu": Function(_gelu, cost=26),
    "sqrt": Function(np.sqrt, cost=12),
    "exp": Function(np.exp, cost=16),
    "log": Function(np.log, cost=32),
    "tanh": Function(np.tanh, cost=26),
    "erf": Function(_erf, cost=32),
    "floor": Function(np.floor),
    "ceil": Function(np.ceil),
    "round": Function(np.rint),
    "pow": Function(np.power, 2, cost=400),
    "atan2": Function(np.atan2, 2, cost=400),
    "erfc": Function(_each(math.erfc), cost=400),
    **{name: Function(getattr(np, name), cost=32 if name in ("sin", "cos") else 400) for name in IN_NUMPY},
    "lt": Function(np.less, 2, _ORDERED, compares=True),
    "le": Function(np.less_equal, 2, _ORDERED, compares=True),
    "eq": Function(np.equal, 2, _ORDERED, compares=True),
    "ne": Function(np.not_equal, 2, _ORDERED, compares=True),
    "and": Function(np.bitwise_and, 2, _BITS),
    "or": Function(np.bitwise_or, 2, _BITS),
    "xor": Function(np.bitwise_xor, 2, _BITS),
    "not": Function(np.invert, 1, _BITS),
    "shl": Function(np.left_shift, 2, _WHOLE),
    "shr": Function(np.right_shift, 2, _WHOLE),
}

REDUCTIONS: Mapping[str, Reduction] = {
    "sum": Reduction("add", np.add.reduce),
    "prod": Reduction("mul", np.multiply.reduce),
    "max": Reduction("maximum", np.maximum.reduce),
    "min": Reduction("minimum", np.minimum.reduce),
    # The largest term that is not NaN, or minus infinity. It takes one instruction a vector, where `max` takes three.
    "nanmax": Reduction("fmax", lambda x, **options: np.fmax.reduce(x, initial=-np.inf, **options)),
}


def identity(reduction: str, dtype: DType) -> float:
    """What a reduction starts from."""
    low, high = dtype.limits
    return {"sum": -0.0 if dtype.is_real else 0, "prod": 1, "max": low, "min": high, "nanmax": low}[reduction]
