"""Give common functions their names, and drop arithmetic that changes nothing."""

import math
from collections.abc import Callable
from functools import partial

from tilewright.ir.expr import Expr, apply, loads, nodes
from tilewright.ir.formula import Formula, node_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import rewrite
from tilewright.ir.loops import Loops

from .patterns import Factors, beside, is_near, scaled


def simplify(graph: Graph) -> Graph:
    def change(node: Node, _: object) -> Node | None:
        if not isinstance(node.workload, Loops):
            return None
        # Making a formula is slow, so the nest itself is first searched for anything that might change.
        if all((_as_relu(x, lambda _: True) or _simpler(x)) is x for x in nodes(node.workload.nest.value)):
            return None
        formula = Formula.of(node)
        assert formula
        value = rewrite(formula.value, lambda x: _as_relu(x, _comes_from_sums) or _simpler(x))
        return None if value is formula.value else Formula(formula.axes, value).node()

    return graph.rewrite(change)


def _as_relu(node: Expr, may_ignore_zero_sign: Callable[[Expr], bool]) -> Expr | None:
    """`relu` leaves -0 as it is, and most of its other spellings give 0. Those only match where that cannot matter."""
    if not node.dtype.is_real:
        return None
    if found := beside(node, "maximum", _is_plus_zero):
        return apply("relu", found[1]) if may_ignore_zero_sign(found[1]) else None
    if node.op != "where":
        return None
    condition, zero, x = node.arguments
    if condition.op == "not":
        condition, zero, x = condition.arguments[0], x, zero
    if condition.op not in ("lt", "le") or condition.arguments != (x, zero) or not _is_plus_zero(zero):
        return None
    return apply("relu", x) if condition.op == "lt" or may_ignore_zero_sign(x) else None


def _comes_from_sums(x: Expr) -> bool:
    """Whether `x` has a reduction or reads a named operator. A zero from either has no fixed sign."""
    workloads = (node_of(each).workload for each in loads(x))
    return x.reduces or any(each is not None and not isinstance(each, Loops) for each in workloads)


def _simpler(node: Expr) -> Expr:
    if not node.dtype.is_real:
        return node
    for op, neutral in (("mul", 1), ("maximum", -math.inf), ("minimum", math.inf)):
        if found := beside(node, op, partial(_is, value=neutral)):
            return found[1]
    if node.op == "div" and _is(node.arguments[1], 1):
        return node.arguments[0]
    if node.op == "pow" and node.arguments[1].op == "constant":
        # No step here overflows or underflows unless the power does. That would not hold for `1 / (x * x)`.
        x, power = node.arguments[0], node.arguments[1].detail
        square, inverse = x * x, 1 / x
        return {1: x, 2: square, 3: square * x, 4: square * square, -1: inverse, -2: inverse * inverse}.get(power, node)
    return _gelu(node) or node


def _gelu(node: Expr) -> Expr | None:
    """Find x * (1 + erf(x / sqrt(2))) / 2, or x * erfc(-x / sqrt(2)) / 2, among the factors of a product."""
    if node.op not in ("mul", "div"):
        return None
    for factor in Factors.of(node).above:
        if x := _argument_of_gelu(factor):
            factors = Factors.of(node, whole=x)
            if x in factors.above and factor in factors.above and factors.number == 0.5:
                return factors.replaced(apply("gelu", x), [x, factor], number=0.5)
    return None


def _argument_of_gelu(factor: Expr) -> Expr | None:
    """The `x` of a factor that is 1 + erf(x / sqrt(2)) or erfc(-x / sqrt(2))."""
    found = beside(factor, "add", lambda each: each.op == "erf")
    if found and _is(found[1], 1):
        x, number = scaled(found[0].arguments[0])
    elif factor.op == "erfc":
        x, number = scaled(factor.arguments[0])
        x, number = (x.arguments[0], number) if x.op == "neg" else (x, -number)
    else:
        return None
    return x if is_near(number, math.sqrt(0.5), factor.dtype) else None


def _is(node: Expr, value: float) -> bool:
    return node.op == "constant" and node.detail == value


def _is_plus_zero(node: Expr) -> bool:
    return _is(node, 0) and math.copysign(1, node.detail) > 0
