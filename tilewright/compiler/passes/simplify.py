"""Give common functions their names, and drop arithmetic that changes nothing."""

import math

from tilewright.ir.expr import Expr, apply, nodes
from tilewright.ir.formula import Formula
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import rewrite
from tilewright.ir.loops import Loops

from .patterns import Factors, beside, is_near, scaled


def simplify(graph: Graph) -> Graph:
    def change(node: Node, _: object) -> Node | None:
        if not isinstance(node.workload, Loops) or all(_simpler(x) is x for x in nodes(node.workload.nest.value)):
            return None
        formula = Formula.of(node)
        return Formula(formula.axes, rewrite(formula.value, _simpler)).node() if formula else None

    return graph.rewrite(change)


def _simpler(node: Expr) -> Expr:
    if not node.dtype.is_real:
        return node
    if found := beside(node, "maximum", lambda each: _is(each, 0)):
        return apply("relu", found[1])
    if node.op == "where":
        condition, x, y = node.arguments
        condition, x, y = (condition.arguments[0], y, x) if condition.op == "not" else (condition, x, y)
        if condition.op in ("lt", "le") and condition.arguments == (y, x) and _is(x, 0):
            return apply("relu", y)
    for op, neutral in (("mul", 1), ("maximum", -math.inf), ("minimum", math.inf)):
        if found := beside(node, op, lambda each: _is(each, neutral)):  # noqa: B023
            return found[1]
    if node.op == "div" and _is(node.arguments[1], 1):
        return node.arguments[0]
    if node.op == "pow" and node.arguments[1].op == "constant":
        x, power = node.arguments[0], node.arguments[1].detail
        return {1: x, 2: x * x, 3: x * x * x, 4: x * x * (x * x), -1: 1 / x, -2: 1 / (x * x)}.get(power, node)
    return _gelu(node) or node


def _gelu(node: Expr) -> Expr | None:
    """x * (1 + erf(x / sqrt(2))) / 2, or x * erfc(-x / sqrt(2)) / 2, among any other factors."""
    for factor in Factors.of(node).above if node.op in ("mul", "div") else ():
        found = beside(factor, "add", lambda each: each.op == "erf")
        if factor.op == "erfc" or (found and _is(found[1], 1)):
            x, number = scaled((found[0] if found else factor).arguments[0])
            x, number = (x.arguments[0], -number) if x.op == "neg" and not found else (x, number)
            number = number if found else -number
            factors = Factors.of(node, whole=x)
            is_exact = (
                is_near(number, math.sqrt(0.5))
                if node.dtype.size == 4
                else math.isclose(number, math.sqrt(0.5), rel_tol=1e-15)
            )
            if is_exact and x in factors.above and factor in factors.above and factors.number == 0.5:
                return factors.replaced(apply("gelu", x), [x, factor], number=0.5)
    return None


def _is(node: Expr, value: float) -> bool:
    return node.op == "constant" and node.detail == value
