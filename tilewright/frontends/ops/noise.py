"""Random numbers. Each is a hash of a key and of its position, so any thread can compute any of them."""

import math
from collections.abc import Callable, Sequence

from tilewright.ir.control import Entropy
from tilewright.ir.dtypes import F32, F64, INT32, INT64, UINT64, DType
from tilewright.ir.expr import Expr, apply, bits, cast
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Node, Tensor

from .elementwise import checked_shape, each

_GOLDEN = 0x9E3779B97F4A7C15


def entropy(is_repeatable: bool) -> Tensor:
    return Tensor(Node.of(Entropy((), ((), UINT64), is_repeatable)), ())


def derived_key(key: Tensor, salt: Tensor | int) -> Tensor:
    """A key whose numbers are independent of those of `key`, and of those for any other salt."""
    if isinstance(salt, Tensor):
        return each(lambda k, s: _mixed(_mixed(k) + bits(s, UINT64)), key, salt)
    return each(lambda k: _mixed(_mixed(k) + salt % 2**64), key)


def uniform(key: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
    """From 0 up to 1, in steps that `dtype` holds exactly. Halves are given in f32."""
    digits = round(1 - math.log2(dtype.epsilon))
    return _noise(key, shape, lambda word: _fraction(apply("shr", word, 64 - digits), digits, dtype.wide))


def normal(key: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
    """By Box and Muller's transform of the two halves of a word. Halves are given in f32."""
    digits, wide = (32, F64) if dtype == F64 else (24, F32)

    def transform(word: Expr) -> Expr:
        radius = 1 - _fraction(apply("shr", word, 64 - digits), digits, wide)
        angle = _fraction(word & (2**digits - 1), digits, wide) * math.tau
        return apply("sqrt", apply("log", radius) * -2) * apply("cos", angle)

    return _noise(key, shape, transform)


def _noise(key: Tensor, shape: Sequence[int], transform: Callable[[Expr], Expr]) -> Tensor:
    sizes = checked_shape(shape)
    numbers = loops([math.prod(sizes)], lambda i: transform(_mixed(at(key) + bits(i, UINT64) * _GOLDEN)))
    return Tensor(numbers.node, sizes)


def _mixed(word: Expr) -> Expr:
    """The finaliser of Steele, Lea and Flood's SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = (word ^ apply("shr", word, shift)) * factor
    return word ^ apply("shr", word, 31)


def _fraction(whole: Expr, digits: int, dtype: DType) -> Expr:
    return cast(cast(whole, INT32 if digits < INT32.bits else INT64), dtype) * 2.0**-digits
