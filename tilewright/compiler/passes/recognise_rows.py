"""Find softmax and layernorm in fused loop nests, and make them operators of their own."""

import math
from dataclasses import replace

import numpy as np

from tilewright.ir.expr import Expr
from tilewright.ir.formula import Formula, at, node_of
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.indexing import affine, guards, offset, rewrite, substitute
from tilewright.ir.loops import Loops
from tilewright.ir.rows import LayerNorm, Softmax
from tilewright.ir.sizes import is_fixed

from .patterns import Factors, beside, is_near, scaled


def recognise_rows(graph: Graph) -> Graph:
    def change(node: Node, _: object) -> Node | None:
        if (
            not isinstance(node.workload, Loops)
            or not node.workload.nest.value.reduces
            or not (formula := Formula.of(node))
        ):
            return None
        value = rewrite(formula.value, _Rows(formula).recognise)
        return None if value is formula.value else Formula(formula.axes, value).node()

    return graph.rewrite(change)


class _Rows:
    def __init__(self, formula: Formula) -> None:
        self._formula, self._column = formula, formula.axes[-1]
        self._sizes = math.prod(formula.shape[:-1]), formula.shape[-1]
        self._open: dict[Expr, str] = {}
        """For the load of each layernorm found here, what it can take in next: a `scale`, or only a `bias`."""

    def recognise(self, node: Expr) -> Expr:
        if node.dtype.kind != "float" or not node.axes <= set(self._formula.axes):
            return node
        if node.op in ("mul", "div") and node.reduces:
            factors = Factors.of(node)
            for above, below in ((x, y) for x in factors.above for y in factors.below):
                found = self._softmax(above, below) or self._layernorm(above, below)
                if found and (product := factors.replaced(found, [above], [below])):
                    return rewrite(product, self._affine)
        return self._affine(node)

    def _softmax(self, above: Expr, below: Expr) -> Expr | None:
        """exp(x - max(x)) / sum(exp(x - max(x)))"""
        if above.op != "exp" or above.arguments[0].op != "sub":
            return None
        x, top = above.arguments[0].arguments
        if self._runs_over(top, ("max", "nanmax"), x) and self._runs_over(below, ("sum",), above):
            return self._load(Node.of(Softmax(*self._sizes, dtype=x.dtype), self._node(x)))
        return None

    def _layernorm(self, above: Expr, below: Expr) -> Expr | None:
        """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + eps)"""
        found = beside(below.arguments[0], "add", lambda each: each.op == "constant") if below.op == "sqrt" else None
        if above.op != "sub" or not found or not is_fixed(self._sizes[1]) or not 0 <= found[0].detail < math.inf:
            return None
        (x, mean), (eps, variance) = above.arguments, found
        if not (self._is_mean(mean, x) and self._is_mean(variance, above * above)):
            return None
        plain = (Node.constant(np.full(self._sizes[1], each, x.dtype.numpy)) for each in (1, 0))
        workload = LayerNorm(*self._sizes, float(str(x.dtype.numpy.type(eps.detail))), dtype=x.dtype)
        result = self._load(Node.of(workload, self._node(x), *plain))
        self._open[result] = "scale"
        return result

    def _affine(self, node: Expr) -> Expr:
        """A layernorm takes in a scale and then a bias that follow it."""
        found = beside(node, node.op, self._open.__contains__) if node.op in ("mul", "add") else None
        if not found or (node.op == "mul" and self._open[found[0]] != "scale"):
            return node
        norm, other = node_of(found[0]), found[1]
        if (
            other.op != "load"
            or guards(other)
            or other.operand.size != self._sizes[1]
            or offset(other) != affine(self._column)
        ):
            return node
        inputs = norm.named | {"scale" if node.op == "mul" else "bias": node_of(other)}
        result = self._load(replace(norm, inputs=tuple(inputs.values())))
        self._open |= {result: "bias"} if node.op == "mul" else {}
        return result

    def _is_mean(self, node: Expr, term: Expr) -> bool:
        total, number = scaled(node)
        return is_near(number, 1 / self._sizes[1], node.dtype) and self._runs_over(total, ("sum",), term)

    def _runs_over(self, node: Expr, kinds: tuple[str, ...], term: Expr) -> bool:
        """Whether `node` is such a reduction of `term` along the row."""
        if node.op not in kinds or len(node.detail) != 1 or node.detail[0].extent != self._column.extent:
            return False
        return self._column not in node.axes and node.arguments[0] is substitute(term, {self._column: node.detail[0]})

    def _node(self, value: Expr) -> Node:
        return Formula(self._formula.axes, value).node()

    def _load(self, node: Node) -> Expr:
        return at(Tensor(node, self._formula.shape), *self._formula.axes)
