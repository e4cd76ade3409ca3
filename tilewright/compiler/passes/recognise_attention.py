"""Fuse a product, a softmax and a product into one attention, which reads heads where the projections left them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.ir.attention import Attention
from tilewright.ir.expr import Expr, loads, nodes, where
from tilewright.ir.formula import Formula, fresh, node_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.interpreter import constant_value
from tilewright.ir.matmul import Matmul
from tilewright.ir.rows import Softmax

from .inlining import is_copy, transposed
from .patterns import beside, is_moderate, is_near, scaled

_HIDDEN = -1e30
"""Adding this to a score is as good as replacing the score with it."""
_MIN_QUERIES = 4
"""With fewer, most lanes of the fused kernel would be empty."""
_SWAP = (0, 2, 1, 3)


def recognise_attention(graph: Graph) -> Graph:
    return graph.rewrite(_recognise)


def _recognise(node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
    second = node.workload
    if not isinstance(second, Matmul) or second.m < _MIN_QUERIES or not _is_plain(second):
        return None
    weights, v = node.inputs
    if weights.workload != Softmax(second.batch * second.m, second.k, dtype=second.dtype):
        return None
    scores, wanted = weights.inputs[0], replace(second, n=second.k, k=second.n)
    product = next((each for each in (scores, *scores.inputs) if each.workload == wanted), None)
    if not product or not all(map(is_sole, (weights, scores, product))):
        return None
    if not (found := _scale_and_mask(scores, product)):
        return None
    (q, q_scale), (k, k_scale) = map(_unscaled, product.inputs)
    scale = found[0] * q_scale * k_scale
    if not is_moderate(scale):
        return None

    def laid_out(heads: int, bshd: bool) -> tuple[Attention, list[Node]]:
        sizes = second.batch // heads, heads
        order = _SWAP if bshd else range(4)
        operands = [
            transposed(q, (*sizes, second.m, second.n), order),
            transposed(k, (*sizes, second.n, second.k), [(0, 1, 3, 2)[each] for each in order]),
            transposed(v, (*sizes, second.k, second.n), order),
        ]
        own = None if is_near(scale, 1 / math.sqrt(second.n), second.dtype) else scale
        return Attention(*sizes, second.m, second.n, second.k, second.dtype, scale=own, bshd=bshd), operands

    def copying(layout: tuple[Attention, list[Node]]) -> int:
        """The cost of the copies that a layout needs, in which each counts by its number of loops."""
        return sum(len(each.workload.output.shape) for each in layout[1] if each.workload and is_copy(each))

    divisors = [heads for heads in range(2, min(second.batch, 256) + 1) if second.batch % heads == 0]
    best = laid_out(second.batch, False)
    for heads in reversed(divisors):
        if copying(best):
            best = min(best, laid_out(heads, True), key=copying)
    attention, masks = _masked(best[0], found[1])
    # `where` keeps a NaN in a hidden score out, and adding a mask does not. Only the causal kernel acts as `where`.
    if found[2] and not attention.causal:
        return None
    result = Node.of(attention, *best[1], *masks)
    return transposed(result, attention.output.shape, _SWAP) if attention.bshd else result


def _is_plain(matmul: Matmul) -> bool:
    return matmul.dtype.kind == "float" and not (matmul.ta or matmul.tb) and matmul.epilogue.op == "load"


def _unscaled(node: Node) -> tuple[Node, float]:
    formula = Formula.of(node)
    if not formula:
        return node, 1.0
    rest, number = scaled(formula.value)
    return (node if rest is formula.value else Formula(formula.axes, rest).node()), number


def _scale_and_mask(scores: Node, product: Node) -> tuple[float, Formula | None, bool] | None:
    """If the scores are `scale * product + mask`: the scale, the mask, and whether `where` applied the mask."""
    formula = Formula.of(scores)
    if not formula:
        return (1.0, None, False) if scores is product else None

    def has_product(node: Expr) -> bool:
        return any(node_of(each) is product for each in loads(node))

    def split(node: Expr) -> tuple[float, Expr | None] | None:
        rest, number = scaled(node)
        if rest.op == "load":
            return (number, None) if node_of(rest) is product and formula.is_in_place(rest) else None
        if (parts := beside(rest, "add", has_product)) and not has_product(parts[1]):
            inner, mask = split(parts[0]), parts[1]
        elif rest.op == "where" and not has_product(rest.arguments[0]):
            condition, *choices = rest.arguments
            hides = [each.op == "constant" and each.detail <= _HIDDEN for each in choices]
            inner = split(choices[hides[0]]) if sum(hides) == 1 else None
            mask = (
                where(condition, *(each if is_hidden else 0.0 for each, is_hidden in zip(choices, hides, strict=True)))
                if inner
                else rest
            )
        else:
            return None
        if not inner:
            return None
        mask = inner[1] + mask if inner[1] else mask
        return number * inner[0], mask if number == 1 else mask * number

    if not (found := split(formula.value)):
        return None
    chooses = any(node.op == "where" and has_product(node) for node in nodes(formula.value))
    return found[0], Formula(formula.axes, found[1]) if found[1] else None, chooses


def _masked(attention: Attention, mask: Formula | None) -> tuple[Attention, list[Node]]:
    if not mask:
        return attention, []
    *outer, key = axes = list(map(fresh, (attention.batch, attention.heads, attention.queries, attention.keys)))
    value = mask.reshaped(axes).value
    kept = (*(each if each in value.axes else fresh(1) for each in outer), key)
    node, shape = Formula(kept, value).node(), tuple(each.extent for each in kept)
    fixed = constant_value(node) if shape == (1, 1, attention.queries, attention.keys) else None
    if fixed is not None and np.where(np.tri(shape[2], shape[3]).ravel(), fixed == 0, fixed <= _HIDDEN).all():
        return replace(attention, causal=True), []
    return replace(attention, mask=shape), [node]
