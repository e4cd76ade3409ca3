"""Fold constant scales and shifts of a contraction's results, as a batch norm has, into its weights and one bias."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ir.contracting import Contracting
from tilewright.ir.dtypes import Array
from tilewright.ir.epilogue import SUM, extra
from tilewright.ir.expr import Expr, nodes, symbol
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import substitute
from tilewright.ir.operand import Role

from .fold_constants import derived
from .fuse_epilogues import finished
from .patterns import is_moderate


def fold_scales(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, _: _fold(node))


@np.errstate(all="ignore")  # What leaves the range of a type is found afterwards.
def _fold(node: Node) -> Node | None:
    workload = node.workload
    if not isinstance(workload, Contracting) or not workload.formula or not workload.is_plain_float:
        return None
    weights, named, order = node.inputs[1].value, node.named, nodes(workload.formula)
    if not (columns := workload.weight_columns):
        return None
    uses = Counter(argument for each in order for argument in each.arguments)

    def per_column(term: Expr) -> Array | None:
        if term.op == "constant":
            return np.array(term.detail)
        return named[term.name].value if term.op == "load" and term.operand.role is Role.BIAS else None

    # Follow the epilogue's steps from the sum, for as long as each is a constant shift or scale of the one before.
    start = last = symbol(SUM, node.dtype)
    scale, shift = np.ones(columns.count), np.zeros(columns.count)
    while weights is not None and uses[last] == 1:
        step = next(each for each in order if last in each.arguments)
        value = per_column(step.arguments[1]) if step.op in ("add", "sub", "mul", "div") else None
        if value is None or step.arguments[0] is not last or not np.isfinite(value).all():
            break
        # One number costs an epilogue nearly nothing, and would round the weights unless it is a power of two.
        if step.op in ("mul", "div") and not value.ndim and abs(np.frexp(value)[0]) != 0.5:
            break
        if step.op in ("add", "sub"):
            shift = shift + value if step.op == "add" else shift - value
        elif _are_moderate(value) and (step.op == "mul" or np.all(value)):
            scale, shift = (each * value if step.op == "mul" else each / value for each in (scale, shift))
        else:
            break
        last = step
    if weights is None or last is start or not _stays_in_range(shift, 1, weights.dtype):
        return None
    if (scale != 1).any():
        if not (scaled := _scaled_weights(node.inputs[1], scale, columns.stride)):
            return None
        node = replace(node, inputs=(node.inputs[0], scaled, *node.inputs[2:]))
    new_bias = extra(Role.BIAS, node.dtype, number=0)  # No other has this number, and `finished` numbers them afresh.
    shifted = start + new_bias if shift.any() else start
    extras = named | {new_bias.name: Node.constant(shift.astype(weights.dtype))}
    return finished(node, substitute(workload.formula, {last: shifted}), extras)


def _scaled_weights(weights: Node, scale: Array, column_stride: int) -> Node | None:
    """The weights with each column of the result scaled, or None if that could overflow or underflow."""
    assert weights.value is not None
    shaped, factors = weights.value.reshape(-1, len(scale), column_stride), scale[:, None]
    if not _are_moderate(scale) or not _stays_in_range(shaped, factors, shaped.dtype):
        return None
    factors = factors.astype(shaped.dtype)
    return derived(weights, (shaped.shape, factors.shape, factors.tobytes()), lambda: shaped * factors)


def _are_moderate(scales: Array) -> bool:
    """A scale of zero, which a pruned channel has, also counts: it folds exactly."""
    return all(map(is_moderate, scales[scales != 0].tolist()))


def _stays_in_range(values: Array, factors: Array | float, dtype: np.dtype[Any]) -> bool:
    """Whether the products in this type are all finite, and none loses digits by being too small."""
    try:
        with np.errstate(all="raise"):
            return bool(np.isfinite(np.asarray(values, dtype) * np.asarray(factors, dtype)).all())
    except FloatingPointError:
        return False
