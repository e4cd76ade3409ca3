"""Fuse a product, a softmax and a product into one attention, which reads heads where the projections left them.

Keys and values that were repeated for a group of heads are read from before the repetition.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir.attention import Attention
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, loads, nodes, where
from tilewright.ir.formula import Formula, fresh, node_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import Affine, affine
from tilewright.ir.interpreter import constant_value
from tilewright.ir.matmul import Matmul
from tilewright.ir.rows import Softmax
from tilewright.ir.sizes import Dim, is_fixed, terms_of, typical

from .inlining import is_copy, transposed
from .patterns import beside, is_moderate, is_near, scaled

_HIDDEN = -1e30
"""Adding this to a score is as good as replacing the score with it."""
_FEW_QUERIES = 3
"""With so few, a product with constant weights is better left to read them packed."""
_MAX_HEADS = 256
_SWAP = (0, 2, 1, 3)


def recognise_attention(graph: Graph) -> Graph:
    return graph.rewrite(_recognise)


def _recognise(node: Node, is_sole: Callable[[Node], bool]) -> Node | None:
    second = node.workload
    if not isinstance(second, Matmul) or not _is_plain(second) or not is_fixed(second.n):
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
    score_scale, mask, is_chosen = found
    (q, q_scale), (k, k_scale) = map(_unscaled, product.inputs)
    scale = score_scale * q_scale * k_scale
    has_weights = k.value is not None or v.value is not None
    if not is_moderate(scale) or (has_weights and typical(second.m) <= _FEW_QUERIES):
        return None
    group, k, v = _ungrouped(k, v, second.k * second.n)
    own_scale = None if is_near(scale, 1 / math.sqrt(second.n), second.dtype) else scale
    attention, operands = _Heads(second, group, own_scale, q, k, v).best_layout(mask)
    attention, masks = _masked(attention, mask)
    # `where` keeps a NaN in a hidden score out, and adding a mask does not. Only the causal kernel acts as `where`.
    if is_chosen and not attention.causal:
        return None
    result = Node.of(attention, *operands, *masks)
    return transposed(result, attention.output.shape, _SWAP) if attention.bshd else result


@dataclass(frozen=True)
class _Heads:
    """An attention whose products do not tell how their batch divides into sequences and heads."""

    second: Matmul
    group: int
    scale: float | None
    q: Node
    k: Node
    """The keys, transposed as the first product reads them."""
    v: Node

    def best_layout(self, mask: Formula | None) -> tuple[Attention, list[Node]]:
        """The attention that needs the fewest copies, and its q, k and v."""
        most = math.gcd(*(coefficient for _, coefficient in terms_of(self.second.batch)))
        divisors = [n for n in range(min(most, _MAX_HEADS), 1, -1) if most % n == 0 and n % self.group == 0]
        heads = most
        if mask and not self._keeps_released_spec:
            heads = min([most, *divisors], key=lambda n: typical(math.prod(_mask_over(self._attention(n), mask).shape)))
        best = self._laid_out(self._attention(heads))
        for heads in divisors:
            if _copying(best):
                best = min(best, self._laid_out(replace(self._attention(heads), bshd=True)), key=_copying)
        return best

    @property
    def _keeps_released_spec(self) -> bool:
        """Databases hold such attentions with the whole batch as their heads, although that repeats the mask."""
        return not self.second.symbols and self.group == 1 and self.second.m > _FEW_QUERIES

    def _attention(self, heads: int) -> Attention:
        x = self.second
        return Attention(x.batch // heads, heads, x.m, x.n, x.k, x.dtype, scale=self.scale, group=self.group)

    def _laid_out(self, x: Attention) -> tuple[Attention, list[Node]]:
        order = _SWAP if x.bshd else range(4)
        return x, [
            transposed(self.q, (x.batch, x.heads, x.queries, x.depth), order),
            transposed(self.k, (x.batch, x.key_heads, x.depth, x.keys), [(0, 1, 3, 2)[each] for each in order]),
            transposed(self.v, (x.batch, x.key_heads, x.keys, x.depth), order),
        ]


def _copying(layout: tuple[Attention, list[Node]]) -> int:
    """The cost of the copies that a layout needs, in which each counts by its number of loops."""
    return sum(len(each.workload.output.shape) for each in layout[1] if each.workload and is_copy(each))


def _ungrouped(k: Node, v: Node, head_size: Dim) -> tuple[int, Node, Node]:
    """If both repeat each head several times in a row: how often, and the two without the repeats."""
    (k_repeats, plain_k), (v_repeats, plain_v) = _unrepeated(k, head_size), _unrepeated(v, head_size)
    return (k_repeats, plain_k, plain_v) if k_repeats == v_repeats else (1, k, v)


def _unrepeated(node: Node, head_size: Dim) -> tuple[int, Node]:
    if not (formula := Formula.of(node)):
        return 1, node
    for axis in formula.axes:
        steps_by_heads = formula.position.coefficient(axis) == head_size
        if steps_by_heads and is_fixed(axis.extent) and axis not in formula.value.axes:
            others = tuple(each for each in formula.axes if each is not axis)
            return axis.extent, Formula(others, formula.value).node()
    return 1, node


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
    mask = _mask_over(attention, mask)
    if mask.shape == (1, 1, attention.queries, attention.keys) and _is_causal(mask):
        return replace(attention, causal=True), []
    return replace(attention, mask=mask.shape), [mask.node()]


def _mask_over(attention: Attention, mask: Formula) -> Formula:
    """The mask by sequence, head, query and key. Of the first three, an axis that it does not use has one element."""
    *outer, key = axes = list(map(fresh, (attention.batch, attention.heads, attention.queries, attention.keys)))
    value = mask.reshaped(axes).value
    return Formula((*(each if each in value.axes else fresh(1) for each in outer), key), value)


def _is_causal(mask: Formula) -> bool:
    """A fixed mask is judged by its values. One whose size varies must compare the key with the query."""
    *_, query, key = mask.axes
    if is_fixed(*mask.shape):
        values = constant_value(mask.node())
        if values is None:
            return False
        return bool(np.where(np.tri(query.extent, key.extent).ravel(), values == 0, values <= _HIDDEN).all())
    if mask.value.op != "where":
        return False
    test, *choices = mask.value.arguments
    if test.op not in ("le", "lt") or test.arguments[0].dtype != INT64 or any(x.op != "constant" for x in choices):
        return False
    low, high = map(affine, test.arguments)
    margin = Affine.sum([(high, 1), (low, -1), (Affine((), int(test.op == "lt")), -1)])  # The test is `margin >= 0`.
    if_true, if_false = (each.detail for each in choices)
    if if_true == 0 and if_false <= _HIDDEN:
        return margin == affine(query - key)
    return if_false == 0 and if_true <= _HIDDEN and margin == affine(key - query - 1)
