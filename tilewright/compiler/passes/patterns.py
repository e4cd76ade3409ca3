"""Taking expressions apart, whichever way round they were written."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, constant

_MODERATE = 2.0**32
_MAX_LEVELS = 10
"""A product is taken apart only so far, since one that reuses its parts could have exponentially many factors."""


@dataclass(frozen=True)
class Factors:
    """A product: `number`, times the expressions `above`, divided by those `below`."""

    number: float
    above: Sequence[Expr]
    below: Sequence[Expr]

    @staticmethod
    def of(expr: Expr, whole: Expr | None = None, levels: int = _MAX_LEVELS) -> "Factors":
        """The expression `whole`, if it is given, stays one factor."""
        undivided = Factors(1, (expr,), ())
        if expr.op == "constant":
            return Factors(expr.detail, (), ()) if is_moderate(expr.detail) else undivided
        if expr.op not in ("mul", "div") or expr is whole or not levels:
            return undivided
        x, y = (Factors.of(each, whole, levels - 1) for each in expr.arguments)
        if expr.op == "mul":
            product = Factors(x.number * y.number, (*x.above, *y.above), (*x.below, *y.below))
        else:
            product = Factors(x.number / y.number, (*x.above, *y.below), (*x.below, *y.above))
        return product if is_moderate(product.number) else undivided

    def replaced(self, new: Expr, above: Sequence[Expr], below: Sequence[Expr] = (), number: float = 1) -> Expr | None:
        """The product, with `new` in place of some of its factors.

        It is None if several other factors remain. They would lose their grouping, which may be what keeps a product
        such as `x * (huge / huge)` in range.
        """
        kept_above, kept_below = list(self.above), list(self.below)
        for kept, gone in ((kept_above, above), (kept_below, below)):
            for each in gone:
                kept.remove(each)
        if len(kept_above) + len(kept_below) > 1:
            return None
        if not is_near(self.number, number, new.dtype):
            kept_above.append(constant(self.number / number, new.dtype))
        return reduce(operator.truediv, kept_below, reduce(operator.mul, kept_above, new))


def is_moderate(number: float) -> bool:
    """Whether a rewrite may move this factor to another step of a product.

    A very large or very small one may be there to keep the values in range, so it stays where it was written.
    """
    return 1 / _MODERATE <= abs(number) <= _MODERATE


def scaled(expr: Expr) -> tuple[Expr, float]:
    """What is left after taking off moderate constant factors, and their product."""
    if expr.op not in ("mul", "div"):
        return expr, 1.0
    x, y = expr.arguments
    if expr.op == "mul" and y.op != "constant":
        x, y = y, x
    if y.op != "constant" or not is_moderate(y.detail):
        return expr, 1.0
    rest, number = scaled(x)
    number *= y.detail if expr.op == "mul" else 1 / y.detail
    return (rest, number) if is_moderate(number) else (expr, 1.0)


def beside(expr: Expr, op: str, test: Callable[[Expr], bool]) -> tuple[Expr, Expr] | None:
    """If `expr` is the commutative function `op`: the argument that passes a test, and then the other one."""
    pairs = (expr.arguments, expr.arguments[::-1]) if expr.op == op else ()
    return next(((x, y) for x, y in pairs if test(x)), None)


def is_near(a: float, b: float, dtype: DType) -> bool:
    """Whether two numbers are as near as two ways of computing one number in this type would leave them."""
    return math.isclose(a, b, rel_tol=2.52 * dtype.epsilon)
