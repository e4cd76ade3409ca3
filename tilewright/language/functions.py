"""The language's elementwise functions. They take blocks and numbers, which broadcast as in NumPy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.ir import expr
from tilewright.ir.dtypes import BOOL, F32
from tilewright.ir.expr import apply

from .blocks import Block, as_block, common_shape, common_type, elementwise


def _real(name: str) -> Callable[[Any], Block]:
    return lambda x: elementwise(partial(apply, name), x, least=F32)


exp, log, log2, sqrt, sin, cos = map(_real, ("exp", "log", "log2", "sqrt", "sin", "cos"))
tanh, erf, floor, ceil = map(_real, ("tanh", "erf", "floor", "ceil"))


def abs(x: Any) -> Block:
    return as_block(x).__abs__()


def exp2(x: Any) -> Block:
    return exp(x * math.log(2))


def rsqrt(x: Any) -> Block:
    return elementwise(lambda v: 1 / apply("sqrt", v), x, least=F32)


def sigmoid(x: Any) -> Block:
    return elementwise(lambda v: 1 / (apply("exp", -v) + 1), x, least=F32)


def fma(x: Any, y: Any, z: Any) -> Block:
    return elementwise(lambda a, b, c: a * b + c, x, y, z)


def maximum(x: Any, y: Any) -> Block:
    """A NaN wins, as in NumPy."""
    return elementwise(partial(apply, "maximum"), x, y)


def minimum(x: Any, y: Any) -> Block:
    return elementwise(partial(apply, "minimum"), x, y)


def clamp(x: Any, min: Any, max: Any) -> Block:
    return minimum(maximum(x, min), max)


def where(condition: Any, x: Any, y: Any) -> Block:
    dtype, test = common_type(x, y), as_block(condition).to(BOOL)
    a, b = (as_block(each, dtype).to(dtype) for each in (x, y))
    shape = common_shape(test, a, b)
    if test.value.op == "constant":
        return Block(shape, (a if test else b).value)
    return Block(shape, expr.where(test.value, a.value, b.value))
