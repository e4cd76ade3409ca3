"""Taking expressions apart, whichever way round they were written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.ir.expr import Expr, constant


@dataclass(frozen=True)
class Factors:
    """`number`, times those `above`, over those `below`."""

    number: float
    above: Sequence[Expr]
    below: Sequence[Expr]

    @staticmethod
    def of(expr: Expr, whole: Expr | None = None) -> "Factors":
        """`whole` is not taken apart."""
        if expr.op == "constant":
            return Factors(expr.detail, (), ())
        if expr.op not in ("mul", "div") or expr is whole or expr.depth > 24:
            return Factors(1, (expr,), ())
        x, y = (Factors.of(each, whole) if each.depth < 12 else Factors(1, (each,), ()) for each in expr.arguments)
        if expr.op == "mul":
            return Factors(x.number * y.number, (*x.above, *y.above), (*x.below, *y.below))
        return (
            Factors(x.number / y.number, (*x.above, *y.below), (*x.below, *y.above))
            if y.number
            else Factors(1, (expr,), ())
        )

    def replaced(self, new: Expr, above: Sequence[Expr], below: Sequence[Expr] = (), number: float = 1) -> Expr:
        """The product, with `new` in place of some of its factors."""
        kept_above, kept_below = list(self.above), list(self.below)
        for kept, gone in ((kept_above, above), (kept_below, below)):
            for each in gone:
                kept.remove(each)
        kept_above += [] if is_near(self.number, number) else [constant(self.number / number, new.dtype)]
        return reduce(lambda x, y: x / y, kept_below, reduce(lambda x, y: x * y, kept_above, new))


def scaled(expr: Expr) -> tuple[Expr, float]:
    """What is left after taking off constant factors, and their product."""
    if expr.op in ("mul", "div") and expr.arguments[1].op == "constant" and expr.arguments[1].detail:
        rest, number = scaled(expr.arguments[0])
        return rest, number * expr.arguments[1].detail ** (1 if expr.op == "mul" else -1)
    if expr.op == "mul" and expr.arguments[0].op == "constant":
        rest, number = scaled(expr.arguments[1])
        return rest, number * expr.arguments[0].detail
    return expr, 1.0


def beside(expr: Expr, op: str, test: Callable[[Expr], bool]) -> tuple[Expr, Expr] | None:
    """Of a commutative step, the argument that passes a test, and the other one."""
    pairs = (expr.arguments, expr.arguments[::-1]) if expr.op == op else ()
    return next(((x, y) for x, y in pairs if test(x)), None)


def is_near(a: float, b: float) -> bool:
    """As near as two ways of rounding one number to f32 leave it."""
    return math.isclose(a, b, rel_tol=3e-7)
